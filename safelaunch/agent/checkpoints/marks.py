"""A mark is a rank's small state as a step ended: counters, schedules and random generators."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from safelaunch.agent import identity
from safelaunch.agent.checkpoints import tensors


def write(mark: dict[str, Any], checkpoint: Path) -> None:
    tensors.write(mark, checkpoint / f"loop_{identity.place()[0]}.pt")


def read(checkpoint: Path) -> tuple[dict[str, Any], bool]:
    return own_or_any(checkpoint / f"loop_{identity.place()[0]}.pt", "loop_*.pt")


def are_all_there(checkpoint: Path) -> bool:
    return len(list(checkpoint.glob("loop_*.pt"))) == identity.place()[1]


def own_or_any(own: Path, pattern: str) -> tuple[Any, bool]:
    """What a file holds, and whether it is this rank's. A rank that was killed left none, and takes another's."""
    is_own = own.exists()
    return torch.load(own if is_own else min(own.parent.glob(pattern)), map_location="cpu", weights_only=False), is_own


def rates(optimizers: list[Any]) -> list[list[dict[str, Any]]]:
    """A scheduler may move them between the mark and the save."""
    return [[{**group, "params": None} for group in optimizer.param_groups] for optimizer in optimizers]


def restore_rates(optimizers: list[Any], marked: list[list[dict[str, Any]]]) -> None:
    for optimizer, groups in zip(optimizers, marked):
        for group, saved in zip(optimizer.param_groups, groups):
            group.update({**saved, "params": group["params"]})
