"""The files that a replay makes. They may hold untrained weights, and a replay that is killed cannot delete them."""

from __future__ import annotations

import json
from pathlib import Path

from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions


def _own_list(worker: Worker) -> Path:
    return worker.folder.stand_ins(worker.attempt) / worker.journal.writer


def note(worker: Worker, path: Path) -> None:
    """Before it is made."""
    with worker.guard("folders"):
        _own_list(worker).parent.mkdir(exist_ok=True)
        with _own_list(worker).open("a") as file:
            file.write(json.dumps(str(path.absolute())) + "\n")


def release(worker: Worker) -> None:
    """The replay has ended, and has deleted those that were wrong."""
    with worker.guard("folders"):
        _own_list(worker).unlink(missing_ok=True)


def clear_away(worker: Worker) -> None:
    """Before the script runs. A file that a later attempt has written in the same place stays."""
    folder = worker.folder
    for attempt in range(1, worker.attempt):
        lines = [line for each in folder.stand_ins(attempt).glob("*") for line in each.read_text().split("\n")[:-1]]
        for listed in map(Path, map(json.loads, lines)):
            for path in (listed, *listed.rglob("*")):
                with interruptions.suppress(OSError):  # another rank may have been first
                    if path.is_file() and folder.began(attempt) <= path.stat().st_mtime < folder.began(attempt + 1):
                        path.unlink()
