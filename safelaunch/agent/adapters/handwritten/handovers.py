"""The ways in which a script gives work to another thread or process."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from multiprocessing import pool, process, queues, reduction
from typing import Any

from safelaunch.agent.runtime.patching import replaced, wrapped

_WAYS = (
    (threading.Thread, "__init__"),
    (process.BaseProcess, "__init__"),
    *((kind, "put") for kind in (queue.Queue, queues.Queue, queues.JoinableQueue)),
    *((pool.Pool, name) for name in ("apply_async", "_map_async", "imap", "imap_unordered")),
    (futures.ThreadPoolExecutor, "submit"),
    (futures.ProcessPoolExecutor, "submit"),
)
_IN_THIS_PROCESS = (threading.Thread, queue.Queue, pool.ThreadPool, futures.ThreadPoolExecutor)


@contextlib.contextmanager
def noted(tell: Callable[[Any, bool], None]) -> Iterator[None]:
    """`tell` gets what this thread hands over, and whether it goes to another process."""
    thread = threading.get_ident()

    def hand_over(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            tell((args, kwargs), not isinstance(owner, _IN_THIS_PROCESS))
        return original(owner, *args, **kwargs)

    def send(_: Any, value: Any) -> Any:
        """Each object that goes into a pipe, as that of a manager's list."""
        if threading.get_ident() == thread:
            tell(value, True)
        return NotImplemented

    with contextlib.ExitStack() as stack:
        for owner, name in _WAYS:
            stack.enter_context(wrapped(owner, name, hand_over))
        stack.enter_context(replaced(reduction.ForkingPickler, "reducer_override", send))
        yield
