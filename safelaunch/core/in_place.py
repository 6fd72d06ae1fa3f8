"""What a running worker does short of answering an exhaustion: before memory runs out, and when a rung misfires."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from safelaunch.core import ladder, words
from safelaunch.core.memory import Footprint, Shape, size_text
from safelaunch.core.policy import Policy
from safelaunch.core.records import Decision, Diagnosis, Failure, Remedies
from safelaunch.core.rungs import ON_BATCHES, RUNGS, SETTINGS, Capability, Treatment
from safelaunch.core.values import immutable

_SEGMENT_BYTES = 20 * 2**20  # the CUDA allocator takes this much at a time for tensors of 1 to 10 MiB
_ROUNDING = 1.1  # and leaves the end of each segment unused


@immutable
class Situation:
    """A situation is what a worker may do at one step, and what it has done already. Each method is one decision."""

    policy: Policy
    remedies: Remedies
    can: frozenset[str]
    stage: str = ""
    step: int = 0

    def before_batch(self, held: Footprint, shape: Shape, fitted: Shape) -> Decision | None:
        """For a batch that is predicted to fail, where a failure could not be redone."""
        on_host = held.device == "cpu"
        can = self.can & {*ON_BATCHES, "split_reruns", *["allocator"] * on_host}
        diagnosis = Diagnosis("host_oom" if on_host else "device_oom", "forward", stage=self.stage, step=self.step)
        failure = Failure(diagnosis, "", held, shape, None, fitted, self.remedies, tuple(can))
        decision = ladder.climb(failure, self.policy, in_place=True, certain=False)
        summary = f"before memory runs out, {decision.summary}"
        return replace(decision, summary=summary) if decision.action == "redo" else None

    def instead_of_spill(self, failure: Failure) -> Decision | None:
        """`failure` is what would have happened without spill, which has become too dear or is no cure."""
        failure = replace(failure, remedies=self.remedies, can=tuple(self.can - {"spill"}))
        decision = ladder.climb(failure, self.policy, in_place=True, certain=False)
        if decision.action != "redo" and not failure.shape and "rescue" in self.can:
            decision = ladder.climb(failure, self.policy, in_place=False, certain=False)
        summary = f"memory keeps running short; {decision.summary}"
        return replace(decision, summary=summary) if decision.rungs else None

    def after_check(self, name: Capability, why: str) -> Decision:
        remedies = replace(self.remedies, barred=(*self.remedies.barred, name))
        return Decision("redo", f"{words.remedy(name)} is ruled out: {why}", self.stage, remedies, step=self.step)

    def after_uneven_parts(self) -> Decision:
        """Some gradients of the step may have gone out already."""
        why = "a few samples use other weights than the rest, and the ranks would mix up their gradients"
        return self.after_wrong_split(why)

    def after_wrong_split(self, why: str) -> Decision:
        """The script has its results already, so the batch cannot be run again."""
        return replace(self.after_check("micro_batch", why), action="relaunch")

    def after_replay(self, *, has_another: bool) -> Decision:
        """One that could not vouch for itself would do no better next time, but for another checkpoint."""
        if has_another:
            return Decision("relaunch", "going back to an earlier step", self.stage, self.remedies, step=self.step)
        remedies = replace(self.remedies, barred=(*self.remedies.barred, "resume"))
        return Decision("relaunch", "the loop cannot be resumed", self.stage, remedies, step=self.step)

    def with_the_others(self) -> Decision:
        """Under lockstep, a rank that had no need of it takes the budget of another."""
        return Decision("redo", "batches now run as on the other ranks", self.stage, self.remedies, step=self.step)

    def after_inference(self, name: str, shape: Shape, rows: int, *, is_armed: bool) -> Decision | None:
        """Work without gradients has run out of memory with so many rows. `is_armed`: spill is, only now."""
        if is_armed:
            summary = f"{name} now offloads whatever does not fit"
            return Decision("redo", summary, self.stage, self.remedies, ("spill",), self.step)
        if rows < 2 or "eval_batch" not in self.policy.remedies:
            return None
        half = -(-rows // 2)
        summary = f"{name} now runs on {half} of its {shape.rows} samples at a time"
        treatment = Treatment(half * shape.length)
        return Decision("redo", summary, self.stage, self.remedies, ("eval_batch",), self.step, treatment)

    def before_temporaries(self, size: int, coming: int, free: float) -> Decision | None:
        """For an optimizer step on a card that takes `size` bytes while it runs, and adds `coming` bytes of state."""
        if size and free < _ROUNDING * (coming + size) + _SEGMENT_BYTES and self._may("single_tensor"):
            return self._taking({"single_tensor": f"{SETTINGS['single_tensor'].text}, which spares {size_text(size)},"})
        return None

    def before_new_state(self, held: Footprint, coming: int, swing: float) -> Decision | None:
        """For an optimizer step that adds `coming` bytes of state. A pass takes `swing` bytes."""
        if held.limit is None:
            return None
        taken = self._offload("offload_idle", held.idle_optimizer, held) if is_crowded(held, coming, swing) else {}
        room = held.limit - held.used - coming + held.idle_optimizer * bool(taken)
        if room < 2 * held.largest:  # a step needs two temporaries of a parameter's size
            taken.update(self._offload("offload_optimizer", held.optimizer + coming, held))
        return self._taking(taken)

    def against_growth(self, held: Footprint, *, is_state: bool) -> Decision | None:
        """The limit is a few steps away. `is_state`: it is the optimizer state of frozen layers that grows."""
        if is_state:
            return self._taking(self._offload("offload_idle", held.idle_optimizer, held))
        if {"rescue", "resume"} <= self.can and "restart" in self.policy.remedies:
            return Decision("relaunch", "growth", self.stage, self.remedies, step=self.step)
        return None

    def after_error(self, treatment: Treatment, proven: Collection[str]) -> Decision | None:
        """A rung that brings an error before it has worked once is undone."""
        suspects = [name for name in treatment.rungs if RUNGS[name].risk and name not in proven]
        if not suspects:
            return None
        name = max(suspects, key=lambda name: RUNGS[name].risk)
        remedies = replace(self.remedies, barred=(*self.remedies.barred, name))
        return Decision("redo", words.undone(name), self.stage, remedies, step=self.step)

    def after_collective(self, why: str) -> Decision:
        """The ranks talk inside a pass that one of them had begun to treat alone."""
        remedies = replace(self.remedies, lockstep=True)
        return Decision("relaunch", f"{why}, so all ranks now split alike", self.stage, remedies, step=self.step)

    def _may(self, key: Capability) -> bool:
        return ladder.is_allowed(SETTINGS[key], self.policy, self.remedies, self.can)

    def _offload(self, key: Capability, size: int, held: Footprint) -> dict[Capability, str]:
        fits_below = ladder.ROOM_BELOW * size <= (held.spare_below or 0)
        return {key: f"{SETTINGS[key].text} ({size_text(size)})"} if fits_below and self._may(key) else {}

    def _taking(self, texts: dict[Capability, str]) -> Decision | None:
        if not texts:
            return None
        remedies = replace(self.remedies, settings={**self.remedies.settings, **{str(key): True for key in texts}})
        rungs = tuple(dict.fromkeys(SETTINGS[key].rung for key in texts))
        summary = f"{' and '.join(texts.values())} before memory runs out"
        return Decision("redo", summary, self.stage, remedies, rungs, self.step)


def is_crowded(held: Footprint, coming: int, swing: float) -> bool:
    """By the state of frozen layers. What the allocator holds free may be in pieces too small to use."""
    if held.limit is None or not held.idle_optimizer:
        return False
    return held.limit - held.used - held.slack < max(swing, 3 * held.largest) + 3 * coming
