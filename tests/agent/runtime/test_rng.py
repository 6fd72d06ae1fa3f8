import random

import numpy
import pytest
import torch

from safelaunch.agent.runtime import identity, rng


def begin(monkeypatch, rank, seed):
    monkeypatch.setattr(identity, "place", lambda: (rank, 2))
    monkeypatch.setattr(rng, "_origins", {})
    for seeder in (random.seed, numpy.random.seed, torch.manual_seed):
        seeder(seed)
    rng.note_origins()


def draw():
    return random.random(), numpy.random.rand(), float(torch.rand(()))


@pytest.mark.parametrize(("rank", "seed", "taken"), [(0, 1, True), (0, 2, True), (1, 1, True), (1, 2, False)])
def test_another_ranks_state_is_taken_only_where_the_seeds_were_alike(monkeypatch, rank, seed, taken):
    begin(monkeypatch, 0, 1)
    draw()
    saved, theirs = rng.capture(), draw()
    begin(monkeypatch, rank, seed)
    own = draw()
    begin(monkeypatch, rank, seed)
    rng.restore(saved)
    assert draw() == (theirs if taken else own)


def test_a_state_that_names_no_rank_is_taken_whole(monkeypatch):
    begin(monkeypatch, 0, 1)
    saved, theirs = {key: value for key, value in rng.capture().items() if key not in ("rank", "origins")}, draw()
    begin(monkeypatch, 1, 2)
    rng.restore(saved)
    assert draw() == theirs
