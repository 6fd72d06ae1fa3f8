"""Lightning: the weights, logs and metrics are those of a run with room."""

import importlib.util

import pytest

from safelaunch.core.records import Failure, Saved, Training

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning"),
    pytest.mark.without_spill,
]

LONG = {"long": {"13": 1024}, "room": 150, "layers": 12, "steps": 3, "accumulation": 2}
# Five batches an epoch and two to a step, so each epoch ends in a short window.
EPOCHS = {"samples": 20, "accumulation": 2, "shuffle": True, "optimizer": "adam", "dropout": 0.1, "steps": -1}
EPOCHS |= {"layers": 2, "evaluate": {"samples": 4}, "arguments": {"max_epochs": 3, "num_sanity_val_steps": 0}}


def values(run, kind, *names):
    return [event[name] for event in run.events(kind) for name in names]


def test_training_and_validation_are_split_in_place(jobs):
    shape = {**LONG, "evaluate": {"lengths": (900, 1024), "long": {}}, "vocabulary": 1000}
    run, roomy = jobs.pair("lightning_job", "ladder=[allocator,micro_batch]", **shape)
    run.assert_same_as(roomy, starts=1)
    assert {failure.diagnosis.phase for failure in run.records(Failure)} == {"eval", "forward"}
    assert values(run, "step", "loss", "rows") == pytest.approx(values(roomy, "step", "loss", "rows"), rel=1e-5)
    assert values(run, "eval", "loss") == pytest.approx(values(roomy, "eval", "loss"), rel=1e-5)
    assert values(run, "eval", "seen") == values(roomy, "eval", "seen")
    assert run.events("tallies")[-1]["values"] == pytest.approx(roomy.events("tallies")[-1]["values"], rel=1e-5)


@pytest.mark.variation
@pytest.mark.parametrize("kind", ["plain", "centred"])
def test_a_prediction_is_split_and_checked(jobs, kind):
    run, roomy = jobs.pair("lightning_job", predicts=kind, vocabulary=2000, room=100, steps=2)
    assert (run.status, run.report["exact"]) == (0, kind == "plain"), run.said
    assert values(run, "predicted", "texts") == values(roomy, "predicted", "texts")
    [scores], [wanted] = (values(each, "predicted", "scores") for each in (run, roomy))
    assert (scores == pytest.approx(wanted, abs=1e-5)) == (kind == "plain")


@pytest.mark.variation
def test_a_split_validation_whose_score_is_no_mean_is_not_called_the_same(jobs):
    shape = {"evaluate": {"lengths": (900, 1024)}, "vocabulary": 1000, "room": 150, "steps": 1, "scores": True}
    run = jobs.guarded("lightning_job", "ladder=[allocator,micro_batch]", **shape)
    assert run.status == 0 and not run.report["exact"]
    assert "`spread` cannot be put together" in run.said


@pytest.mark.variation
def test_checkpointing_under_the_other_package_name(jobs):
    run = jobs.guarded("lightning_job", "ladder=[allocator,checkpointing]", package="pytorch_lightning", **LONG)
    run.assert_same_as(jobs.roomy("lightning_job", **LONG), starts=1)
    assert "checkpointing" in run.rungs


@pytest.mark.variation
def test_rescues_between_epochs_and_in_validation_keep_order_and_dropout(jobs):
    faults = [{"at": place, "step": step, "do": "hog"} for place, step in (("forward", 3), ("eval", 6))]
    run, roomy = jobs.pair(
        "lightning_job", "redo=false", "ladder=[allocator,checkpointing,offload]", faults=faults, room=150, **EPOCHS
    )
    run.assert_same_as(roomy, starts=3)
    assert values(run, "eval", "step", "loss") == pytest.approx(values(roomy, "eval", "step", "loss"), rel=1e-5)
    assert values(run, "end", "epochs_ended") == [3]


@pytest.mark.variation
def test_a_kill_resumes_from_a_timed_checkpoint_with_loader_workers(jobs):
    faults = [{"at": "forward", "step": 2, "do": "kill"}]
    sets = ("timed_min_interval=0s", "timed_share=100%", "ladder=[allocator,checkpointing]")
    run, roomy = jobs.pair("lightning_job", *sets, faults=faults, workers=1, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert "timed" in {saved.reason for saved in run.records(Saved)}
    assert run.records(Training)[-1].step > 0


@pytest.mark.variation
def test_two_ranks_one_splits_alone_and_both_resume(jobs):
    faults = [{"at": "forward", "step": 2, "do": "kill", "rank": 1}]
    shape = {**LONG, "launcher": "torchrun", "ranks": 2, "arguments": {"strategy": "ddp"}, "steps": 4, "samples": 32}
    run, roomy = jobs.pair("lightning_job", faults=faults, **shape)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert "micro_batch" in run.rungs
    assert run.records(Training)[-1].step == 2


@pytest.mark.variation
def test_manual_optimization_says_what_it_lacks_and_is_rescued(jobs):
    faults = [{"at": "forward", "step": 2, "do": "hog"}]
    run, roomy = jobs.pair("lightning_job", manual=True, faults=faults, room=150, steps=4, layers=2)
    run.assert_same_as(roomy, starts=2)
    assert "steps the optimizers itself" in run.records(Training)[0].cannot["micro_batch"]


@pytest.mark.variation
@pytest.mark.parametrize(("anneals", "fidelity"), [("epoch", "identical"), ("batch", "unverified")])
def test_a_number_that_a_hook_changes_is_restored_or_owned_up_to(jobs, anneals, fidelity):
    faults, sets = [{"at": "forward", "step": 4, "do": "hog"}], ("redo=false", "ladder=[allocator,offload]")
    run, roomy = jobs.pair("lightning_job", *sets, faults=faults, room=150, anneals=anneals, **EPOCHS)
    assert (run.starts, run.report["fidelity"], run.drift(roomy) < 1e-4) == (2, fidelity, anneals == "epoch"), run.said


@pytest.mark.variation
def test_weights_that_are_swapped_in_for_a_validation_are_not_saved(jobs):
    faults = [{"at": "eval", "step": 6, "do": "hog"}]
    run, roomy = jobs.pair("lightning_job", "redo=false", faults=faults, room=150, averages=True, **EPOCHS)
    run.assert_same_as(roomy, no_step_twice=False)
    assert "other weights" in run.said


@pytest.mark.variation
@pytest.mark.two_ranks
def test_a_rank_that_redoes_its_first_validation_batch_broadcasts_its_buffers_no_more_often(jobs):
    shape = {"launcher": "torchrun", "ranks": 2, "layers": 2, "steps": 4, "samples": 16, "evaluate": {"samples": 16}}
    shape.update(buffered=True, arguments={"strategy": "ddp", "num_sanity_val_steps": 0}, room=150)
    run, roomy = jobs.pair("lightning_job", faults=[{"at": "eval", "step": 2, "rank": 1, "do": "hog"}], **shape)
    run.assert_same_as(roomy, starts=1)
    assert (run.folder / "out" / "fault-0").exists()
