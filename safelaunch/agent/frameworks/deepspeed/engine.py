"""A DeepSpeed engine as the backend of a loop."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent import anatomy, identity
from safelaunch.agent.checkpoints.past import Save
from safelaunch.agent.frameworks.deepspeed import configuration
from safelaunch.agent.parallel import Backend, Buffer
from safelaunch.agent.patching import nothing, replaced, wrap, wrapped
from safelaunch.agent.remedies import tier
from safelaunch.agent.worker import Worker
from safelaunch.core.memory import Footprint

_saving = threading.local()
_SAVE_INTERNALS = (
    "_checkpoint_tag_validation",
    "_optimizer_has_ckpt_event_prologue",
    "_optimizer_has_ckpt_event_epilogue",
)


def recognise(worker: Worker, model: nn.Module, _: list[Any]) -> Engine | None:
    return Engine(worker, model) if hasattr(type(model), "_take_model_step") else None


class Engine(Backend):
    sharded = True
    may_run_ahead = False  # a step changes much on the host, and waits for the device in any case

    def __init__(self, worker: Worker, engine: Any) -> None:
        self.worker, self.engine, self.stage = worker, engine, int(engine.zero_optimization_stage())
        self._optimizer: Any = getattr(engine, "basic_optimizer", None)
        super().__init__(engine.module, [])
        self.name, self.lockstep = f"zero{self.stage}", True
        self.facts = {
            "zero_stage": self.stage,
            "micro_batch": engine.train_micro_batch_size_per_gpu(),
            "accumulation": engine.gradient_accumulation_steps(),
        }
        self._held: list[Any] = []
        self._trained = {parameter for parameter in self.parameters if parameter.requires_grad}
        if not hasattr(engine, "safelaunch_follows"):
            engine.safelaunch_follows = True
            wrap(engine, "_take_model_step", self._step)

    @staticmethod
    def quieten(communication: Any) -> None:
        wrap(
            communication,
            "barrier",
            lambda barrier, *a, **k: None if getattr(_saving, "now", False) else barrier(*a, **k),
        )

    def _step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loop = self.worker.loop
        if loop and isinstance(loop.backend, Engine) and loop.backend.engine is self.engine:
            loop.before_update()
            loop.backend.release()
        original(*args, **kwargs)

    @property
    def where(self) -> torch.device:
        return self.engine.device

    @property
    def trained(self) -> set[Any]:
        return self._trained

    def hold(self, module: nn.Module) -> None:
        """Stage 3 would put a weight away after its first backward, with the other chunks' gradients still to come."""
        for parameter in module.parameters():
            if not getattr(parameter, "ds_persist", True):
                parameter.ds_persist = True
                self._held.append(parameter)

    def release(self) -> None:
        while self._held:
            self._held.pop().ds_persist = False

    def offers(self, *, unsaved: bool) -> dict[str, str | None]:
        offers = configuration.offers(self.worker, self.engine.config, self._optimizer, unsaved=unsaved)
        if not all(hasattr(self.engine, name) for name in _SAVE_INTERNALS) or self.engine.has_moe_layers:
            offers.update(
                dict.fromkeys(("rescue", "timed"), "this DeepSpeed cannot save without all ranks taking part")
            )
        return {**offers, "half_weights": "DeepSpeed sets the precision"}

    def adjusted(self, held: Footprint) -> Footprint:
        known = configuration.outlook(self.engine.config, self.parameters, self._optimizer)
        pending = held.pending / (identity.place()[1] if self.stage == 2 else 1) * (self.stage < 3)
        if (
            self._optimizer is not None
            and not self._optimizer.state
            and "offload_optimizer" not in self.worker.in_force
        ):
            pending += known["optimizer"] * 2 / 3
            known["optimizer"] //= 3
        return replace(held, pending=int(pending + known["buckets"] * (self.stage == 2)), **known)

    @contextlib.contextmanager
    def part(self, *, last: bool, probe: bool) -> Iterator[None]:
        engine, optimizer = self.engine, self.engine.optimizer
        with contextlib.ExitStack() as stack:
            # Older releases keep only the last gradient under offload, unless they expect several.
            if getattr(optimizer, "cpu_offload", False) and not hasattr(optimizer, "_offload_accumulated_param_ids"):
                stack.enter_context(
                    replaced(optimizer, "gradient_accumulation_steps", max(2, optimizer.gradient_accumulation_steps))
                )
            if probe:
                stack.enter_context(replaced(engine, "backward", nothing))
            if not last:
                stack.enter_context(replaced(engine, "_is_gradient_accumulation_boundary", False))
                for name in ("set_gradient_accumulation_boundary", "step"):
                    stack.enter_context(replaced(engine, name, nothing))
            yield

    def saver(self, buffer: Buffer) -> Save:
        return lambda path, _: self._save(path, buffer)

    def _save(self, path: Path, buffer: Buffer) -> None:
        engine = self.engine

        def module_state(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
            """As if every sharded parameter were put away, though some are gathered for the interrupted pass."""
            sharded = {name for name, p in self.model.named_parameters(remove_duplicate=False) if hasattr(p, "ds_id")}
            saved = original(*args, **kwargs)
            for name, value in saved.items():
                saved[name] = torch.empty(0, dtype=value.dtype) if name in sharded else buffer(value)
            return saved

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(_saving, "now", True))
            for name in _SAVE_INTERNALS:
                stack.enter_context(replaced(engine, name, nothing))
            stack.enter_context(wrapped(engine, "module_state_dict", module_state))
            engine.save_checkpoint(str(path), exclude_frozen_parameters=hasattr(self.model, "peft_config"))

    def load(self, path: Path) -> None:
        # State that is kept on disk because the host has no room for it cannot be read into memory either.
        on_disk = "offload_optimizer" in self.worker.in_force and self.where.type == "cpu"
        with wrapped(torch, "load", _mapped) if on_disk else contextlib.nullcontext():
            found, _ = self.engine.load_checkpoint(str(path), load_module_strict=not hasattr(self.model, "peft_config"))
        if found is None:
            raise RuntimeError(f"DeepSpeed found no checkpoint in {path}")
        for state in self._optimizer.state.values() if on_disk else ():
            state.update({k: v.clone() for k, v in state.items() if torch.is_tensor(v) and not tier.holds(v)})

    def end(self) -> None:
        """A script that did not ask for stage 3 expects whole weights after its training."""
        sharded = [parameter for parameter in self.parameters if hasattr(parameter, "ds_id")]
        if "zero_stage_3" in self.worker.in_force and sharded:
            self.engine.optimizer.checkpoint_event_prologue()
            for parameter in sharded:
                parameter.all_gather()
                parameter.partition = nothing

    def checkpoint_size(self) -> int:
        state = configuration.outlook(self.engine.config, self.parameters, self._optimizer)["optimizer"]
        return sum(map(anatomy.size, self.parameters)) + (state or 3 * sum(map(anatomy.size, self._trained)))


def _mapped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The tensors are views of the file, and must be copied before anything writes to them."""
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return original(*args, **{**kwargs, "mmap": True})
