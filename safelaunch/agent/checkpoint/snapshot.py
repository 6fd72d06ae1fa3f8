"""The state of a script's own objects at the end of a step, for a rescue in the middle of the next."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from safelaunch.api import Stateful


class Snapshot:
    """A snapshot copies counters and containers. Larger tensors, such as an EMA's, are only watched for writes."""

    def __init__(self, objects: Iterable[Stateful]) -> None:
        self._watched: list[tuple[torch.Tensor, int]] = []
        self.states = [self._kept(each.state_dict()) for each in objects]

    def has_changed(self) -> bool:
        return any(tensor._version != version for tensor, version in self._watched)

    def _kept(self, state: Any) -> Any:
        if isinstance(state, torch.Tensor):
            if state.numel() == 1:
                return state.detach().clone()
            if not state.is_inference():
                self._watched.append((state, state._version))
            return state
        if isinstance(state, dict):
            kept = copy.copy(state)
            for key, value in state.items():  # a Counter's `update` would add
                kept[key] = self._kept(value)
            return kept
        # A list of numbers may hold one for each step, which is too many to go through.
        if type(state) in (list, tuple) and not all(isinstance(each, (int, float)) for each in state[-2:]):
            return type(state)(map(self._kept, state))
        return copy.copy(state) if isinstance(state, (list, set, deque)) else state
