"""Tells whether a run's supervisor lives, with no file lock: by its pid on this machine, and else by its beat."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path

import psutil

from safelaunch.core import codec
from safelaunch.core.folder import RunFolder
from safelaunch.core.values import immutable

RENEW_SECONDS = 2.0
_WATCH_SECONDS = 4 * RENEW_SECONDS
_FRESH_SECONDS = 90.0  # NFS caches a file's time for up to 60 s
_CLOCK_SKEW_SECONDS = 3600.0


@immutable
class Holder:
    """A holder is the supervisor that took a lease, as the lease's file names it."""

    host: str
    pid: int
    machine: str  # where that pid means something: one boot, and one pid namespace
    started: str
    released: bool = False

    @classmethod
    def me(cls, *, released: bool = False) -> Holder:
        return cls(os.uname().nodename, os.getpid(), _machine(), _started(os.getpid()), released)


class Lease:
    """A lease marks a run as this supervisor's, for as long as it lives and has not released it."""

    def __init__(self, folder: RunFolder) -> None:
        """Raises FileExistsError if another supervisor takes the run at the same moment."""
        self._path = folder.leases / str(folder.last_lease() + 1)
        if holder(folder, patient=True):  # asked after counting, so a rival is either seen here or wants this name
            raise FileExistsError
        folder.leases.mkdir(exist_ok=True)
        self._path.touch(exist_ok=False)
        codec.store(self._path, Holder.me())

    def renew(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            codec.store(self._path, Holder.me(released=True))


def holder(folder: RunFolder, *, patient: bool = False) -> Holder | None:
    """The live supervisor. `patient` watches a lease from another machine for some seconds, and trusts no clock."""
    path = folder.leases / str(folder.last_lease())
    try:
        if patient and not path.stat().st_size:  # just taken
            _is_renewed(path, _renewed(path))
        held = codec.load(Holder, path)
        if held.released:
            return None
        if held.machine == _machine():
            return held if _started(held.pid) == held.started else None
        renewed = _renewed(path)
        if not patient or time.time() - renewed > _CLOCK_SKEW_SECONDS:
            return held if time.time() - renewed < _FRESH_SECONDS else None
        if _is_renewed(path, renewed):
            return None if codec.load(Holder, path).released else held
    except (OSError, ValueError, TypeError):
        pass
    return None


@functools.cache  # a dead lease is watched once
def _is_renewed(path: Path, since: float) -> bool:
    for _ in range(int(_WATCH_SECONDS / 0.5)):
        time.sleep(0.5)
        if _renewed(path) != since:
            return True
    return False


def _renewed(path: Path) -> float:
    with path.open("rb") as file:  # opening makes an NFS client ask the server
        return os.fstat(file.fileno()).st_mtime


def _machine() -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


def _started(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.2f}"  # since boot, so setting the clock is harmless
    return ""
