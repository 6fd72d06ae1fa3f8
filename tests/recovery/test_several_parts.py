"""A hand-written loop with several parts ends as it would have, from its checkpoint or else from step 0."""

import pytest

from safelaunch.core.records import Training

# The habits, where and at which step the fault comes, and the step of its last training that the job goes on from.
# An epoch has three steps.
CASES = [
    ("folds head two_optimizers", "start", 22, 4),
    ("folds average_in_a_hook head norm", "start", 22, 4),
    ("folds total", "start", 22, 4),
    ("folds shrunk", "start", 22, 4),
    ("head frozen_later", "start", 4, 0),
    ("head norm validated", "validated", 6, 0),
    ("head norm validated", "validated", 3, 0),
    ("centre", "backward", 1, 0),
    ("head uncleared", "start", 1, 0),
    ("head", "start", 1, 1),
    ("two_optimizers", "loss", 4, 4),
    ("two_optimizers", "between", 4, 0),
    ("turns", "start", 4, 0),
    ("head norm", "start", 4, 4),
    ("head norm", "backward", 4, 4),
    ("head norm", "loss", 4, 0),
    ("inner_scheduler", "start", 5, 5),
    ("held_groups", "start", 4, 4),
    ("average_in_a_hook", "start", 4, 4),
    ("momentum", "start", 3, 0),
    ("momentum", "start", 4, 4),
    ("endless", "start", 4, 0),
    ("thread", "start", 4, 0),
    ("pool", "start", 4, 0),
    ("by_the_graph", "start", 1, 0),
    ("open_file", "start", 4, 0),
    ("late_import", "start", 7, 7),
    ("link", "start", 7, 7),
    ("skips", "start", 4, 4),
]


def files(run):
    return {path.name: path.read_bytes() for path in run.folder.glob("out/*.kept")}


@pytest.mark.parametrize(
    ("habits", "place", "step", "goes_on_from"),
    [CASES[0], *(pytest.param(*each, marks=pytest.mark.variation) for each in CASES[1:])],
)
def test_a_relaunch_trains_the_same(jobs, habits, place, step, goes_on_from):
    faults = [{"at": place, "step": step, "do": "hog"}]
    run, roomy = jobs.pair(
        "parts_job", "redo=false", "ladder=[allocator]", habits=habits.split(), faults=faults, room=100
    )
    assert (run.status, run.starts > 1, run.report["fidelity"]) == (0, True, "identical"), run.output[-4000:]
    assert run.records(Training)[-1].step == goes_on_from, run.said
    here, there = run.weights("final"), roomy.weights("final")
    assert [name for name in there if not there[name].equal(here[name])] == []
    assert files(run) == files(roomy) or habits == "link"  # a pickle names the addresses of its tensors
    scores = [{event["step"]: event["value"] for event in each.events("score")} for each in (run, roomy)]
    assert scores[0] == scores[1]
