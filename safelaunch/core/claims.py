"""How a worker knows its own work of an earlier attempt: it claims each loop and tracker, and counts the claims."""

from __future__ import annotations

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from safelaunch.core import interruptions
from safelaunch.core.folder import RunFolder
from safelaunch.core.records import Plan, Remedies
from safelaunch.core.values import immutable


@immutable
class Claims:
    """These are the claims of one stage in one attempt."""

    folder: RunFolder
    plan: Plan
    stage: str
    script: str  # a digest, as the stage's but without the arguments

    def claim(self, what: str, rank: int) -> int:
        """How many times this rank has claimed `what` before, in any process."""
        folder = self.folder.claims(self.plan.attempt)
        folder.mkdir(parents=True, exist_ok=True)
        for count in itertools.count():
            with contextlib.suppress(FileExistsError):
                (folder / f"{self.stage}.{what}{count}.{rank}.{self.script}").touch(exist_ok=False)
                break
        return count

    def remedies(self) -> Remedies:
        """A shell script may put the time into its arguments, which makes a new stage of the same command."""
        plan, root = self.plan, self.folder.root
        if self.stage in plan.stages or not plan.failed_stage:
            return plan.stages.get(self.stage, Remedies())
        same_script = any(root.glob(f"attempts/*/claims/{plan.failed_stage}.*.{self.script}"))
        own = root.glob(f"attempts/*/claims/{self.stage}.*")
        is_known = any(claim.parent != self.folder.claims(plan.attempt) for claim in own)
        return plan.stages.get(plan.failed_stage, Remedies()) if same_script and not is_known else Remedies()


class Note:
    """A note is a small value that an earlier attempt may have left. A disk that fails only loses it."""

    def __init__(self, path: Path) -> None:
        self._path, self.exists = path, False
        self.earlier: Any = None
        with interruptions.suppress(OSError, ValueError):
            self.earlier, self.exists = json.loads(path.read_text()), True

    def keep(self, value: Any) -> None:
        with interruptions.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(value))
