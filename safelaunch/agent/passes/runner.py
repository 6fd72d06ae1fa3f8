"""Runs a training batch whose forward and backward are one call: whole, in parts, or again after a failure."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from safelaunch.agent.checkpoints.chance import Draws
from safelaunch.agent.passes import backward, gradients
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.passes.coach import PLAIN, Coach
from safelaunch.agent.passes.weighting import row_counts
from safelaunch.agent.patching import replaced
from safelaunch.agent.remedies.max_length import Truncation
from safelaunch.core.memory import Treatment
from safelaunch.core.values import immutable

if TYPE_CHECKING:
    from safelaunch.agent.loop import Loop


@immutable
class Work:
    """Rows whose gradients have yet to be added."""

    batch: Batch
    run: Callable[[Any], Any]
    rows: tuple[int, ...]
    done: frozenset[Any] = frozenset()  # parameters that have them already
    counts: bool = True  # toward the loss that is reported
    filler: bool = False  # keeps this rank in step with the others, and adds nothing


class Runner:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.worker = loop, loop.worker
        self.coach = Coach(loop)
        self.truncation = Truncation(loop)
        self._window: list[Work] = []  # the earlier batches of this optimizer step
        self._synced = False  # one of those was averaged with the other ranks
        self._before: list[int] = []

    def step_ended(self) -> None:
        self._window, self._synced = [], False

    def train(self, batch: Batch, inputs: Any, run: Callable[[Any], Any]) -> Any:
        """`run` takes inputs through forward and backward, and returns the loss."""
        loop, coach = self.loop, self.coach
        self.worker.enter("forward")
        whole = Work(batch, run, tuple(range(batch.rows)))
        queue, losses, parts = [whole], [], []  # type: list[Work], list[Any], list[int]
        treatment, began = PLAIN, time.perf_counter()
        backward.state.reentered = False
        if loop.reducer:
            loop.reducer.begin()
        self.truncation.count(batch)
        loop.statistics.note_batch()
        self._before = start = gradients.versions(loop.parameters) if not loop.lockstep else []
        draws = Draws(memory.where for memory in loop.memories)
        for repeats in itertools.count():
            try:
                if not repeats:
                    treatment = coach.before(batch, run)
                if not repeats and treatment == PLAIN:
                    loss = self._plainly(batch, inputs, run)
                else:
                    self._in_parts(queue, treatment, losses, parts)
                    loss = sum(losses[1:], losses[0])
                    coach.succeeded(batch, treatment, parts, time.perf_counter() - began, redone=bool(repeats))
                    coach.prove()
                break
            except Exception as caught:
                error = caught
            redoable = not loop.lockstep and self._salvage(queue, whole, losses)
            if loop.reducer and loop.reducer.armed and not repeats:
                start = gradients.versions(loop.parameters)
            treatment = coach.after(error, batch, treatment, run, repeats=repeats, redoable=redoable)
            del error
            if not parts:
                loop.statistics.back_to_batch()
                draws.rewind()
        if loop.reducer and parts and not loop.lockstep:
            with backward.weighted(1):
                loop.reducer.finish(gradients.changed(loop.parameters, start))
        self._synced |= bool(loop.reducer and loop.reducer.armed)
        self._window.append(whole)
        return loss

    def _plainly(self, batch: Batch, inputs: Any, run: Callable[[Any], Any]) -> Any:
        with self.coach.untreated(batch.shape):
            loss = run(inputs)
        self.coach.note_fit(batch.shape)
        return loss

    def _salvage(self, queue: list[Work], whole: Work, losses: list[Any]) -> bool:
        """Brings the queue up to date with what the failed pass left in the gradients. False if that is not known."""
        loop, reducer = self.loop, self.loop.reducer
        if gradients.are_consumed_in_backward(loop.parameters):
            return False
        finished = gradients.changed(loop.parameters, self._before)
        if finished and reducer and not reducer.can_tell_finished(self._before):
            return False
        if finished and backward.state.reentered and not (reducer and reducer.armed):
            for parameter in loop.parameters:
                parameter.grad = None
            queue[:], losses[:] = [*(replace(work, counts=False) for work in self._window), whole], []
            return not self._synced
        if queue:
            queue[0] = replace(queue[0], done=queue[0].done | finished)
        return bool(queue)

    def _in_parts(self, queue: list[Work], treatment: Treatment, losses: list[Any], parts: list[int]) -> None:
        loop, coach = self.loop, self.coach
        self._before = gradients.versions(loop.parameters) if not loop.lockstep else []
        queue[:] = self.divide(queue, treatment)
        while queue:
            work, last = queue[0], len(queue) == 1
            self.worker.enter("forward")
            weighting = coach.weighting if len(work.rows) < work.batch.rows or work.filler else None
            weight = 0.0 if work.filler else weighting.of(work.batch, work.rows) if weighting else 1.0
            trims = coach.weighting and coach.weighting.trims
            inputs = work.batch.take(work.rows, max(work.batch.ends[row] for row in work.rows) if trims else None)
            self._before = gradients.versions(loop.parameters) if not loop.lockstep else []
            with contextlib.ExitStack() as stack:
                stack.enter_context(replaced(loop, "masked", work.done))
                stack.enter_context(gradients.left_out(work.done))
                for context in (
                    coach.apart(),
                    coach.applied(treatment),
                    loop.part(last=last),
                    backward.weighted(weight, coach.note_peak),
                ):
                    stack.enter_context(context)
                loss = work.run(inputs)
            if work.counts:
                losses.append(loss * weight)
                parts.append(len(work.rows))
            queue.pop(0)

    def divide(self, queue: list[Work], treatment: Treatment) -> list[Work]:
        weighting, least = self.coach.weighting, self.worker.policy.min_micro_batch
        if treatment.max_length:
            cuts = {id(work.batch): work.batch for work in queue}
            cuts = {key: self.truncation.cut(batch, treatment.max_length) for key, batch in cuts.items()}
            queue = [replace(work, batch=cuts[id(work.batch)]) for work in queue]
        if weighting is None or treatment.part_tokens is None:
            return queue
        divided = [
            replace(work, rows=tuple(rows))
            for work in queue
            for rows in work.batch.split(work.rows, treatment.part_tokens, least, trim=weighting.trims)
        ]
        # The mean over a part without labels is not a number.
        divided = [work for work in divided if weighting.of(work.batch, work.rows)] or divided
        batch = divided[0].batch
        counts = row_counts(batch, weighting.rule) or [1] * batch.rows
        shortest = min(range(batch.rows), key=lambda row: (not counts[row], batch.ends[row]))
        fillers = int(self.coach.agree([len(divided)])[0]) - len(divided)
        return [*[replace(divided[0], rows=(shortest,), counts=False, filler=True)] * fillers, *divided]
