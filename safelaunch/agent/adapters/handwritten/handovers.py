"""The ways in which a script gives work to another thread or process."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from multiprocessing import pool
from typing import Any

from safelaunch.agent.runtime.patching import wrapped


@contextlib.contextmanager
def noted(tell: Callable[[Any], None]) -> Iterator[None]:
    """`tell` gets the arguments that this thread hands over."""
    thread = threading.get_ident()

    def hand_over(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            tell((args, kwargs))
        return original(owner, *args, **kwargs)

    ways = (
        (threading.Thread, "__init__"),
        (queue.Queue, "put"),
        *((pool.Pool, name) for name in ("apply_async", "_map_async", "imap", "imap_unordered")),
        (futures.ThreadPoolExecutor, "submit"),
        (futures.ProcessPoolExecutor, "submit"),
    )
    with contextlib.ExitStack() as stack:
        for owner, name in ways:
            stack.enter_context(wrapped(owner, name, hand_over))
        yield
