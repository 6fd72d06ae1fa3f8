"""Trainer after a relaunch: the same samples and learning rates follow, from the right checkpoint."""

import shlex

import pytest

from safelaunch.core.records import Forecast, Saved, Training
from tests.harness import guarded_words, job_words, run_command

pytestmark = pytest.mark.without_spill

ON_EACH_RELEASE = True
# Five batches an epoch and two to a step, so each epoch ends in a short window.
EPOCHS = {"samples": 20, "accumulation": 2, "shuffle": True, "optimizer": "adam", "steps": -1}
THREE = {"num_train_epochs": 3}
SAVING = {**THREE, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
KEPT_WORKERS = {**THREE, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}
DRAWING = {
    "stream": {"stream": "random", "steps": 6},
    "hook": {**EPOCHS, "redraws": True, "arguments": THREE},
    "mixed": {**EPOCHS, "samples": 40, "mixes": True, "arguments": THREE},
    "mixed_by_a_worker": {**EPOCHS, "samples": 40, "mixes": True, "arguments": {**THREE, "dataloader_num_workers": 1}},
    "kept_workers_between_epochs": {**EPOCHS, "shuffle": "weighted", "arguments": KEPT_WORKERS},
    "kept_workers": {
        **EPOCHS,
        "samples": 16,
        "shuffle": "weighted",
        "evaluate": {"samples": 4},
        "arguments": KEPT_WORKERS,
    },
}


def schedule(run):
    return {event["step"]: (event["rate"], pytest.approx(event["epoch"])) for event in run.events("step")}


@pytest.mark.old_stack
def test_a_kill_resumes_from_the_users_checkpoint(jobs):
    faults = [{"at": "forward", "step": 5, "do": "kill"}]
    run, roomy = jobs.pair("trainer_job", faults=faults, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.steps == [*roomy.steps[:5], *roomy.steps[4:]]
    assert schedule(run) == schedule(roomy)
    names = [sorted(path.name for path in (each.folder / "out" / "model").iterdir()) for each in (run, roomy)]
    assert names[0] == names[1]


@pytest.mark.old_stack
def test_rescues_in_the_middle_and_at_the_end_of_an_epoch(jobs):
    faults = [{"at": "forward", "step": step, "do": "hog"} for step in (3, 4)]
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=faults, room=150, arguments=THREE, **EPOCHS)
    run.assert_same_as(roomy, starts=3)
    assert schedule(run) == schedule(roomy)
    assert not list(run.folder.glob("out/*.safelaunch"))


@pytest.mark.variation
def test_a_timed_checkpoint_covers_a_failure_inside_the_optimizer(jobs):
    faults = [{"at": "optimizer", "step": 4, "do": "hog"}]
    sets = ("timed_min_interval=0s", "timed_share=100%")
    run, roomy = jobs.pair("trainer_job", *sets, faults=faults, room=150, arguments=THREE, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert "rescue" not in {saved.reason for saved in run.records(Saved)}
    assert 0 < run.records(Training)[-1].step <= 4


@pytest.mark.variation
def test_without_a_checkpoint_it_starts_from_step_0_and_passes_over_one_of_another_run(jobs):
    other = jobs.roomy("trainer_job", arguments=SAVING, **EPOCHS)
    folder = jobs.fresh()
    (folder / "out").mkdir(parents=True)
    (folder / "out" / "model").symlink_to(other.folder / "out" / "model")
    words = job_words("trainer_job", faults=[{"at": "forward", "step": 1, "do": "kill"}], arguments=THREE, **EPOCHS)
    run = run_command(folder, [*guarded_words(), *words], **jobs.variables)
    run.assert_same_as(other, starts=2, no_step_twice=False)
    assert "restarting from step 0" in run.said


@pytest.mark.variation
def test_a_torn_checkpoint_is_passed_over(jobs):
    faults = [{"at": "forward", "step": 5, "do": "tear"}]
    run, roomy = jobs.pair("trainer_job", faults=faults, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == 2


@pytest.mark.variation
@pytest.mark.old_stack
def test_a_failed_export_does_not_repeat_the_training(jobs):
    faults = [{"at": "export", "step": 0, "do": "hog"}]
    arguments = {**THREE, "eval_strategy": "epoch"}
    run, roomy = jobs.pair(
        "trainer_job", faults=faults, room=150, arguments=arguments, mixes=True, evaluate={"samples": 4}, **EPOCHS
    )
    run.assert_same_as(roomy, starts=2)
    for name in ("drawn", "is_training", "logged"):
        assert run.events("end")[0][name] == roomy.events("end")[0][name], name


@pytest.mark.variation
def test_a_shell_script_with_two_stages_and_a_pipe(jobs):
    first = {"out": "first", "steps": 3}
    second = {"arguments": THREE, **EPOCHS}
    faults = [{"at": "forward", "step": 4, "do": "hog"}]
    stages = [
        job_words("trainer_job", **first),
        job_words("trainer_job", "accelerate", room=150, faults=faults, **second),
    ]
    run = jobs.scripted("".join(f"{shlex.join(words)} 2>&1 | tee -a train.log\n" for words in stages), "redo=false")
    run.assert_same_as(jobs.roomy("trainer_job", **second), starts=2)
    assert (run.folder / "first" / "events-0.jsonl").read_text().count('"event": "step"') == 3


def test_a_leak_is_stopped_in_time(jobs):
    run, roomy = jobs.pair("trainer_job", leak=20, room=420, steps=30, layers=2, samples=120)
    run.assert_same_as(roomy)
    assert run.starts in (2, 3)
    assert run.records(Forecast)[0].shape == "leak"
    assert "out of" not in run.said


@pytest.mark.variation
def test_a_resume_between_two_switches_trains_the_same_layers(jobs):
    options = {"lisa": 3, "optimizer": "adam", "steps": 7, "room": 150}
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=[{"at": "forward", "step": 4, "do": "hog"}], **options)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
def test_the_numbers_that_a_callback_changes_are_restored(jobs):
    faults = [{"at": "forward", "step": step, "do": "hog"} for step in (2, 4)]
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=faults, room=150, anneals=True)
    run.assert_same_as(roomy, starts=3)


@pytest.mark.variation
@pytest.mark.parametrize("shape", DRAWING.values(), ids=DRAWING)
def test_the_dataset_and_an_epochs_hook_draw_what_they_would_have(jobs, shape):
    faults = [{"at": "forward", "step": 3, "do": "hog"}]
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=faults, room=150, layers=2, **shape)
    run.assert_same_as(roomy, starts=2)
    assert run.records(Training)[-1].step == 3


