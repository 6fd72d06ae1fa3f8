"""The form of a pass: the features that may switch a part of its loss on or off. A new one calls for a check."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from safelaunch.agent.runtime import graph, tier
from safelaunch.agent.runtime.buffers import MOST_VALUES
from safelaunch.agent.runtime.places import SCALARS, Place, Trainable
from safelaunch.agent.runtime.traces import Variables
from safelaunch.core import interruptions

_DEPTH = 8  # of the graph behind the loss; a further term comes near its top
_UNEVEN = "several values"
_LAYERS = {"AddmmBackward0", "MmBackward0", "ConvolutionBackward0"}
_RESHAPING = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "CloneBackward0"}


class Changed(Exception):
    """A treated pass has shown another form than was assumed, and nothing has been trained on it yet."""


def of_inputs(inputs: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> set[Hashable]:
    found: set[Hashable] = set()
    for key, value in inputs.items():
        if type(value) is torch.Tensor:
            found.add((path, key))
        else:
            found |= of_inputs(value, (*path, key)) if isinstance(value, Mapping) else {(path, key, _size(value))}
    return found


class Switches:
    """These are the numbers and flags that a model's code can reach, and the tensors that hold only one value."""

    def __init__(self, variables: Variables) -> None:
        found = [each for each in variables.items() if type(each[2]) in SCALARS and not isinstance(each[0], Trainable)]
        direct = [each for each in found if type(each[0].holder) is dict]
        self._holders, self._keys = [each[0].holder for each in direct], [each[1] for each in direct]
        self._others = [each for each in found if type(each[0].holder) is not dict]
        self._all = [*direct, *self._others]
        self._then = self._before_batch = [each[2] for each in self._all]
        self._hooks = variables.hooks
        levels = ((place, key, value, _level(value)) for place, key, value in variables.items())
        self._even = [(*each, each[2]._version) for each in levels if each[3] not in (None, _UNEVEN)]

    def _now(self) -> list[Any]:
        found = list(map(dict.get, self._holders, self._keys))
        return found + [place.read().get(key) for place, key, _ in self._others] if self._others else found

    def moved(self) -> list[Hashable]:
        """Before a batch. Those that are of another size than when they were found."""
        self._before_batch = self._now()
        found: list[Hashable] = []
        for place, key, old, new in self._differences(self._then, self._before_batch):
            found += [(place.path(key), _size(new))] * (_size(new) != _size(old))
        for place, key, old, level, version in self._even:
            now = place.read().get(key)
            if (id(now) != id(old) or old._version != version) and _level(now) != level:
                found.append((place.path(key), _level(now)))
        return found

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


def of_graph(results: Iterable[Any], *, enters_layers: bool = True) -> set[Hashable]:
    """The last operations before these results, with the sizes of their constant factors."""
    ends = () if enters_layers else _LAYERS
    level: set[Any] = {each.grad_fn for each in results if type(each) is torch.Tensor and each.numel() == 1}
    features: set[Hashable] = set()
    for depth in range(_DEPTH):
        nodes, level = level, set()
        for node in nodes:
            if node is None:
                continue
            # A `reshape` or a `contiguous` copies a slice of several rows, and not that of one.
            while (name := node.name()) in _RESHAPING and (source := node.next_functions[0][0]):
                node = source
            factor = _size(graph.constant_factor(node)) if name == "MulBackward0" else None
            features.add((depth, name, _class_weights(node) if "NllLoss" in name else factor))
            if left_out := _ranked_out(node, name):
                features.add((depth, name, _size(left_out)))
            for source, _ in node.next_functions if depth + 1 < _DEPTH and name not in ends else ():
                level.add(source)
    return features or {(0, "no loss", None)}


def operations(features: Iterable[Any]) -> set[Hashable]:
    """Of a graph's features."""
    return {name for _, name, _ in features}


def _ranked_out(node: Any, name: str) -> float:
    """The share of values that a ranking leaves out. Hard mining and co-teaching begin with none."""
    if name == "SliceBackward0":
        is_ranking = any(each and each.name().startswith("Sort") for each in graph.following(node))
    elif name == "IndexBackward0":  # a mask is not, and shows in the weights of the terms
        shown = (getattr(each, "data", None) for each in graph.saved_by(node) if not getattr(each, "unpack_hook", None))
        is_ranking = any(each is not None and each.dtype == torch.int64 for each in shown)
    else:
        is_ranking = name in ("TopkBackward0", "IndexSelectBackward0")
    return graph.share_left_out(node) if is_ranking else 0


def _class_weights(node: Any) -> Hashable:
    """Where a hook holds them, it shows only that there are some."""
    try:
        saved = node._raw_saved_weight
        return bool(saved.unpack_hook) or _level(saved.data)
    except (RuntimeError, AttributeError) as error:  # freed already, or a release that does not show them
        interruptions.pass_on(error)
        return None


def _level(value: Any) -> Hashable:
    """Of a small tensor that is not trained, such as the weights of the classes."""
    if not (type(value) is torch.Tensor and tier.is_plain(value) and 0 < value.numel() <= MOST_VALUES):
        return None
    if value.requires_grad or value.is_inference() or value.is_nested or not value.is_floating_point():
        return None
    least, most = map(float, value.float().aminmax())
    return _size(least) if least == most else _UNEVEN


def _size(value: Any) -> Any:
    """A weight that warms up has a new size when it leaves nought, and each time that it has grown sixteenfold."""
    if type(value) in (int, float) and value:
        return value > 0, math.frexp(value)[1] // 4
    return value if type(value) in SCALARS and not (type(value) is str and len(value) > 16) else type(value)
