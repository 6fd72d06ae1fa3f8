"""Composer: the weights, losses and metrics are those of a run with room."""

import importlib.util

import pytest

from safelaunch.core.records import Training, Treated

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("composer"), reason="needs Composer"),
    pytest.mark.without_spill,
]

LONG = {"long": {"13": 1024}, "room": 150, "layers": 12, "steps": 3, "batch": 8, "micro": 4}
EPOCHS = {"samples": 12, "shuffle": True, "optimizer": "adam", "dropout": 0.1, "layers": 2, "duration": "3ep"}
SAVING = {"eval_interval": "2ba", "save_folder": "out/model", "save_interval": "2ba"}


def values(run, kind, *names):
    return [event[name] for event in run.events(kind) for name in names]


def test_a_micro_batch_is_split_in_place(jobs):
    run, roomy = jobs.pair("composer_job", "ladder=[allocator,micro_batch]", **LONG)
    run.assert_same_as(roomy, starts=1)
    assert "micro_batch" in run.rungs
    seen = "step", "loss", "last", "rows", "outputs"
    assert values(run, *seen) == pytest.approx(values(roomy, *seen), rel=1e-5)


@pytest.mark.variation
def test_rescues_in_an_epoch_and_in_evaluation_keep_order_dropout_and_the_jobs_own_checkpoints(jobs):
    faults = [{"at": place, "step": step, "do": "hog"} for place, step in (("eval", 4), ("forward", 6))]
    sets = ("redo=false", "ladder=[allocator,checkpointing,offload]")
    run, roomy = jobs.pair("composer_job", *sets, faults=faults, room=150, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=3)
    assert values(run, "eval", "step") == values(roomy, "eval", "step")
    names = [sorted(path.name for path in (each.folder / "out" / "model").iterdir()) for each in (run, roomy)]
    assert names[0] == names[1]


@pytest.mark.variation
def test_a_kill_resumes_from_a_timed_checkpoint(jobs):
    faults = [{"at": "forward", "step": 5, "do": "kill"}]
    sets = ("timed_min_interval=0s", "timed_share=100%", "ladder=[allocator,checkpointing]")
    run, roomy = jobs.pair("composer_job", *sets, faults=faults, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step > 0


@pytest.mark.variation
def test_two_ranks_one_splits_alone_and_both_resume(jobs):
    faults = [{"at": "forward", "step": 2, "do": "kill", "rank": 1}]
    shape = {**LONG, "launcher": "torchrun", "ranks": 2, "steps": 4}
    run, roomy = jobs.pair("composer_job", "ladder=[allocator,micro_batch]", faults=faults, **shape)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Treated)
    assert run.records(Training)[-1].step == 2


@pytest.mark.variation
def test_a_resume_keeps_an_inner_scheduler_and_the_draws_of_the_validation_data(jobs):
    faults, arguments = [{"at": "forward", "step": 5, "do": "hog"}], {"eval_interval": "2ba"}
    options = {**EPOCHS, "warms": True, "noise": True, "arguments": {**arguments, "step_schedulers_every_batch": True}}
    run, roomy = jobs.pair("composer_job", "redo=false", faults=faults, room=150, **options)
    run.assert_same_as(roomy, starts=2)
    drawn = [{event["step"]: event["value"] for event in each.events("drawn")} for each in (run, roomy)]
    assert drawn[1].items() <= drawn[0].items()
