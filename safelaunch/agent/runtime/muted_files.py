"""A trial runs the step for real, and must not add its lines to the script's files, such as one of predictions."""

from __future__ import annotations

import builtins
import contextlib
import csv
import functools
import gc
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safelaunch.agent.runtime.patching import wrapped

_FILES = (io.TextIOWrapper, io.BufferedWriter)
_CSV_WRITER = type(csv.writer(io.StringIO()))
_APPENDING = os.O_WRONLY | os.O_APPEND | os.O_CREAT


@contextlib.contextmanager
def muted(values: Iterable[Any]) -> Iterator[None]:
    """Those among these values that are open, and those that this thread opens to append to. The console is left."""
    thread, stack = threading.get_ident(), contextlib.ExitStack()

    def opened(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" not in mode or "+" in mode or threading.get_ident() != thread or isinstance(file, int):
            return original(file, mode, *args, **kwargs)
        stand_in = original(os.devnull, mode, *args, **kwargs)  # a script may write a header only into a new file
        stack.callback(_connect, stand_in, functools.partial(os.open, file, _APPENDING, 0o666))
        return stand_in

    with stack:
        for file in {each for value in values for each in _files_in(value)}:
            with contextlib.suppress(OSError, ValueError):  # closed, or not on a disk
                if file.writable() and not file.readable() and file.fileno() > 2:
                    real = os.dup(file.fileno())
                    stack.callback(os.close, real)
                    _connect(file, functools.partial(os.open, os.devnull, os.O_WRONLY))
                    stack.callback(_connect, file, functools.partial(os.dup, real))
        for owner in (builtins, io):
            stack.enter_context(wrapped(owner, "open", opened))
        yield


def _files_in(value: Any) -> list[Any]:
    kind = type(value)
    if kind is csv.DictWriter:
        return _files_in(value.writer)
    if kind is _CSV_WRITER:  # it holds the file's `write`
        return [file for each in gc.get_referents(value) for file in _files_in(getattr(each, "__self__", None))]
    return [value] * (kind in _FILES)


def _connect(file: Any, open_target: Callable[[], int]) -> None:
    """What is written to it from now on goes there."""
    if not file.closed:
        file.flush()
        os.dup2(target := open_target(), file.fileno(), os.get_inheritable(file.fileno()))
        os.close(target)
