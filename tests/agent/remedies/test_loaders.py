"""A loader that has lost its workers says so if that gives other samples."""

import numpy
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from safelaunch.agent.remedies import loaders
from safelaunch.core.records import Lossy, Remedies, Unverified
from tests.agent.step.bench import records


class Samples(torch.utils.data.Dataset):
    def __init__(self, habit):
        self.habit, self.rows, self.cache, self.epoch = habit, torch.ones(8, 4), {}, 0
        self.draws = numpy.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.cache.setdefault(index, self.rows[index]) if self.habit == "caches" else self.rows[index]
        if self.habit == "scales_in_place":
            row /= 255
        noise = {"own_generator": self.draws.random, "draws": numpy.random.rand}.get(self.habit, int)()
        return row + noise + self.epoch


@pytest.mark.parametrize(
    ("habit", "said"),
    [("caches", None), ("draws", Lossy), ("own_generator", Lossy), ("scales_in_place", Lossy), ("epochs", Unverified)],
)
def test_a_dataset_with_a_state_is_noticed(worker_with, monkeypatch, habit, said):
    for owner, name in ((DataLoader, "__iter__"), (_MapDatasetFetcher, "fetch")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    worker = worker_with()
    worker.remedies = Remedies({"loader_workers": 0})
    loaders.apply(worker)
    loader = DataLoader(data := Samples(habit), 2, num_workers=1, persistent_workers=habit == "epochs")
    for epoch in range(2):
        data.epoch = epoch * (habit == "epochs")
        assert len(list(loader)) == 4
    assert [kind for kind in (Lossy, Unverified) if records(worker, kind)] == [said] * bool(said)
