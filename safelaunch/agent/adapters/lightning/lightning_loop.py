"""Lightning's Trainer as a loop: what it can do, and its checkpoint."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safelaunch.agent.adapters import fitting
from safelaunch.agent.adapters.lightning.steps import Steps, reads
from safelaunch.agent.checkpoint import files, tensors
from safelaunch.agent.checkpoint.past import Save
from safelaunch.agent.runtime import rng
from safelaunch.agent.runtime.muted_files import muted
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.traces import Variables
from safelaunch.agent.runtime.worker import Worker

HOOKED = "hooked.pt"  # the checkpoint as the job's own hooks see it, less the optimizers


class LightningLoop(fitting.FittingLoop):
    """This loop is a Lightning Trainer's."""

    framework = "lightning"

    def __init__(self, worker: Worker, trainer: Any) -> None:
        self.scope = type(trainer.fit_loop).__module__.rpartition(".loops")[0]  # either of its package names
        super().__init__(worker, trainer.model, list(trainer.optimizers), Path(trainer.default_root_dir, "checkpoints"))
        self.trainer, self._optimizers = trainer, list(trainer.optimizers)
        self.status.schedulers = lambda: [config.scheduler for config in trainer.lr_scheduler_configs]
        self._schedulers = self.status.schedulers()
        kind, _, manner = str(trainer.precision).partition("-")
        self.status.facts.update(
            accumulation=trainer.accumulate_grad_batches,
            loader_workers=getattr(trainer.train_dataloader, "num_workers", 0),
            mixed_precision={"16": "fp16"}.get(kind, kind) if manner == "mixed" else None,
        )
        self.strategy.compiled |= getattr(trainer.lightning_module, "_compiler_ctx", None) is not None
        owners = (*trainer.callbacks, trainer.lightning_module)
        self._is_hooked = not self.strategy.sharded and any(map(_has_state_in_hooks, owners))
        self.status.may_run_ahead &= not self._is_hooked  # its hooks are not called for a save that may never come
        self.status.reads_batch_later = any(map(_reads_batch, owners))
        self.steps = Steps(self, trainer)
        self.withdraw_batches(self.opaque or _why_opaque(trainer))
        if trainer.strategy.handles_gradient_accumulation:
            self.withdraw_checkpoints(self.opaque)

    def callbacks(self) -> list[Any]:
        return list(self.trainer.callbacks)

    def functions(self) -> list[Any]:
        return [self.trainer.datamodule]

    def settings(self) -> list[Any]:
        return [self.trainer, self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop]

    def unsaved_callbacks(self) -> list[Any]:
        callbacks = self.trainer.callbacks
        return [each for each in callbacks if not (_overrides(each, "state_dict") or _has_state_in_hooks(each))]

    def frozen_for_now(self) -> Collection[Any]:
        toggled = getattr(self.trainer.lightning_module, "_param_requires_grad_state", {})
        return {parameter for parameter, trains in toggled.items() if trains}

    def has_other_optimizers(self) -> bool:
        """The callback for weight averaging replaces the scheduler, and does so again on a resume."""
        is_seen_to = any(hasattr(each, "_swa_scheduler") for each in self.trainer.callbacks)
        has_other_schedulers = self.status.schedulers() != self._schedulers and not is_seen_to
        return list(self.trainer.optimizers) != self._optimizers or has_other_schedulers

    def evaluation_data(self) -> list[Any]:
        loaders = self.trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return [] if loaders is None or self.trainer.reload_dataloaders_every_n_epochs else loaders.flattened

    def loaders(self) -> list[Any]:
        return getattr(self.trainer.fit_loop._combined_loader, "flattened", [])  # none if it trains on no batch

    def saver(self, save_tensors: Save) -> Save:
        save_state = super().saver(save_tensors)

        def save(path: Path, shared: bool) -> None:
            save_state(path, shared)
            if shared and self._is_hooked:
                self._save_hooked(path / HOOKED)

        return save

    def _save_hooked(self, path: Path) -> None:
        """The hook may also export the model, or note it as the best. Beside the training, the process is ending."""
        trainer, goes_on = self.trainer, threading.get_ident() == self.status.thread
        with contextlib.ExitStack() as stack:
            if goes_on:
                stack.enter_context(self._taken_back())
            with files.untouched(), replaced(trainer.strategy, "optimizer_state", lambda _: {}):
                checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
            tensors.write(checkpoint, path)

    @contextlib.contextmanager
    def _taken_back(self) -> Iterator[None]:
        before = Variables(self.trainer.lightning_module, *self.trainer.callbacks).with_tensors(copies=True)
        draws = rng.Draws(memory.where for memory in self.strategy.memories)
        try:
            with muted(value for _, _, value in before.items()):
                yield
        finally:
            if draws.have_moved():
                draws.rewind()
            if name := before.restore():
                self.worker.doubt("resume", f"for a checkpoint of ours, `on_save_checkpoint` has changed `{name}`")


def _has_state_in_hooks(owner: Any) -> bool:
    """What it adds to a checkpoint matters only if it also reads that."""
    return _overrides(owner, "on_save_checkpoint") and _overrides(owner, "on_load_checkpoint")


def _reads_batch(owner: Any) -> bool:
    """In one of the job's own hooks that follow a step."""
    place = 4 if hasattr(owner, "state_key") else 2  # a callback also gets the trainer and the module
    hooks = (getattr(owner, name) for name in ("on_train_batch_end", "on_validation_batch_end", "on_test_batch_end"))
    return any(reads(hook, place) for hook in hooks)


def _overrides(owner: Any, hook: str) -> bool:
    return not getattr(owner, hook).__module__.endswith((".core.hooks", ".callbacks.callback"))


def _why_opaque(trainer: Any) -> str | None:
    if trainer.strategy.handles_gradient_accumulation:
        return f"{type(trainer.strategy).__name__} runs the step itself"
    if not trainer.lightning_module.automatic_optimization:
        return "training_step steps the optimizers itself"
    if "DataLoaderIter" in type(trainer.fit_loop._data_fetcher).__name__:
        return "training_step fetches its batches itself"
    return None
