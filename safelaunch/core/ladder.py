"""The rungs that answer one exhaustion of the memory that the model trains in.

A worker in the middle of a step and the supervisor between attempts both ask `climb`.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from safelaunch.core import cost, need, words
from safelaunch.core.memory import Budget, Footprint, size_text
from safelaunch.core.policy import Policy
from safelaunch.core.records import Decision, Failure, Remedies
from safelaunch.core.rungs import ON_BATCHES, RUNGS, SETTINGS, Setting, Treatment

MARGIN = 0.85  # of the measured room that a pass is planned to fill
TRIFLE = 0.03  # a setting that saves less than this share of the room waits until nothing else is left
HOPELESS = 2.0  # a prediction this many times the room counts as a failure; below that, only a real one does
ROOM_BELOW = 1.2  # times what is offloaded must be free in the tier below


def climb(failure: Failure, policy: Policy, *, in_place: bool, repeats: int = 0, certain: bool = True) -> Decision:
    """`repeats` counts earlier failures at this step; `certain` is False after a death that nothing explains.

    In place, the action "relaunch" means that this process can do no more.
    """
    climber = _Climber(failure, policy, in_place=in_place, repeats=repeats)
    if climber.leaks():
        grown = size_text(climber.held.grown)
        return climber.decision(
            f"memory has grown by {grown} since the first steps; a new process frees it", fresh=True
        )
    spill = _arm_spill(failure, policy, in_place=in_place)
    if spill and goes_first(policy):
        return spill
    if climber.exact():
        return climber.decision()
    if spill:
        return spill
    if in_place and climber.restart_would_help():
        return climber.decision("the other remedies need a new process", fresh=True)
    if certain and climber.lossy():
        return climber.decision()
    if in_place:
        return climber.decision("nothing more can be done in this process", fresh=True)
    return replace(climber.decision(climber.needs()), action="give_up", rungs=())


def goes_first(policy: Policy) -> bool:
    """Of spill. A recipe that ranks a rung for batches higher wants spill only where that has not been enough."""
    return "spill" in policy.ladder and set(policy.ladder[: policy.ladder.index("spill")]).isdisjoint(ON_BATCHES)


def _arm_spill(failure: Failure, policy: Policy, *, in_place: bool) -> Decision | None:
    """For a failure while it was not armed. Outside the batches of a loop, only a card's second tier can help."""
    diagnosis, before, shape = failure.diagnosis, failure.remedies or Remedies(), failure.shape
    on_card, tokens = diagnosis.kind == "device_oom", shape.tokens if shape else 1
    may_help = on_card or diagnosis.phase != "eval" if shape else on_card and diagnosis.phase in (None, "eval", "save")
    may_help |= not shape and diagnosis.step is None and set(failure.can).isdisjoint(ON_BATCHES)  # no loop is followed
    is_left = "spill" in set(failure.can) & set(policy.ladder) - set(before.barred)
    if not (may_help and is_left and tokens < before.settings.get("spill", math.inf)):
        return None
    what = f"batches of {words.batch(shape)}" if shape else "all parts of the job"
    remedies = replace(before, settings={**before.settings, "spill": tokens})
    summary = f"{what} now offload whatever does not fit"
    return Decision(
        "redo" if in_place else "relaunch", summary, diagnosis.stage or "", remedies, ("spill",), diagnosis.step
    )


def is_allowed(setting: Setting, policy: Policy, remedies: Remedies, can: Collection[str]) -> bool:
    """Whether it may still be taken."""
    is_left = setting.key in can and setting.key not in (*remedies.settings, *remedies.barred)
    return is_left and setting.rung in policy.ladder and setting.slowdown <= (policy.max_slowdown or math.inf)


