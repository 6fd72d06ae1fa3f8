"""A rank's small state as a step ended: counters, schedules and random generators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.checkpoint import tensors
from safelaunch.agent.runtime import identity
from safelaunch.core.values import immutable


@immutable
class LoopState:
    """The loop state is all that a rank needs to go on from a step, but for the weights and the optimizer's state."""

    counters: dict[str, Any] = field(default_factory=dict)  # the framework's own; empty before the first step
    random: Any = None
    epoch: dict[str, Any] = field(default_factory=dict)  # how it began, with a digest under "first_batch"
    groups: list[list[dict[str, Any]]] = field(default_factory=list)  # a scheduler may move them before the save
    is_own: bool = True  # a rank that was killed left none, and takes another's

    def write(self, checkpoint: Path) -> None:
        self.draft(checkpoint)()

    def draft(self, checkpoint: Path) -> Callable[[], object]:
        groups = [[{**group, "params": None} for group in each] for each in self.groups]
        flat = {**self.counters, "random": self.random, "epoch": self.epoch, "groups": groups}
        return tensors.draft(flat, checkpoint / f"loop_{identity.place()[0]}.pt")

    @classmethod
    def read(cls, checkpoint: Path) -> LoopState:
        flat, is_own = own_or_any(checkpoint / f"loop_{identity.place()[0]}.pt", "loop_*.pt")
        epoch = {**flat.pop("epoch", {}), **({} if is_own else {"first_batch": None})}
        return cls(flat, flat.pop("random"), epoch, flat.pop("groups"), is_own)

    def restore_groups(self, optimizers: list[Any]) -> None:
        for optimizer, groups in zip(optimizers, self.groups):
            for group, saved in zip(optimizer.param_groups, groups):
                group.update({**saved, "params": group["params"]})


def first_of(random: Any) -> dict[str, Any]:
    """Lightning's random state has one for each loader."""
    return random[0] if isinstance(random, list) else random


def are_all_there(checkpoint: Path) -> bool:
    return len(list(checkpoint.glob("loop_*.pt"))) == identity.place()[1]


def own_or_any(own: Path, pattern: str) -> tuple[Any, bool]:
    """What this rank's file holds or else another's, and whether it is this rank's."""
    is_own = own.exists()
    return torch.load(own if is_own else min(own.parent.glob(pattern)), map_location="cpu", weights_only=False), is_own
