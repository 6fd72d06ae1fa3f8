"""What one value of a loss's term counts for in each part of a split batch, as backward itself shows it.

A mean over a mask or over the labels that are present is a plain mean for as long as none is missing. A check of such
batches says nothing about one in which some are, so the real parts are watched for that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from safelaunch.agent.runtime import graph, terms, tier
from safelaunch.core.checking import FINE

_MOST_TERMS = 64
_MOST_LOGITS = 2**22  # their gradient is read once
_ONE_PART = 8  # may be so many times further off than a check allows for the whole batch
# What a value counts for is alike in all parts either with the part's weight, as in a mean over the samples, or
# without, as in a penalty. These are the powers of that weight by which it is divided.
_POWERS = frozenset({0, 1})


class Weights(NamedTuple):
    """These are the weights of one term's values in one part."""

    largest: float
    total: float | None = None  # for those that may have factors of their own, such as a mask


Tell = Callable[[Hashable, Weights], None]
Seen = Sequence[tuple[float, Weights]]  # each with the weight of its part, which they include


def hooked(roots: Iterable[Any], tell: Tell, wanted: Container[Hashable] | None = None) -> Iterator[Any]:
    """Gives the handles of hooks that will `tell` of each term."""
    tops = [node for root in roots if (node := getattr(root, "grad_fn", None)) and root.numel() == 1]
    for key, node in _named(graph.totals(tops), "total"):
        if (wanted is None or key in wanted) and (reduction := terms.reduction_of(node)):
            count = graph.values_taken(node) if reduction == terms.MEAN else 1
            if "NllLoss" not in node.name() or reduction != terms.MEAN:
                yield node.register_prehook(functools.partial(_of_factor, tell, key, count))
            elif 0 < count <= _MOST_LOGITS:  # only the node knows how many labels it has ignored
                yield node.register_hook(functools.partial(_of_labels, tell, key))
    summands = [node for node in graph.summands(tops) if node not in tops]
    groups = {key: [node] for key, node in _named(summands, "summand")}
    for node in summands:  # together too, since a loop over the samples may leave some out
        groups.setdefault(node.name(), []).append(node)
    for key, nodes in groups.items():
        if wanted is None or key in wanted:
            hook = functools.partial(_of_summands, tell, key, len(nodes), [])
            yield from (node.register_prehook(hook) for node in nodes)


def _named(found: Iterable[Any], kind: str) -> list[tuple[Hashable, Any]]:
    nodes = sorted(found, key=graph.place_of)
    return [((kind, place, len(nodes), node.name()), node) for place, node in enumerate(nodes[:_MOST_TERMS])]


def _of_factor(tell: Tell, key: Hashable, shared_by: int, given: tuple[Any, ...]) -> None:
    if given[0] is not None:
        tell(key, Weights(abs(float(given[0])) / shared_by if shared_by else 0))


def _of_labels(tell: Tell, key: Hashable, made: tuple[Any, ...], _: Any) -> None:
    if made[0] is not None:
        tell(key, Weights(_norm(made[0], math.inf)))


def _of_summands(tell: Tell, key: Hashable, count: int, found: list[tuple[float, float]], given: Any) -> None:
    found.append((_norm(_by_row(given[0]), math.inf), _norm(given[0], 1)))
    if len(found) == count:
        largest, totals = zip(*found)
        found.clear()
        tell(key, Weights(max(largest), sum(totals)))


def _is_readable(values: Any) -> bool:
    return tier.is_plain(values) and not values.is_nested and values.numel() > 0


def _by_row(values: Any) -> Any:
    """A row may share out its own weight as it likes. In a part of one row, that cannot be told from the batch's."""
    if not (_is_readable(values) and values.ndim > 1 and len(values) > 1):
        return values
    return torch.linalg.vector_norm(values.detach(), 1, tuple(range(1, values.ndim))) / values[0].numel()


def _norm(values: Any, order: float) -> float:
    return float(torch.linalg.vector_norm(values.detach(), order)) if _is_readable(values) else 0


def _are_alike(values: Sequence[float], tolerance: float) -> bool:
    if not math.isfinite(sum(values)):  # a part that counts nothing divides by nought, which the whole does not
        return not any(map(math.isfinite, values))
    return max(values) - min(values) <= tolerance * max(values)


def _count_alike(seen: Seen, power: int, tolerance: float) -> bool:
    return _are_alike([each.largest / weight**power for weight, each in seen], _ONE_PART * tolerance)


def _are_shares(seen: Seen) -> bool:
    """They add up to the same in each part, so that where one value counts for less, the others count for more."""
    totals = [each.total / weight for weight, each in seen if each.total is not None]
    return not totals or not math.isfinite(sum(totals)) or _are_alike(totals, FINE)


class TermWeights:
    """These are the terms whose values counted alike in the parts of all checks."""

    def __init__(self) -> None:
        self._powers: dict[Hashable, frozenset[int]] = {}  # under which they did
        self.watched: dict[Hashable, frozenset[int]] = {}
        self._tolerance = 0.0

    def learn(self, parts: Sequence[tuple[float, Sequence[Any]]], tolerance: float, *, is_uneven: bool) -> None:
        """From the parts of a check, each with its weight and with what its hooks have told.

        `is_uneven`: the rows had different weights, so a term that counts anything has been seen to follow them."""
        found = defaultdict[Hashable, list[tuple[float, Weights]]](list)
        parts = [(weight, told) for weight, told in parts if weight]
        for weight, told in parts:
            for key, (largest, total) in told:
                found[key].append((weight, Weights(weight * largest, total and weight * total)))
        for key, seen in found.items():
            is_open = len(seen) == len(parts) > 1 and not (is_uneven and any(each.largest for _, each in seen))
            left = self._powers.get(key, _POWERS) if is_open and _are_shares(seen) else ()
            self._powers[key] = frozenset(power for power in left if _count_alike(seen, power, tolerance))
        self.watched, self._tolerance = {key: each for key, each in self._powers.items() if each}, tolerance

    def of_batch(self, on_difference: Callable[[], None]) -> Callable[[Iterable[Any], float], None]:
        """Gives what to call before each part's backward, with its results and its weight."""
        found: defaultdict[Hashable, list[tuple[float, Weights]]] = defaultdict(list)
        watched = self.watched

        def follow(roots: Iterable[Any], weight: float) -> None:
            if not weight:
                return
            turns = {key: itertools.count() for key in watched}  # a script may go through the graph more than once

            def tell(key: Hashable, told: Weights) -> None:
                (seen := found[key, next(turns[key])]).append((weight, told))
                if _are_shares(seen) and not any(_count_alike(seen, each, self._tolerance) for each in watched[key]):
                    on_difference()

            list(hooked(roots, tell, watched))

        return follow
