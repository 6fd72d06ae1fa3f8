"""Training code that is only right when it runs once and whole."""

import pytest

from safelaunch.core.records import Lossy, Remedies, Training
from tests import programs
from tests.harness import WITHOUT_SPILL

rare = pytest.mark.variation
CROWDED = {"steps": 6, "epochs": 3, "room": 26, "variables": {"MALLOC_MMAP_THRESHOLD_": "65536"}}
SMALL = {"rows": 4, "tokens": 12, "steps": 8, "epochs": 4, "room": 100}
ONLY_SPLIT = "ladder=[allocator,micro_batch]"


def hog(place="loss", step=5):
    return [{"at": place, "step": step, "do": "hog"}]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=rare) for seed in (1, 2, 3, 4, 6, 7, 26, 233))])
def test_a_program_composed_at_random(jobs, seed):
    sets, options = programs.compose(seed)
    run, roomy = jobs.pair("habits_job", *sets, variables=CROWDED["variables"], **options)
    run.assert_same_as(roomy, no_step_twice=False)


@pytest.mark.parametrize("habit", ["pad_token", pytest.param("late_padding", marks=rare)])
def test_a_split_is_weighted_as_the_loss_is(jobs, habit):
    run, roomy = jobs.pair("habits_job", ONLY_SPLIT, habits=[habit], **CROWDED)
    run.assert_same_as(roomy, starts=1)
    report = run.report
    assert (report["fidelity"], report["checks"] >= 3, report["largest_error"] < 1e-4) == ("verified", True, True)


@rare
def test_logits_that_are_read_after_the_optimizers_step_are_those_of_the_forward(jobs):
    run, roomy = jobs.pair("habits_job", ONLY_SPLIT, habits=["late_logits"], **CROWDED)
    run.assert_same_as(roomy, starts=1)
    assert "micro_batch" in run.rungs


@rare
def test_what_the_model_reads_as_it_makes_those_logits_is_not_missed_in_a_replay(jobs):
    options = {**CROWDED, "faults": hog("after", 4)}
    run, roomy = jobs.pair("habits_job", ONLY_SPLIT, habits=["late_logits", "checked_input"], **options)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert "micro_batch" in run.rungs and run.records(Training)[-1].step > 3, run.said


@rare
@pytest.mark.parametrize("habit", ["attribute", "global_list", "carried_state", "data_write", "clipping_hook"])
def test_a_split_that_trains_something_else_is_the_last_resort_and_says_so(jobs, habit):
    run = jobs.guarded("habits_job", ONLY_SPLIT, habits=[habit], **CROWDED)
    assert (run.status, run.report["fidelity"], run.records(Lossy)[0].rung) == (0, "changed", "micro_batch"), run.said


@rare
@pytest.mark.parametrize("habit", ["attribute", "global_counter", "collecting_hook", "two_global_tasks", "late_global"])
def test_another_remedy_takes_its_place(jobs, habit):
    run, roomy = jobs.pair("habits_job", WITHOUT_SPILL, habits=[habit], **CROWDED)
    run.assert_same_as(roomy, no_step_twice=False)


@rare
@pytest.mark.parametrize("habit", ["passing_hook", "memory_bank"])
def test_a_recomputation_does_not_see_what_the_script_has_changed_since_the_forward(jobs, habit):
    run, roomy = jobs.pair("habits_job", "ladder=[allocator,checkpointing]", habits=[habit], **CROWDED)
    run.assert_same_as(roomy)


@rare
def test_a_split_runs_again_on_the_batch_that_it_was_given(jobs):
    run, roomy = jobs.pair("habits_job", ONLY_SPLIT, habits=["next_view"], **CROWDED)
    run.assert_same_as(roomy)
    assert "micro_batch" in run.rungs


@rare
def test_a_forward_that_writes_to_its_batch_is_split_only_as_the_last_resort(jobs):
    run = jobs.guarded("habits_job", ONLY_SPLIT, habits=["batch_write"], **CROWDED)
    assert (run.status, run.report["fidelity"], "writes to its batch" in run.said) == (0, "changed", True), run.said


