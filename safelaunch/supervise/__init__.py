"""Launches the job, watches it, and launches it again. Never imports torch."""

from __future__ import annotations

from pathlib import Path

from safelaunch.core.policy import Policy
from safelaunch.supervise.refusal import Refused

__all__ = ["Refused", "run"]


def run(command: list[str], policy: Policy, *, recipe: str, run_dir: Path | None, resume: bool | None) -> int:
    """The exit status. `resume` is True for --resume and False for --fresh. Raises Refused before anything starts."""
    from safelaunch.supervise.relaunching import supervise  # `report` and `doctor` use this package without it

    return supervise(command, policy, recipe=recipe, run_dir=run_dir, resume=resume)
