"""A hand-written loop, seen through its model's forward, its backward and its optimizer's step."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch import api
from safelaunch.agent.adapters.handwritten import (
    followers,
    model_numbers,
    obstacles,
    other_calls,
    own_resume,
    readings,
    scalers,
)
from safelaunch.agent.adapters.handwritten.arrival import Arrival
from safelaunch.agent.adapters.handwritten.made_up import AFTER_UPDATE, BEFORE_FORWARD, BORDER, IN_STEP
from safelaunch.agent.adapters.handwritten.outlines import Outlines
from safelaunch.agent.adapters.handwritten.readings import Readings
from safelaunch.agent.adapters.handwritten.replay import Replay
from safelaunch.agent.adapters.handwritten.script_state import ScriptState
from safelaunch.agent.adapters.handwritten.sightings import Sightings
from safelaunch.agent.adapters.handwritten.spool import Spool
from safelaunch.agent.adapters.handwritten.totals import Place
from safelaunch.agent.checkpoint import early_saves, loop_names, saves, store
from safelaunch.agent.checkpoint.past import Draft, Save
from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies import half_weights
from safelaunch.agent.runtime import calls, rng
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.agent.step.replicas import ReplicaInterceptor
from safelaunch.core import words
from safelaunch.core.flags import read_option


class HandwrittenLoop(Loop):
    """This loop is the script's own code, of which only the calls into torch can be seen."""

    interceptor = Interceptor

    def __init__(self, worker: Worker, root: nn.Module, optimizers: list[Any], seen: Sightings) -> None:
        output = read_option(worker.arguments, "--output_dir") or read_option(worker.arguments, "--out_dir")
        super().__init__(worker, root, optimizers, Path(output) if output else None)
        if "accelerate.accelerator" in sys.modules and sys.modules["accelerate.state"].is_initialized():
            self.framework = "accelerate"
        self.root, self.seen, strategy = root, seen, self.strategy
        self._made_at = seen.made_at if optimizers else loop_names.position()  # an engine is being made now
        self._own_call: Any = vars(root).get(calls.SLOT)
        kinds = (ReplicaInterceptor,) * 2 if strategy.data_parallel else (self.interceptor, Interceptor)
        self.trains, self.evaluates = kinds[0](self.training, self.call), kinds[1](self.evaluation, self.call)
        self.replay: Replay | None = None
        self.forwards = 0
        self.loader_random: list[dict[str, Any]] = []  # as each pass over a loader began
        self._inputs: Any = None  # of the last forward, until its step has ended
        self._updated: set[Any] = set()  # the optimizers that have stepped, while others are still to
        self.skipped: set[int] = set()  # the forwards after which a loss scaler left the step out
        self.readings: Readings | None = None
        self._spool: Spool | None = None
        self.outlines = Outlines([] if strategy.sharded else strategy.parameters, None)
        self.stretch, self._script = IN_STEP, ScriptState(self)
        self._arrived: Arrival | None = None  # until the next forward
        self._watching: Arrival | None = None  # until the next update
        self.place: Place | None = None  # the call in hand, or the one that failed
        self._inside = self._step_is_open = self._has_closure = self._is_stepping = self._has_ended = False
        self._after_replay = contextlib.ExitStack()
        self.status.reads_batch_later = True
        self.status.in_model = lambda: replaced(readings.now, "in_charge", None)
        self.can.offer("split_reruns", unless=self.opaque)
        is_wrapped = strategy.name != "single" or len(strategy.memories) > 1
        if is_wrapped or any(scaler.is_enabled() for scaler in seen.alive(torch.amp.GradScaler)):
            self.can.offer("half_weights", unless="the model is wrapped or its loss is scaled")

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model, as the script would have called it."""
        if self.replay and not torch.compiler.is_compiling():
            with self.replay.in_model():
                return (self._own_call or self.root._call_impl)(*args, **kwargs)
        return (self._own_call or self.root._call_impl)(*args, **kwargs)

    def _give_up_resuming(self, why: str | None) -> None:
        if why and "resume" in self.can:
            self.worker.tell(words.FROM_STEP_0)
            self.worker.tell(f"it cannot be resumed, because {why}")
            self.withdraw_checkpoints(why)
            self.readings = readings.now.in_charge = None

    def attach(self) -> None:
        self._stand_in(self._first_call)

    def _stand_in(self, call: Callable[..., Any] | None) -> None:
        """That also keeps the loop alive with the model. Fabric's wrapper would set an attribute on its model too."""
        vars(self.root)[calls.SLOT] = calls.Detour(self.root, call, self._own_call) if call else self._own_call

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._stand_in(None)
        with self.worker.vital("adopting"):
            if not self.worker.adopted:
                self._start()
                if self.can.reasons.get("resume") != words.RESUMES_ITSELF:
                    self.compare_start((args, kwargs, self.seen.first_batch))
        return calls.present(self.root)(*args, **kwargs)  # its own `__call__` has begun already

    def _start(self) -> None:
        worker, facts, kind = self.worker, self.status.facts, self.strategy.memory.name
        self.withdraw_checkpoints(obstacles.at_the_start(self.site))
        name, receipt = store.next_loop(worker, self._made_at)
        if own_resume.is_one(self, name, self.seen.newest_load):
            own_resume.leave_to_the_script(self, name)
        receipt = receipt if "resume" in self.can else None
        early_saves.settle(worker, is_resumed=bool(receipt))
        if "half_weights" in worker.settings and "half_weights" in self.can:
            half_weights.apply(worker, self.strategy.model)
        facts.update(
            loader_workers=self.seen.loader_workers, batches=self.seen.loader_length, draws=self.seen.has_drawn()
        )
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind).itemsize < 4:
            facts["mixed_precision"] = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        self.begin(name, receipt.step if receipt else 0, None, receipt.path if receipt else None)
        if "resume" in self.can:
            with worker.guard("followers"):
                self._script.note_start(self.seen.first_batch)
            self._spool = Spool(worker.folder.readings(name, self.status.rank))
            self.replay = Replay(self, receipt, self.call, self._script.followers, self._spool) if receipt else None
            self.readings = self.replay.readings if self.replay else self._spooled(Readings())
            readings.install()
            self._pause(False)
        if self.replay:
            worker.before_success, self._script.saves = self.recover, dict(self.replay.saved.get("saves", {}))
            self.skipped, self.outlines = self.replay.skipped, self.replay.outlines or self.outlines
            self.replay.check_first_batch(self.seen.first_batch)
            self.replay.check_files(self.seen)
        self._stand_in(self._intercept)

    def _spooled(self, numbers: Readings) -> Readings:
        if self._spool and self.status.has_twins:
            self._spool.begin(numbers.keys, numbers.values)
            numbers.also = self._spool.add
        return numbers

    def script_saves(self, *args: Any) -> None:
        target = saves.target_of(args, {})
        if self._arrived:
            self._arrived.note_save(args[0])
        if self.readings and target and not target.is_relative_to(self.status.store):
            self._script.note_save(target)
            early_saves.note_save(self.worker, target, self.status.step)

    def unread(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """What a model, a backward or a loader reads is no reading of the script's."""
        if readings.now.in_charge is None or readings.now.in_charge.thread != threading.get_ident():
            return function(*args)
        readings.now.in_charge = None
        try:
            return function(*args)
        finally:
            readings.now.in_charge = self.readings

    def optimizer_begins(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self.seen.retired:
            self._give_up_resuming("an earlier model or optimizer is still being trained")
        elif optimizer in self.strategy.optimizers:
            if optimizer in self._updated:
                self._end_early()
            if self._inputs is None and not self.replay:
                self._give_up_resuming(obstacles.without_a_forward(optimizer))
            self._pause(True)
            self._reach("update")
            if self._watching and not self._updated:
                self._watching.look_at_weights()
            (self.replay.update_begins if self.replay else self.before_update)()

    def _reach(self, call: str) -> None:
        self.place = self.forwards, call
        if self._watching:
            self.unread(self._watching.reach, self.place)

    def _pause(self, is_paused: bool) -> None:
        """For the optimizer's step."""
        readings.now.in_charge, self._is_stepping = None if is_paused else self.readings, is_paused
        if self.replay:
            self.replay.made_up.is_paused = self.replay.made_up.is_in_update = is_paused

    def optimizer_ends(self, optimizer: Any, *_: Any) -> None:
        if optimizer not in self.strategy.optimizers:
            return
        self._pause(False)
        if self.replay:
            self.replay.update_ended()
        if self.replay or self._inputs is not None:
            self._updated.add(optimizer)
            if len(self._updated) == len(self.strategy.optimizers) or "resume" not in self.can:
                self.finish_step()
        elif not self._step_is_open:  # another optimizer has counted this step
            self.update_ended(self.status.step)

    def _end_early(self) -> None:
        """The script goes on though only some optimizers have stepped, so the others' gradients may still count."""
        if self.replay:
            self.recover()
        self._give_up_resuming("its optimizers step in turns")
        self.finish_step()

    def note_skipped_step(self) -> None:
        """Unless it has ended."""
        if self._inputs is not None and not self._updated:
            self.skipped.add(self.forwards)

    def finish_step(self) -> None:
        self._updated.clear()
        if replay := self.replay:
            replay.made_up.step += 1
            self._enter(AFTER_UPDATE)
            if self.forwards >= replay.forwards:
                arrival = Arrival(replay)
                self._after_replay = arrival.load(self.stateful())
                self.replay, self._arrived, self._watching, self.worker.before_success = None, arrival, arrival, None
            return
        if "resume" in self.can:
            self._note_step()
        self._inputs, self._watching, self.worker.last_step = None, None, self.status.step + 1
        # The script updates the objects that it registered after the optimizer's step, at a time that we cannot see.
        self._step_is_open, self.stretch = True, AFTER_UPDATE
        self._script.stretch_begins()
        if not api.registered:
            self._close_step()
        self.worker.enter(None)

    def _note_step(self) -> None:
        assert self.readings
        self.note_state(rng.capture(), self._counters)
        watch = self.training.planner.traces
        self._give_up_resuming(obstacles.after_a_step(watch, self.readings, self.seen, has_closure=self._has_closure))

    def _counters(self) -> dict[str, Any]:
        watch = self.training.planner.traces
        return {
            "forwards": self.forwards,
            "inputs": self._inputs,
            "loaders": len(self.loader_random),
            "states": list(map(scalers.state_of, self.stateful())),
            "unsaved": watch.other or watch.iterator,
            "attributes": watch.attributes_now() if watch.attributes else {},
        }

    def _enter(self, stretch: int) -> None:
        self.stretch = stretch
        if self.replay:
            self.replay.made_up.stretch = stretch
        elif self._arrived:
            self._arrived.catch_up(stretch)
            if stretch == IN_STEP:
                numbers, self._arrived = self._arrived.readings.continued(), None
                self.readings = self._spooled(numbers) if "resume" in self.can else None
                self._pause(False)
        self._script.stretch_begins()

    def _close_step(self) -> None:
        self._step_is_open = False
        if api.registered and "resume" in self.can:
            self._script.note_registered()
        self.step_ended(self.status.step + 1)

    def stateful(self) -> list[Any]:
        return self.seen.stateful()

    def in_loader(self) -> contextlib.AbstractContextManager[None]:
        return self.replay.draws.apart() if self.replay else contextlib.nullcontext()

    def loader_begins(self, loader: Any) -> None:
        self.status.facts["batches"] = self.seen.loader_length
        if self.replay:
            self.replay.loader_begins(len(self.loader_random), loader)
        if "resume" in self.can:
            self.loader_random.append(rng.capture())

    def batch_begins(self) -> None:
        """At a fetch or a forward. Registered objects are saved and loaded at the first of these after a step."""
        if threading.get_ident() != self.status.thread:  # one that fetches ahead
            return
        if self._updated:
            self._end_early()
        if self.stretch == AFTER_UPDATE:
            self.stretch = BORDER
            if self._step_is_open:
                self._close_step()
            if not (self.replay or self._arrived):
                self.between_steps()
            self._enter(BEFORE_FORWARD)
            self.worker.enter(None)  # the script's own code follows, and only a traceback can tell what it does
        elif self._arrived:
            self.unread(self._arrived.batch_begins)
        if api.passing_over and not self.replay:
            self._after_replay.close()

    def fetch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        is_further, numbers = self.stretch == BEFORE_FORWARD, readings.now.in_charge
        self.batch_begins()
        if is_further and numbers and numbers.thread == threading.get_ident():
            self.unread(model_numbers.note_fetch, numbers)
        if self.replay:
            with self.replay.draws.fetching():
                return self.unread(original, iterator)
        batch = self.unread(original, iterator)
        with self.worker.guard("spill"):
            self.arming.note_fetch(id(getattr(iterator, "_dataset", None)), batch)
        return batch

    def _intercept(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._inside or other_calls.is_one(self, args, kwargs):
            return self.call(*args, **kwargs)
        self.status.thread = threading.get_ident()
        self.batch_begins()
        if torch.is_grad_enabled() and self.stretch != IN_STEP:
            self._enter(IN_STEP)
        if self._watching:
            self.unread(self._watching.look_at_weights)
        self._inside = True
        try:
            output = self.unread(self._forward if torch.is_grad_enabled() else self._evaluate, args, kwargs)
        finally:
            self._inside = False
        if (watch := self.training.planner.traces).attributes and self.readings and not self.replay:
            with self.worker.guard("saving"):
                model_numbers.note(self.readings, watch.attributes_now())
        return output

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            with self.worker.during("eval"):
                return self.call(*args, **kwargs) if self.opaque else self.evaluates.forward(args, kwargs)

        if self.replay:
            return self.replay.evaluate(run, (args, kwargs))
        if self.readings:
            model_numbers.note_evaluation(self.readings)
        output = run()
        if self.readings:
            model_numbers.note_size(self.readings, output)
        return output

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.forwards += 1
        if self.replay:
            return self.replay.forward(self.forwards, args, kwargs)
        self._inputs, self._has_closure = (args, kwargs), self._has_closure or self._is_stepping
        if self.readings:
            self.readings.forwards = self.forwards
        self._reach("forward")
        if self.opaque:
            self.unseen_batch((args, kwargs))
        output = self.call(*args, **kwargs) if self.opaque else self.trains.forward(args, kwargs)
        self.place = None
        if self.readings:
            self.outlines.note_output(self.forwards, output)
        return output

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        if self._updated:
            self._end_early()
        if self.replay:
            self.replay.backward(roots)
        if self._inside or self.replay:
            return self.unread(run)
        self._reach("backward")
        self._inside = True
        try:
            self.unread(lambda: self.trains.backward(run, roots, simple=simple))
        finally:
            self._inside = False
        self.place = None
        self.outlines.note_gradients(self.forwards)
        return self.worker.enter(None)

    def recover(self) -> None:
        if self.replay:
            self.replay.abandon("the script does not get through the steps that are skipped")
        if (error := sys.exc_info()[1] or getattr(sys, "last_value", None)) and "resume" in self.can:
            with self.worker.guard("saving"):
                self._script.note_failure(error)

    def draft(self, *, interrupted: bool) -> Draft:
        """With the small buffers as the step left them, since a replay does again what the script did after it."""
        draft = super().draft(interrupted=True)
        return replace(draft, notes=lambda: {**draft.notes(), "is_tentative": interrupted})

    def notes(self, **position: Any) -> Callable[[], dict[str, Any]]:
        notes = super().notes(**position)
        return lambda: {**notes(), "script_files": self._script.files(), "has_ended": self._has_ended}

    def saver(self, save_tensors: Save) -> Save:
        return self._script.saver(save_tensors)

    def _has_moved_on(self) -> bool:
        """A loop is seen to have ended only as the next begins, by when the script may have loaded its best weights."""
        has_loaded = self.stretch == BEFORE_FORWARD and self._script.has_other_weights()
        return has_loaded or self._script.followers.are_others(followers.stack(self.status.thread))

    def end(self) -> None:
        if self.replay:
            self.recover()
        if self._updated:
            self._end_early()
        if self._arrived:
            self._arrived.marking.close()
            self._arrived.loop_ends()
        if self._step_is_open:
            self._close_step()
        if self._spool:
            self._spool.remove()
        if "resume" in self.can and self._has_moved_on():
            self.withdraw_checkpoints("the script has gone on to its next training")  # the last timed one stays
        self.worker.last_step = readings.now.in_charge = None
        self._has_ended = True
        self._stand_in(None)
        super().end()
