"""Steps the optimizer one tensor at a time. On a GPU, torch's default makes temporaries for a whole group at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import anatomy


def obstacle(site: Site) -> str | None:
    if anatomy.steps_a_weight_twice(site.strategy.optimizers):
        return "the optimizer lists a weight twice"
    makes_them = site.strategy.memory.name == "cuda" and groups(site.strategy.optimizers)
    return None if makes_them else "the optimizer makes no temporaries for a whole group"


def take(site: Site) -> None:
    """Nothing lasts: the loop enters `updating` for each step."""


def groups(optimizers: list[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Those that may take the `foreach` path, each with its optimizer."""
    found = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    return [pair for pair in found if pair[1].get("foreach", False) is not False and not pair[1].get("fused")]


def temporaries(optimizers: list[Any], where: torch.device) -> int:
    """Bytes that a step takes on this card for as long as it runs."""

    def of_group(optimizer: Any, group: dict[str, Any]) -> int:
        decays_a_copy = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
        copies = (not isinstance(optimizer, torch.optim.SGD)) + decays_a_copy + bool(group.get("maximize"))
        stepped = [p for p in group["params"] if p.grad is not None and p.device == where]
        return copies * sum(map(anatomy.size, stepped))

    return max((of_group(*each) for each in groups(optimizers)), default=0) if where.type == "cuda" else 0


@contextlib.contextmanager
def updating(optimizers: list[Any]) -> Iterator[None]:
    """For one step, so that the job's own checkpoints keep its own setting."""
    chosen = [(group, group["foreach"]) for _, group in groups(optimizers)]
    for group, _ in chosen:
        group["foreach"] = False
    try:
        yield
    finally:
        for group, before in chosen:
            group["foreach"] = before
