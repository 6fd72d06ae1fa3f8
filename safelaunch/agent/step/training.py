"""A training batch whose forward and backward are one call of a framework's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.runtime import failures, gradients, graph
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import nothing, replaced
from safelaunch.agent.step import backward, form
from safelaunch.agent.step.executor import Executor, Pass
from safelaunch.agent.step.planner import LossOf
from safelaunch.agent.step.used_weights import UsedWeights
from safelaunch.core.rungs import Treatment
from safelaunch.core.values import immutable


@immutable
class _Owed:
    """Rows whose gradients have yet to be added."""

    part: Part
    run: LossOf
    loss_of: LossOf  # for a trial
    done: frozenset[Any] = frozenset()  # parameters that have them already
    counts: bool = True  # toward the loss that is reported


@dataclass
class Accumulation:
    """An accumulation is the earlier batches of one optimizer step."""

    batches: list[_Owed] = field(default_factory=list)
    has_begun: bool = False
    is_synced: bool = False  # one of them was averaged with the other ranks
    forget_gradients: Callable[[], None] = nothing  # tells the pass in hand that none of them is its own


class TrainingPass(Pass):
    """In this pass, `run` takes inputs through forward and backward, and returns the loss."""

    def __init__(self, executor: Executor, batch: Batch, inputs: Any, run: LossOf, loss_of: LossOf | None) -> None:
        super().__init__(executor, batch, loss_of or run)
        self._inputs, self._whole = inputs, _Owed(Part(batch, range(batch.rows)), run, self.loss_of)
        self._queue, self._losses = [self._whole], list[Any]()
        self._before = self._start = self._versions()
        self._has_failed = self._has_graph = self._is_spoilt = False
        self._why_rerun: str | None = None
        self._has_rerun, self._first_node = False, 0
        self._weigh: Callable[[Any, float], None] = nothing

    def train(self, earlier: Accumulation) -> Any:
        self._earlier, backward.state.reentered = earlier, False
        with replaced(earlier, "forget_gradients", self._forget_gradients):
            loss = self.executor.run(self)
        if self.parts:
            with backward.weighted(1):
                self.strategy.rejoin(gradients.changed(self.strategy.parameters, self._start))
        earlier.batches.append(self._whole)
        earlier.is_synced |= self.strategy.armed
        return loss

    def _versions(self) -> list[int]:
        return [] if self.strategy.lockstep else gradients.versions(self.strategy.parameters)

    def _forget_gradients(self) -> None:
        self._before = self._start = self._versions()

    def plain(self) -> Any:
        return self._whole.run(self._inputs)

    def again(self) -> Any:
        """An earlier batch that runs again may be weighted in a way that this one does not show."""
        earlier = {owed.part.batch: owed.loss_of for owed in self._queue if owed.part.batch is not self.batch}
        for batch in (each.part.batch for each in self._earlier.batches if each.part.batch in earlier):
            self.executor.checker.before_treating(batch, earlier[batch])
        return super().again()

    def treated(self, treatment: Treatment) -> Any:
        undivided, versions, counted = self._queue, self._versions(), len(self._losses)
        try:
            return self._in_parts(treatment)
        except Exception as error:
            is_expected = isinstance(error, form.Changed) or failures.is_failed_allocation(error)
            if self._versions() == versions and not (is_expected and self.parts):  # the next treatment may be no split
                self._queue, self._losses = undivided, self._losses[:counted]
            elif not is_expected:  # the parts before it may have had each other's inputs, and come through all the same
                self._is_spoilt |= not self.strategy.armed
            raise

    def _in_parts(self, treatment: Treatment) -> Any:
        self._before = self._versions()
        self._queue = self._divided(treatment)
        used = UsedWeights(self.strategy, applies=len(self._queue) > 1)
        weighers = functools.cache(lambda batch: self.executor.checker.weigher(self._ask_rerun))
        while self._queue:
            owed, self._before = self._queue[0], self._versions()
            self._weigh = weighers(owed.part.batch)
            self.worker.enter("forward")
            with (
                backward.leaving_out(owed.done),
                self.strategy.apart(),
                self.executor.applied(treatment),
                self.strategy.part(last=len(self._queue) == 1),
                backward.weighted(owed.part.weight, self._before_backward),
                used.part(),
            ):
                self._has_graph, self._first_node, calls = False, graph.nodes_made(), backward.state.calls
                loss = owed.run(owed.part.inputs())
            if owed.done and backward.state.calls > calls + 1:
                self._note_second_backward()
            if owed.counts and not (self._has_graph or owed.done):  # as where the step skips a spike in its loss
                self._note_results(())
            if owed.counts:
                self._losses.append(loss * owed.part.weight)
                self.parts.append(len(owed.part.rows))
            self._queue.pop(0)
        used.settle()
        if self._why_rerun:  # only now, so that each row has been counted once by the job's metrics
            self._rerun(self._why_rerun)
        return sum(self._losses[1:], self._losses[0])

    def _note_second_backward(self) -> None:
        """So the parameters that were left out of this redo had not been finished."""
        if self.strategy.armed or self._earlier.is_synced:
            self.worker.doubt("micro_batch", "a step with two backward passes was redone, and may lack a gradient")
        else:
            self._is_spoilt = True
            raise form.Changed

    def _can_rerun(self) -> bool:
        """All gradients of the step can be thrown away and made anew."""
        strategy = self.strategy
        has_gone_out = strategy.lockstep or strategy.armed or self._earlier.is_synced
        is_lasting = gradients.are_consumed_in_backward(strategy.parameters) or self._passes_leave_traces()
        return "redo" in self.executor.status.can and not (has_gone_out or is_lasting)

    def _ask_rerun(self, why: str) -> bool:
        self._why_rerun = self._why_rerun or (why if self._can_rerun() else None)
        return self._why_rerun is not None

    def _rerun(self, why: str) -> None:
        self._why_rerun = None
        if not self._can_rerun():
            return self.worker.doubt("micro_batch", why)
        self.executor.checker.before_rerun(self.batch, why, is_second=self._has_rerun)
        self._is_spoilt = self._has_rerun = True
        raise form.Changed

    def _before_backward(self, roots: Any) -> None:
        self._has_graph = True
        self._weigh(roots, backward.state.weight or 0)
        self.planner.note_peak()
        if not backward.state.done:  # the pass that failed has shown them already
            self._note_results(roots)

    def _note_results(self, roots: Any) -> None:
        nodes, may_stop = graph.nodes_made() - self._first_node, not (self.parts or self._has_failed)
        self.executor.checker.note_results(roots, nodes, may_stop=may_stop, rerun=self._ask_rerun)

    def _divided(self, treatment: Treatment) -> list[_Owed]:
        executor, weighting = self.executor, self.planner.weighting
        batches = dict.fromkeys(owed.part.batch for owed in self._queue)
        cuts = {batch: executor.truncation.cut(batch, treatment.max_length) for batch in batches}
        queue = []
        for owed in self._queue:
            whole = replace(owed.part, batch=cuts[owed.part.batch], trims=bool(weighting and weighting.trims))
            whole = replace(whole, weight=weighting.of(whole.batch, whole.rows)) if weighting else whole
            queue += [replace(owed, part=part) for part in executor.divide(whole, treatment)]
        queue = [owed for owed in queue if owed.part.weight] or queue  # the mean over no labels is not a number
        fillers = executor.fillers([owed.part for owed in queue], treatment)
        return [*(replace(queue[0], part=part, counts=False) for part in fillers), *queue]

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[bool]:
        has_parts = bool(self.parts)
        redoable = not self.strategy.lockstep and self._update_queue()
        if self.strategy.armed and not self._has_failed:
            self._start = self._versions()
        self._has_failed = True
        with contextlib.nullcontext() if has_parts else super().salvaging():
            yield redoable

    def _update_queue(self) -> bool:
        """With what the failed pass left in the gradients. False if that is not known."""
        strategy, queue = self.strategy, self._queue
        finished = gradients.changed(strategy.parameters, self._before)
        if gradients.are_consumed_in_backward(strategy.parameters):
            return False
        if finished and not (self._is_spoilt or strategy.can_tell_finished(self._before)):
            return False
        if self._is_spoilt or (finished and backward.state.reentered and not strategy.armed):
            self._is_spoilt, self.parts = False, []
            for parameter in strategy.parameters:
                parameter.grad = None
            queue[:], self._losses = [*(replace(owed, counts=False) for owed in self._earlier.batches), self._whole], []
            return not (self._earlier.is_synced or (self._earlier.batches and self._passes_leave_traces()))
        if queue:
            queue[0] = replace(queue[0], done=queue[0].done | finished)
        return bool(queue)

    def _passes_leave_traces(self) -> bool:
        """Only those of the batch in hand can be taken back."""
        return self.planner.traces.are_lasting or self.strategy.buffers.have_changed_before_batch()
