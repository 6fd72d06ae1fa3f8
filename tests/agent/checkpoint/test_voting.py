"""Ranks agree on the step to save through files alone. Here each is a thread, and its checkpoint a number."""

import threading
import time
from types import SimpleNamespace

import pytest

from safelaunch.agent.checkpoint import rescuer
from safelaunch.agent.checkpoint.manager import CheckpointManager
from safelaunch.agent.checkpoint.past import Draft
from safelaunch.agent.runtime import device
from safelaunch.agent.runtime.status import Capabilities, Status
from safelaunch.core import journal, receipts
from safelaunch.core.control import SAVE, STOP, Order
from safelaunch.core.records import Notice


class Rank:
    def __init__(self, worker, rank, step, *, sharded):
        self.worker, can = worker, Capabilities({})
        can.offer("rescue", "timed")
        self.status = Status(can, worker.folder.root.parent / "saves", rank, 2, step)
        layout = SimpleNamespace(sharded=sharded, memory=device.Host(), checkpoint_size=lambda: 1)
        self.manager = CheckpointManager(worker, self.status, "s.0000", self, layout)
        self.rescuer = rescuer.Rescuer(self.manager)

    def draft(self, *, interrupted):
        step = self.status.step
        return Draft(step, lambda path, shared: (path / str(self.status.rank)).write_text(str(step)), dict)

    def hear(self):
        self.manager.hear(self.worker.orders.read())
        self.rescuer.hear(self.worker.orders.read())

    def train(self, until):
        while self.status.step < until:
            self.rescuer.updating()
            self.rescuer.updated(self.status.step + 1)


@pytest.fixture
def ranks_at(worker_with):
    def make(*steps, sharded=True, **policy):
        return [Rank(worker_with(**policy), rank, step, sharded=sharded) for rank, step in enumerate(steps)]

    return make


def order(ranks, name, **details):
    ranks[0].worker.orders.post(name, Order(**details))
    for rank in ranks:
        rank.hear()


def saved(ranks):
    """What each rank wrote into the newest whole checkpoint, once all have answered."""
    deadline = time.monotonic() + 20
    while not all(rank.status.parked for rank in ranks):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return written(ranks[0])


def written(rank):
    whole = receipts.newest_whole(rank.worker.folder, "s")
    return whole and [int(path.read_text()) for path in sorted((rank.status.store / whole.path).iterdir())]


@pytest.mark.parametrize("steps", [(3, 5), (5, 3), (4, 4)])
def test_on_a_stop_the_rank_behind_catches_up_and_none_goes_further(ranks_at, steps):
    ranks = ranks_at(*steps)
    order(ranks, STOP)
    for rank in ranks:
        threading.Thread(target=rank.train, args=(99,), daemon=True).start()
    assert saved(ranks) == [max(steps)] * 2
    assert [rank.status.step for rank in ranks] == [max(steps)] * 2


def test_a_rank_inside_its_optimizer_promises_the_step_that_it_is_making(ranks_at):
    ranks = ranks_at(4, 4)
    ranks[0].rescuer.updating()
    order(ranks, STOP)
    ranks[0].rescuer.updated(5)
    ranks[1].train(5)
    assert saved(ranks) == [5, 5]


def test_a_failure_replaces_a_stop_that_cannot_be_reached(ranks_at):
    ranks = ranks_at(3, 4)
    order(ranks, STOP)
    order(ranks, SAVE, step=3)
    assert saved(ranks) is None  # one shard is of step 3, and the other has gone past it


@pytest.mark.parametrize(("sharded", "found"), [(True, None), (False, [4])])
def test_a_silent_rank_costs_the_checkpoint_only_if_it_holds_a_shard(ranks_at, monkeypatch, sharded, found):
    monkeypatch.setattr(rescuer, "_ANSWER_SECONDS", 0.1)
    living = ranks_at(4, sharded=sharded)
    order(living, SAVE)
    assert saved(living) == found
    told = [entry.record.text for entry in journal.select(journal.read(living[0].worker.folder.journal), Notice)]
    assert any("gone or frozen" in text for text in told) == sharded


def test_nothing_is_saved_before_the_first_step_of_a_resumed_loop(ranks_at):
    ranks = ranks_at(4, 4)
    for rank in ranks:
        rank.status.first_step = 4
    order(ranks, STOP)
    assert saved(ranks) is None


@pytest.mark.parametrize(("lateness", "is_whole"), [(0, True), (1, False)])
def test_rank_0_names_the_step_of_a_timed_checkpoint_and_a_rank_that_hears_late_leaves_it(ranks_at, lateness, is_whole):
    ranks = ranks_at(1, 1, timed_min_interval=0, timed_share=1.0)
    time.sleep(0.01)
    ranks[0].manager.between_steps()
    (named,) = ranks[1].worker.orders.read().values()
    assert named.step > 1
    for rank, step in zip(ranks, (named.step, named.step + lateness)):
        rank.status.step = step
        rank.hear()
        rank.manager.between_steps()
    assert written(ranks[0]) == ([named.step] * 2 if is_whole else None)
