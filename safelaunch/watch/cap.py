"""The cap on a CPU worker's memory, which is the soft RLIMIT_DATA."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator


def current() -> int | None:
    soft, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return None if soft == resource.RLIM_INFINITY else soft


def lower_to(size: int) -> None:
    resource.setrlimit(
        resource.RLIMIT_DATA, (min(size, current() or size), resource.getrlimit(resource.RLIMIT_DATA)[1])
    )


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """For work that is no training: on a GPU job it would not draw on the memory that ran out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    try:
        yield
    finally:
        if soft != hard:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def machine() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
