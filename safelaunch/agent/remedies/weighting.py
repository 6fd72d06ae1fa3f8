"""How the losses of a batch's parts add up to that of the whole. The loss may be anything, so a check finds that out.

Each way to count the rows' entries in one of the inputs is a rule. A check strikes out those that miss the gradient.
"""

from __future__ import annotations

import array
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy
from safelaunch.agent.runtime.batch import IGNORED, Batch
from safelaunch.core.values import immutable

_MOST_SPECIAL = 8  # a router compares with the number of each expert
_AT_ONCE = 2**20  # values
_WINDOWS = ((0, None), (1, None), (0, -1))  # a language model shifts its labels, or a mask, by one


class Counts:
    """These are a rule's counts for the rows of one batch. A batch of rays or of table rows has very many."""

    def __init__(self, values: list[float]) -> None:
        self.total, self._first = sum(values), values[0]
        self.first_empty = values.index(0) if 0 in values else None
        self._uneven = None if values.count(self._first) == len(values) else array.array("d", values)

    def of(self, rows: Sequence[int]) -> float:
        return self._first * len(rows) if self._uneven is None else sum(map(self._uneven.__getitem__, rows))


class Rule(NamedTuple):
    """A rule counts each row's entries in one input. Without an input, each row counts for one."""

    input: str | None = None
    without: float | None = None  # the other entries are counted (with infinity, the finite ones); with None, added up
    window: tuple[int, int | None] = (0, None)
    is_mean: bool = True
    is_clamped: bool = False  # as in `sum / positives.clamp(min=1)`, where rows without any still have a loss

    def counts(self, batch: Batch) -> Counts:
        if (counts := batch.counts.get(self)) is None:
            tensor, rows = dict(_inputs(batch)).get(self.input) if self.input else None, batch.rows
            totals = [1.0] * rows if tensor is None else self._totals(tensor)
            totals = totals if len(totals) == rows else [sum(totals[row::rows]) for row in range(rows)]
            counts = batch.counts[self] = Counts(totals)
        return counts

    def _totals(self, tensor: torch.Tensor) -> list[float]:
        """A few lines at a time, since a sum over a mask takes a copy of it in 64 bits."""
        lines = tensor if tensor.ndim > 1 else tensor[:, None]
        lines = lines if self.window == _WINDOWS[0] else lines[:, slice(*self.window)]
        step, within = max(1, _AT_ONCE * len(lines) // max(1, lines.numel())), tuple(range(1, lines.ndim))
        totals: list[float] = []
        for each in lines.split(step) if step < len(lines) else [lines]:
            if self.without is not None:
                each = each.isfinite() if self.without == math.inf else each != self.without
            totals += each.sum(within, dtype=torch.float64).tolist()
        return totals

    def of(self, batch: Batch, rows: Sequence[int]) -> float:
        counts = self.counts(batch)
        own, total = counts.of(rows), counts.total
        if self.is_clamped:
            own, total = own or 1, total or 1
        return 1.0 if not self.is_mean else own / total if total else len(rows) / batch.rows


@immutable
class Weighting:
    """A weighting says what the loss of some rows counts for in that of their batch."""

    rule: Rule = Rule()
    trims: bool = False  # padding on the right can go
    inexact: str | None = None  # why no split gives the same training
    rivals: dict[Rule, float] = field(default_factory=dict)  # that passed too, and how far each was from the rule then

    def of(self, batch: Batch, rows: Sequence[int]) -> float:
        return self.rule.of(batch, rows)

    def empty_row(self, batch: Batch) -> int | None:
        """One in which the rule counts nothing. Only a check of such a row can show whether it has a loss."""
        return self.rule.counts(batch).first_empty if self.rule.is_mean else None

    @property
    def is_uneven(self) -> bool:
        """The loss is a mean, but not over the samples. A plain mean of the parts' losses would be another loss."""
        return all(rule.is_mean and rule.input is not None for rule in (self.rule, *self.rivals))

    def telling_rows(self, batch: Batch, parts: Sequence[Sequence[int]], tolerance: float) -> list[int]:
        """Two that tell a rival from the rule, if it matters more on this batch than in any check which is true."""
        for rival, before in self.rivals.items():
            if distance(self.rule, rival, batch, parts) > max(tolerance, 3 * before):
                more = [rival.of(batch, [row]) - self.rule.of(batch, [row]) for row in range(batch.rows)]
                return [more.index(max(more)), more.index(min(more))]
        return []


def distance(first: Rule, second: Rule, batch: Batch, parts: Sequence[Sequence[int]]) -> float:
    return sum(abs(first.of(batch, rows) - second.of(batch, rows)) for rows in parts)


def rules(batch: Batch, special: Collection[int]) -> list[Rule]:
    """`special` are the values that the pass has been seen to ignore, or to compare with."""
    found, values = [Rule(), Rule(is_mean=False)], sorted({IGNORED, -1, 0, *sorted(special)[:_MOST_SPECIAL]})
    for name, tensor in _inputs(batch):
        withouts: Sequence[float | None] = [*values, *[None] * (tensor.ndim < 2)]
        if tensor.is_floating_point():
            is_large = tensor.ndim > 2  # a map of depths may have holes; an image is not worth counting
            withouts = [] if is_large and tensor is batch.main else [*[None] * (not is_large), 0, -1, IGNORED, math.inf]
        windows = _WINDOWS if tensor.ndim == 2 and tensor.shape[1] > 1 else _WINDOWS[:1]
        found += [Rule(name, without, window) for window in windows for without in withouts]
    return found


def _inputs(batch: Batch) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that may be labels, masks, lengths or weights."""

    def find(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            is_small = value.ndim <= 5 and not value.is_complex()
            if value.ndim and is_small and len(value) in (batch.rows, batch.height):
                yield name, value
        elif isinstance(value, Mapping) or (isinstance(value, (list, tuple)) and len(value) <= _MOST_SPECIAL):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from find(f"{name}.{key}", item)

    return find("", batch.inputs)


def known_coupling(model: nn.Module) -> str | None:
    """In half precision, a check might take these for rounding."""
    if anatomy.batch_norms(model):
        return "BatchNorm makes each sample depend on the others"
    for config in anatomy.configs(model):
        if getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0):
            return "the router's balance loss depends on the whole batch"
    return None
