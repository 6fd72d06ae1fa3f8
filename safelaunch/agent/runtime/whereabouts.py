"""Whether a script has left its hand-written loop: no path in its code leads from where it is to where it stepped."""

from __future__ import annotations

import bisect
import dis
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from safelaunch.core import interruptions

Place = tuple[CodeType, int]  # a function, and the offset of an instruction in it

_EVERY_STEPS = 16  # after the first few, for a script that goes on in a second loop
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NO_NEXT = ("JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE")

_stepped_at: list[Place] = []
_thread = 0


def note_step(steps_done: int) -> None:
    """On the training thread."""
    global _stepped_at, _thread
    if steps_done < _EVERY_STEPS or not steps_done % _EVERY_STEPS:
        _stepped_at, _thread = list(_stack(sys._getframe())), threading.get_ident()


def is_past_loop() -> bool:
    """On any thread."""
    return not _leads_to_a_step(_stack(sys._current_frames().get(_thread)))


def was_past_loop(places: list[Place]) -> bool:
    """`places` are those of an error."""
    return bool(places) and not _leads_to_a_step(places)


def places_of(error: BaseException | None) -> list[Place]:
    places = []
    for link in interruptions.chain(error, with_context=True):
        trace = link.__traceback__
        while trace:
            places.append((trace.tb_frame.f_code, trace.tb_lasti))
            trace = trace.tb_next
    return places


def _stack(frame: FrameType | None) -> Iterator[Place]:
    while frame:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def _leads_to_a_step(places: Iterable[Place]) -> bool:
    loops = [(code, offset) for code, offset in _stepped_at if _reaches(code, offset, offset)]
    # A library that calls the script's main function may do so from a loop of its own.
    loops = [(code, offset) for code, offset in loops if not _is_installed(code.co_filename)] or loops
    return any(code is looping and _reaches(code, at, offset) for code, at in places for looping, offset in loops)


def _is_installed(path: str) -> bool:
    return "-packages" in path or path.startswith(os.path.dirname(os.__file__))


@functools.lru_cache(256)
def _reaches(code: CodeType, start: int, goal: int) -> bool:
    """By at least one instruction, and without an exception."""
    instructions = list(dis.get_instructions(code))
    offsets = [each.offset for each in instructions]
    waiting, seen = [bisect.bisect(offsets, start) - 1], set[int]()
    while waiting:
        index = waiting.pop()
        each = instructions[index]
        following = {index + 1} if index + 1 < len(offsets) and not each.opname.startswith(_NO_NEXT) else set()
        following |= {bisect.bisect(offsets, each.argval) - 1} if each.opcode in _JUMPS else set()
        waiting += following - seen
        seen |= following
    return bisect.bisect(offsets, goal) - 1 in seen