class _Climber:
    """Adds remedies until the failed work is predicted to fit."""

    def __init__(self, failure: Failure, policy: Policy, *, in_place: bool, repeats: int) -> None:
        self.failure, self.policy, self.in_place, self.repeats = failure, policy, in_place, repeats
        self.held = failure.footprint or Footprint()
        self.before = failure.remedies or Remedies()
        self.able = set(failure.can) - set(self.before.barred)
        self.evaluating = failure.diagnosis.phase == "eval"
        self.shape = failure.shape
        self.taken: list[Setting] = []
        self.is_lossy = self.before.lossy
        self.ceiling, self.exact_relief = math.inf, 0.0  # the lightest exact demand, and the relief that was too little
        self.room = self.held.room
        self.take_allocator()

    def take_allocator(self) -> None:
        """First, because it costs next to nothing. In a heap it is set batch by batch where that can be done."""
        on_device = self.failure.diagnosis.kind == "device_oom"
        # A heap that a failed pass has grown stays in pieces, so a new process gets another try with the same means.
        tried = self.repeats > 0 or bool(self.failure.treatment and self.failure.treatment.rungs)
        wanted = on_device or (not self.in_place and (self.shape is None or tried))
        if wanted and self.allocator_is_left():
            value = "device" if on_device else "host"
            self.taken.append(Setting("allocator", words.ALLOCATOR[value], lambda held: 0, value=value))

    def allocator_is_left(self) -> bool:
        if self.failure.diagnosis.kind == "device_oom" and self.held.is_expandable:
            return False
        return "allocator" in self.able & set(self.policy.ladder) and "allocator" not in self.before.settings

    def leaks(self) -> bool:
        resumable = "rescue" in self.able and "restart" in self.policy.remedies
        return resumable and need.is_leak(self.held)

    def exact(self) -> bool:
        room = self.room if self.shape and self.room < math.inf else 0
        for setting in self.settings(lossy=False):
            if self.fits():
                break
            if self.shape:
                needed = self.demand(self.treatment())
                nothing_else = needed >= self.budget().failed - self.gain()
            else:
                needed = self.failure.diagnosis.requested_bytes or 0
                nothing_else = (
                    bool(self.repeats) or not self.failure.footprint or self.failure.diagnosis.phase != "save"
                )
            if nothing_else or setting.saving(self.held) > TRIFLE * max(needed, room):
                self.taken.append(setting)
        return self.worth_trying()

    def lossy(self) -> bool:
        if self.shape and not self.is_lossy:
            self.ceiling, self.exact_relief = self.demand(self.treatment()), self.relief()
        for rung in self.policy.ladder:
            self.taken += [setting for setting in self.settings(lossy=True) if setting.rung == rung]
            self.is_lossy |= rung == "max_length" or (rung == "micro_batch" and self.policy.lossy_split)
            if rung in ("half_weights", self.policy.ladder[-1]) and self.worth_trying():
                return True
        return False

    def restart_would_help(self) -> bool:
        """Before the training is changed, whatever only a new process can do gets its turn."""
        if not self.policy.rescue or ("rescue" not in self.able and self.failure.diagnosis.step):
            return False
        fragmented = self.allocator_is_left() and self.held.slack > 0.25 * max(self.room, 0)
        return fragmented or any(not setting.in_place for setting in self.usable())

    def usable(self) -> list[Setting]:
        spare = self.held.spare_below
        found = []
        for setting in SETTINGS.values():
            if setting in self.taken or not is_allowed(setting, self.policy, self.before, self.able):
                continue
            saving = setting.saving(self.held)
            if setting.spills and spare is not None and ROOM_BELOW * saving + self.gain(spilled=True) > spare:
                continue
            if self.failure.footprint is None or saving > 0:
                found.append(setting)
        return sorted(found, key=lambda setting: self.policy.ladder.index(setting.rung))

    def settings(self, *, lossy: bool) -> list[Setting]:
        usable = [setting for setting in self.usable() if setting.in_place or not self.in_place]
        return [setting for setting in usable if (setting.rung == "half_weights") == lossy]

    def gain(self, *, spilled: bool = False) -> float:
        keys = {setting.key for setting in self.taken}
        counted = [s for s in self.taken if not (s.key == "zero_stage_2" and "zero_stage_3" in keys)]
        return sum(setting.saving(self.held) for setting in counted if setting.spills or not spilled)

    def fits(self) -> bool:
        if self.shape:
            return self.demand(self.treatment()) <= self.budget().aim
        request = max(self.failure.diagnosis.requested_bytes or 0, 2 * self.held.largest)
        # A relaunch is dear: take half as much again as seems to be missing, and everything after a second miss.
        missing = max(request, 1.5 * (request - self.room))
        return self.repeats == 0 and self.failure.footprint is not None and self.gain() > missing

    def worth_trying(self) -> bool:
        if not self.shape:
            return bool(self.taken) and not self.hopeless(self.failure.diagnosis.requested_bytes or 0)
        needed = self.demand(self.treatment())
        return (bool(self.taken) or needed < self.budget().failed) and not self.hopeless(needed)

    def hopeless(self, needed: float) -> bool:
        if self.in_place or self.held.limit is None:
            return False  # trying costs one step
        weights = self.held.trainable + self.held.frozen + self.held.gradients + self.held.optimizer
        available = max(self.room + self.held.pending, 0) + weights
        return weights + self.held.pending + needed - self.gain() > HOPELESS * available

    def budget(self) -> Budget:
        assert self.shape
        earlier = self.before.eval_budget if self.evaluating else self.before.budget
        share = 1 / (1 + (self.failure.diagnosis.step or 0)) if self.failure.fitted else 1.0
        blank = Budget(0, 0, self.held.appetite, self.held.device, share)
        failed = cost.demand(self.shape, self.failure.treatment or Treatment(), blank, self.policy)
        # Where the measured room explains the failure, it can be trusted. Otherwise only the failure can.
        shrink = 0.8 if failed > self.room and not self.repeats else 0.5 / (1 + self.repeats * (not self.in_place)) ** 2
        shrink = max(shrink, 0.6) if self.is_lossy else shrink  # a further try costs less than data cut for nothing
        aim = min(MARGIN * self.room, shrink * failed)
        if self.failure.fitted and not self.repeats:
            aim = max(aim, min(cost.demand(self.failure.fitted, Treatment(), blank, self.policy), 0.9 * failed))
        if earlier and earlier.appetite == blank.appetite:
            failed = min(failed, earlier.failed)
        relief = self.relief()
        failed = min(failed + relief, self.ceiling + (relief - self.exact_relief))
        return replace(blank, aim=aim + MARGIN * relief, failed=failed)

    def relief(self) -> float:
        """The allocator's setting may make just the difference."""
        if all(setting.key != "allocator" for setting in self.taken):
            return self.gain()
        return self.gain() + (self.held.slack if self.failure.diagnosis.cause == "fragmentation" else 1)

    def treatment(self) -> Treatment:
        assert self.shape
        return cost.choose(self.shape, self.budget(), self.policy, self.able, lossy=self.is_lossy)

    def demand(self, treatment: Treatment) -> float:
        assert self.shape
        return cost.demand(self.shape, treatment, self.budget(), self.policy)

    def decision(self, summary: str | None = None, *, fresh: bool = False) -> Decision:
        diagnosis = self.failure.diagnosis
        base = Decision("redo" if self.in_place else "relaunch", summary or "", diagnosis.stage or "", self.before)
        if fresh:
            return replace(base, action="relaunch", step=diagnosis.step)
        settings = {**self.before.settings, **{str(setting.key): setting.value for setting in self.taken}}
        remedies = replace(self.before, settings=settings, lossy=self.is_lossy)
        changes = [setting.text for setting in self.taken]
        rungs = [setting.rung for setting in self.taken]
        slowdown = math.prod(setting.slowdown for setting in self.taken)
        treatment, needed = None, 0.0
        if self.shape:
            treatment, budget = self.treatment(), self.budget()
            needed = self.demand(treatment)
            remedies = replace(remedies, **{"eval_budget" if self.evaluating else "budget": budget})  # type: ignore[arg-type]
            slowdown *= 1 + (cost.slowdown(self.shape, treatment, self.able) - 1) * budget.share * (not self.evaluating)
            changes += [words.treated(self.shape, treatment, self.policy.min_micro_batch)] * bool(treatment.rungs)
            rungs += ["eval_batch" if self.evaluating and rung == "micro_batch" else rung for rung in treatment.rungs]
        held = self.held.used + need.weights_to_come(self.held) + self.held.pending
        return replace(
            base,
            summary=summary or "; ".join(changes),
            remedies=remedies,
            rungs=tuple(dict.fromkeys(rungs)),
            step=diagnosis.step,
            treatment=treatment,
            predicted_bytes=max(0, int(held - self.gain() + needed)) or None,
            slowdown=round(slowdown, 3),
        )

    def needs(self) -> str:
        """Without a graph, or where spill moves that away, what must fit is the operation that failed."""
        is_large = (self.failure.diagnosis.requested_bytes or 0) > self.room / 4
        may_spill = "spill" in self.policy.ladder and "spill" not in self.before.barred
        is_one_operation = is_large and (self.evaluating or may_spill)
        passing = self.demand(self.treatment()) / MARGIN if self.shape and not is_one_operation else 0
        return need.needs(self.failure, passing, self.rungs_that_would_help)

    def rungs_that_would_help(self, missing: float) -> list[str]:
        left_out = [s for s in SETTINGS.values() if s.rung not in self.policy.ladder and s.key in self.able]
        rungs = [setting.rung for setting in left_out if setting.saving(self.held) > missing]
        if self.shape:
            now = self.demand(self.treatment())
            for rung in self.able & RUNGS.keys() & set(ON_BATCHES):
                wider = replace(self.policy, ladder=(*self.policy.ladder, rung))
                budget = replace(self.budget(), aim=0, failed=0)
                lighter = cost.choose(self.shape, budget, wider, self.able, lossy=True)
                if rung not in self.policy.ladder and now - self.demand(lighter) > missing / 2:
                    rungs.append(rung)
        return sorted(set(rungs))
