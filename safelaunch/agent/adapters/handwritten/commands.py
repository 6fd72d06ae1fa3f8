"""The commands that a script runs on its saved files, such as `cp last.pt best.pt` or an upload.

In a replay those files hold the weights of later steps, and the earlier attempt has run the commands already.
"""

from __future__ import annotations

import fnmatch
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoint.files import FileGuard
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.core import interruptions
from safelaunch.watch.reads import Reads

_BETWEEN_WORDS = re.compile(r"""[\s"'=;&|<>]+""")
_GIVES = "the script gives {} to another program"
_A_PATH = re.compile(r"(?!/dev/)[^:*?]*/[^:*?]*|\w[\w.-]*\.[a-z]\w{0,4}")  # of one file on this machine


class Commands:
    """One that names such a file is left out. Any other runs, and the kernel tells whether it has read one."""

    def __init__(self, guard: FileGuard, lack: Callable[[str], None], doubt: Callable[[str], None]) -> None:
        self._guard, self._lack, self._doubt = guard, lack, doubt
        self._left_out: list[subprocess.Popen[Any]] = []
        self._reads: Reads | None = None
        self._children: list[subprocess.Popen[Any]] = []
        guard.patches.enter_context(wrapped(os, "system", self._system))
        guard.patches.enter_context(wrapped(subprocess.Popen, "__init__", self._start))
        guard.patches.callback(self._stop_watching)

    def _is_done(self, command: Any, folder: Any = None, *, is_read: bool = False) -> bool:
        """Not if the script wants its output, or if it has a file to make, as in a new output folder."""
        guard, words = self._guard, words_of(command)
        named = next((each for each in guard.saved() if is_named(each, words, Path(folder or "").absolute())), None)
        paths = (Path(folder or "", word).absolute() for word in words if _A_PATH.fullmatch(word))
        if named and (is_read or not (guard.stays(named) and all(map(guard.stays, paths)))):
            self._lack(_GIVES.format(named.name))
        return bool(named)

    def _system(self, original: Callable[[Any], int], command: Any) -> int:
        if self._is_done(command):
            return 0
        self._watch()
        status = original(command)
        self.look()
        return status

    def _start(self, original: Callable[..., None], child: Any, args: Any, *others: Any, **options: Any) -> None:
        if self._is_done(args, options.get("cwd"), is_read=options.get("stdout") not in (None, subprocess.DEVNULL)):
            original(child, "true", *others, **{**options, "executable": None})
            self._left_out.append(child)
        else:
            self._watch()
            original(child, args, *others, **options)
            self._children.append(child)

    def _watch(self) -> None:
        for path in filter(self._guard.may_be_wrong, filter(Path.is_file, self._guard.saved())):
            try:
                self._reads = self._reads or Reads()
                self._reads.watch(path)
            except OSError as error:
                interruptions.pass_on(error)
                self._lack(f"the script starts another program, which may read {path.name}")

    def look(self) -> None:
        """The kernel does not say who has read, so it watches only while a command may be running."""
        if any(each.returncode is None for each in self._left_out):  # the script has not waited for it
            self._doubt("a command on a checkpoint ran in the background, and may not have finished before the failure")
        self._left_out.clear()
        self._children = [each for each in self._children if each.poll() is None]
        path = self._reads.first() if self._reads else None
        if not self._children:
            self._stop_watching()
        if path:
            self._lack(_GIVES.format(path.name))

    def _stop_watching(self) -> None:
        if self._reads:
            self._reads.close()
        self._reads = None


def words_of(command: Any) -> list[str]:
    given = map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command])
    return [word for each in given for word in _BETWEEN_WORDS.split(each) if word]


def is_named(path: Path, words: list[str], folder: Path) -> bool:
    """By its name, since a command may change its folder, or by a pattern or a folder that holds it.

    Any command may name the working folder, or one above that."""
    patterns = [os.path.abspath(folder / word) for word in words]
    places = [os.path.abspath(each) for each in (path, *path.parents) if not Path.cwd().is_relative_to(each)]
    is_matched = any(place == each or fnmatch.fnmatchcase(place, each) for place in places for each in patterns)
    return is_matched or any(os.path.basename(word) == path.name for word in words)
