"""Measures each batch and each failure, and asks the core how the batch is to be run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

import torch

from safelaunch.agent.remedies import Site, allocator, weighting
from safelaunch.agent.runtime import failures, peers, tracebacks
from safelaunch.agent.runtime.appointment import Appointment
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.step import backward
from safelaunch.agent.step.arming import Kind, arming_of
from safelaunch.agent.step.trace_watch import TraceWatch
from safelaunch.agent.step.used_weights import UnevenParts
from safelaunch.core import cost, interruptions, ladder, words
from safelaunch.core.in_place import Situation
from safelaunch.core.memory import Budget, Footprint, Shape
from safelaunch.core.peaks import Peaks
from safelaunch.core.records import Decision, Diagnosis, Failure, Lossy, Measured, Phase, Remedies, Treated
from safelaunch.core.rungs import PLAIN, SWITCHES, Capability, Treatment
from safelaunch.diagnosis import mistakes
from safelaunch.watch import cap

_MOST_REDOS = 12
_FIRST_BATCHES = 2  # are armed, since the optimizer's state comes between them
LossOf = Callable[[Any], Any]


class Control(Protocol):
    """This is what a step may ask of the loop that it is in."""

    def footprint(self, card: str | None = None) -> Footprint: ...

    def carry_out(self, decision: Decision, error: Exception | None = None) -> None: ...


def situation(site: Site, can: Collection[str]) -> Situation:
    return Situation(site.worker.policy, site.worker.remedies, frozenset(can), site.worker.stage, site.status.step)


def foreseen(site: Site, phase: Phase, held: Footprint, requested: int | None = None) -> Failure:
    """The failure that there would have been without spill."""
    kind: Any = "host_oom" if held.device == "cpu" else "device_oom"
    diagnosis = Diagnosis(kind, phase, requested_bytes=requested, stage=site.worker.stage, step=site.status.step)
    return Failure(diagnosis, footprint=held)


class BatchPlanner:
    """The batch planner holds the treatment of the batch in hand, and what earlier batches have shown."""

    def __init__(self, site: Site, control: Control) -> None:
        self.site, self.control, self.evaluating = site, control, site.evaluating
        self.worker, self.status, self.strategy = site.worker, site.status, site.strategy
        self.weighting: weighting.Weighting | None = None
        self.fitted: Shape | None = None
        self.shape = Shape(1, 1)  # of the batch in hand; under lockstep, the largest of any rank
        self._largest = self.shape  # described, for a failure whose batch is no longer at hand
        self.is_record = False  # the batch in hand is the largest so far
        self.loss_is_outside = False  # in the script's own code, where no failure can be caught
        self.unable: set[Capability] = set()
        self.withheld: set[Capability] = set()  # for the batch in hand
        self._without_rows: set[frozenset[Any]] = set()  # the names of inputs, as a batch had them that would not split
        self.treatment = PLAIN
        self._announced = self._most_tokens = 0
        self._noted_step: int | None = None
        self._proven: set[str] = set()
        self._reported: set[tuple[str, ...]] = set()
        self._undone = self._peak = 0
        self._room = math.inf  # for the batch in hand, if it is the largest so far
        self.arming = arming_of(self.worker)
        self._kinds: dict[Treatment | None, Kind] = {}
        self.unprepared: Any = None  # the inputs in hand, if nothing was noted for a redo
        self._too_dear: tuple[Shape, Treatment] | None = None  # a batch that has spilled
        self._is_due = self._is_lossy = False
        self.traces = TraceWatch(site)
        self.appointment: Appointment | None = None  # under lockstep, to change the remedy on all ranks at once

    @property
    def budget(self) -> Budget | None:
        return self._budget_of(self.worker.remedies)

    @property
    def is_deciding(self) -> bool:
        """On a remedy for the next batch. Otherwise it only watches."""
        return bool(self.budget or self._is_due or self._too_dear)

    def _budget_of(self, remedies: Remedies) -> Budget | None:
        return remedies.eval_budget if self.evaluating else remedies.budget

    def able(self, batch: Batch) -> set[Capability]:
        able = {
            name for name in self.status.can - self.unable - self.withheld if name not in self.worker.remedies.barred
        }
        if self.evaluating:
            able -= {"max_length", "split_reruns", *(name for name in SWITCHES if not SWITCHES[name].in_evaluation)}
            able -= {"micro_batch"} if "eval_batch" not in self.worker.policy.remedies else set()
        if batch.wants_cache or self.status.uses_cache:
            able -= {"micro_batch", "checkpointing", "max_length"}
        if not batch.is_splittable:  # another with as many images as texts may still have two for one of them
            self._without_rows.add(frozenset(batch.inputs))
        if frozenset(batch.inputs) in self._without_rows:
            self.worker.tell("the batch cannot be split, because its inputs do not all have one row for each sample")
            able.discard("micro_batch")
        if not self.site.meter.appetite.logits:
            able.discard("chunked_loss")
        if not batch.is_sequence:
            able.discard("max_length")
        if "micro_batch" in able and self.weighting and self.weighting.inexact:
            able = able - {"micro_batch"} | {"lossy_split"}
        return able

    def needs_no_care(self, inputs: Any) -> bool:
        """If so, the batch runs as it would without us, and a failure is rescued instead of redone."""
        remedies, kind = self.worker.remedies, self._kinds.get(None)
        self._is_due = self._time_to_leave_spill()
        is_untroubled = not (remedies.settings or remedies.budget or self._is_due)
        is_safe = kind and is_untroubled and "rescue" in self.status.can and self.arming.needs_no_care(kind, inputs)
        self.unprepared = inputs if is_safe else None
        return self.unprepared is not None

    def _time_to_leave_spill(self) -> bool:
        """Once before each batch."""
        return self.appointment.is_due() if self.appointment else self._too_dear is not None

    def plan(self, batch: Batch) -> None:
        self.shape = shape = batch.shape
        self.treatment, self._peak, self._room = PLAIN, 0, math.inf
        held, self.is_record = None, shape.tokens > self._announced and not self.evaluating
        if shape.tokens > self._most_tokens and not self.evaluating:
            self._most_tokens = shape.tokens
            with self.worker.guard("measuring"):
                self._note_use()
        if self.is_record:
            self._announced, self.status.is_unsure = int(1.1 * shape.tokens), True
            with self.worker.guard("measuring"):
                held = self._measure(batch)
        if self._time_to_leave_spill() if self.evaluating else self._is_due:
            self._leave_spill(batch)
        if budget := self.budget:
            if self.strategy.lockstep:
                self.shape = self._largest_of_ranks(shape)
            if cost.demand(self.shape, PLAIN, budget, self.worker.policy) > budget.aim:
                longest, lacks_rows = self.strategy.agree([batch.counted_shape.longest or 0, not batch.is_splittable])
                self.shape = replace(self.shape, longest=int(longest))
                self._without_rows.update([frozenset(batch.inputs)] * int(lacks_rows))
                self._choose(batch)
        self.arm(batch)
        if held:
            self.worker.write(Measured(held, batch.described(shape), self.worker.offered(self.status.can)))

    def _note_use(self) -> None:
        """An earlier batch of this step may have left its graph."""
        if self._noted_step != (step := self.status.step):
            self._noted_step = step
            self.status.at_rest = step, {memory: memory.read().used for memory in self.strategy.memories}

    def _largest_of_ranks(self, shape: Shape) -> Shape:
        rows, length = self.strategy.agree([shape.rows, shape.length])
        return Shape(int(rows), int(length))

    def arm(self, batch: Batch) -> None:
        if "spill" in self.status.can:
            told = functools.partial(self._note_overflow, batch.shape, self.treatment)
            self.arming.before(self.kind, batch.inputs, told)

    def drop(self, name: Capability, why: str, batch: Batch) -> None:
        """A rung that would change the training. A split stays as the last resort."""
        if name == "micro_batch":
            self.weighting = replace(self.weighting or weighting.Weighting(), inexact=why, trims=False)
            what = "an evaluation batch" if self.evaluating else "the batch"
            self.worker.tell(f"splitting {what} could change the results, so it is the last resort: {why}")
        else:
            self.control.carry_out(situation(self.site, ()).after_check(name, why))
        self._choose(batch)
        if self.treatment != PLAIN and name not in self.treatment.rungs:
            fewest = self.worker.policy.min_micro_batch
            self.worker.tell(f"instead, {words.treated(batch.described(self.shape), self.treatment, fewest)}")

    @property
    def kind(self) -> Kind:
        """Of the batch in hand."""
        key = None if self.treatment is PLAIN or self.treatment == PLAIN else self.treatment
        if key not in self._kinds:
            name = "an evaluation batch" if self.evaluating else "a batch"
            first = Peaks(1 if self.evaluating else _FIRST_BATCHES)
            is_lighter = self.treatment.rungs not in ((), ("allocator",))
            self._kinds[key] = Kind(name, first, trains=not self.evaluating, is_treated=is_lighter)
        return self._kinds[key]

    def _note_overflow(self, shape: Shape, treatment: Treatment, is_too_dear: bool) -> None:
        if is_too_dear:
            self._too_dear = shape, treatment
            if self.appointment:
                self.appointment.ask()

    def _leave_spill(self, batch: Batch) -> None:
        """For a faster remedy. Under lockstep all ranks are here, and take the tightest budget of any."""
        shape, treatment = self._too_dear or (Shape(0, 0), PLAIN)
        self.shape = shape = self._largest_of_ranks(shape)
        self._too_dear = None
        if not shape.tokens:  # it was asked for twice
            return
        fitted = self.fitted if self.fitted and self.fitted.tokens < shape.tokens else None
        failure = foreseen(self.site, "eval" if self.evaluating else "forward", self.control.footprint())
        failure = replace(failure, shape=batch.described(shape), treatment=treatment, fitted=fitted)
        decision = situation(self.site, self.able(batch)).instead_of_spill(failure)
        own = self._budget_of(decision.remedies) if decision else None
        if budget := cost.tightest(own, self.strategy.agree, self.strategy.memory.name):
            decision = decision or situation(self.site, ()).with_the_others()
            changed: Any = {"eval_budget" if self.evaluating else "budget": budget}
            self.control.carry_out(replace(decision, remedies=replace(decision.remedies, **changed)))
            self._reported.clear()  # the same rungs may now make smaller parts
        self.shape = batch.shape

    def _measure(self, batch: Batch) -> Footprint:
        """Before a batch that is the largest so far."""
        held, appetite = self.control.footprint(), self.site.meter.appetite
        self._room, self._largest = held.room, batch.described(batch.shape)
        length, option = batch.length * batch.is_text, self.worker.policy.flags.length
        self.worker.point_out(mistakes.in_length(self.worker.arguments, option, length))
        is_final = self.loss_is_outside or (held.device == "cpu" and cap.current() is None)  # the kernel kills
        is_open = is_final and self.worker.policy.forecast and not (self.budget or self.strategy.lockstep)
        needed = self._plain_demand(batch.shape)
        if "spill" in self.status.can and ladder.goes_first(self.worker.policy) and not self.strategy.compiled:
            needed = (held.device == "cpu") * batch.shape.tokens * appetite.logits  # cannot be moved
        if is_open and self.fitted and appetite.measured and needed > held.room:
            shape = batch.described(batch.counted_shape)
            decision = situation(self.site, self.able(batch)).before_batch(held, shape, self.fitted)
            if decision:
                self.control.carry_out(decision)
        return held

    def _plain_demand(self, shape: Shape) -> float:
        budget = Budget(0, 0, self.site.meter.appetite, self.strategy.memory.name)
        return cost.demand(shape, PLAIN, budget, self.worker.policy)

    def _choose(self, batch: Batch) -> None:
        assert self.budget
        able, lossy = self.able(batch), self.worker.remedies.lossy
        self.treatment = cost.choose(self.shape, self.budget, self.worker.policy, able, lossy=lossy)
        if self.evaluating and self.treatment.part_tokens and self._may_return_memory(able):
            self.treatment = self.treatment.plus("allocator")  # each part's results would stay between freed blocks

    def _may_return_memory(self, able: Collection[str]) -> bool:
        return self.strategy.memory.name == "cpu" and "allocator" in able and "allocator" in self.worker.policy.ladder

    def observing(self, shape: Shape) -> contextlib.ExitStack:
        """Around a pass that runs as the script would."""
        meter, stack = self.site.meter, contextlib.ExitStack()
        if shape.length >= 1.5 * meter.length and not (self.strategy.compiled or self.evaluating):
            stack.enter_context(meter.weighing(shape.tokens, shape.length))
        # A pass that fails would leave the heap at the cap and in pieces, where its redo could not get by.
        will_fail = self._room < math.inf and self._plain_demand(shape) > cost.HEAP_WASTE * self._room
        if will_fail and self._may_return_memory(self.status.can):
            stack.enter_context(allocator.applied())
        return stack

    def note_peak(self) -> None:
        """Between forward and backward. The allocator's own peak is the script's to reset."""
        if self._peak or self.treatment.rungs not in self._reported:
            self._peak = max(self._peak, self.strategy.memory.read().used)

    def succeeded(self, batch: Batch, parts: list[int], seconds: float, *, redone: bool, complete: bool) -> None:
        """`parts` are the sizes of those that were treated. `complete`: no backward is still to come."""
        status, treatment = self.status, self.treatment
        status.treated += bool(parts)
        if parts and (redone or treatment.rungs not in self._reported):
            self._reported.add(treatment.rungs)
            figures = len(parts), parts[0], round(seconds, 4), self._peak or None
            self.worker.write(Treated(status.step, batch.shape, treatment, *figures, is_accounted_for=True))
        if self.weighting and self.weighting.inexact and len(parts) > 1 and not self._is_lossy:
            self._is_lossy, what = True, "evaluation batches" if self.evaluating else "batches"
            self.worker.write(Lossy("micro_batch", f"{what} are split, though {self.weighting.inexact}", status.step))
        if complete:
            self.prove()

    def prove(self) -> None:
        """The batch in hand has got through backward."""
        self._undone = 0
        if self.treatment != PLAIN:
            self._proven.update(self.treatment.rungs)
        elif (self.fitted is None or self.shape.tokens > self.fitted.tokens) and not self.arming.has_overflowed():
            self.fitted = self.shape
            self.status.swing = self.status.swing if self.evaluating else self._plain_demand(self.shape)

    def answer(self, error: Exception, batch: Batch, *, repeats: int, redoable: bool) -> None:
        """Sets the treatment for a redo. Raises where there is to be none."""
        worker = self.worker
        if self.status.is_updating or failures.recorded(error):  # by a second model or a generation inside the pass
            raise error
        diagnosis, text = self._diagnose(error)
        redoable = redoable and "redo" in self.status.can and not self.strategy.lockstep and repeats < _MOST_REDOS
        redoable &= "cudagraph_trees" not in text  # torch's record of its CUDA graphs does not outlast a failure
        now = situation(self.site, self.status.can)
        if isinstance(error, peers.CollectiveInPass):
            self.control.carry_out(now.after_collective(str(error)), error)
        if isinstance(error, UnevenParts):
            self.control.carry_out(now.after_uneven_parts(), error)
        failure = Failure(diagnosis, text, treatment=self.treatment, remedies=worker.remedies)
        if not self.is_exhaustion(diagnosis):
            decision = now.after_error(self.treatment, self._proven) if diagnosis.kind == "error" else None
            if diagnosis.kind == "error" and redoable and self.treatment.part_tokens and not decision:
                worker.tell(f"a split batch has raised {error!r:.200}, so batches with these inputs now run whole")
                self.let_go(error)
                self._without_rows.add(frozenset(batch.inputs))
                self._choose(batch)
                return
            if decision:
                self.let_go(error)
                failures.record(worker, error, failure)
            if not (decision and redoable) or self._undone == 2:
                raise error
            self._undone += 1
            self.control.carry_out(decision)
            self._choose(batch)
            return

        self.let_go(error)
        self._peak = 0  # it was that of the treatment which has failed
        if not self.strategy.lockstep:
            self.shape = batch.counted_shape
        held, can = self.control.footprint(diagnosis.device), worker.offered(self.able(batch))
        shape = batch.described(self.shape)
        failure = Failure(diagnosis, text, held, shape, self.treatment, self.fitted, worker.remedies, can)
        failures.record(worker, error, failure)
        decision = ladder.climb(failure, worker.policy, in_place=True, repeats=repeats) if redoable else None
        if decision is None or decision.action != "redo":
            worker.is_unanswered = not self.evaluating
            raise error
        self.control.carry_out(decision)
        if decision.rungs == ("spill",):
            told = functools.partial(self._note_overflow, batch.shape, self.treatment)
            self.arming.after_failure(self.kind, batch.inputs, told)
        else:
            self.treatment = decision.treatment or PLAIN
        if self._may_return_memory(can):
            self.treatment = self.treatment.plus("allocator")  # the failed pass has left the heap in pieces

    def in_hand(self, failure: Failure) -> Failure:
        """For a failure in the script's own code, between our hooks."""
        can = tuple(sorted(set(failure.can) - self.unable - self.withheld))
        blameless = failure.diagnosis.kind == "error" and set(self.treatment.rungs) <= self._proven
        treatment = PLAIN if blameless else self.treatment
        if self.unprepared is None:
            shape = replace(self.shape, unit=self._largest.unit)
            shape = replace(shape, dims=self._largest.dims) if shape.length == self._largest.length else shape
        else:
            shape = (batch := Batch(self.unprepared)).described(batch.shape)
        return replace(failure, shape=shape, treatment=treatment, fitted=self.fitted, can=can)

    def _diagnose(self, error: Exception) -> tuple[Diagnosis, str]:
        read, text = failures.diagnose(self.worker, error, is_caught=True)  # first, since it frees the memory
        interruptions.pass_on(error)
        return replace(read, phase="eval") if self.evaluating else read, text

    def is_exhaustion(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.kind == "device_oom" or (diagnosis.kind == "host_oom" and self.strategy.memory.name == "cpu")

    def let_go(self, error: BaseException) -> None:
        """The traceback holds the activations, and so does the autograd engine until it has run again."""
        tracebacks.detach(error)
        torch.clear_autocast_cache()  # its casts belong to the graph that failed
        if "could not create a primitive" in str(error):
            torch.backends.mkldnn.enabled = False  # once its compiler has lacked memory, it fails for good
        if not self.strategy.lockstep:
            with self.worker.during("backward"), torch.inference_mode(False), torch.enable_grad(), backward.weighted(1):
                torch.zeros((), requires_grad=True, device=self.strategy.memory.where).exp().backward()
        self.strategy.memory.release()
