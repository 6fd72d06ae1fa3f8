"""Will memory that grows with the steps reach its limit before the run ends?"""

from __future__ import annotations

import math
from dataclasses import dataclass

from safelaunch.core.values import immutable

_POINTS = 96  # kept for the whole run; neighbours merge as it gets longer
_SEGMENTS = 4
_LEAST_POINTS = 8
_SAFETY_STEPS = 2  # one for the ranks to agree, and one in hand
_RESERVE = 0.1  # of the room that the run began with


@immutable
class Outlook:
    """An outlook says how memory grows with the steps, and at which step it would be full."""

    shape: str = "warm_up"  # or plateau, saw_tooth, staircase, leak
    bytes_per_step: float = 0.0
    full_at_step: int | None = None  # None unless the run would get there
    act: bool = False  # now: waiting for the next look may be too late


@dataclass
class _Span:
    step: int
    low: float
    high: float


class Trend:
    """A trend follows the memory in use between steps, in constant space.

    Give it live bytes, so that a cache does not count.
    """

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._width = 1
        self._filled = 0

    def add(self, step: int, used: float) -> None:
        if self._spans and step <= self._spans[-1].step:
            self._spans[-1].high = max(self._spans[-1].high, used)
            self._spans[-1].low = min(self._spans[-1].low, used)
            return
        if self._spans and self._filled < self._width:
            self._spans[-1] = _merge(self._spans[-1], _Span(step, used, used))
            self._filled += 1
            return
        if len(self._spans) == _POINTS:
            self._spans = list(map(_merge, self._spans[::2], self._spans[1::2]))
            self._width *= 2
        self._spans.append(_Span(step, used, used))
        self._filled = 1

    def forecast(self, limit: float, total_steps: int | None, *, swing: float = 0.0) -> Outlook:
        """`swing` is what a step takes on top of the readings at its peak."""
        if len(self._spans) < _LEAST_POINTS:
            return Outlook()
        # It is a prediction. One that took all of the room would make the least growth look fatal.
        swing = min(swing, max(0.0, limit - self._spans[1].low) / 2)
        # The whole history shows a staircase with long treads; the recent part, a leak that began late.
        outlooks = [
            self._judge(spans, limit - swing, total_steps)
            for count in (len(self._spans) - 1, len(self._spans) // 2, 12)
            if len(spans := self._spans[1:][-count:]) >= _LEAST_POINTS - 1
        ]
        return max(outlooks, key=lambda outlook: (outlook.act, outlook.bytes_per_step))

    def _judge(self, spans: list[_Span], limit: float, total_steps: int | None) -> Outlook:
        edges = [round(index * len(spans) / _SEGMENTS) for index in range(_SEGMENTS + 1)]
        floors = [min(spans[a:b], key=lambda span: (span.low, -span.step)) for a, b in zip(edges, edges[1:])]
        rises = [later.low - earlier.low for earlier, later in zip(floors, floors[1:])]
        moves = [later.low - earlier.low for earlier, later in zip(spans, spans[1:])]
        grown = floors[-1].low - floors[0].low
        room = limit - self._spans[1].low
        drops = [earlier.high - later.low for earlier, later in zip(self._spans[1:], self._spans[2:])]
        if max(drops) > 0.5 * max(grown, 0) and max(drops) > 0.1 * abs(room) and grown < 1.5 * max(drops):
            return Outlook("saw_tooth")
        if grown < 0.02 * abs(room) or min(rises) < 0.1 * grown:
            return Outlook("plateau")
        if rises[-1] < 0.45 * rises[0] and rises[-1] < 0.8 * rises[1]:
            return Outlook("warm_up")

        rate = grown / (floors[-1].step - floors[0].step)
        tread = max(moves)
        shape = "staircase" if sum(move > 0.25 * tread for move in moves) < len(moves) / 2 else "leak"
        tread = max(moves[len(moves) // 2 :])  # a cache grows by ever smaller ones
        now = spans[-1]
        free = limit - max(span.high for span in spans[edges[-2] :])
        full_at = now.step + math.floor(max(0.0, free - tread * (shape == "staircase")) / rate)
        if total_steps is not None and (full_at >= total_steps or now.step >= total_steps):
            return Outlook(shape, rate)
        gap = (now.step - spans[0].step) / (len(spans) - 1) / self._width
        danger = max(rate * gap * _SAFETY_STEPS, tread * (shape == "staircase")) + _RESERVE * room
        return Outlook(shape, rate, full_at, act=free < danger)


def _merge(earlier: _Span, later: _Span) -> _Span:
    return _Span(later.step, min(earlier.low, later.low), max(earlier.high, later.high))
