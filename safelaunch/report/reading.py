"""Finds a run on disk and reads it, also while it is being written."""

from __future__ import annotations

import os
from pathlib import Path

from safelaunch.core.folder import RunFolder
from safelaunch.report.fields import Summary
from safelaunch.report.history import History
from safelaunch.report.summary import summarise
from safelaunch.report.thinning import Skimmer
from safelaunch.supervise import runs
from safelaunch.supervise.refusal import Refused


def runs_in(folder: Path | None) -> list[RunFolder]:
    """Newest first. The folder that a job was started in will do as well as its run folder."""
    return runs.list_runs(folder) or (runs.list_runs(folder / runs.DEFAULT) if folder else [])


def find(named: str | None, run_dir: Path | None) -> RunFolder:
    """`named` is a run's folder, a folder of runs, or a name that `safelaunch runs` shows."""
    if named and not os.path.isdir(named):
        found = [folder for folder in runs.list_runs(run_dir) if folder.root.name == named]
    else:
        found = runs_in(Path(named) if named else run_dir)
    if not found:
        raise Refused(f"no run in {named or run_dir or 'this folder'}; name the folder that --run-dir was given")
    return found[0]


class Run:
    """This is a run on disk, which can be summarised while it is still being written."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.history = History()
        self._reader = Skimmer(folder.journal)

    def summary(self) -> Summary:
        """As of now. Only what is new since the last call is read."""
        live = runs.is_live(self.folder)  # asked first, or a run that ends meanwhile would seem to have died
        self.history.extend(self._reader.news())
        self.history.read_heartbeats(self.folder)
        return summarise(self.history, self.folder.root, live=live)
