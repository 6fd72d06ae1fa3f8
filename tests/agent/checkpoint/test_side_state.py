import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
from torch import nn

from safelaunch.agent.checkpoint import plain_values, side_state
from safelaunch.agent.runtime.traces import Variables


class Stopper:
    def __init__(self):
        self.waited = 0


@pytest.mark.parametrize(("free_seconds", "saved", "lacks"), [(60, 1, None), (-60, 2, "Stopper.waited")])
def test_a_hook_that_is_cut_short_is_saved_as_it_began_or_else_named(monkeypatch, free_seconds, saved, lacks):
    monkeypatch.setattr(side_state, "_FREE_SECONDS", free_seconds)
    model, stopper = nn.Linear(2, 2), Stopper()
    worker = SimpleNamespace(guard=lambda _: contextlib.nullcontext())
    strategy = SimpleNamespace(model=model, optimizers=[], sharded=False, worker=worker, own_hooks=list)
    state = side_state.SideState(strategy, partial(Variables, model), None, [stopper], [], [], list, [])
    stopper.waited = 1
    state.hold(set())
    stopper.waited = 2
    notes = state.notes((), set(), {}, is_in_step=False)
    assert (plain_values.unpack(notes["values"]), notes["lacks"]) == ({"Stopper.waited": saved}, lacks)
