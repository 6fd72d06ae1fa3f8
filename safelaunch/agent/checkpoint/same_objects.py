"""Loading a state puts new objects in the place of old ones, which a wrapper or the script may still hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer


@contextlib.contextmanager
def kept(optimizers: Iterable[Any], schedulers: Iterable[Any] = ()) -> Iterator[None]:
    """Around any code that loads their states. Afterwards the old objects are in place again, with the new values."""
    held = [(each, dict(getattr(each, "__dict__", {}))) for each in (*optimizers, *schedulers)]
    yield
    for each, before in held:
        (_keep_groups if "param_groups" in before else _keep_inner)(each, before)


def _keep_groups(optimizer: Any, before: dict[str, Any]) -> None:
    groups, state = before["param_groups"], before.get("state")
    if state is None or len(groups) != len(optimizer.param_groups):
        return
    for old, new in ((state, optimizer.state), *zip(groups, optimizer.param_groups)):
        if old is not new:
            old.clear()
            old.update(new)
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    loaded = {name: getattr(optimizer, name) for name in ("param_groups", "state")}
    for each in (optimizer, *inner):
        vars(each).update({name: before[name] for name in loaded if vars(each).get(name) is loaded[name]})


def _keep_inner(scheduler: Any, before: dict[str, Any]) -> None:
    """A copy of an inner scheduler, or of the optimizer, would steer nothing."""
    for name, own in before.items():
        loaded = vars(scheduler).get(name, own)
        if loaded is not own and (name == "optimizer" or isinstance(own, Optimizer)):
            vars(scheduler)[name] = own
        elif loaded is not own and hasattr(own, "optimizer") and type(loaded) is type(own):
            with kept((), [own]):
                vars(own).update(vars(loaded))
            vars(scheduler)[name] = own
