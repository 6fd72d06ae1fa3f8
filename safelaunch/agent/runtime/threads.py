"""The agent's threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

# A stack counts against RLIMIT_DATA in full, and the usual 8 MiB could be what a job has to spare.
_STACK_BYTES = 2**20


def start(name: str, target: Callable[..., None], *args: Any) -> None:
    usual = threading.stack_size(_STACK_BYTES)
    try:
        threading.Thread(target=target, args=args, name=name, daemon=True).start()
    finally:
        threading.stack_size(usual)
