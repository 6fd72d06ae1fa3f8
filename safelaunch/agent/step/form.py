"""The form of a pass: the features that may switch a part of its loss on or off. A new one calls for a check."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from safelaunch.agent.runtime import anatomy, graph
from safelaunch.agent.runtime.places import SCALARS, Place, Trainable
from safelaunch.agent.runtime.traces import Variables

_DEPTH = 8  # of the graph behind the loss; a further term comes near its top
_RESHAPING = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "CloneBackward0"}


class Changed(Exception):
    """A treated pass has shown another form than was assumed, and nothing has been trained on it yet."""


def of_inputs(inputs: Mapping[Any, Any], name: str = "") -> Iterator[Hashable]:
    for key, value in inputs.items():
        yield from of_inputs(value, f"{name}{key}.") if isinstance(value, Mapping) else [(f"{name}{key}", _size(value))]


class Switches:
    """These are the numbers and flags that a model's code can reach."""

    def __init__(self, variables: Variables) -> None:
        found = [each for each in variables.items() if type(each[2]) in SCALARS and not isinstance(each[0], Trainable)]
        direct = [each for each in found if type(each[0].holder) is dict]
        self._holders, self._keys = [each[0].holder for each in direct], [each[1] for each in direct]
        self._others = [each for each in found if type(each[0].holder) is not dict]
        self._all = [*direct, *self._others]
        self._then = self._before_batch = [each[2] for each in self._all]
        self._hooks = variables.hooks

    def _now(self) -> list[Any]:
        found = list(map(dict.get, self._holders, self._keys))
        return found + [place.read().get(key) for place, key, _ in self._others] if self._others else found

    def moved(self) -> list[Hashable]:
        """Before a batch. Those that are of another size than when they were found."""
        self._before_batch = self._now()
        others = self._differences(self._then, self._before_batch)
        return [(place.path(key), _size(new)) for place, key, old, new in others if _size(new) != _size(old)]

    def hooks(self) -> list[Hashable]:
        """The job's, as they are now. One that is registered anew for each batch counts as the same."""
        return [(id(module), getattr(hook, "__code__", type(hook))) for module, hook in self._hooks.of_the_script()]

    def set_by_batch(self) -> list[tuple[Place, Any, Any]]:
        """Those that the batch in hand has given another number, each with the one that it had."""
        others = self._differences(self._before_batch, self._now())
        return [(place, key, old) for place, key, old, new in others if type(new) in SCALARS and repr(new) != repr(old)]

    def _differences(self, then: list[Any], now: list[Any]) -> list[tuple[Place, Any, Any, Any]]:
        if all(map(operator.is_, then, now)):
            return []
        return [(place, key, old, new) for (place, key, _), old, new in zip(self._all, then, now) if old is not new]


class Buffers:
    """These are a model's buffers, which a forward may write to only now and then."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._buffers = [each for each in anatomy.lasting_buffers(model).values() if not each.is_inference()]
        self.note()

    def note(self) -> None:
        self._versions = [each._version for each in self._buffers]

    def have_changed(self) -> bool:
        return self._versions != [each._version for each in self._buffers]


def of_graph(results: Iterable[Any]) -> set[Hashable]:
    """The last operations before these results, with the sizes of their constant factors."""
    nodes: set[Any] = {each.grad_fn for each in results if type(each) is torch.Tensor and each.numel() == 1}
    features: set[Hashable] = set()
    for depth in range(_DEPTH):
        level, nodes = nodes - {None}, set()
        for node in level:
            name = node.name()
            features.add((depth, name, _factor(node) if name == "MulBackward0" else None))
            nodes.update(_past_reshaping(each) for each, _ in node.next_functions)
    return features or {(0, "no loss", None)}


def _past_reshaping(node: Any) -> Any:
    """A `reshape` or a `contiguous` copies a slice of several rows, and not that of one."""
    while node is not None and node.name() in _RESHAPING:
        node = node.next_functions[0][0]
    return node


def operations(features: Iterable[Any]) -> set[Hashable]:
    """Of a graph's features."""
    return {name for _, name, _ in features}


def _factor(node: Any) -> Hashable:
    """A Python number is saved as a tensor that no dispatch mode can be given."""
    for saved in graph.saved_by(node):
        with torch._C._DisableTorchDispatch():
            value = None if getattr(saved, "unpack_hook", None) else getattr(saved, "data", None)
            if value is not None and value.is_cpu and not value.ndim and value.dtype in (torch.float64, torch.int64):
                return _size(value.item())
    return None


def _size(value: Any) -> Any:
    """A weight that warms up has a new size when it leaves nought, and each time that it has grown sixteenfold."""
    if type(value) in (int, float) and value:
        return value > 0, math.frexp(value)[1] // 4
    return value if type(value) in SCALARS and not (type(value) is str and len(value) > 16) else type(value)
