"""Keeps a replay from appending to the script's logs what an earlier attempt has written there."""

from __future__ import annotations

import builtins
import contextlib
import gc
import io
import itertools
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safelaunch.agent.runtime.patching import wrapped
from safelaunch.core import interruptions


class _Held(NamedTuple):
    file: weakref.ref[Any]  # a script may rely on its being closed as it is dropped
    path: Path
    text: bytearray


class Appends:
    """They are held back until the replay ends. Only the lines that a log lacks are written then, since the earlier
    attempt may have ended with some in a buffer."""

    def __init__(self, has_earlier_lines: Callable[[str], bool], patches: contextlib.ExitStack) -> None:
        self._has_earlier_lines, self._process = has_earlier_lines, os.getpid()
        self._held: dict[Any, _Held] = {}  # by the raw file
        patches.callback(self._release)
        for each in gc.get_objects():
            self._hold(each)
        for owner in (builtins, io):
            patches.enter_context(wrapped(owner, "open", self._open))

    def _open(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._hold(file := original(*args, **kwargs))
        return file

    def _hold(self, file: Any) -> None:
        if type(file) not in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            return
        raw: Any = getattr(getattr(file, "buffer", file), "raw", None)
        if raw is None or (raw in self._held and type(file) is not io.TextIOWrapper):
            return
        is_a_log = not raw.closed and getattr(raw, "mode", None) in ("ab", "ab+")
        if not (is_a_log and self._has_earlier_lines(path := os.path.abspath(str(raw.name)))):
            return
        held = self._held[raw] = _Held(weakref.ref(file), Path(path), bytearray())

        def write(data: Any) -> int | None:
            if os.getpid() != self._process:  # a loader's worker
                return io.FileIO.write(raw, data)
            held.text.extend(data)
            return len(data)

        raw.write = write

    def forward_begins(self) -> None:
        """A log that was closed by now had got its lines. They may hold a time, and so differ from these."""
        for raw in [each for each in list(self._held) if each.closed]:
            del self._held[raw], raw.write

    def _release(self) -> None:
        texts = defaultdict[Path, bytes](bytes)
        for raw, held in list(self._held.items()):
            if (file := held.file()) and not raw.closed:
                file.flush()
            del self._held[raw], raw.write
            texts[held.path] += held.text
        for path, text in texts.items():
            with interruptions.suppress(FileNotFoundError):
                lacking = _lacking(text, path.read_bytes())
                with path.open("ab") as log:
                    log.write(lacking)


def _lacking(text: bytes, log: bytes) -> bytes:
    """The log has all of the text, or ends with its beginning. A kill may have cut that in the middle of a line."""
    tail = (b"\n" + log)[-len(text) - 1 :]
    starts = (found.end() for found in re.finditer(b"\n", tail))
    there = next((len(tail) - start for start in starts if text.startswith(memoryview(tail)[start:])), 0)
    return b"" if text in log else text[there or _among_others(text, log) :]


def _among_others(text: bytes, log: bytes) -> int:
    """How much of the text is there between the lines of other ranks. A few lines might be those of another fold."""
    lines, written = text.splitlines(keepends=True), iter(log.splitlines(keepends=True))
    there = list(itertools.takewhile(lambda line: line in written, lines))
    return sum(map(len, there)) if 2 * len(there) > len(lines) else 0
