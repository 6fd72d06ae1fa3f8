"""The one owner of the paths inside a run folder."""

from __future__ import annotations

from pathlib import Path

from safelaunch.core.values import immutable

PLAN_VARIABLE = "PYTHON_SAFELAUNCH_PLAN"
"""Holds the plan's path. DeepSpeed forwards only a few prefixes to other nodes, and PYTHON is one."""
SHIM_VARIABLE = "PYTHON_SAFELAUNCH_SHIM"
"""Holds the shim's folder, for `safelaunch.pth` in a job that has replaced PYTHONPATH."""


@immutable
class RunFolder:
    """A run folder holds the state of one run. Its name is unique, and also names the folder of its checkpoints."""

    root: Path

    @classmethod
    def of_plan(cls, plan: Path) -> RunFolder:
        return cls(plan.parents[2])

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def receipts(self) -> Path:
        return self.root / "receipts"

    @property
    def seeds(self) -> Path:
        return self.root / "seeds"

    @property
    def made(self) -> Path:
        """Has a file for each worker, with the folders and checkpoints that it has made as lines of JSON."""
        return self.root / "folders.v1"

    @property
    def leases(self) -> Path:
        """One numbered file for each time that the command was given. The highest is renewed while the run lives."""
        return self.root / "leases"

    @property
    def identity(self) -> Path:
        return self.root / "identity.json"

    @property
    def reserve(self) -> Path:
        """Holds disk space that is given up for the next plan when the disk is full."""
        return self.root / "reserve"

    @property
    def attempts(self) -> Path:
        return self.root / "attempts"

    def attempt(self, number: int) -> Path:
        return self.attempts / str(number)

    def last_attempt(self) -> int:
        return _highest(self.attempts)

    def last_lease(self) -> int:
        return _highest(self.leases)

    def plan(self, attempt: int) -> Path:
        return self.attempt(attempt) / "plan.json"

    def began(self, attempt: int) -> float:
        """By the clock of the file system, so that the times of the job's files can be compared with it."""
        return self.plan(attempt).stat().st_mtime

    def orders(self, attempt: int) -> Path:
        return self.attempt(attempt) / "orders"

    def over(self, attempt: int) -> Path:
        """Keeps the agent out of what the job's background work starts once there is no supervisor."""
        return self.attempt(attempt) / "over"

    def heartbeat(self, attempt: int, writer: str) -> Path:
        return self.attempt(attempt) / "pulses" / writer  # as version 1 of the folder names it

    def crash(self, attempt: int, writer: str) -> Path:
        """Where faulthandler writes: empty unless the worker died of a fatal signal other than SIGKILL."""
        return self.attempt(attempt) / "crashes" / writer

    def readings(self, loop: str, rank: int) -> Path:
        return self.receipts / loop / f"readings-{rank}.v1"

    def likeness(self, loop: str, rank: int) -> Path:
        return self.receipts / loop / f"values-{rank}.v1"

    def epoch_starts(self, loop: str, rank: int) -> Path:
        return self.receipts / loop / f"epochs-{rank}.v1"

    def monitors(self, loop: str, rank: int) -> Path:
        return self.receipts / loop / f"monitors-{rank}.v1"

    def first_start(self, loop: str, rank: int) -> Path:
        """How the loop began in the first attempt that got that far. Its time says when."""
        return self.receipts / loop / f"start-{rank}.v1"

    def has_begun_training(self) -> bool:
        return any(self.receipts.glob("*/start-*.v1"))

    def draws(self, attempt: int, stage: str, rank: int) -> Path:
        return self.attempt(attempt) / f"draws-{stage}-{rank}.v1"

    def stand_ins(self, attempt: int) -> Path:
        """For each process that is in a replay, the files that it has made, a line for each."""
        return self.attempt(attempt) / "stand-ins.v1"

    def earlier_logs(self, attempt: int) -> Path:
        """Copies of those that this attempt has emptied."""
        return self.attempt(attempt) / "logs"

    def claims(self, attempt: int) -> Path:
        return self.attempt(attempt) / "claims"


def _highest(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=0)