@rare
def test_a_write_through_data_before_backward_rules_out_a_second_run_of_the_forward(jobs):
    run, roomy = jobs.pair("habits_job", habits=["data_bank"], **{**CROWDED, "steps": 12})
    run.assert_same_as(roomy, starts=1)
    forced = jobs.guarded("habits_job", WITHOUT_SPILL, habits=["data_bank", "two_tasks"], **CROWDED)
    assert (forced.status, forced.report["fidelity"]) == (0, "unverified"), forced.said


@rare
def test_a_timed_checkpoint_does_not_count_the_scripts_write_to_a_buffer_twice(jobs):
    sets, faults = ("timed_min_interval=0s", "timed_share=100%"), [{"at": "loss", "step": 5, "do": "kill"}]
    run, roomy = jobs.pair("habits_job", *sets, habits=["buffer_average"], faults=faults, **SMALL)
    assert (run.drift(roomy), run.records(Training)[-1].step > 0) == (0, True), run.said


@rare
def test_a_forward_that_takes_from_an_iterator_only_spills(jobs):
    run, roomy = jobs.pair("habits_job", habits=["second_stream"], **CROWDED)
    run.assert_same_as(roomy, starts=1)
    assert "the iterator `stream`" in run.records(Training)[0].cannot["micro_batch"]


@pytest.mark.parametrize(
    ("habits", "faults"),
    [
        (["average", "best_weights", "counter", "decay", "pickled", "plateau", "rate_from_loss"], hog()),
        pytest.param(["teacher", "carried_state", "early_stop", "reassigned_buffer"], hog(), marks=rare),
        pytest.param(["average", "decay"], hog("eval", 2), marks=rare),
        pytest.param(["held_average", "own_order"], hog(), marks=rare),
        pytest.param(["listed_losses"], hog(), marks=rare),
        pytest.param(["head_only", "zeroed"], hog(), marks=rare),
        pytest.param(["presaved"], hog(), marks=rare),
        pytest.param(["metric"], hog(), marks=rare),
        pytest.param(["twin"], hog(), marks=rare),
        pytest.param(["assigned_twin"], hog(), marks=rare),
        pytest.param(["best_weights", "reassigned_buffer"], hog(), marks=rare),
        (["buffer_average", "counts_by_shape", "idle_layer", "zeroed"], hog()),
    ],
)
def test_a_replay_loses_no_step(jobs, habits, faults):
    run, roomy = jobs.pair("habits_job", habits=habits, faults=faults, **SMALL)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert (run.drift(roomy), run.report["fidelity"], run.records(Training)[-1].step > 4) == (0, "identical", True)
    assert {(e["step"], e["loss"]) for e in run.events("step")} == {
        (e["step"], e["loss"]) for e in roomy.events("step")
    }


@rare
@pytest.mark.parametrize("habit", ["decay", "assigned_twin"])
def test_a_write_to_the_weights_that_first_came_in_the_saved_step_counts_once(jobs, habit):
    faults = [{"at": "after", "step": 1, "do": "kill"}]
    sets = "timed_min_interval=0s", "timed_share=100%"
    run, roomy = jobs.pair("habits_job", *sets, habits=[habit], faults=faults, **SMALL)
    assert (run.drift(roomy), run.records(Training)[-1].step) == (0, 1), run.said


