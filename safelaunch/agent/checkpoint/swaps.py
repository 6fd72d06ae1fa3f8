"""The job's own code may put other weights into the model for a while, as for an EMA or an adversarial pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from safelaunch.agent.runtime import tier, traces

_FEW_VALUES = 4096


class Norms:
    """These are the norms of some weights at one moment. They show a write through `.data`, and need no host sync."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._weights = [each for each in parameters if tier.is_plain(each) and each.is_floating_point()]
        self._then = self._now()

    @torch.no_grad()
    def _now(self) -> list[torch.Tensor]:
        groups = defaultdict[Any, list[Any]](list)
        for weight in self._weights:
            groups[weight.device, weight.dtype].append(weight)
        wide = {kind: torch.promote_types(kind, torch.float32) for _, kind in groups}
        return [torch.stack(torch._foreach_norm(each, 2, dtype=wide[kind])) for (_, kind), each in groups.items()]

    def have_changed(self) -> bool:
        return repr([each.tolist() for each in self._now()]) != repr([each.tolist() for each in self._then])


class Glimpse:
    """A glimpse is a few values of one trained weight. It is cheap enough for each step, and needs no host sync."""

    def __init__(self, trained: Iterable[Any]) -> None:
        fit = [each for each in trained if tier.is_plain(each) and each.numel() > 1]
        self._weight = min(fit, key=torch.numel, default=torch.empty(0))
        self._then = self._now().clone()

    def _now(self) -> torch.Tensor:
        return self._weight.data if self._weight.numel() <= _FEW_VALUES else traces.sample(self._weight)

    def take(self) -> None:
        """In place: on a GPU that is stuck before this copy, the earlier values still stand."""
        now = self._now()
        self._then = self._then.copy_(now) if now.shape == self._then.shape else now.clone()

    def has_changed(self) -> bool:
        return repr(self._now().to("cpu", self._then.dtype).tolist()) != repr(self._then.tolist())
