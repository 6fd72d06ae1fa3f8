"""`safelaunch runs`. It reads only the first node's file of each run, so many long runs are listed quickly."""

from __future__ import annotations

import shlex
from pathlib import Path

from safelaunch.core.folder import RunFolder
from safelaunch.core.journal import Reader
from safelaunch.core.values import immutable
from safelaunch.report import answers
from safelaunch.report.history import History
from safelaunch.report.printable import printable
from safelaunch.report.reading import runs_in
from safelaunch.report.summary import summarise
from safelaunch.supervise import runs
from safelaunch.supervise.console import duration

_COMMAND_WIDTH = 70


@immutable
class Listed:
    """This is one run as `safelaunch runs` lists it."""

    run: str
    folder: str
    started: float | None
    seconds: float
    outcome: str
    attempts: int
    command: list[str]


def listed(run_dir: Path | None) -> list[Listed]:
    return [_listed(folder) for folder in runs_in(run_dir)]


def rows(found: list[Listed]) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [("Run", "Started", "Time", "Outcome", "Attempts", "Command")]
    for run in found:
        command = printable(shlex.join(run.command))
        command = command if len(command) <= _COMMAND_WIDTH else command[: _COMMAND_WIDTH - 3] + "..."
        times = (answers.moment(run.started), duration(run.seconds))
        table.append((printable(run.run), *times, printable(run.outcome), str(run.attempts), command))
    return table


def _listed(folder: RunFolder) -> Listed:
    live = runs.is_live(folder)
    run = summarise(History(Reader(folder.journal, runs.LEADER).news()), folder.root, live=live)
    return Listed(run.run, run.folder, run.started, run.seconds, run.outcome, len(run.attempts), run.command)
