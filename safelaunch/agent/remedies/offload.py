"""Keeps what forward saves for backward in the tier below."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from safelaunch.agent.remedies import Site
from safelaunch.agent.remedies.spill.saved import SavedTensors


@contextlib.contextmanager
def applied(site: Site) -> Iterator[None]:
    """A tensor moves only when nothing else holds it any more, since until then it may still be written to."""
    saved = SavedTensors(site.worker, lambda allocate: allocate(), may_pin=False)

    def move() -> None:
        for memory in site.strategy.memories:
            saved.move(memory, math.inf)

    def pack(tensor: torch.Tensor) -> Any:
        if isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter):
            return tensor
        move()
        return saved.pack(tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(pack, saved.unpack):
        yield
    move()
