"""What one value of a loss's term counts for in each part of a split batch, as backward itself shows it.

A mean over a mask or over the labels that are present is a plain mean for as long as none is missing. A check of such
batches says nothing about one in which some are, so the real parts are watched for that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from safelaunch.agent.runtime import graph, terms

_MOST_TERMS = 16
_MOST_LOGITS = 2**22  # their gradient is read once
_ONE_PART = 8  # may be so many times further off than a check allows for the whole batch
# What a value counts for is alike in all parts either with the part's weight, as in a mean over the samples, or
# without, as in a penalty. These are the powers of that weight by which it is divided.
_POWERS = frozenset({0, 1})
Tell = Callable[[Hashable, float], None]


def hooked(roots: Iterable[Any], tell: Tell, wanted: Mapping[Hashable, Any] | None = None) -> Iterator[Any]:
    """Gives the handles of hooks that will `tell` of each term."""
    nodes = sorted(graph.totals([getattr(root, "grad_fn", None) for root in roots]), key=graph.place_of)
    for place, node in enumerate(nodes if len(nodes) <= _MOST_TERMS else ()):
        key = place, len(nodes), node.name()
        if (wanted is None or key in wanted) and (reduction := terms.reduction_of(node)):
            count = graph.values_taken(node)
            if "NllLoss" not in key[2]:
                shared_by = count if reduction == terms.MEAN else 1
                yield node.register_prehook(functools.partial(_of_factor, tell, key, shared_by))
            elif 0 < count <= _MOST_LOGITS:  # only the node knows how many labels it has ignored
                yield node.register_hook(functools.partial(_of_labels, tell, key))


def _of_factor(tell: Tell, key: Hashable, shared_by: int, given: tuple[Any, ...]) -> None:
    if given[0] is not None:
        tell(key, abs(float(given[0])) / shared_by if shared_by else 0)


def _of_labels(tell: Tell, key: Hashable, made: tuple[Any, ...], _: Any) -> None:
    if made[0] is not None:
        with torch.no_grad():
            tell(key, float(torch.linalg.vector_norm(made[0], float("inf"))))


def _are_alike(parts: Sequence[tuple[float, float]], power: int, tolerance: float) -> bool:
    """Each part is its weight, and what one of its values counts for."""
    values = [value / weight**power for weight, value in parts]
    if not math.isfinite(sum(values)):  # a part that counts nothing divides by nought, which the whole does not
        return not any(map(math.isfinite, values))
    return max(values) - min(values) <= _ONE_PART * tolerance * max(values)


class TermWeights:
    """These are the terms whose values counted alike in the parts of all checks."""

    def __init__(self) -> None:
        self._powers: dict[Hashable, frozenset[int]] = {}  # under which they did
        self._watched: dict[Hashable, frozenset[int]] = {}
        self._tolerance = 0.0

    def learn(self, parts: Sequence[tuple[float, Sequence[Any]]], tolerance: float, *, is_uneven: bool) -> None:
        """From the parts of a check, each with its weight and with what its hooks have told.

        `is_uneven`: the rows had different weights, so a term that counts anything has been seen to follow them."""
        found: dict[Hashable, list[tuple[float, float]]] = {}
        parts = [(weight, told) for weight, told in parts if weight]
        for weight, told in parts:
            for key, value in told:
                found.setdefault(key, []).append((weight, weight * value))
        for key, each in found.items():
            is_open = len(each) == len(parts) > 1 and not (is_uneven and any(value for _, value in each))
            left = self._powers.get(key, _POWERS) if is_open else ()
            self._powers[key] = frozenset(power for power in left if _are_alike(each, power, tolerance))
        self._watched, self._tolerance = {key: each for key, each in self._powers.items() if each}, tolerance

    def of_batch(self, on_difference: Callable[[], None]) -> Callable[[Iterable[Any], float], None]:
        """Gives what to call before each part's backward, with its results and its weight."""
        seen: dict[Hashable, list[tuple[float, float]]] = {}

        def follow(roots: Iterable[Any], weight: float) -> None:
            watched = self._watched
            if not (watched and weight):
                return
            turns = {key: itertools.count() for key in watched}  # a script may go through the graph more than once

            def tell(key: Hashable, value: float) -> None:
                parts = seen.setdefault((key, next(turns[key])), [])
                parts.append((weight, value))
                if not any(_are_alike(parts, power, self._tolerance) for power in watched[key]):
                    on_difference()

            list(hooked(roots, tell, watched))

        return follow
