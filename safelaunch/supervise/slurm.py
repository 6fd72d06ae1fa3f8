"""What Slurm knows of this job: its time limit, and whether it may be requeued."""

from __future__ import annotations

import re
import subprocess
import threading
import time
from collections.abc import Mapping

_COMMAND_SECONDS = 10.0  # slurm.conf's default MessageTimeout
_ASK_SECONDS = 1800.0  # sites ask that the controller be left in peace


class TimeLimit:
    """The time limit follows the Slurm job's end time, which an administrator may move."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        end = environ.get("SLURM_JOB_END_TIME", "")  # set since Slurm 23.02
        self._end = float(end) if end.isdecimal() and float(end) > time.time() else float("inf")
        self._began = time.time()
        if job := environ.get("SLURM_JOB_ID"):
            threading.Thread(target=self._follow, args=(job,), daemon=True).start()

    @property
    def left(self) -> float:
        return self._end - time.time()

    def is_near(self, needed: float) -> bool:
        """Never before half the allocation is used, so that a short one still gets some training done."""
        return self._end < float("inf") and self.left < min(needed, (self._end - self._began) / 2)

    def _follow(self, job: str) -> None:
        while (fields := _show(job)) and (limit := _seconds(fields.get("TimeLimit", ""))):
            self._end = time.time() + limit - (_seconds(fields.get("RunTime", "")) or 0)
            time.sleep(min(_ASK_SECONDS, max(self.left / 2, 30)))


def requeue(job: str, *, by_sigterm: bool) -> str:
    """Puts the job back in the queue unless someone meant to end it. Returns what happened, as a line."""
    fields = _show(job)
    state = fields.get("JobState", "unknown")
    preempted = fields.get("PreemptTime", "None") != "None" or state == "PREEMPTED"
    timed_out = state == "TIMEOUT" or fields.get("Reason") == "TimeLimit"
    if state == "CANCELLED" or not (preempted or timed_out or (state == "RUNNING" and not by_sigterm)):
        return f"job {job} is not requeued, since it {'was cancelled' if fields else 'could not be looked up'}"
    return f"job {job} is requeued" if _scontrol("requeue", job) is not None else f"Slurm refused to requeue job {job}"


def _show(job: str) -> dict[str, str]:
    # Of a repeated name the first stands: later ones may come from the job's own comment or command.
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("--oneliner", "show", "job", job) or "")))


def _seconds(text: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1))) if match else None


def _scontrol(*arguments: str) -> str | None:
    try:
        # In its own session, since requeueing signals this job's processes.
        return subprocess.run(
            ["scontrol", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            check=True,
            start_new_session=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