@pytest.mark.variation
def test_an_adapters_checkpoint_is_passed_over_if_more_than_the_adapter_is_trained(jobs):
    faults = [{"at": "forward", "step": 5, "do": "kill"}]
    run, roomy = jobs.pair("trainer_job", faults=faults, lora="and_norm", layers=2, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)


@pytest.mark.variation
def test_a_checkpoint_whose_weights_have_other_names_is_passed_over(jobs):
    faults = [{"at": "forward", "step": 5, "do": "kill"}]
    run, roomy = jobs.pair("trainer_job", faults=faults, renames=True, layers=2, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)


@pytest.mark.variation
def test_what_a_callback_does_after_the_users_save_is_restored(jobs):
    faults = [{"at": "forward", "step": 5, "do": "kill"}]
    run, roomy = jobs.pair("trainer_job", faults=faults, anneals=True, layers=2, arguments=SAVING, **EPOCHS)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)


@pytest.mark.variation
def test_a_finished_training_does_not_load_its_best_checkpoint_again(jobs):
    arguments = {**SAVING, "load_best_model_at_end": True}
    options = {"evaluate": {"samples": 4}, "layers": 2, "arguments": arguments, **EPOCHS}
    run, roomy = jobs.pair("trainer_job", faults=[{"at": "export", "step": 0, "do": "kill"}], **options)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
@pytest.mark.parametrize(
    ("habit", "stage", "fault"),
    [("holds_groups", None, "kill"), ("holds_groups", 0, "kill"), ("warms", None, "hog"), ("warms", 2, "hog")],
)
def test_what_holds_a_scheduler_or_the_optimizers_groups_still_steers_after_a_resume(jobs, habit, stage, fault):
    """Trainer itself cannot save a scheduler that holds another."""
    options = {habit: True, "layers": 2, "room": 150, "arguments": SAVING if fault == "kill" else THREE, **EPOCHS}
    options.update({} if stage is None else {"zero": {"stage": stage}, "launcher": "torchrun"})
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=[{"at": "forward", "step": 4, "do": fault}], **options)
    run.assert_same_as(roomy, starts=2)
    assert run.records(Training)[-1].step == 4


def losses(run):
    found = [(event["step"], name, event[name]) for event in run.events("log") for name in event if "loss" in name]
    return {(step, name): pytest.approx(value, rel=1e-4) for step, name, value in found}


@pytest.mark.parametrize(("place", "step"), [("forward", 4), pytest.param("export", 0, marks=pytest.mark.variation)])
def test_hooks_that_run_again_and_the_logged_losses_are_as_without_a_resume(jobs, place, step):
    options = {"rewinds": True, "room": 150, "arguments": {"logging_steps": 3}, "steps": 7}
    faults = [{"at": place, "step": step, "do": "hog" if step else "kill"}]
    run, roomy = jobs.pair("trainer_job", "redo=false", "timed_min_interval=0s", faults=faults, **options)
    run.assert_same_as(roomy, starts=2)
    assert losses(run) == losses(roomy)


