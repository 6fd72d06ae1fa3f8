"""Notices where a relaunched script reads one of its own files, and finds there what a single run would not have."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoint.log_files import log_files_of
from safelaunch.agent.runtime import identity, own_code
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions

# These give the script what a file holds. Any other library reads for itself, as a tracker or a compiler does.
_READERS = ("codecs", "glob", "gzip", "joblib", "numpy", "omegaconf", "pandas", "pathlib", "torch.serialization")
_SMALL = 2**16  # bytes; a larger file that the loop writes and reads is taken for a cache
_NOT_NOTES = ("torch.utils.data.", "torch.serialization")  # they read samples, or what the guard on saves follows
_APPENDED = "may hold some lines twice"


class ReadBack:
    """It follows Python's audit events, and only in a relaunch."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.resumed_from = 0.0  # when the checkpoint was written that a framework has gone on from
        self._newest: tuple[float, str] = (0.0, "")  # of the earlier attempts' files that have been read, with its time
        self._spoilt: dict[str, str] = {}  # by path, what is wrong with it
        self._first_began = 0.0  # the loop in hand
        self._minds_listings = False  # it goes through steps again, whose files are there already
        self._is_resumed = False
        self._listing: str | None = None  # what a replay has found of those
        self._caught_up = 0.0  # when the checkpoint was written that it has arrived at
        self._from_later: set[str] = set()  # read in the loop, though steps that run again have written them

    def watch(self) -> None:
        folder = self._worker.folder
        if folder.has_begun_training():
            self._since, self._until = (folder.began(each) for each in (1, self._worker.attempt))
            sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.listdir", "os.scandir"):
            return
        with interruptions.suppress(OSError, TypeError, ValueError):  # a descriptor, or no such file
            path = os.path.abspath(os.fsdecode(args[event == "os.rename"] or "."))
            if event == "open":
                self._opened(path, args[2])
            elif event == "os.rename":
                self._replaced(path)
            elif self._minds_listings:
                self._listed(Path(path))

    def _listed(self, folder: Path) -> None:
        """As a script does to number its next checkpoint, or to delete the oldest."""
        since = self._first_began
        if folder.stat().st_mtime < since or not _is_for_the_script():
            return
        with replaced(self, "_minds_listings", False):
            numbered = [each for each in folder.glob("*[0-9]*") if "safelaunch" not in each.name]
        found = (each for each in numbered if not self._worker.folder.root.is_relative_to(each))
        if name := min((each.name for each in found if since < each.lstat().st_mtime < self._until), default=None):
            self._listing = f"the script has listed a folder that holds the {name} of the last attempt"
            if not self._is_resumed:
                self._worker.doubt("resume", self._listing)

    def has_caught_up(self, saved_at: float, left_out: str | None) -> None:
        """A replay has. Its deletions were refused, so a listing has misled it only if it has `left_out` a save."""
        self._minds_listings, self._caught_up = False, saved_at
        if self._listing and left_out:
            self._worker.doubt("resume", f"{self._listing}, and has not saved {left_out} where that attempt did")

    def _opened(self, path: str, flags: int) -> None:
        if path.startswith(str(self._worker.folder.root)) or ".safelaunch/" in path:
            return
        if flags & os.O_TRUNC or (flags & os.O_CREAT and not os.path.exists(path)):
            self._replaced(path)
        elif flags & os.O_APPEND:
            self._appended(path, os.stat(path).st_mtime)
        elif _is_for_the_script():
            self._read(path)

    def _replaced(self, path: str) -> None:
        """As a history is that the script loads, extends and saves."""
        self._spoilt.pop(path, None)
        if path in self._from_later:
            self._worker.doubt("resume", f"the script has added to the {os.path.basename(path)} of the last attempt")

    def _is_written_again(self, time: float) -> bool:
        """Only the steps that a framework skips do not write their lines again."""
        return self._since <= time < self._until and not (self._worker.adopted and time <= self.resumed_from)

    def _appended(self, path: str, time: float) -> None:
        if self._is_written_again(time):
            self._spoilt[path] = _APPENDED

    def has_earlier_lines(self, path: str) -> bool:
        """The script appends to it, and has not emptied it since an earlier attempt did the same."""
        return self._spoilt.get(path) == _APPENDED

    def _read(self, path: str) -> None:
        if log_files_of(self._worker).has_lost_lines(Path(path)):
            self.note_loss(Path(path))
        if why := self._spoilt.get(path):
            self._worker.doubt("resume", f"the script has read {os.path.basename(path)}, which {why}")
        time = os.stat(path).st_mtime
        if 0 < self._first_began < time and self._is_written_again(time):
            self._from_later.add(path)
            if time > self._caught_up and _is_a_note(path):
                name = os.path.basename(path)
                self._worker.doubt("resume", f"the script has read the {name} that later steps had written")
        if not self._worker.adopted and time < self._until:
            self._newest = max(self._newest, (time, os.path.basename(path)))

    def note_loss(self, path: Path) -> None:
        self._spoilt[str(path)] = "lacks what the finished steps had written"

    def loop_begins(self, loop: str, *, is_resumed: bool) -> None:
        (time, name), since = self._newest, first_began(self._worker, loop)
        self._first_began, self._is_resumed, self._listing, self._caught_up = since, is_resumed, None, 0
        self._minds_listings = bool(since) and not (is_resumed and self._worker.adopted)
        if 0 < since < time:
            self._worker.doubt("resume", f"before its training, the script has read the {name} of the last attempt")


read_back_of = functools.cache(ReadBack)


def first_began(worker: Worker, loop: str) -> float:
    """By the clock of the file system, or nought if that is not known."""
    with interruptions.suppress(OSError):
        return worker.folder.first_start(loop, identity.place()[0]).stat().st_mtime
    return 0.0


def _is_a_note(path: str) -> bool:
    """Such as the best score so far."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return os.path.getsize(path) < _SMALL and not any(name.startswith(_NOT_NOTES) for name in names)


def _is_for_the_script() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if own_code.is_own(frame.f_code.co_filename):
            return True
        name, code = frame.f_globals.get("__name__", ""), frame.f_code
        is_a_patch = name.startswith("safelaunch.") and "original" in (*code.co_varnames, *code.co_freevars)
        if not (is_a_patch or name.startswith((__name__, *_READERS))):
            return False
    return False
