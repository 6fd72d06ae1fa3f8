"""When a remedy that runs parts of a pass apart, or twice, is checked against the true gradient, and what follows."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.core.rungs import Capability, Treatment

REEXECUTING: tuple[Capability, ...] = (
    "micro_batch",
    "chunked_loss",
    "checkpointing",
)  # the likeliest to be wrong first
# Shares of the gradient's size: for float32, and for a pass with half precision or TF32 in it.
FINE, COARSE = 2e-4, 3e-2


def suspects(treatment: Treatment) -> list[Capability]:
    return [name for name in REEXECUTING if name in treatment.rungs]


@dataclass
class Schedule:
    """A schedule asks for a check at the 1st, 2nd, 4th, 8th... treated batch, and whenever the pass has a new form."""

    treated: int = 0
    due: int = 1
    form: object = None
    unchecked_since: int | None = None  # the step of the first batch that was treated after the last check

    def is_due(self, form: object) -> bool:
        return self.treated + 1 >= self.due or form != self.form

    def note_checked(self, form: object) -> None:
        self.treated += 1
        self.due, self.form, self.unchecked_since = max(self.due, 2 * self.treated), form, None

    def note_unchecked(self, step: int) -> None:
        self.treated += 1
        self.unchecked_since = step if self.unchecked_since is None else self.unchecked_since