@pytest.mark.variation
@pytest.mark.parametrize(("place", "resumed_at"), [("perturbed", 0), ("forward", 3)])
def test_weights_that_the_training_step_has_perturbed_are_not_saved(jobs, place, resumed_at):
    faults = [{"at": place, "step": 3, "do": "hog"}]
    run, roomy = jobs.pair("trainer_job", "redo=false", "timed_share=0%", twice="perturbed", faults=faults, room=150)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == resumed_at


@pytest.mark.variation
def test_a_stop_waits_for_the_end_of_the_jobs_own_training_step(jobs):
    options = {"twice": "perturbed", "faults": [{"at": "perturbed", "step": 3, "do": "preempt", "seconds": 2}]}
    command = shlex.join([*guarded_words(), *job_words("trainer_job", **options)])
    run = run_command(jobs.fresh(), ["sh", "-c", f"{command} & echo $! > job.pid; wait; {command}"], **jobs.variables)
    run.assert_same_as(jobs.roomy("trainer_job", **options), starts=2)


@pytest.mark.variation
def test_what_the_function_for_the_metrics_keeps_comes_back(jobs):
    options = {"rewinds": True, "evaluate": {"samples": 4}, "faults": [{"at": "forward", "step": 3, "do": "hog"}]}
    run, roomy = jobs.pair("trainer_job", "redo=false", room=150, **options)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
def test_the_buffers_come_back_beside_the_users_checkpoint_of_an_adapter(jobs):
    options = {"centres": True, "lora": True, "arguments": {"save_strategy": "steps", "save_steps": 2}}
    run, roomy = jobs.pair("trainer_job", faults=[{"at": "optimizer", "step": 2, "do": "kill"}], **options)
    assert (run.drift(roomy), run.records(Training)[-1].step, run.report["exact"]) == (0, 2, True), run.said


@pytest.mark.variation
def test_each_rank_has_its_own_buffers_after_a_resume_from_the_users_checkpoint(jobs):
    arguments = {"save_strategy": "steps", "save_steps": 2, "ddp_broadcast_buffers": False}
    options = {"centres": True, "arguments": arguments, "faults": [{"at": "optimizer", "step": 2, "do": "kill"}]}
    run, roomy = jobs.pair("trainer_job", "rescue=false", launcher="torchrun", ranks=2, **options)
    assert (run.drift(roomy), run.records(Training)[-1].step) == (0, 2), run.said


@pytest.mark.variation
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("swaps", [True, False])
def test_under_zero_an_evaluation_is_rescued_unless_it_has_other_weights(jobs, stage, swaps):
    faults = [{"at": "swapped", "step": 2, "do": "hog"}]
    options = {"launcher": "torchrun", "zero": {"stage": stage}, "evaluate": {"samples": 4}, "layers": 2, "steps": 4}
    run, roomy = jobs.pair("trainer_job", faults=faults, room=300, swaps=1 + swaps, **options)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == (0 if swaps else 2)


@pytest.mark.parametrize(
    ("fault", "strategy", "last_step"),
    [
        ({"at": "evaluated", "step": 4}, "steps", 8),
        pytest.param({"at": "evaluated", "step": 8}, "steps", 8, marks=pytest.mark.variation),
        pytest.param({"at": "evaluated", "step": 12}, "epoch", 12, marks=pytest.mark.variation),
        pytest.param({"at": "epoch_end", "step": 3}, "steps", 8, marks=pytest.mark.variation),
        pytest.param({"at": "forward", "step": 4, "skip": 1}, "steps", 8, marks=pytest.mark.variation),
    ],
    ids=["in an evaluation", "in the last one", "in the last one of an epoch", "as an epoch ends", "in a step"],
)
def test_what_callbacks_count_and_set_counts_once_and_comes_back(jobs, fault, strategy, last_step):
    arguments = {"num_train_epochs": 5, "include_num_input_tokens_seen": True, "metric_for_best_model": "loss"}
    arguments["eval_strategy"] = strategy
    options = {**EPOCHS, "steers": True, "evaluate": {"samples": 4}, "layers": 2, "arguments": arguments}
    run, roomy = jobs.pair("trainer_job", "redo=false", faults=[{**fault, "do": "hog"}], room=150, **options)
    run.assert_same_as(roomy, starts=2)
    assert (run.events("end")[0]["logged"], roomy.steps[-1]) == (roomy.events("end")[0]["logged"], last_step)


@pytest.mark.variation
def test_an_evaluation_that_runs_again_draws_between_the_same_two_batches(jobs):
    options = {**DRAWING["mixed"], "evaluate": {"samples": 4}, "layers": 2, "room": 150}
    run, roomy = jobs.pair("trainer_job", faults=[{"at": "evaluated", "step": 2, "do": "hog"}], **options)
    run.assert_same_as(roomy, starts=2)
    assert losses(run) == losses(roomy)
