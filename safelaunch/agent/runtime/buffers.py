"""Buffers such as BatchNorm's statistics change in forward, so a forward that is thrown away has to be taken back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy

MOST_VALUES = 2**16  # a larger buffer is a mask or a table, and too dear to copy for each batch


def large(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in anatomy.lasting_buffers(model).items() if each.numel() > MOST_VALUES}


@contextlib.contextmanager
def kept(model: nn.Module) -> Iterator[None]:
    """Forward works on copies."""
    originals = set(anatomy.lasting_buffers(model).values())
    places = [(m._buffers, name, b) for m in model.modules() for name, b in m._buffers.items() if b in originals]
    for owner, name, buffer in places:
        owner[name] = buffer.clone()
    try:
        yield
    finally:
        for owner, name, buffer in places:
            owner[name] = buffer


class BufferCopies:
    """These are the model's small buffers as they were when the last step ended, and when this batch began."""

    def __init__(self, model: nn.Module) -> None:
        lasting = set(anatomy.lasting_buffers(model).values())
        places = ((m._buffers, name, each) for m in model.modules() for name, each in m._buffers.items())
        small = [(*place, each) for *place, each in places if each in lasting and _is_small(each)]
        self._places, self._live = [(table, name) for table, name, _ in small], [each.data for *_, each in small]
        self._at_step = [buffer.clone() for buffer in self._live]
        self._at_batch = [buffer.clone() for buffer in self._live]

    @functools.cached_property
    def _addresses(self) -> set[int]:
        return {live.data_ptr() for live in self._live}

    def _now(self) -> list[torch.Tensor]:
        """The script may have put another tensor in a buffer's place."""
        found = (table.get(name) for table, name in self._places)
        return [each if _is_like(each, live) else live for each, live in zip(found, self._live)]

    def note_step(self) -> None:
        if self._live:
            with torch.no_grad():
                torch._foreach_copy_(self._at_step, self._now())

    def note_batch(self) -> None:
        if self._live:
            torch._foreach_copy_(self._at_batch, self._live)

    def have_changed_before_batch(self) -> bool:
        return not all(map(torch.equal, self._at_step, self._at_batch))

    def can_put_back(self, tensor: torch.Tensor) -> bool:
        return _is_small(tensor) and tensor.data_ptr() in self._addresses

    def as_at_step(self, tensor: torch.Tensor) -> torch.Tensor:
        """A buffer as the last step left it, and any other tensor as it is."""
        pairs = zip(self._now(), self._at_step) if _is_small(tensor) else ()
        same = (kept for now, kept in pairs if now.data_ptr() == tensor.data_ptr() and _is_like(tensor, now))
        return next(same, tensor)

    def back_to_step(self) -> None:
        for now, kept in zip(self._now(), self._at_step):
            now.data.copy_(kept)

    def back_to_batch(self) -> None:
        if self._live:
            torch._foreach_copy_(self._live, self._at_batch)

    @contextlib.contextmanager
    def as_at_batch(self) -> Iterator[None]:
        """Afterwards they are as they are now, with what the script has written since the forward."""
        now = [buffer.clone() for buffer in self._live]
        self.back_to_batch()
        try:
            yield
        finally:
            for buffer, value in zip(self._live, now):
                buffer.copy_(value)


def _is_small(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel() <= MOST_VALUES


def _is_like(tensor: Any, other: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.shape == other.shape and tensor.dtype == other.dtype
