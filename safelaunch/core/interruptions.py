"""Exceptions that the job's signal handlers raise.

Python runs a handler between any two bytecodes of the main thread, ours included. What it raises there is meant for the
job: torch's news of a dead loader worker, or a script's own time limit. Whoever catches broadly calls `pass_on` first.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType, TracebackType


def chain(error: BaseException | None, *, with_context: bool = False) -> Iterator[BaseException]:
    """The error and its causes, each once: `raise error from error` makes a ring."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if with_context and error.__cause__ is None else error.__cause__


def find(error: BaseException | None) -> BaseException | None:
    """The error itself or one of its causes, if a signal handler raised it."""
    for link in chain(error) if threading.current_thread() is threading.main_thread() else ():
        if (trace := link.__traceback__) and trace.tb_next and _passes_a_handler(trace):
            return link
    return None


def _passes_a_handler(trace: TracebackType) -> bool:
    installed = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    while trace.tb_next:
        interrupted, trace = trace.tb_frame, trace.tb_next
        if trace.tb_frame.f_code in installed or _was_given(trace.tb_frame, interrupted):
            return True
    return False


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler's last argument is the frame that it interrupts. That also tells one that has uninstalled itself."""
    code, values = frame.f_code, frame.f_locals
    named = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    starred = [value[-1] for value in values.values() if type(value) is tuple and value]
    return any(value is interrupted for value in (*named, *starred))


def pass_on(error: BaseException) -> None:
    if (found := find(error)) is not None:
        raise found


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`. The TimeoutError of a handler for SIGALRM is an OSError too."""
    try:
        yield
    except kinds as error:
        pass_on(error)
