"""When a remedy that runs parts of a pass apart, or twice, is checked against the true gradient, and on how much."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from safelaunch.core.memory import Appetite
from safelaunch.core.rungs import Capability, Treatment

# The likeliest to be wrong comes first.
REEXECUTING: tuple[Capability, ...] = ("micro_batch", "chunked_loss", "checkpointing")
# Shares of the gradient's size: for float32, and for a pass with half precision or TF32 in it.
FINE, COARSE = 2e-4, 3e-2


def suspects(treatment: Treatment) -> list[Capability]:
    split = REEXECUTING[:1] if treatment.part_tokens else ()
    return [*split, *filter(treatment.switches.__contains__, REEXECUTING[1:])]


def is_a_turn(count: int) -> bool:
    """The 1st, 2nd, 4th, 8th... time."""
    return not count & (count - 1)


def tokens_that_fit(appetite: Appetite, room: float, tiers: int, *, evaluating: bool) -> float:
    """In one piece, with so many of spill's tiers. The first moves what is kept for backward, and the second all."""
    kept = 0 if evaluating or tiers else appetite.activations
    return float("inf") if tiers > 1 else room / max(1e-9, kept + 1.5 * appetite.block + appetite.logits)


@dataclass
class Schedule:
    """A schedule asks for a check at the 1st, 2nd, 4th, 8th... treated batch."""

    treated: int = 0
    due: int = 1
    known: set[Hashable] = field(default_factory=set)  # the features of the passes that were checked
    unchecked_since: int | None = None  # the step of the first batch that was treated after the last check
    is_in_doubt: bool = False

    def is_due(self) -> bool:
        return self.is_in_doubt or self.treated + 1 >= self.due

    def note_checked(self, features: set[Hashable]) -> None:
        self.treated, self.unchecked_since, self.is_in_doubt = self.treated + 1, None, False
        self.due, self.known = 2 * self.due if self.treated >= self.due else self.due, self.known | features

    def note_unchecked(self, step: int) -> None:
        self.treated += 1
        self.unchecked_since = step if self.unchecked_since is None else self.unchecked_since

    def bring_forward(self) -> bool:
        """The next batch is to be checked. False if that was known already."""
        was_in_doubt, self.is_in_doubt = self.is_in_doubt, True
        return not was_in_doubt
