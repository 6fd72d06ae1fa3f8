"""The run's only state: versioned JSON lines, one file for each writer."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from safelaunch.core import interruptions
from safelaunch.core.codec import FORMAT, decode, encode
from safelaunch.core.records import RECORDS
from safelaunch.core.values import immutable

R = TypeVar("R")

_NAMES = {cls: re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower() for cls in RECORDS}
_TYPES = {name: cls for cls, name in _NAMES.items()}


@immutable
class Entry(Generic[R]):
    """An entry is one record of the journal, with its time, its attempt and its writer."""

    record: R
    time: float  # by the writer's own clock
    attempt: int
    writer: str


def select(entries: Iterable[Entry[Any]], kind: type[R], *, attempt: int | None = None) -> list[Entry[R]]:
    return [entry for entry in entries if type(entry.record) is kind and attempt in (None, entry.attempt)]


def writer_name(host: str, pid: int, attempt: int) -> str:
    """The name of a job's process in the journal."""
    return f"{attempt}-{host}-{pid}"


class Journal:
    """A journal appends to one writer's file, from any thread. A full disk loses the record and nothing else."""

    def __init__(self, folder: Path, writer: str, *, attempt: int = 0) -> None:
        self.writer = writer
        self.attempt = attempt
        self._path = folder / f"{writer}.jsonl"
        self._torn = self._path.exists()  # an earlier writer may have died in the middle of a line

    def write(self, record: Any) -> Entry[Any]:
        entry = Entry(record, round(time.time(), 3), self.attempt, self.writer)
        head = {"v": FORMAT, "type": _NAMES[type(record)], "time": entry.time, "attempt": entry.attempt}
        line = b"\n" * self._torn + json.dumps({**head, **encode(record)}, default=str).encode() + b"\n"
        self._torn = True
        with interruptions.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            # Closing after each record is what makes it visible to other NFS clients.
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                self._torn = os.write(file, line) < len(line)
            finally:
                os.close(file)
        return entry


def parse(line: bytes, writer: str) -> Entry[Any] | None:
    """None for a torn line, and for a record that this version does not know."""
    try:
        data = json.loads(line)
        return Entry(decode(_TYPES[data["type"]], data), float(data["time"]), int(data["attempt"]), writer)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


class Reader:
    """A reader follows the journal's files whose names match `pattern`."""

    def __init__(self, folder: Path, pattern: str = "*") -> None:
        self._folder = folder
        self._pattern = f"{pattern}.jsonl"
        self._offsets: dict[str, int] = {}

    def news(self) -> list[Entry[Any]]:
        """The entries since the last call, by attempt and time."""
        entries = []
        paths = sorted(self._folder.glob(self._pattern))
        for path in paths:
            offset = self._offsets.get(path.name, 0)
            with interruptions.suppress(OSError), path.open("rb") as file:
                file.seek(offset)
                whole, newline, _ = file.read().rpartition(b"\n")
                self._offsets[path.name] = offset + len(whole) + len(newline)
                writer, lines = path.stem, self.sift(whole + newline, path, len(paths)).splitlines()
                entries += [entry for line in lines if line and (entry := parse(line, writer))]
        return sorted(entries, key=lambda entry: (entry.attempt, entry.time))

    def sift(self, text: bytes, path: Path, files: int) -> bytes:
        """Of the new lines in one of so many files, those that are worth parsing."""
        return text


def read(folder: Path) -> list[Entry[Any]]:
    return Reader(folder).news()
