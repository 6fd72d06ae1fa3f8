"""Runs compiled code uncompiled. A compiled graph would ignore a remedy, or have the remedy's own code traced."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from safelaunch.agent.remedies import second_runs

_lock, _stance = threading.Lock(), contextlib.ExitStack()
_users: list[None] = []  # torch has one stance for all threads, and each card has a thread of its own


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Also in the second run of a checkpoint, since compiled code saves other tensors."""
    with _lock:
        if not _users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _users.append(None)
    try:
        with second_runs.carried("uncompiled", applied):
            yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _stance.close()
