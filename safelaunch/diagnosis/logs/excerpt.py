"""Cuts a log of any size down to its start, its end, and the places in between where something went wrong."""

from __future__ import annotations

from collections import deque
from typing import BinaryIO

BLOCK = 32 * 1024  # holds the longest tracebacks, so a block with both its neighbours holds a whole failure
HEAD_BLOCKS = 2
TAIL_BLOCKS = 32
LATEST_PLACES = 2  # kept for each anchor besides its first, so that a flood of one kind of line hides no other kind
MOST_LINES = BLOCK // 48  # splitting a block further would cost more than searching it whole
SHORT_LINE = len("MemoryError") - 1
EDGE_LINES = 100  # at each end of a block, kept however short they are

# Each costs a pass over the log, and a long one less than a short one. They are written as `_FOLD` leaves the text.
ANCHORS = (
    *(b"traceback (most recent call last)", b"terminate called after throwing", b"collective operation timeout"),
    *(b"error: ", b"out of memory", b"oom-kill", b"nvrm: xid (", b"shared memory", b"] assertion `"),
)
_FOLD = bytes(range(256)).lower().replace(b"\r", b"\n").replace(b"_", b"-")


def excerpt(stream: BinaryIO) -> bytes:
    recent: deque[tuple[int, bytes]] = deque(maxlen=TAIL_BLOCKS)
    head: list[tuple[int, bytes]] = []
    places: dict[bytes, list[list[tuple[int, bytes]]]] = {anchor: [] for anchor in ANCHORS}
    unfinished: list[tuple[int, bytes]] = []
    known: set[bytes] = set()
    previous = b""
    for number, block in enumerate(iter(lambda: stream.read(BLOCK), b"")):
        recent.append((number, block))
        if number < HEAD_BLOCKS:
            head.append(recent[-1])
        unfinished.append(recent[-1])
        unfinished = []
        shapes = _shapes(previous, block)
        news = b"\n".join(shapes - known)
        for anchor in ANCHORS:
            if anchor in news:
                unfinished = unfinished or list(recent)[-2:]
                places[anchor].append(unfinished)
                del places[anchor][1:-LATEST_PLACES]
        known, previous = shapes, block
    kept = dict(pair for found in places.values() for place in found for pair in place)
    kept.update((*head, *recent))
    return b"".join(_thinned(kept[number]) + (b"" if number + 1 in kept else b"\n") for number in sorted(kept))


def _thinned(block: bytes) -> bytes:
    """Each line costs far more than its bytes once it is parsed, so a flood of very short ones is left out."""
    lines = block.splitlines(keepends=True)
    if len(lines) * SHORT_LINE < BLOCK:
        return block
    middle = (line for line in lines[EDGE_LINES:-EDGE_LINES] if len(line.rstrip()) > SHORT_LINE)
    return b"".join((*lines[:EDGE_LINES], *middle, *lines[-EDGE_LINES:]))


def _shapes(previous: bytes, block: bytes) -> set[bytes]:
    """The distinct lines of a block, numbers aside. Most of a large log repeats the lines just before it."""
    carried = previous[-256:].translate(_FOLD).rpartition(b"\n")[2]
    lines = (carried + block).translate(_FOLD, b"0123456789").split(b"\n", MOST_LINES)
    if len(lines[-1]) < len(previous[-256:]) // 2:
        lines.pop()  # cut short, and carried whole into the next block
    return set(lines)
