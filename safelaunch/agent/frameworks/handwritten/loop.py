"""A hand-written loop, seen through its model's forward, its backward and its optimizer's step."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from safelaunch import api
from safelaunch.agent.checkpoints import chance, marks, shelf
from safelaunch.agent.checkpoints.past import Past, Save
from safelaunch.agent.checkpoints.snapshot import Snapshot
from safelaunch.agent.frameworks.handwritten.replay import Replay
from safelaunch.agent.loop import Loop
from safelaunch.agent.passes.interceptor import Interceptor
from safelaunch.agent.passes.replicas import ReplicaInterceptor
from safelaunch.agent.remedies import half_weights
from safelaunch.agent.remedies.offload_state import StateOffload
from safelaunch.agent.worker import Worker
from safelaunch.core.flags import read_option

if TYPE_CHECKING:
    from safelaunch.agent.frameworks.handwritten import Scout


class HandLoop(Loop):
    interceptor = Interceptor

    def __init__(self, worker: Worker, root: nn.Module, optimizers: list[Any], scout: Scout) -> None:
        output = next(
            filter(None, (read_option(worker.arguments, name) for name in ("--output_dir", "--out_dir"))), None
        )
        super().__init__(worker, root, optimizers, Path(output) if output else None)
        self.optimizers[:] = dict.fromkeys(self.optimizers)
        if "accelerate.accelerator" in sys.modules and sys.modules["accelerate.state"].is_initialized():
            self.framework = "accelerate"
        self.root, self.scout = root, scout
        self._own_call: Any = vars(root).get("_compiled_call_impl")
        self.call_root: Callable[..., Any] = self._own_call or root._call_impl
        kinds = (ReplicaInterceptor,) * 2 if self.backend.data_parallel else (self.interceptor, Interceptor)
        self.training, self.evaluating = kinds[0](self, self.call_root), kinds[1](self, self.call_root, evaluating=True)
        self.coach = self.training.coach
        self.replay: Replay | None = None
        self.after_replay = contextlib.ExitStack()
        self.forwards = 0
        self.loader_random: list[dict[str, Any]] = []  # as each pass over a loader began
        self._inputs: Any = None
        self._mark: dict[str, Any] = {}
        self._registered: Snapshot | None = None
        self._inside = self._step_is_open = False
        self._thread = threading.get_ident()
        self._hooks = contextlib.ExitStack()
        self.offer("split_reruns")
        is_wrapped = self.backend.name != "single" or len(self.memories) > 1
        if is_wrapped or any(scaler.is_enabled() for scaler in scout.alive(torch.amp.GradScaler)):
            self.offer("half_weights", "the model is wrapped or its loss is scaled")
        else:
            self.offer("half_weights")

    def _why_not_resumable(self) -> str | None:
        if not (self.worker.policy.resume_loops or api.registered is not None):
            return "a hand-written loop resumes only with `resume_loops: true` or `safelaunch.resumable()`"
        if (
            len(self.optimizers) > 1
            or self.scout.others_train
            or len(self.parameters) > len(list(self.model.parameters()))
        ):
            return "more than one model or optimizer is trained"
        return None

    def attach(self) -> None:
        # Copies and pickles of a module leave this attribute behind. It also keeps the loop alive with the model.
        self.root._compiled_call_impl = self._first_call

    def _first_call(self, *args: Any, **kwargs: Any) -> Any:
        self.root._compiled_call_impl = self._own_call
        with self.worker.vital("adopting"):
            if not self.worker.adopted:
                self._start()
        return self.root(*args, **kwargs)

    def _start(self) -> None:
        worker = self.worker
        self.offer_checkpoints(self._why_not_resumable())
        worker.hello()
        if "half_weights" in worker.settings and "half_weights" in self.can:
            half_weights.apply(worker, self.model)
        self.facts.update(loader_workers=self.scout.loader_workers, batches=self.scout.loader_length)
        if torch.is_autocast_enabled(self.memory.name) and torch.get_autocast_dtype(self.memory.name).itemsize < 4:
            self.facts["mixed_precision"] = str(torch.get_autocast_dtype(self.memory.name)).removeprefix("torch.")
        name = shelf.next_name(worker)
        receipt = shelf.to_resume(worker, name) if "resume" in self.can else None
        self.begin(name, receipt.step if receipt else 0, None, receipt.path if receipt else None)
        self.replay = Replay(self, receipt) if receipt else None
        self.root._compiled_call_impl = self._call
        self.follow_steps()

    def follow_steps(self) -> None:
        for optimizer in self.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))

    def offload_for(self, optimizer: Any) -> StateOffload:
        """Our own hooks drive it, since it may be taken up from inside one of them."""
        return StateOffload(self.worker, optimizer)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replay:
            return None
        self.before_update()
        offload = next((each for each in self._offloads if each.optimizer is optimizer), None)
        return offload.before_step(optimizer, args, kwargs) if offload else None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        for offload in self._offloads:
            offload.after_step()
        if self.replay:
            self.replay.step()
        elif self._inputs is not None:
            self.finish_step()
        elif not self._step_is_open:  # another optimizer has counted this step
            self.update_ended(self.step)

    def finish_step(self) -> None:
        if "resume" in self.can:
            self._mark = {
                "forwards": self.forwards,
                "inputs": self._inputs,
                "loaders": len(self.loader_random),
                "random": chance.capture(),
                "states": [each.state_dict() for each in self.stateful()],
                "groups": marks.rates(self.optimizers),
            }
        self._inputs, self.worker.last_step = None, self.step + 1
        # The script updates the objects that it registered after the optimizer's step, at a time that we cannot see.
        self._step_is_open = True
        if not api.registered:
            self._close_step()
        self.worker.enter(None)

    def _close_step(self) -> None:
        self._step_is_open, self._registered = False, None
        if api.registered and "resume" in self.can:
            with self.worker.guard("resumable"):
                self._registered = Snapshot(api.registered)
        self.step_ended(self.step + 1)
        self.keeper.between_steps()

    def stateful(self) -> list[Any]:
        schedulers = self.scout.alive(torch.optim.lr_scheduler.LRScheduler)
        return [*schedulers, *self.scout.alive(torch.amp.GradScaler)]

    def loader_begins(self) -> None:
        self.facts["batches"] = self.scout.loader_length
        if self.replay:
            self.replay.loader_begins()
        if "resume" in self.can:
            self.loader_random.append(chance.capture())

    def batch_begins(self) -> None:
        """At a fetch or a forward. Registered objects are saved and loaded at the first of these after a step."""
        if threading.get_ident() != self._thread:  # one that fetches ahead
            return
        if self._step_is_open:
            self._close_step()
            self.worker.enter(None)  # the script's own code follows, and only a traceback can tell what it does
        if api.passing_over and not self.replay:
            self.after_replay.close()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._inside or self._is_no_batch(kwargs):
            return self.call_root(*args, **kwargs)
        self._thread = threading.get_ident()
        self.batch_begins()
        self._inside = True
        try:
            if not torch.is_grad_enabled():
                with self.worker.during("eval"):
                    return self.evaluating.forward(args, kwargs)
            self.forwards += 1
            if self.replay:
                return self.replay.forward(args, kwargs)
            self._inputs = args, kwargs
            return self.training.forward(args, kwargs)
        finally:
            self._inside = False

    def _is_no_batch(self, kwargs: dict[str, Any]) -> bool:
        """The model is generating, or is being traced or transformed, or another loop has it in hand."""
        traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
        captured = self.memory.name == "cuda" and torch.cuda.is_current_stream_capturing()
        elsewhere = self.worker.loop is not self or self.worker.adopted
        return traced or captured or elsewhere or kwargs.get("past_key_values") is not None

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        if self._inside or self.replay:
            return run()
        self._inside = True
        try:
            self.training.backward(run, roots, simple=simple)
        finally:
            self._inside = False
        return self.worker.enter(None)

    def recover(self) -> None:
        if self.replay:
            self.replay.abandon("the script does not get through the steps that are passed over")

    def saver(self, save_tensors: Save) -> Save:
        mark, registered = self._mark, Past(self._registered_states(), keep_alive=True)

        def save(path: Path, shared: bool) -> None:
            states = registered.value()
            if isinstance(states, str):
                raise RuntimeError(states)
            position = {"inputs": chance.digest(mark["inputs"]), "loaders": self.loader_random[: mark["loaders"]]}
            marks.write({**mark, **position, "registered": states}, path)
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
        if self._step_is_open:
            self._close_step()
        self._hooks.close()
        self.worker.last_step = None
        self.root._compiled_call_impl = self._own_call
        super().end()
