"""The Python numbers that a model's calls leave in its variables, such as a part of the loss or a count of hits."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from safelaunch.agent.adapters.handwritten.made_up import MadeUp
from safelaunch.agent.adapters.handwritten.readings import Original, Readings, Recital
from safelaunch.agent.runtime.traces import Variables
from safelaunch.agent.step import outputs

_NUMBERS = (bool, int, float)
_SIZE, _EVALUATION, _FETCH = 0, 1, 2  # sites at which no code reads


def note(readings: Readings, attributes: dict[str, Any]) -> None:
    """After a call of the model. A training forward has been seen to change these."""
    for name, value in attributes.items():
        readings.note(zlib.crc32(name.encode()), _numbers_in(value))


def note_evaluation(readings: Readings) -> None:
    """As it begins. By that a resume can tell how far the script had come."""
    readings.note(_EVALUATION, [0])


def note_fetch(readings: Readings) -> None:
    """A further one before the next training forward. The script may validate without calling the model itself."""
    readings.note(_FETCH, [0])


def note_size(readings: Readings, output: Any) -> None:
    """Of an evaluation. The script can see it without reading a value, as in `len(boxes)`."""
    readings.note(_SIZE, [_size(output)])


def has_another_size(recital: Recital, output: Any) -> bool:
    return recital.is_own(_SIZE) and recital.take(_SIZE, 1) not in (None, [_size(output)])


def _size(output: Any) -> int:
    found = outputs.leaves(output)
    return len(found) + sum(each.numel() for each in found if isinstance(each, torch.Tensor))


class KeptNumbers:
    """A replay puts these into the model after each of its calls, for the script to read."""

    def __init__(self, variables: Variables, names: Collection[str]) -> None:
        found = ((place.path(key), place, key) for place, key, _ in variables.items() if place.is_attribute)
        self._places = {name: (place, key) for name, place, key in found if name in names}

    def give_back(self, recital: Recital) -> None:
        for name, (place, key) in self._places.items():
            now = place.read().get(key)
            if then := recital.take(zlib.crc32(name.encode()), len(_numbers_in(now))):
                place.put(key, _with_numbers(now, then))


class Listener(Readings):
    """It hears what a model reads in an evaluation that a replay runs with untrained weights."""

    def __init__(self, made_up: MadeUp, variables: Callable[[], Variables]) -> None:
        super().__init__()
        self._made_up, self._variables = made_up, variables
        self._before: Variables | None = None  # as the first made-up number was read

    def read(self, original: Original, tensor: torch.Tensor, site: int, *, is_scalar: bool) -> Any:
        if not self._before and self._made_up.mark_of(tensor):
            self._before = self._variables()
        return original(tensor)

    def kept_in(self, but: Collection[str]) -> str | None:
        """A variable that may hold such a number now."""
        found = self._before.differences() if self._before else ()
        names = (place.path(key) for place, key, _, now in found if not torch.is_tensor(now))
        return next((name for name in names if name not in but), None)


def _numbers_in(value: Any) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, _NUMBERS)]


def _with_numbers(like: Any, numbers: list[float]) -> Any:
    """A sum may have begun as a whole number."""
    left = iter(numbers)
    return tree_map_only(_NUMBERS, lambda old: new if (new := next(left)) % 1 else type(old)(new), like)
