"""The commands that a script runs on its saved files, such as `cp last.pt best.pt` or an upload.

In a replay those files hold the weights of later steps, and the earlier attempt has run the commands already.
"""

from __future__ import annotations

import contextlib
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


def leave_out(guard: FileGuard, patches: contextlib.ExitStack) -> None:
    def system(original: Callable[[Any], int], command: Any) -> int:
        return 0 if guard.is_done_already(named_by(command)) else original(command)

    def start(original: Callable[..., None], child: Any, args: Any, *others: Any, **options: Any) -> None:
        if guard.is_done_already(named_by(args)):
            args, options = "true", {**options, "executable": None}
        original(child, args, *others, **options)

    patches.enter_context(wrapped(os, "system", system))
    patches.enter_context(wrapped(subprocess.Popen, "__init__", start))


def named_by(command: Any) -> Callable[[Path], bool]:
    """Tells whether it names a file, or its folder. Any command may name the working folder, or one above that."""
    given = list(map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command]))
    words = {os.path.abspath(word) for each in given for word in (each, *_BETWEEN_WORDS.split(each)) if word}
    here = Path.cwd()

    def names(path: Path) -> bool:
        places = (os.path.abspath(each) for each in (path, *path.parents) if not here.is_relative_to(each))
        return any(place == word or fnmatch.fnmatchcase(place, word) for place in places for word in words)

    return names
