"""The allocator rung, in a process that is already running."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from safelaunch.agent.remedies import Site
from safelaunch.core.allocator import MMAP_THRESHOLD, allocator_environment, forbids_expandable
from safelaunch.watch.process import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GROWN_THRESHOLD = 32 * 2**20  # where glibc's own threshold ends up; once set by hand, it no longer moves
_depth = 0


def keep_returning_memory() -> None:
    global _depth
    _depth += 1
    libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
    libc.malloc_trim(0)


@contextlib.contextmanager
def applied(site: Site | None = None) -> Iterator[None]:
    """Large blocks get their own mappings, so that freed ones leave no holes in the heap."""
    global _depth
    keep_returning_memory()
    try:
        yield
    finally:
        _depth -= 1
        if not _depth and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            libc.mallopt(_M_MMAP_THRESHOLD, _GROWN_THRESHOLD)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _GROWN_THRESHOLD)


def obstacle(site: Site) -> str | None:
    is_forbidden = site.strategy.memory.name == "cuda" and forbids_expandable(os.environ)
    return "the job sets expandable_segments:False" if is_forbidden else None


def take(site: Site) -> None:
    if site.worker.settings["allocator"] == "device":
        os.environ.update(allocator_environment(os.environ, gpu=True))
        if torch.cuda.is_initialized():
            set_options(os.environ["PYTORCH_CUDA_ALLOC_CONF"])


def set_options(options: str) -> None:
    """Of CUDA's allocator. It forgets those that it is not given, so the user's own must be repeated."""
    (getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings)(options)
