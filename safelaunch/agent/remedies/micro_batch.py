"""Divides a batch into parts whose weighted losses add up to that of the whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safelaunch.agent.remedies.weighting import Weighting
from safelaunch.agent.runtime.batch import Batch
from safelaunch.core.values import immutable

_LEAST_LENGTH = 8


@immutable
class Part:
    """A part is some rows of a batch. A filler only keeps this rank in step with the others, and adds nothing."""

    batch: Batch
    rows: Sequence[int]
    weight: float = 1.0
    trims: bool = False
    is_filler: bool = False

    @property
    def length(self) -> int | None:
        """Without the padding, where that can go."""
        return max(self.batch.ends[row] for row in self.rows) if self.trims else None

    def inputs(self) -> Any:
        return self.batch.take(self.rows, self.length)


def divide(whole: Part, tokens: int | None, weighting: Weighting | None, least: int) -> list[Part]:
    """Into parts of at most `tokens`, unless that would leave fewer than `least` rows."""
    if not (tokens and weighting):
        return [whole]
    groups = whole.batch.split(whole.rows, tokens, least, trim=whole.trims)
    return [Part(whole.batch, rows, weighting.of(whole.batch, rows), whole.trims) for rows in groups]


def filler(like: Part, weighting: Weighting) -> Part:
    """The shortest row that has a loss: the mean over one without labels is not a number."""
    batch = like.batch
    row = min(range(batch.rows), key=lambda row: (not weighting.of(batch, [row]), batch.ends[row]))
    return Part(batch, [row], 0.0, like.trims, is_filler=True)


def piece(batch: Batch, tokens: int, *, least: int, with_rows: Sequence[int] = ()) -> Batch | None:
    """As many rows as go into so many tokens, from the longest to the shortest. Only `least` rows are cut to fit."""
    if tokens >= batch.shape.tokens:
        return batch
    count = min(batch.rows, max(least, tokens // batch.shape.length))
    ranked = sorted(range(batch.rows), key=lambda row: -batch.ends[row])
    spread = [ranked[index * (batch.rows - 1) // max(1, count - 1)] for index in range(count)]
    picked = set(list(dict.fromkeys([*with_rows, *spread]))[:count])
    rows = batch.part([row for row in ranked if row in picked])
    length = tokens // (count * batch.group)
    if length >= batch.length:
        return rows
    return rows.cut(length, lead=2) if rows.is_sequence and length >= _LEAST_LENGTH else None
