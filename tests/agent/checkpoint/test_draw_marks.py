"""A rank that was killed takes another's generators only where the two had drawn alike."""

import random

import pytest
import torch

from safelaunch.agent.checkpoint import draw_marks
from safelaunch.agent.runtime import rng


@pytest.mark.parametrize(
    ("ahead", "steps_noted", "parted"),
    [(None, 3, set()), (None, 2, set()), ("torch", 3, {"torch"}), ("python", 2, {"python"})],
)
def test_the_generators_that_had_parted_are_lost(worker_with, monkeypatch, ahead, steps_noted, parted):
    def run(rank, steps):
        torch.manual_seed(0)
        random.seed(0)
        rng.note_origins()
        marks = draw_marks.DrawMarks(worker, rank)
        for step in range(steps):
            torch.rand(1 + (rank and step == 1 and ahead == "torch"))
            random.choices("ab", k=1 + (rank and step == 1 and ahead == "python"))
            marks.add(state := {**rng.capture(), "rank": rank})
        return state

    for name, empty in (("parted", set()), ("_origins", {}), ("_rank", [])):
        monkeypatch.setattr(rng, name, empty)
    worker = worker_with()
    others = run(1, 3)
    run(0, steps_noted)
    draw_marks.compare(worker, 0, others)
    rng.restore(others)
    assert set(rng.lost(others)) == parted
    assert torch.get_rng_state().equal(others["cpu"]) == (ahead != "torch")
    assert (random.getstate() == others["python"]) == (ahead != "python")
