"""Chooses the checkpoint that a Trainer begins from, and loads what its own resume would leave out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.adapters.trainer import rollouts, standing
from safelaunch.agent.adapters.trainer.position import Position
from safelaunch.agent.adapters.trainer.trainer_loop import TrainerLoop
from safelaunch.agent.checkpoint import copies_of_ranks, draw_marks, same_objects, schedulers, store, tensors
from safelaunch.agent.checkpoint.loop_state import own_or_any
from safelaunch.agent.runtime import identity, rng
from safelaunch.agent.runtime.patching import nothing, replaced, wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.deepspeed import objects_kept
from safelaunch.core import receipts, words
from safelaunch.core.claims import Note


class Resumption:
    """A resumption chooses the checkpoint that one call of `train` begins from, and steers the Trainer's load of it."""

    def __init__(
        self, worker: Worker, trainer: Any, module: Any, asked: Any, make_loop: Callable[[], TrainerLoop]
    ) -> None:
        self.worker, self.trainer, self.module, self._make_loop = worker, trainer, module, make_loop
        self.name, self.receipt = store.next_loop(worker)
        self.path = self.receipt.path if self.receipt else self._origin(asked)
        self._loading = contextlib.ExitStack()
        self.position = Position(worker, trainer, module, self.receipt, self.path)

    def _origin(self, asked: Any) -> Any:
        """What the first attempt began from. Left to itself, a script might now pick a checkpoint that is torn."""
        note = Note(self.worker.folder.receipts / self.name / f"origin-{identity.place()[0]}.json")
        if note.exists:
            return note.earlier
        if asked is True:
            asked = self.module.get_last_checkpoint(self.trainer.args.output_dir) or True
        origin = asked if asked is True else str(asked) if asked else None
        note.keep(origin)
        return origin

    def prepare(self, patches: contextlib.ExitStack) -> Any:
        trainer, module, receipt, self._patches = self.trainer, self.module, self.receipt, patches
        patches.enter_context(self._loading)
        self.position.prepare(patches)
        if self.path:
            self.worker.enter("resume")
            patches.enter_context(wrapped(trainer, "_load_optimizer_and_scheduler", self._load_state))
        if receipt:
            self._loading.enter_context(wrapped(module.TrainerState, "load_from_json", self._load_position))
            self._loading.enter_context(wrapped(module, "deepspeed_load_checkpoint", _load_engine))
        if receipt and receipt.ours:
            self._loading.enter_context(replaced(trainer, "_load_from_checkpoint", nothing))
            patches.enter_context(wrapped(trainer, "_load_rng_state", self._load_random))
        elif receipt:
            patches.enter_context(wrapped(trainer, "_load_rng_state", _load_trusted))
        return self.path

    def _load_position(self, original: Callable[..., Any], path: str) -> Any:
        assert self.receipt
        state, trainer = original(path), self.trainer
        state.global_step = self.position.step(state.global_step)
        # The stored flags are those of the rank that wrote it, and the count of evaluations without gain goes on.
        state.is_local_process_zero = trainer.is_local_process_zero()
        state.is_world_process_zero = trainer.is_world_process_zero()
        for callback in trainer.callback_handler.callbacks:
            saved = state.stateful_callbacks.get(type(callback).__name__)
            vars(callback).update(saved.get("attributes", {}) if isinstance(saved, dict) else {})
        return state

    def _load_state(self, original: Callable[..., None], path: str) -> None:
        trainer, scaler = self.trainer, Path(path, "scaler.pt")
        with self.worker.vital("Trainer", resuming=bool(self.receipt)):
            loop = self._make_loop()  # its offload takes the optimizer's state
        if self.receipt and self.receipt.ours and not trainer.is_deepspeed_enabled:
            loop.strategy.load(Path(path))
            draw_marks.compare(self.worker, loop.status.rank, self._random_in(path))
            schedulers.load(trainer.lr_scheduler, torch.load(Path(path, "scheduler.pt"), weights_only=False))
            if scaler.exists():  # older releases do not read it
                trainer.accelerator.scaler.load_state_dict(torch.load(scaler, weights_only=False))
        else:
            is_again = bool(self.receipt)  # the first attempt resumes as it would have by itself
            with same_objects.kept(loop.strategy.optimizers * is_again, loop.status.schedulers() * is_again):
                self._load_as_trainer_does(original, path)
        if self.receipt and trainer.is_deepspeed_enabled:
            copies_of_ranks.load_note(Path(path), loop.strategy.model)
        if self.receipt:
            loop.continuity.note_loaded(self.receipt)

    def _load_as_trainer_does(self, original: Callable[..., None], path: str) -> None:
        is_via_host = "resume_via_host" in self.worker.settings
        forced: dict[str, Any] = {"map_location": "cpu"} if is_via_host else {}
        forced.update({"weights_only": False} if self.receipt and self.receipt.ours else {})
        with wrapped(torch, "load", lambda load, *args, **options: load(*args, **{**options, **forced})):
            original(path)
        if is_via_host:
            self.worker.in_force["resume_via_host"] = True

    def _random_in(self, path: str) -> dict[str, Any]:
        return own_or_any(self._make_loop().random_file(Path(path)), "rng_state*.pth")[0]

    def _load_random(self, original: Callable[..., None], path: str) -> None:
        state = self._random_in(path)
        self._make_loop().continuity.replace_lost(state)
        rng.restore({**state, "cuda": state["cuda"][0]} if isinstance(state.get("cuda"), list) else state)

    def settle(self, loop: TrainerLoop) -> None:
        """The Trainer has loaded all that it knows of."""
        self._loading.close()
        step, receipt = self.trainer.state.global_step, self.receipt
        loop.advance(rng.capture())
        loop.check_agreement(step)
        if not step or "resume" not in loop.can:
            return
        self.position.settle(loop)
        if receipt:
            self._see_to_best_model(receipt)
            if loop.has_other_optimizers():
                self.worker.doubt("resume", "a hook has replaced the optimizer or the scheduler that was loaded")
            standing.take(self.trainer, receipt.notes)
            loop.advance()
            loop.losses.take(receipt.notes.get("losses"))
            if receipt.notes.get("rollouts") and not rollouts.load(self.trainer, Path(receipt.path)):
                self.worker.doubt("resume", "the checkpoint lacks the completions that were still to be trained on")
            loop.rollouts = rollouts.in_use(self.trainer)
            loop.continuity.take_notes(receipt)
            loop.continuity.hooks_ran_again()

    def _see_to_best_model(self, receipt: receipts.Receipt) -> None:
        """A later training, such as the next fold, may have saved over it."""
        state = self.trainer.state
        if not (self.trainer.args.load_best_model_at_end and state.best_model_checkpoint):
            return
        best = str(Path(state.best_model_checkpoint).resolve())
        saves = [group for group in receipts.signed(self.worker.folder, self.name) if group[0].path == best]
        if receipt.notes.get("has_ended"):  # these weights are the best ones already
            self._patches.enter_context(replaced(state, "best_model_checkpoint", None))
        elif saves and not any(map(receipts.is_whole, saves)):
            self.worker.doubt("resume", words.BEST_CHANGED)


def _load_trusted(original: Callable[..., None], path: str) -> None:
    with tensors.trusted():
        original(path)


def _load_engine(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    with objects_kept(engine):
        original(engine, *args, **kwargs)
