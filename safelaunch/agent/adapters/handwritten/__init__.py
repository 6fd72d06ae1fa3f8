"""Loops that people write themselves: on plain PyTorch, on Accelerate, or on a DeepSpeed engine.

Once an optimizer exists, the first module that is called with gradients and holds some of its parameters is the model.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safelaunch.agent.adapters.handwritten.sightings import Sightings
from safelaunch.agent.checkpoint import loop_names
from safelaunch.agent.runtime import anatomy
from safelaunch.agent.runtime.patching import nothing, wrap, wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step.arming import Kind, arming_of
from safelaunch.agent.step.inference import Inference

_MOST_LOOPS = 16  # in one process; more are the rounds of one training, such as a federated one


class LoopFinder:
    """The finder notices a hand-written loop, and tells it of the calls into torch that belong to no model."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.seen = worker, Sightings()
        self._looking: contextlib.ExitStack | None = None
        self._depth = self._adoptions = 0
        self._lock = threading.RLock()
        self._trains: threading.Thread | None = None  # the thread of the last loop
        self._evaluation = functools.cache(lambda name: Inference(worker, f"a call of {name}"))  # before the training
        schedulers = torch.optim.lr_scheduler
        for kind in (torch.optim.Optimizer, schedulers.LRScheduler, schedulers.ReduceLROnPlateau, torch.amp.GradScaler):
            wrap(kind, "__init__", self._made)
        wrap(torch.amp.GradScaler, "step", self._step_scaled)
        wrap(torch, "load", self._load)
        wrap(torch.utils.data.DataLoader, "__iter__", self._iterate)
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._fetch)

    def _tell(self, event: str, *args: Any) -> None:
        getattr(self.worker.loop, event, nothing)(*args)

    def _made(self, original: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        with self._lock:
            self._note(made)

    def _note(self, made: Any) -> None:
        self.seen.made = [*(reference for reference in self.seen.made if reference()), weakref.ref(made)]
        if isinstance(made, torch.optim.Optimizer):
            self.seen.makers[id(made)] = threading.get_ident()
        is_wanted = self.worker.may_find_loops and not (self.worker.adopted or self._adoptions > _MOST_LOOPS)
        if isinstance(made, torch.optim.Optimizer) and is_wanted and not self._looking:
            self._looking = contextlib.ExitStack()
            self._looking.enter_context(wrapped(nn.Module, "__call__", self._call))
            with self.worker.guard("adopting"):
                self.seen.made_at = loop_names.position()
            self._note_generators()

    def _step_scaled(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._tell("note_skipped_step")
        return result

    def _note_generators(self) -> None:
        with self.worker.guard("draws"):
            self.seen.note_generators()

    def _load(self, original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        loaded, path = original(f, *args, **kwargs), getattr(f, "name", None) if hasattr(f, "read") else f
        if isinstance(path, (str, os.PathLike)) and os.path.exists(path):
            self.seen.newest_load = max(self.seen.newest_load, os.path.getmtime(path))
            if self.seen.is_from_later(str(Path(path).absolute())):
                self.worker.doubt("resume", f"the script loaded {os.path.basename(path)} as a later step saved it")
        return loaded

    def _stop_looking(self) -> None:
        with self._lock:
            if self._looking:
                self._looking.close()
            self._looking = None

    def _iterate(self, original: Callable[..., Any], loader: Any) -> Any:
        with getattr(self.worker.loop, "in_loader", contextlib.nullcontext)():
            if not self.worker.adopted:
                with self.worker.guard("loader"):
                    self.seen.note_loader(loader)
                    self._tell("loader_begins", loader)
            return original(loader)

    def _fetch(self, original: Callable[..., Any], iterator: Any) -> Any:
        fetch = getattr(self.worker.loop, "fetch", None)
        batch = fetch(original, iterator) if fetch else original(iterator)
        if self._looking and not self.worker.adopted:
            self._note_generators()
            with self.worker.guard("data"):
                self.seen.note_batch(batch)
        return batch

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._depth:
            return original(module, *args, **kwargs)
        if not torch.is_grad_enabled():
            if self.worker.loop or self.worker.adopted or Inference.is_running:
                return original(module, *args, **kwargs)
            return self._evaluation(type(module).__name__).run(
                module, functools.partial(original, module), args, kwargs
            )
        if self.worker.adopted or not self.worker.may_find_loops:
            self._stop_looking()
        else:
            followed = getattr(getattr(self.worker.loop, "strategy", None), "optimizers", ())
            fresh = [each for each in self.seen.alive(torch.optim.Optimizer) if each not in followed]
            weights = set(nn.Module.parameters(module))  # lazy ones have their shapes only from the next call on
            is_trained = not weights.isdisjoint(anatomy.stepped(fresh))
            if is_trained and any(map(nn.parameter.is_lazy, weights)):
                arming_of(self.worker).before(Kind("a batch", trains=True), (args, kwargs))
            elif is_trained:
                self.adopt(module, fresh)
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _is_beside_another(self) -> bool:
        with self._lock:
            if not (self._trains and self._trains.is_alive()):
                self._trains = threading.current_thread()
            return self._trains is not threading.current_thread()

    def adopt(self, root: nn.Module, optimizers: list[Any], kind: Any = None) -> None:
        """A new optimizer begins a new loop, and ends the one before."""
        self._stop_looking()
        if self._is_beside_another():
            self.worker.tell("the script trains in several threads, and only the first is followed")
            self.worker.may_find_loops, self.seen.is_in_parallel = False, True
            return
        from safelaunch.agent.adapters.handwritten.handwritten_loop import HandwrittenLoop

        with self.worker.guard("adopting"):
            if not (callable(root.parameters) and all(map(torch.is_tensor, root.parameters()))):
                self.worker.tell("the model has a `parameters` of its own, so its steps are not followed")
                return
            if not self._adoptions:  # these run outside an optimizer's own hooks, to which the loop may add
                tell = torch.compiler.disable(self._tell)  # the script may have compiled the optimizer's step
                register_optimizer_step_pre_hook(functools.partial(tell, "optimizer_begins"))
                register_optimizer_step_post_hook(functools.partial(tell, "optimizer_ends"))
            if isinstance(earlier := self.worker.loop, HandwrittenLoop):
                earlier.end()
                self.seen.retired.update(earlier.strategy.optimizers)
            optimizers = self.seen.put_to_work(optimizers, root)
            self._adoptions += 1
            if self._adoptions <= _MOST_LOOPS:
                (kind or HandwrittenLoop)(self.worker, root, optimizers, self.seen).attach()
            else:
                self.worker.tell("the script keeps making optimizers, so its steps are no longer followed")


finder_of = functools.cache(LoopFinder)
