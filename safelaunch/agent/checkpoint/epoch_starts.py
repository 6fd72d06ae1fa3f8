"""Whether a resume at the start of an epoch gets the batch that the earlier attempt had got there.

That shows data with a state of its own, wherever the state is kept.
"""

from __future__ import annotations

import time
from pathlib import Path

from safelaunch.core import interruptions

_FIRST_EPOCHS, _LEAST_SECONDS = 64, 1.0  # later epochs are noted only so far apart


class EpochStarts:
    """These are the digests of one rank's first batches, each on a line with its step."""

    def __init__(self, path: Path) -> None:
        self._path, self._count, self._step, self._noted = path, 0, -1, 0.0

    def earlier(self, step: int) -> str | None:
        """The first `note` of this attempt ends those of the earlier one."""
        with interruptions.suppress(OSError):
            lines = [] if self._count else self._path.read_text().split("\n")[:-1]  # a kill may have cut the last short
            return next((line.partition(" ")[2] for line in lines if line.startswith(f"{step} ")), None)
        return None

    def note(self, step: int, digest: str) -> None:
        now = time.monotonic()
        if step != self._step and (self._count < _FIRST_EPOCHS or now - self._noted >= _LEAST_SECONDS):
            with interruptions.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a" if self._count else "w") as file:
                    file.write(f"{step} {digest}\n")
            self._count, self._step, self._noted = self._count + 1, step, now
