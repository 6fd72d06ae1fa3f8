"""A script that opens its log with "w" empties it in a relaunch. If a framework resumes, the run folder gets a copy.

A hand-written loop needs none, since its replay writes the lines again.
"""

from __future__ import annotations

import atexit
import functools
import io
import os
import sys
from pathlib import Path
from typing import Any

from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions, receipts

_MOST_BYTES = 2**26  # of them all
_HEAD = 4096  # bytes, which tell a text from other data


class LogFiles:
    """These are the text files of earlier attempts that this one has emptied or deleted before its first update."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._is_watching, self.is_resumed = worker, False, False
        self._earlier: dict[Path, bytes] = {}
        self._shortened: set[Path] = set()

    def watch(self) -> None:
        """Through Python's audit events, so that it does not matter how a file is opened."""
        folder = self._worker.folder
        if receipts.signed(folder):
            self._since, self._until = (folder.began(each) for each in (1, self._worker.attempt))
            self._is_watching = True
            sys.addaudithook(self._hear)
            atexit.register(self.settle)  # the training may have finished already

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if self._is_watching and (event == "os.remove" or (event == "open" and args[2] & os.O_TRUNC)):
            with interruptions.suppress(OSError, TypeError, ValueError):  # a descriptor, or no such file
                self._hold(Path(os.fsdecode(args[0])).resolve())

    def _hold(self, path: Path) -> None:
        found, room = path.stat(), _MOST_BYTES - sum(map(len, self._earlier.values()))
        if path.is_file() and self._since <= found.st_mtime < self._until and found.st_size <= room:
            with io.FileIO(path) as file:  # a replay would take `open` for the script's
                if b"\0" not in (head := file.read(_HEAD)):
                    self._earlier[path] = head + file.read()

    def take(self, path: str) -> str:
        """The whole lines, for a library that can write them again. A kill may have cut the last one short."""
        return self._earlier.pop(Path(path).resolve(), b"").decode().rpartition("\n")[0]

    def has_lost_lines(self, path: Path) -> bool:
        if not (self.is_resumed and (self._earlier or self._shortened)):
            return False
        path = path.resolve()
        return path in self._shortened or (path in self._earlier and _is_shorter(path, self._earlier[path]))

    def settle(self) -> None:
        """A file that has as many lines as before, such as one with the settings, has lost nothing."""
        from safelaunch.core.secrets import mask

        earlier, self._earlier, self._is_watching = self._earlier, {}, False
        with self._worker.guard("log files"):
            for path, then in earlier.items() if self.is_resumed else ():
                if _is_shorter(path, then):
                    self._shortened.add(path)
                    copy = self._worker.folder.earlier_logs(self._worker.attempt) / path.relative_to(path.anchor)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_text(mask(then.decode(errors="replace")), "utf-8")
                    self._worker.tell(f"the script has emptied {path.name}; its earlier lines are in {copy}")


def _is_shorter(path: Path, then: bytes) -> bool:
    return path.is_file() and path.read_bytes().count(b"\n") < then.count(b"\n")


log_files_of = functools.cache(LogFiles)
