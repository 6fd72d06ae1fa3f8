"""The terms of a loss, each by itself.

One that is small, or is nought without dropout, hardly shows in a check's gradient. A split may still count it once
for each part, or divide it by their number.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from safelaunch.agent.runtime import graph

_MOST_TERMS = 64  # a penalty may have one for each weight
_OFF = 0.25  # with two parts, a term that is counted wrongly is off by a half or more
MEAN, _SUM = 1, 2  # as torch numbers its reductions


@dataclass
class Term:
    """A term is one number that is made of many, and then goes into the loss."""

    name: str  # of its operation
    among: int  # terms in all; a loss with a term for each sample has fewer in its parts
    count: int  # of those many
    reduction: int | None
    value: float
    factor: float = 0.0  # with which it goes into the loss

    def note_factor(self, given: tuple[Any, ...]) -> None:
        self.factor += 0 if given[0] is None else float(given[0])

    @property
    def for_each(self) -> float:
        """What one of the many counts for."""
        return self.factor / self.count if self.reduction == MEAN and self.count else self.factor


Piece = tuple[float, Term]  # a part's term, with the weight of the part


@contextlib.contextmanager
def followed(roots: Sequence[torch.Tensor], values: Mapping[int, torch.Tensor]) -> Iterator[list[Term]]:
    """Around a backward. `values` has the number that each node gave, by the node's place in the sequence."""
    nodes = sorted(graph.totals([root.grad_fn for root in roots]), key=graph.place_of)
    known = [node for node in nodes if graph.place_of(node) in values and not _is_switched_off(node)]
    known = known[: _MOST_TERMS // 2] + known[_MOST_TERMS // 2 :][-_MOST_TERMS // 2 :]
    terms = [_term(node, float(values[graph.place_of(node)]), len(nodes)) for node in known]
    with contextlib.ExitStack() as stack:
        for node, term in zip(known, terms):
            stack.enter_context(node.register_prehook(term.note_factor))
        yield terms


def _is_switched_off(node: Any) -> bool:
    """As `(unused * 0).sum()` is, which only gives each weight a gradient for DDP."""
    return any(
        each and each.name() == "MulBackward0" and graph.constant_factor(each) == 0 for each in graph.following(node)
    )


def _term(node: Any, value: float, among: int) -> Term:
    return Term(node.name().partition("Backward")[0], among, graph.values_taken(node), reduction_of(node), value)


def reduction_of(node: Any) -> int | None:
    """None if it is not known to be a mean or a sum."""
    by_name = {"Mean": MEAN, "Sum": _SUM}.get(node.name().partition("Backward")[0])
    return by_name or getattr(node, "_saved_reduction", None)


def miscounted(whole: Sequence[Term], parts: Sequence[tuple[float, Sequence[Term]]]) -> str | None:
    """Says what is wrong, if anything. Each part comes with its weight."""
    parts = [(weight, terms) for weight, terms in parts if weight]
    are_alike = all(_outline(terms) == _outline(whole) for _, terms in parts)
    for place, term in enumerate(whole):
        pieces = [(weight, terms[place]) for weight, terms in parts] if are_alike else _repeats(term, whole, parts)
        if not pieces or not term.factor or not term.count or _adds_up(term, pieces):
            continue
        if term.value and all(_is_same(each, term) for _, each in pieces):
            return "a term of the loss that does not depend on the samples would count once for each part"
        if term.reduction and any(each.count < term.count for _, each in pieces) and _is_scaled(term, pieces):
            return "the loss adds a sum over the samples to a mean over them"
    return None


def _outline(terms: Sequence[Term]) -> list[tuple[str, int]]:
    return [(each.name, each.among) for each in terms]


def _repeats(term: Term, whole: Sequence[Term], parts: Sequence[tuple[float, Sequence[Term]]]) -> list[Piece]:
    """Where the parts have other terms than the whole, one can be found again only by its value, in each of them."""
    found = [(weight, [each for each in terms if _is_same(each, term)]) for weight, terms in parts]
    is_told = term.value and all(len(same) == 1 for _, same in found) and sum(_is_same(e, term) for e in whole) == 1
    return [(weight, same[0]) for weight, same in found] if is_told else []


def _adds_up(whole: Term, pieces: Sequence[Piece]) -> bool:
    shares = [weight * each.factor * each.value for weight, each in pieces]
    true = whole.factor * whole.value
    return bool(true) and abs(sum(shares) - true) <= _OFF * max(abs(true), sum(map(abs, shares)))


def _is_same(first: Term, second: Term) -> bool:
    is_alike = (first.name, first.count) == (second.name, second.count)
    return is_alike and math.isclose(first.value, second.value, rel_tol=1e-4)


def _is_scaled(whole: Term, pieces: Sequence[Piece]) -> bool:
    """This needs no values, which may be nought, or cancel out."""
    count = sum(each.count for _, each in pieces) or 1
    usual = sum(weight * each.for_each * each.count for weight, each in pieces) / count
    return abs(usual - whole.for_each) > _OFF * max(abs(usual), abs(whole.for_each))
