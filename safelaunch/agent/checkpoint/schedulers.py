"""A scheduler's state may hold another scheduler, and with it the optimizer."""

from __future__ import annotations

import copy
from typing import Any

from safelaunch.agent.checkpoint import same_objects


def state_of(scheduler: Any) -> Any:
    return _apart(scheduler.state_dict(), (scheduler,))


def _apart(state: Any, outer: tuple[Any, ...]) -> Any:
    """The inner scheduler goes on, and a save may come later. It may also point back to one of the `outer` ones."""
    if type(state) is not dict:
        return state
    state = {name: value for name, value in state.items() if not any(value is each for each in outer)}
    for name, value in state.items():
        if hasattr(value, "optimizer"):
            state[name] = inner = copy.copy(value)
            inner.__dict__ = _apart({**vars(value), "optimizer": None}, (*outer, value))
    return state


def load(scheduler: Any, state: Any) -> None:
    with same_objects.kept((), [scheduler]):
        scheduler.load_state_dict(state)
