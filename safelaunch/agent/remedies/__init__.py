"""Each remedy, in a file with the name of its rung or setting in `core.rungs`. None of them names a framework.

The file may define three functions, which all take a `Site`. `obstacle` gives the reason why the remedy cannot be used.
`applied`, for a switch, is a context manager around a pass. `take`, for a setting, puts it in force in a running loop.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from torch import nn

from safelaunch.agent.runtime import anatomy, places
from safelaunch.agent.runtime.measure import ActivationMeter
from safelaunch.agent.runtime.patching import nothing
from safelaunch.agent.runtime.status import Status
from safelaunch.agent.runtime.traces import Variables, has_gradient
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.base import Strategy
from safelaunch.core.values import immutable


@immutable
class Site:
    """A site is all that a remedy may work on. The last three fields are those of one pass."""

    worker: Worker
    status: Status
    strategy: Strategy
    meter: ActivationMeter
    blocks: list[nn.Module]  # the model's repeated layers
    head: nn.Module | None  # the layer that makes the logits
    tokens: int = 0  # the most that are in memory at once
    evaluating: bool = False
    decline: Callable[[str], None] = nothing  # for a switch that finds that it had no effect, with the reason

    def variables(self, *others: Any) -> Variables:
        """Those that the model's code can reach."""
        return Variables(self.strategy.model, self.status.owner, *others, is_sharded=self.strategy.sharded)

    def trained(self) -> Callable[[Any], bool]:
        """A teacher that was never frozen is not. An optimizer may hold copies in the place of all weights."""
        stepped = set(map(id, anatomy.stepped(self.strategy.optimizers)))
        if self.strategy.lockstep or stepped.isdisjoint(map(id, self.strategy.parameters)):
            return has_gradient
        return lambda each: each.requires_grad and (id(each) in stepped or not each.is_leaf)

    def variables_of_a_pass(self, *others: Any) -> Variables:
        """Also the rates and their schedulers, which a step's own code may move on."""
        optimizers = self.strategy.optimizers  # a sharding library that has none here takes its steps inside the pass
        schedules = [*places.of_groups(optimizers), *self.status.schedulers()] if optimizers else []
        return self.variables(*others, *schedules)


@functools.cache
def find(name: str) -> Any:
    """The remedy's module. One that a strategy or an adapter applies has none."""
    return importlib.import_module(f"{__name__}.{name}") if importlib.util.find_spec(f"{__name__}.{name}") else None
