"""Training code that is only right when it runs once and whole."""

import pytest

from safelaunch.core.records import Checked, Remedies, Treated

rare = pytest.mark.variation
CROWDED = {"steps": 9, "room": 50}
SMALL = {"rows": 4, "tokens": 8, "steps": 12, "epochs": 6, "room": 100}
HOG = [{"at": "loss", "step": 9, "do": "hog"}]


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        pytest.param("attribute", "`layers.0.penalty` changes", marks=rare),
        ("padding", "away from that of the whole batch"),
        pytest.param("late_term", "away from that of the whole batch", marks=rare),
        pytest.param("global_list", "more of the model than the outputs", marks=rare),
        pytest.param("carried_state", "`carried` changes", marks=rare),
        pytest.param("two_tasks", "`layers.0.scale` changes", marks=rare),
        pytest.param("clipping_hook", "a hook listens on `head`", marks=rare),
    ],
)
def test_a_remedy_that_would_train_something_else_does_not_replace_spill(jobs, habit, why):
    run, roomy = jobs.pair("habits_job", habit=habit, **CROWDED)
    run.assert_same_as(roomy, starts=1)
    assert why in run.said, run.said


@rare
def test_a_split_under_dropout_passes_its_checks_at_growing_intervals(jobs):
    run = jobs.guarded("habits_job", habit="dropout", **{**CROWDED, "steps": 12})
    checks, start = run.records(Checked), run.records(Treated)[0].step
    assert (run.status, run.starts, all(check.passed for check in checks)) == (0, 1, True), run.said
    assert [check.step - start + 1 for check in checks][:3] == [1, 2, 4]


@pytest.mark.parametrize(
    "habit", ["own_resume", pytest.param("decay", marks=rare), pytest.param("early_stop", marks=rare)]
)
def test_a_replay_ends_with_the_same_weights(jobs, habit):
    run, roomy = jobs.pair("habits_job", "resume_loops=true", habit=habit, faults=HOG, **SMALL)
    run.assert_same_as(roomy, no_step_twice=False)
    assert run.starts == 2 + (habit == "early_stop"), run.said


@rare
def test_persistent_workers_go_and_the_shuffles_stay(jobs):
    run = jobs.planned("habits_job", Remedies({"loader_workers": 0}), workers=2, **{**SMALL, "room": None})
    assert run.rungs == {"loader_workers"}
    assert run.drift(jobs.roomy("habits_job", workers=2, **SMALL)) == 0
