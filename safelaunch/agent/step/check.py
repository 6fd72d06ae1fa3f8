"""Compares the gradient under a treatment with that of the same batch run whole, which spill makes possible."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from safelaunch.agent.remedies import Site, weighting
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.noiseless import Noiseless
from safelaunch.agent.runtime import failures
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.runtime.sketch import Sketch
from safelaunch.agent.step import backward
from safelaunch.agent.step.arming import Kind
from safelaunch.agent.step.planner import BatchPlanner, LossOf
from safelaunch.core import checking
from safelaunch.core.records import Checked, Lossy
from safelaunch.core.rungs import PLAIN, Treatment


class Runner(Protocol):
    """This is what a check needs of the executor."""

    site: Site
    planner: BatchPlanner

    def divide(self, whole: Part, treatment: Treatment) -> list[Part]: ...

    def fillers(self, parts: list[Part], treatment: Treatment) -> list[Part]: ...

    def applied(self, treatment: Treatment, *, judged: bool = True) -> contextlib.AbstractContextManager[None]: ...


class Checker:
    """The checker drops each remedy that fails. Its trials add no gradient, so the step is trained on what is left."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.planner, site = runner, runner.planner, runner.site
        self.worker, self.status, self.strategy = site.worker, site.status, site.strategy
        self.schedule, self._kind = checking.Schedule(), Kind("a check", trains=True, is_quiet=True)

    def before_treating(self, batch: Batch, loss_of: LossOf) -> None:
        planner, schedule, step = self.planner, self.schedule, self.status.step
        if (
            not (self.worker.remedies.spilled_tokens and checking.suspects(planner.treatment))
            or self.worker.remedies.lossy
        ):
            return
        form = planner.treatment.rungs, _form(batch.inputs)
        if not self.strategy.agree([schedule.is_due(form)])[0] or self.strategy.agree([self._may_fail()])[0]:
            schedule.note_unchecked(step)
            return
        planner.arming.at_once(self._kind)
        try:
            self._check(batch, loss_of)
        except Exception as error:
            if self.strategy.lockstep or not failures.is_failed_allocation(error):
                raise
            planner.let_go(error)
            schedule.note_unchecked(step)
        planner.arm(batch)
        self.worker.enter("forward")

    def _may_fail(self) -> bool:
        """On a CPU there is no second tier, and a capped heap that the parts have cut up has no room for the whole."""
        if self.strategy.memory.name == "cuda":
            return False
        reading = self.strategy.memory.read()
        is_cut_up = self.strategy.lockstep and reading.slack > 0.75 * reading.free
        return is_cut_up or self.planner.shape.tokens > 1.25 * self.worker.remedies.spilled_tokens

    def _check(self, batch: Batch, loss_of: LossOf) -> None:
        planner, schedule, step = self.planner, self.schedule, self.status.step
        truth = self._trial(batch.share, PLAIN, loss_of)
        while suspects := checking.suspects(planner.treatment):
            error = self._trial(batch.share, planner.treatment, loss_of).distance_from(truth)
            is_coarse = truth.is_coarse or weighting.uses_tf32(self.strategy.model, self.strategy.memory.name)
            is_unknown, error = self.strategy.agree([math.isnan(error), 0 if math.isnan(error) else error])
            if is_unknown:  # the loss scale is still too high, and this step will be skipped
                planner.treatment = PLAIN
                return
            has_passed = error <= (checking.COARSE if is_coarse else checking.FINE)
            self.worker.write(Checked(step, tuple(suspects), min(error, 1e9), has_passed))
            if has_passed:
                schedule.note_checked((planner.treatment.rungs, _form(batch.inputs)))
                return
            if schedule.unchecked_since is not None and schedule.form == (planner.treatment.rungs, _form(batch.inputs)):
                detail = f"{suspects[0]} no longer gives the true gradient, and may not have since this step"
                self.worker.write(Lossy(suspects[0], detail, schedule.unchecked_since))
            self.schedule = schedule = checking.Schedule()
            planner.drop(suspects[0], f"its gradient is {min(error, 9):.1%} away from that of the whole batch", batch)

    def _trial(self, batch: Batch, treatment: Treatment, loss_of: LossOf) -> Sketch:
        runner, strategy, found = self.runner, self.strategy, self.planner.weighting
        sketch, noiseless = Sketch(leaves_zeros=strategy.sharded), Noiseless()
        trims = bool(found and found.trims and treatment.part_tokens and not self.planner.loss_is_outside)
        parts = runner.divide(Part(batch, range(batch.rows), trims=trims), treatment)
        parts = [part for part in parts if part.weight] or parts
        with self._leaving_no_trace(), backward.sketched(sketch):
            for part in [*runner.fillers(parts, treatment), *parts]:
                with torch.no_grad():
                    inputs = part.inputs()
                sketch.weight, before = part.weight, sketch.backwards
                with strategy.apart(), runner.applied(treatment, judged=False), strategy.part(last=False), noiseless:
                    loss = loss_of(inputs)
                    if sketch.backwards == before and getattr(loss, "requires_grad", False):  # the script would call it
                        strategy.backward(loss)
        sketch.is_coarse = noiseless.saw_half
        return sketch

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with Draws(memory.where for memory in self.strategy.memories).repeated():
            try:
                yield
            finally:
                self.strategy.buffers.back_to_batch()
                torch.clear_autocast_cache()


def _form(inputs: Any) -> list[Any]:
    """What may switch a part of the loss on or off. A weight that warms up has a new form when it leaves nought."""
    return [(name, bool(value) if isinstance(value, (int, float)) else type(value)) for name, value in inputs.items()]