@pytest.mark.parametrize(
    ("habit", "faults", "why"),
    [
        pytest.param("baseline", hog(), "carries a result of the model from step to step", marks=rare),
        pytest.param("late_attribute", hog(), "the training has changed the model's `late`", marks=rare),
        pytest.param("late_dict", hog(), "the training has changed the model's `figures.shift`", marks=rare),
        pytest.param("gradient_totals", hog(), "the training has changed the model's `totals`", marks=rare),
        pytest.param("soft_targets", hog(), "uses a result of a step that was skipped", marks=rare),
        pytest.param("kept_gradients", hog(), "carries a result of the model from step to step", marks=rare),
        pytest.param("head_only clipped", hog(), "carries a result of the model from step to step", marks=rare),
        pytest.param("data_assignment", hog(), "each forward changes `trailing`", marks=rare),
        pytest.param("swapped_for_validation", hog("eval", 1), "the script changes the weights itself", marks=rare),
        pytest.param("assigned_for_validation", hog("eval", 1), "the script changes the weights itself", marks=rare),
        pytest.param("perturbed", hog(), "the script changes the weights itself", marks=rare),
        pytest.param("own_order dropout", hog(), "random numbers that depend on those of the model", marks=rare),
        pytest.param("compared", hog(), "compares the model's results", marks=rare),
        pytest.param("number_output", hog(), "the model returns numbers", marks=rare),
        pytest.param("kept_scores", hog(), "an evaluation keeps numbers in `scores`", marks=rare),
        pytest.param("caught_features", hog(), "reads more of the model's results", marks=rare),
        pytest.param("found_items", hog(), "the size of an evaluation's result depends", marks=rare),
        pytest.param("queue", hog(), "each forward changes `queue`", marks=rare),
        pytest.param("decay", hog("after"), "the script changes the weights itself", marks=rare),
        pytest.param("global_counter", hog(), "`calls`, which cannot be saved", marks=rare),
    ],
)
def test_one_that_cannot_vouch_for_itself_starts_from_step_0(jobs, habit, faults, why):
    run, roomy = jobs.pair("habits_job", habits=habit.split(), faults=faults, **SMALL)
    run.assert_same_as(roomy, no_step_twice=False)
    assert why in run.said and run.records(Training)[-1].step == 0, run.said


@rare
def test_the_numbers_that_a_model_keeps_come_back_in_each_replay(jobs):
    run, roomy = jobs.pair("habits_job", habits=["kept_number"], faults=[*hog("eval", 1), *hog(step=7)], **SMALL)
    run.assert_same_as(roomy, starts=3, no_step_twice=False)
    assert (run.drift(roomy), run.records(Training)[-1].step) == (0, 7), run.said


@rare
def test_a_script_that_resumes_by_itself_is_left_to_that(jobs):
    run, roomy = jobs.pair("habits_job", habits=["own_resume"], faults=hog(), **SMALL)
    assert (run.starts, run.report["fidelity"], run.drift(roomy)) == (2, "unverified", 0), run.said


@rare
def test_persistent_workers_go_and_the_shuffles_stay(jobs):
    run = jobs.planned("habits_job", Remedies({"loader_workers": 0}), workers=2, **{**SMALL, "room": None})
    assert run.rungs == {"loader_workers"}
    assert run.drift(jobs.roomy("habits_job", workers=2, **SMALL)) == 0


@rare
def test_a_script_that_skips_a_batch_after_a_memory_error_is_not_called_exact(jobs):
    run = jobs.guarded("skipping_job", long_rows=3000, room=100)
    assert (run.status, run.starts, run.report["fidelity"]) == (0, 1, "unverified"), run.said


@rare
def test_a_replay_follows_a_result_that_is_used_as_an_index(jobs):
    run, roomy = jobs.pair("habits_job", habits=["indexed"], faults=hog(), **SMALL)
    run.assert_same_as(roomy, no_step_twice=False)


@rare
@pytest.mark.parametrize(("place", "skip"), [("forward", 1), ("backward", 0), ("loss", 1)])
def test_a_total_that_the_failed_step_had_added_to_counts_that_step_once(jobs, place, skip):
    faults = [{"at": place, "step": 5, "do": "hog", "skip": skip}]
    run, roomy = jobs.pair("habits_job", "redo=false", habits=["totals", "accumulation"], faults=faults, **SMALL)
    run.assert_same_as(roomy, no_step_twice=False)
    assert run.records(Training)[-1].step == (0 if place == "loss" else 5), run.said
