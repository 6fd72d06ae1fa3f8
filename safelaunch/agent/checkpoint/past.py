"""A checkpoint whose small values are taken now, and whose tensors are read when it is written."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from safelaunch.agent.runtime import anatomy
from safelaunch.api import Stateful
from safelaunch.core.values import immutable

T = TypeVar("T")
Save = Callable[[Path, bool], None]
"""Writes this rank's part into a folder and, if told so, what all ranks hold alike.

It may run on a side thread while the other ranks are stuck, so it holds no collective and takes no memory on a GPU."""


@immutable
class Draft:
    """A draft is one finished step, ready to be written."""

    step: int
    save: Save
    notes: Callable[[], dict[str, Any]]  # what a resume needs beyond the files


class Past(Generic[T]):
    """A past keeps nested values as they are now, for a time when the host has gone on and the device has not."""

    def __init__(self, value: T, *, keep_alive: bool = False) -> None:
        """`keep_alive` is for a `state_dict`, whose tensors are views that nothing else holds."""
        self._kept, self._alive = mapped(value, _kept), value if keep_alive else None

    def value(self) -> T:
        return mapped(self._kept, lambda leaf: leaf.tensor() if isinstance(leaf, _Place) else leaf)


class OptimizerPast:
    """This keeps an optimizer as it is now. Its own `state_dict` is not called: that may copy or gather the state."""

    def __init__(self, optimizer: Any) -> None:
        self._kind, self._attributes = type(optimizer), dict(vars(optimizer))
        self._state = Past(optimizer.state)
        self._groups = [(Past({**group, "params": None}), list(group["params"])) for group in optimizer.param_groups]

    def optimizer(self) -> Any:
        twin: Any = object.__new__(self._kind)
        groups = [{**group.value(), "params": parameters} for group, parameters in self._groups]
        vars(twin).update(self._attributes, state=self._state.value(), param_groups=groups)
        return twin


class Snapshot:
    """A snapshot copies the counters of a script's own objects. Larger tensors, such as an EMA's, it only watches."""

    def __init__(self, objects: Iterable[Stateful]) -> None:
        self._watched: list[tuple[torch.Tensor, int]] = []
        self.states = [mapped(each.state_dict(), self._kept) for each in objects]

    def has_changed(self) -> bool:
        return any(tensor._version != version for tensor, version in self._watched)

    def _kept(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return copy.copy(leaf) if isinstance(leaf, (list, set, deque)) else leaf
        if leaf.numel() > 1 and not leaf.is_inference():
            self._watched.append((leaf, leaf._version))
        return leaf.detach().clone() if leaf.numel() == 1 else leaf


class _Place:
    """A tensor that is neither copied nor kept alive. A write that is queued on a GPU has not happened yet."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._seen = weakref.ref(tensor), _identity(tensor)

    def tensor(self) -> torch.Tensor:
        tensor = self._tensor()
        if tensor is None or _identity(tensor) != self._seen:
            raise RuntimeError("the next step has already replaced a tensor of the last one that the GPU finished")
        return tensor


def _identity(tensor: torch.Tensor) -> tuple[int, int]:
    held = anatomy.local(tensor)
    return held.data_ptr(), held._version if held.is_cpu and not held.is_inference() else 0


def _kept(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().clone() if leaf.is_cpu and leaf.ndim == 0 else _Place(leaf)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, item in value.items():
            made[key] = mapped(item, change)
        return made
    if type(value) not in (list, tuple):
        return change(value)
    if all(isinstance(each, (int, float)) for each in value[-2:]):  # a number for each step is too many to go through
        return copy.copy(value)
    return type(value)(mapped(item, change) for item in value)
