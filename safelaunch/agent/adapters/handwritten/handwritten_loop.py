"""A hand-written loop, seen through its model's forward, its backward and its optimizer's step."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch import api
from safelaunch.agent.adapters.handwritten.replay import Replay
from safelaunch.agent.adapters.handwritten.sightings import Sightings
from safelaunch.agent.checkpoint import store
from safelaunch.agent.checkpoint.past import Past, Save, Snapshot
from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies import half_weights
from safelaunch.agent.runtime import anatomy, peers, rng
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step.inference import Inference
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.agent.step.replicas import ReplicaInterceptor
from safelaunch.core import receipts
from safelaunch.core.flags import read_option
from safelaunch.core.receipts import Receipt


class HandwrittenLoop(Loop):
    """This loop is the script's own code, of which only the calls into torch can be seen."""

    interceptor = Interceptor

    def __init__(self, worker: Worker, root: nn.Module, optimizers: list[Any], seen: Sightings) -> None:
        output = read_option(worker.arguments, "--output_dir") or read_option(worker.arguments, "--out_dir")
        super().__init__(worker, root, optimizers, Path(output) if output else None)
        if "accelerate.accelerator" in sys.modules and sys.modules["accelerate.state"].is_initialized():
            self.framework = "accelerate"
        self.root, self.seen, strategy = root, seen, self.strategy
        self._own_call: Any = vars(root).get("_compiled_call_impl")
        kinds = (ReplicaInterceptor,) * 2 if strategy.data_parallel else (self.interceptor, Interceptor)
        self.trains, self.evaluates = kinds[0](self.training, self.call), kinds[1](self.evaluation, self.call)
        self.replay: Replay | None = None
        self.forwards = 0
        self.loader_random: list[dict[str, Any]] = []  # as each pass over a loader began
        self._inputs: Any = None
        self._registered: Snapshot | None = None
        self._inside = self._step_is_open = self._is_late = False
        self._thread = threading.get_ident()
        self._after_replay = contextlib.ExitStack()
        self.can.offer("split_reruns", unless=self.opaque)
        is_wrapped = strategy.name != "single" or len(strategy.memories) > 1
        if is_wrapped or any(scaler.is_enabled() for scaler in seen.alive(torch.amp.GradScaler)):
            self.can.offer("half_weights", unless="the model is wrapped or its loss is scaled")

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model, as the script would have called it."""
        return (self._own_call or self.root._call_impl)(*args, **kwargs)

    def _why_not_resumable(self) -> str | None:
        if not (self.worker.policy.resume_loops or api.registered is not None):
            return "a hand-written loop resumes only with `resume_loops: true` or `safelaunch.resumable()`"
        has_strays = len(self.strategy.parameters) > len(list(self.strategy.model.parameters()))
        has_others = len(self.strategy.optimizers) > 1 or self.seen.others_train or has_strays
        return "more than one model or optimizer is trained" if has_others else None

    def attach(self) -> None:
        # Copies and pickles of a module leave this attribute behind. It also keeps the loop alive with the model.
        self.root._compiled_call_impl = self._first_call

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.root._compiled_call_impl = self._own_call
        with self.worker.vital("adopting"):
            if not self.worker.adopted:
                self._start()
        return self.root(*args, **kwargs)

    def _start(self) -> None:
        worker, facts, kind = self.worker, self.status.facts, self.strategy.memory.name
        self.withdraw_checkpoints(self._why_not_resumable())
        name, receipt = store.next_loop(worker)
        first = [anatomy.local(each).detach().flatten()[:8] for each in self.strategy.parameters[-8:]]
        self._began = rng.digest(first), time.time()
        if receipt and self._resumes_by_itself(receipt):
            worker.tell("the script has resumed from a checkpoint of its own, so it is left to that")
            for group in receipts.signed(worker.folder, name):
                receipts.withdraw(worker.folder, group[0])
            self.withdraw_checkpoints("the script resumes by itself")
        receipt = receipt if "resume" in self.can else None
        if "half_weights" in worker.settings and "half_weights" in self.can:
            half_weights.apply(worker, self.strategy.model)
        facts.update(loader_workers=self.seen.loader_workers, batches=self.seen.loader_length)
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind).itemsize < 4:
            facts["mixed_precision"] = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        self.begin(name, receipt.step if receipt else 0, None, receipt.path if receipt else None)
        self.replay = Replay(self, receipt, self.call) if receipt else None
        if self.replay:
            worker.before_success = self.recover
        self.root._compiled_call_impl = self._intercept

    def _resumes_by_itself(self, receipt: Receipt) -> bool:
        """It begins with other weights than last time, and has loaded something that was written since then."""
        began = receipt.notes.get("began")
        is_own = began is not None and began[0] != self._began[0] and self.seen.newest_load > began[1]
        return bool(peers.largest([is_own], self.strategy.memory.where)[0])

    def notes(self, **position: Any) -> Callable[[], dict[str, Any]]:
        """`late`: the script's own code has run since the optimizer's step, and may have changed the weights."""
        return super().notes(began=self._began, late=self._is_late, **position)

    def optimizer_begins(self, optimizer: Any) -> None:
        if optimizer in self.strategy.optimizers and not self.replay:
            self.before_update()

    def optimizer_ends(self, optimizer: Any) -> None:
        if optimizer not in self.strategy.optimizers:
            return
        if self.replay or self._inputs is not None:
            self.finish_step()
        elif not self._step_is_open:  # another optimizer has counted this step
            self.update_ended(self.status.step)

    def finish_step(self) -> None:
        if self.replay:
            if self.forwards >= self.replay.forwards:
                self._after_replay = self.replay.arrive(self.stateful())
                self.replay, self.worker.before_success = None, None
            return
        if "resume" in self.can:
            states, loaders = [each.state_dict() for each in self.stateful()], len(self.loader_random)
            self.note_state(rng.capture(), forwards=self.forwards, inputs=self._inputs, loaders=loaders, states=states)
        self._inputs, self.worker.last_step = None, self.status.step + 1
        # The script updates the objects that it registered after the optimizer's step, at a time that we cannot see.
        self._step_is_open, self._is_late = True, False
        if not api.registered:
            self._close_step()
        self.worker.enter(None)

    def _close_step(self) -> None:
        self._step_is_open, self._registered = False, None
        if api.registered and "resume" in self.can:
            with self.worker.guard("resumable"):
                self._registered = Snapshot(api.registered)
        self.step_ended(self.status.step + 1)
        self.between_steps()

    def stateful(self) -> list[Any]:
        return [*self.seen.alive(torch.optim.lr_scheduler.LRScheduler), *self.seen.alive(torch.amp.GradScaler)]

    def loader_begins(self) -> None:
        self.status.facts["batches"] = self.seen.loader_length
        if self.replay:
            self.replay.loader_begins(len(self.loader_random))
        if "resume" in self.can:
            self.loader_random.append(rng.capture())

    def batch_begins(self) -> None:
        """At a fetch or a forward. Registered objects are saved and loaded at the first of these after a step."""
        if threading.get_ident() != self._thread:  # one that fetches ahead
            return
        self._is_late = True
        if self._step_is_open:
            self._close_step()
            self.worker.enter(None)  # the script's own code follows, and only a traceback can tell what it does
        if api.passing_over and not self.replay:
            self._after_replay.close()

    def batch_fetched(self, loader: int, batch: Any) -> None:
        if not self.replay:
            with self.worker.guard("spill"):
                self.arming.note_fetch(loader, batch)

    def _intercept(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._inside or self._is_no_batch(kwargs):
            return self.call(*args, **kwargs)
        self._thread = threading.get_ident()
        self.batch_begins()
        self._inside = True
        try:
            if not torch.is_grad_enabled():
                with self.worker.during("eval"):
                    return self.call(*args, **kwargs) if self.opaque else self.evaluates.forward(args, kwargs)
            self.forwards += 1
            if self.replay:
                return self.replay.forward(self.forwards, args, kwargs)
            self._inputs = args, kwargs
            if self.opaque:
                self.unseen_batch((args, kwargs))
            return self.call(*args, **kwargs) if self.opaque else self.trains.forward(args, kwargs)
        finally:
            self._inside = False

    def _is_no_batch(self, kwargs: dict[str, Any]) -> bool:
        """The model is generating, or is being traced or transformed, or another loop has it in hand."""
        traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
        captured = self.strategy.memory.name == "cuda" and torch.cuda.is_current_stream_capturing()
        elsewhere = self.worker.loop is not self or self.worker.adopted or Inference.is_running
        return traced or captured or elsewhere or kwargs.get("past_key_values") is not None

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        if self._inside or self.replay:
            return run()
        self._inside = True
        try:
            self.trains.backward(run, roots, simple=simple)
        finally:
            self._inside = False
        return self.worker.enter(None)

    def recover(self) -> None:
        if self.replay:
            self.replay.abandon("the script does not get through the steps that are passed over")

    def saver(self, save_tensors: Save) -> Save:
        state, registered = self.state, Past(self._registered_states(), keep_alive=True)

        def save(path: Path, shared: bool) -> None:
            counters = {**state.counters, "registered": registered.value()}
            if isinstance(counters["registered"], str):
                raise RuntimeError(counters["registered"])
            counters.update(inputs=rng.digest(counters["inputs"]), loaders=self.loader_random[: counters["loaders"]])
            replace(state, counters=counters).write(path)
            save_tensors(path, shared)

        return save

    def _registered_states(self) -> list[Any] | str:
        """Or why they cannot be had, which matters only if the step comes to be saved."""
        if api.registered and not self._registered:
            return "the objects given to `resumable` could not be read at the end of the step"
        if self._registered and self._registered.has_changed():
            return "a tensor of an object given to `resumable` has changed since the last step ended"
        return self._registered.states if self._registered else []

    def end(self) -> None:
        self.recover()
        if self._step_is_open:
            self._close_step()
        self.worker.last_step = None
        self.root._compiled_call_impl = self._own_call
        super().end()
