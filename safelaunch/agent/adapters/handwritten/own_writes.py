"""Whether a script swaps or perturbs its weights where it was saved, seen as it gets there again."""

from __future__ import annotations

from typing import Any

from safelaunch.agent.checkpoint import tensors
from safelaunch.agent.runtime import operators, tier, traces
from safelaunch.agent.strategies.base import Strategy


class WeightWatch:
    """Writes through `.data` are not counted by torch, so the watch compares the weights themselves."""

    def __init__(self, strategy: Strategy, frozen: list[Any], *, by_value: bool) -> None:
        self._strategy, self._by_value, model = strategy, by_value, strategy.model
        also, self._outside = set(frozen), tensors.outside(strategy.optimizers, model.parameters())
        self._names = {name for name, each in model.named_parameters() if each.requires_grad or each in also}
        self._then = self._now()

    def _weights(self) -> list[Any]:
        if self._strategy.sharded:
            return self._strategy.weights()
        return [
            *(each for name, each in self._strategy.model.named_parameters() if name in self._names),
            *self._outside,
        ]

    def _now(self) -> list[Any]:
        weights = filter(tier.is_plain, self._weights())
        return list(map(traces.total if self._by_value else operators.storage_of, weights))

    def have_changed(self) -> bool:
        return self._now() != self._then
