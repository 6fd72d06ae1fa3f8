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

_BETWEEN_WORDS = re.compile(r"""[\s"'=;&|<>]+""")
_A_PATH = re.compile(r"(?!/dev/)[^:*?]*/[^:*?]*")  # of one file on this machine


def leave_out(guard: FileGuard, lack: Callable[[str], None]) -> None:
    def is_done(command: Any, folder: Any = None, *, is_read: bool = False) -> bool:
        """Not if the script wants its output, or if it has a file to make, as in a new output folder."""
        words = words_of(command)
        named = next((each for each in guard.saved() if is_named(each, words, Path(folder or "").absolute())), None)
        paths = (Path(folder or "", word).absolute() for word in words if _A_PATH.fullmatch(word))
        if named and (is_read or not (guard.stays(named) and all(map(guard.stays, paths)))):
            lack(f"the script gives {named.name} to another program")
        return bool(named)

    def system(original: Callable[[Any], int], command: Any) -> int:
        return 0 if is_done(command) else original(command)

    def start(original: Callable[..., None], child: Any, args: Any, *others: Any, **options: Any) -> None:
        if is_done(args, options.get("cwd"), is_read=options.get("stdout") not in (None, subprocess.DEVNULL)):
            args, options = "true", {**options, "executable": None}
        original(child, args, *others, **options)

    guard.patches.enter_context(wrapped(os, "system", system))
    guard.patches.enter_context(wrapped(subprocess.Popen, "__init__", start))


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
