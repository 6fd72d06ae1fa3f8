"""The interface between a framework's adapter and the rest of the agent.

An adapter makes a `Loop` and calls `begin`. It hands each batch to `train` or `evaluate`, and calls `before_update`
before the optimizer writes, `step_ended` when the step is complete, `between_steps` after that, and at last `end`.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from safelaunch.agent import remedies, strategies
from safelaunch.agent.checkpoint.manager import CheckpointManager
from safelaunch.agent.checkpoint.read_back import read_back_of
from safelaunch.agent.checkpoint.rescuer import Rescuer
from safelaunch.agent.monitor import MemoryMonitor
from safelaunch.agent.remedies import Site, single_tensor
from safelaunch.agent.remedies.earlier_weights import earlier_weights_of
from safelaunch.agent.runtime import (
    anatomy,
    device,
    failures,
    identity,
    measure,
    peers,
    rng,
    whereabouts,
)
from safelaunch.agent.runtime.appointment import Appointment
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.chance_seeds import chance_seeds_of
from safelaunch.agent.runtime.status import Capabilities, Status
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.saving import SavedLoop, store_for
from safelaunch.agent.step.arming import Kind, arming_of
from safelaunch.agent.step.evaluation import EvaluationPass, ResultsOf
from safelaunch.agent.step.executor import Executor
from safelaunch.agent.step.other_models import other_models_of
from safelaunch.agent.step.planner import LossOf
from safelaunch.agent.step.skips import Skips
from safelaunch.agent.step.training import TrainingPass
from safelaunch.core import words
from safelaunch.core.control import Order
from safelaunch.core.memory import Footprint
from safelaunch.core.peaks import Peaks
from safelaunch.core.records import Decision, Failure, Trained, Training
from safelaunch.core.rungs import ON_BATCHES, RUNGS, SETTINGS, Capability
from safelaunch.diagnosis import mistakes

_SWITCHED_OFF = "the recipe does not allow it"


class Loop(SavedLoop):
    """A loop is one model being trained by its optimizers. It puts the parts of the agent together."""

    framework = "pytorch"

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any], output: Path | None = None) -> None:
        """`model` is the outermost wrapper, and `output` the folder that the job saves to."""
        other_models_of(worker).leave_alone(model)
        strategy, lost = strategies.of(worker, model, optimizers)
        can = Capabilities({**lost, **worker.lacks(self.scope)})
        self.opaque = can.reasons.get("redo")  # why its batches cannot be taken in hand
        status = Status(can, store_for(worker, output), *identity.place(), output=output, facts=dict(strategy.facts))
        status.may_run_ahead, status.is_sharded = strategy.may_run_ahead, strategy.sharded
        self.arming, self._unseen = arming_of(worker), Kind("a batch", Peaks(2), trains=True)
        self._update = Kind("the optimizer's step", Peaks(2), trains=True)
        self._unseen_evaluation = Kind("an evaluation batch")
        meter = measure.ActivationMeter(strategy.model, strategy.memories, is_replicated=strategy.is_replicated)
        if worker.remedies.budget:
            meter.recall(worker.remedies.budget.appetite)
        site = Site(worker, status, strategy, meter, meter.blocks, meter.head)
        self.training, self.evaluation = (Executor(replace(site, evaluating=e), self) for e in (False, True))
        self.monitor = MemoryMonitor(site, self.carry_out)
        super().__init__(site, self.training.planner.traces, self.evaluation.planner.traces)
        self._earlier_weights, self._for_this_update = earlier_weights_of(worker), contextlib.ExitStack()
        self._skips = Skips(worker, status, strategy.memories)
        self._offer_all()

    def _offer_all(self) -> None:
        strategy, policy = self.strategy, self.worker.policy
        for name in dict.fromkeys((*RUNGS, *SETTINGS)):
            if (remedy := remedies.find(name)) and not self._is_left_to_library(name):
                self.can.offer(name, unless=remedy.obstacle(self.site) if hasattr(remedy, "obstacle") else None)
        in_step = strategy.lockstep and "the ranks wait for each other inside the step"
        self.can.offer("redo", unless=in_step or (None if policy.redo else _SWITCHED_OFF))
        self.can.offer("spill", unless=self.worker.lacks("spill").get("spill"))
        self.can.offer("resume")
        self.can.offer("rescue", unless=None if policy.rescue else _SWITCHED_OFF)
        self.can.offer("timed", unless=None if policy.timed_share else _SWITCHED_OFF)
        self._take_offers(unsaved=True)

    def _is_left_to_library(self, key: Capability) -> bool:
        return self.strategy.sharded and key in SETTINGS and SETTINGS[key].spills

    def _take_offers(self, *, unsaved: bool) -> None:
        for name, reason in self.strategy.offers(unsaved=unsaved).items():
            self.can.offer(name, unless=reason)

    def withdraw_batches(self, reason: str | None) -> None:
        self.opaque = self.opaque or reason
        self.can.offer(*ON_BATCHES * bool(reason), unless=reason)

    # The course of the loop.

    def begin(self, name: str, step: int, total_steps: int | None, resumed_from: str | None = None) -> None:
        worker, status, strategy = self.worker, self.status, self.strategy
        status.step, status.first_step, status.total_steps, self._resumed_from = step, step, total_steps, resumed_from
        status.name = name
        worker.hello()
        rng.note_origins()
        with worker.guard("seeds"):
            chance_seeds_of(worker).loop_begins()
        if strategy.memory.name == "cuda":
            for memory in strategy.memories:
                device.limit_card(memory.where.index, worker.policy)
                with worker.guard("rescue"):
                    memory.prepare()
            if status.world > 1 and "rescue" in self.can:
                peers.watch_for_aborts()
        self._take_offers(unsaved=not step)
        if "resume" in worker.remedies.barred and "resume" in self.can:
            self.withdraw_checkpoints(words.RESUME_FAILED)
        self.take_settings()
        strategy.buffers.note_step()
        self.continuity.note_start()
        with worker.guard("files"):
            read_back_of(worker).loop_begins(name, is_resumed=bool(step))
        with worker.guard("traces"):
            self.training.planner.traces.note_iterator(self.site.variables())
        self.checkpoints = CheckpointManager(worker, status, name, self, strategy)
        self.rescuer = Rescuer(self.checkpoints)
        worker.loop, worker.has_trained = self, True
        self._watch_for_overflow(name)
        self._announce()
        with worker.guard("checking"):
            if not status.rank:
                held = [measure.footprint(worker, memory, strategy.parameters, []) for memory in strategy.memories]
                worker.point_out(mistakes.in_set_up(status.facts, held, sharded=strategy.sharded))
                worker.point_out(mistakes.in_lora(worker.arguments, dict(strategy.model.named_parameters())))
        worker.enter("data")
        self._stepped_at = time.monotonic()

    def _watch_for_overflow(self, name: str) -> None:
        worker, status = self.worker, self.status
        self.arming.close()
        self.arming.memories, self.arming.thread = self.strategy.memories, threading.get_ident()
        if "spill" in worker.settings and "spill" in self.can:
            worker.in_force["spill"] = worker.settings["spill"]
        if self.strategy.lockstep and status.world > 1:
            for what, executor in (("training", self.training), ("evaluation", self.evaluation)):
                executor.planner.appointment = Appointment(worker.orders, f"{name}-{what}", status.rank, status.world)
        with worker.guard("other models"):
            other_models_of(worker).follow_the_rest()
        self.arming.between_steps()

    def _announce(self) -> None:
        worker, status, memory = self.worker, self.status, self.strategy.memory
        left_out = {name: words.NOT_IN_RECIPE for name in RUNGS if name not in worker.policy.ladder}
        can = tuple(sorted(self.can - left_out.keys()))
        cannot = {str(name): reason for name, reason in {**self.can.reasons, **left_out}.items()}
        place = self.framework, self.strategy.name, memory.name, status.first_step, status.total_steps
        record = Training(*place, self._resumed_from, can, cannot, worker.in_force, status.facts)
        sources = () if status.rank else identity.sources(worker.arguments)
        worker.write(replace(record, rank=status.rank, world=status.world, gpu=memory.uuid, sources=sources))

    def train(self, batch: Batch, inputs: Any, run: LossOf) -> Any:
        """`run` takes inputs through forward and backward, and returns the loss."""
        return run(inputs) if self.runs_freely(batch.inputs) else self.train_with_care(batch, inputs, run)

    def own_step_begins(self) -> None:
        """The job's own code runs the passes, and may perturb the weights between them."""
        if not (self.status.is_in_own_step or self.status.is_updating):
            self.rescuer.own_step_begins()
            self.continuity.vouch_for_weights()
            self.continuity.note_weights()

    def runs_freely(self, inputs: Any) -> bool:
        if not self._accumulation.has_begun:
            self.continuity.note_moving()
        is_free = self.training.runs_freely(inputs)
        self._accumulation.has_begun = True
        self._accumulation.is_synced |= is_free  # so a later batch of this step cannot take it back
        return is_free

    def train_with_care(self, batch: Batch, inputs: Any, run: LossOf, trial: LossOf | None = None) -> Any:
        """`trial` may stand in for `run`."""
        return TrainingPass(self.training, batch, inputs, run, trial).train(self._accumulation)

    @contextlib.contextmanager
    def before_clearing(self) -> Iterator[None]:
        """Around the part of a pass that ends where its framework clears the gradients."""
        try:
            yield
        finally:
            self._accumulation.forget_gradients()

    def evaluate(self, batch: Batch, inputs: Any, run: ResultsOf, trial: ResultsOf | None = None) -> tuple[Any, ...]:
        return self.evaluation.run(EvaluationPass(self.evaluation, batch, inputs, run, trial))

    def unseen_batch(self, inputs: Any) -> None:
        """One that cannot be taken in hand is about to be trained on. Spill needs no more than that."""
        self.worker.enter("forward")
        self._accumulation.has_begun, self.status.unfinished = True, self.status.unfinished + 1
        self.arming.before(self._unseen, inputs)

    def unseen_evaluation(self, inputs: Any) -> contextlib.AbstractContextManager[None]:
        return self.arming.beside(self._unseen_evaluation, inputs)

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        """Every call of backward in the loop comes through here."""
        run()

    def before_update(self) -> None:
        """The optimizer is about to write."""
        if not self.status.is_updating:
            self.continuity.vouch()
            self.monitor.make_room_for_update()
            if self._earlier_weights.claims:
                self._earlier_weights.before_update()
            self.rescuer.updating()
            if "single_tensor" in self.worker.in_force:
                self._for_this_update.enter_context(single_tensor.updating(self.strategy.optimizers))
            self.arming.before(self._update, None, self.monitor.note_overflow_of_update)
            self.worker.enter("optimizer")

    def update_ended(self, step: int) -> None:
        if self.worker.in_force:
            self._for_this_update.close()
        if self.status.is_in_own_step:
            self.continuity.forget_weights()
        self.rescuer.updated(step)

    def step_ended(self, step: int) -> None:
        now, status = time.monotonic(), self.status
        self._accumulation.batches, self._accumulation.is_synced, self._accumulation.has_begun = [], False, False
        status.longest_step, self._stepped_at = max(status.longest_step, now - self._stepped_at), now
        self.strategy.buffers.note_step()
        self.continuity.is_past_border = False
        self.update_ended(step)
        whereabouts.note_step(step - status.first_step)
        self.worker.enter("data")
        if staying := self.arming.step_ended():
            with self.worker.guard("spill"):
                self.monitor.leave_managed_memory(staying)
        if step == 1 and self.strategy.sharded:
            self._take_offers(unsaved=False)
        if step >= self.monitor.next_look or self.worker.is_unanswered:
            with self.worker.guard("forecast"):
                self._skips.look()
                self.monitor.look(self.rescuer.lag.sure_step(step))

    def between_steps(self) -> None:
        """The framework has logged, evaluated and saved."""
        self.continuity.between_steps()
        self.rescuer.hold_back()
        self.checkpoints.between_steps()
        self.continuity.is_past_border = True

    def end(self) -> None:
        self.arming.close()
        with self.worker.guard("ending"):
            self._skips.look()
            self.continuity.vouch_at_the_end()
            self.monitor.report_progress(self.rescuer.lag.sure_step(self.status.step))
            self.checkpoints.end()
            self.worker.last = replace(self.footprint(), pending=0), tuple(sorted(self.can))
        self.worker.enter("save")
        if self.strategy.sharded:
            with self.arming.beside(Kind("the code after the training"), ()):
                self.strategy.end()
        self.worker.write(Trained(self.status.step))
        self.leave()
        with self.worker.guard("spill"):
            self.arming.after_training(sum(map(anatomy.size, self.strategy.parameters)))

    def leave(self) -> None:
        self.rescuer.close()
        self.arming.close()
        self.worker.loop = None
        for setting in SETTINGS.values():
            if setting.in_place:  # they belong to this model and its optimizers
                self.worker.in_force.pop(setting.key, None)

    # Decisions and failures.

    def footprint(self, card: str | None = None) -> Footprint:
        return self.monitor.footprint(card)

    def carry_out(self, decision: Decision, error: Exception | None = None) -> None:
        """Every decision that is taken in a running loop. With `error`, this rank cannot go on until a relaunch."""
        if decision.action == "redo":
            self.worker.remedies = decision.remedies
            self.take_settings()
            self.worker.write(decision)
        elif error is None and not decision.rungs:
            self.rescuer.restart("growth")
        elif error is None:
            self.worker.write(decision)
            self.rescuer.restart("restart")
        elif self.worker.loop is self:
            self.worker.remedies = decision.remedies
            self.worker.write(decision)
            self.rescuer.restart_and_wait(error)

    def take_settings(self) -> None:
        """Those that a running process can take up."""
        worker = self.worker
        keys = [key for key in self.can if key in worker.settings and key not in worker.in_force]
        keys = [key for key in keys if hasattr(remedies.find(key), "take") and not self._is_left_to_library(key)]
        for key in sorted(keys):
            remedies.find(key).take(self.site)
            worker.in_force[key] = worker.settings[key]
        if set(keys) - {"single_tensor"}:
            self.strategy.memory.release()
        if keys and worker.loop is self:
            self._announce()

    def hear(self, orders: dict[str, Order]) -> int:
        self.checkpoints.hear(orders)
        for executor in (self.training, self.evaluation):
            if executor.planner.appointment:
                executor.planner.appointment.hear(orders)
        self.rescuer.hear(orders)
        return self.rescuer.step

    def recover(self) -> None:
        """The loop is ending with an error. An adapter that is to blame for it may ask for a restart instead."""

    def is_in_eval_mode(self) -> bool:
        """A graph that is kept then is most likely that of an evaluation without `no_grad`."""
        return not self.strategy.model.training

    def in_hand(self, failure: Failure) -> Failure:
        """Where the script's own code runs between forward and backward, its failure belongs to that batch."""
        planner = self.training.planner
        return planner.in_hand(failure) if "split_reruns" in self.can or planner.unprepared is not None else failure

    def rescue(self, failure: Failure | None) -> None:
        self.rescuer.after_failure(failure)


@contextlib.contextmanager
def following(worker: Worker) -> Iterator[None]:
    """Around a framework's loop, so that a failure is saved from before the framework tears the model down."""
    earlier = worker.loop  # it stays the current one if a fault keeps the framework's from beginning
    try:
        yield
    except Exception as error:
        with worker.guard("failure"):
            failures.fatal(worker, error)
        raise
    else:
        if isinstance(worker.loop, Loop) and worker.loop is not earlier:
            worker.loop.end()
    finally:
        if isinstance(worker.loop, Loop) and worker.loop is not earlier:
            worker.loop.leave()
