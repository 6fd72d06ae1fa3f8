"""Whether a script swaps or perturbs its weights where it was saved, seen as it gets there again."""

from __future__ import annotations

from typing import Any

from torch import nn

from safelaunch.agent.checkpoint import tensors
from safelaunch.agent.runtime import operators, tier, traces


class WeightWatch:
    """Writes through `.data` are not counted by torch, so the watch compares the weights themselves."""

    def __init__(self, model: nn.Module, optimizers: list[Any], frozen: list[Any], *, by_value: bool) -> None:
        self._model, self._by_value = model, by_value
        also, self._outside = set(frozen), tensors.outside(optimizers, model.parameters())
        self._names = {name for name, each in model.named_parameters() if each.requires_grad or each in also}
        self._then = self._now()

    def _now(self) -> list[Any]:
        named = self._model.named_parameters()
        weights = filter(tier.is_plain, [*(each for name, each in named if name in self._names), *self._outside])
        return list(map(traces.total if self._by_value else operators.storage_of, weights))

    def have_changed(self) -> bool:
        return self._now() != self._then
