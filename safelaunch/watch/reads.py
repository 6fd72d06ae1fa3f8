"""Whether any process on this machine has opened some files, by inotify."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from pathlib import Path

_IN_OPEN = 0x20
_EVENT = struct.Struct("iIII")  # the watch, what has happened, and two fields that only a folder's events use
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Reads:
    """These are the openings of the files that are watched. A file that is mapped is read without any other sign."""

    def __init__(self) -> None:
        self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._paths: dict[int, Path] = {}

    def watch(self, path: Path) -> None:
        self._paths[_checked(_libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_OPEN))] = path

    def first(self) -> Path | None:
        """That has been opened since the last call."""
        with contextlib.suppress(BlockingIOError):
            while True:
                watch, what, *_ = _EVENT.unpack_from(os.read(self._descriptor, _EVENT.size))
                if what & _IN_OPEN:
                    return self._paths[watch]
        return None

    def close(self) -> None:
        os.close(self._descriptor)
