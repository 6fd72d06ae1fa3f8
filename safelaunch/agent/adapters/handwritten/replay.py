"""Resumes a loop that has no resume, by running it from its start with the computing left out.

The script goes through the same batches, so its counters, schedules and shuffles come out as they did. The model only
pretends to answer. At the step that was saved, the state is loaded and the real training goes on.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from safelaunch import api
from safelaunch.agent.checkpoint import loop_state
from safelaunch.agent.checkpoint.loop_state import LoopState
from safelaunch.agent.loop import Loop
from safelaunch.agent.runtime import peers, rng
from safelaunch.agent.runtime.batch import as_batch, call
from safelaunch.agent.runtime.patching import nothing, replaced, wrapped
from safelaunch.agent.step import outputs
from safelaunch.core import receipts
from safelaunch.core.receipts import Receipt
from safelaunch.core.records import Lossy

_ROWS, _TOKENS = 3, 7  # of the one real batch, from whose outputs the shapes of all others follow


class Replay:
    """A replay answers for the model, and keeps the script from overwriting its files, until the saved step."""

    def __init__(self, loop: Loop, receipt: Receipt, model: Callable[..., Any]) -> None:
        self.loop, self.worker, self.receipt, self._model = loop, loop.worker, receipt, model
        self.state = LoopState.read(Path(receipt.path))
        self.saved, self.forwards = self.state.counters, self.state.counters["forwards"]
        self._template: tuple[Any, int] | None = None
        self.patches = contextlib.ExitStack()
        api.passing_over = True
        for name in ("unscale_", "update"):
            self.patches.enter_context(replaced(torch.amp.GradScaler, name, nothing))
        self.patches.enter_context(replaced(torch.amp.GradScaler, "step", lambda _, optimizer: optimizer.step()))
        self.patches.enter_context(wrapped(torch, "save", self._save))
        self._drafts: set[str] = set()
        for name in ("replace", "rename"):
            self.patches.enter_context(wrapped(os, name, self._rename))
        for module in ("safetensors.torch", "transformers.modeling_utils", "peft.peft_model", "accelerate.utils.other"):
            for name in {"save_file", "safe_save_file"} & vars(sys.modules.get(module, os)).keys():
                self.patches.enter_context(wrapped(sys.modules[module], name, self._save))
        self.worker.enter("resume")

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """The script saves again what it saved before, and its weights are not those now."""
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if isinstance(target, (str, os.PathLike)):
            if os.path.exists(target):
                return
            self._drafts.add(os.fspath(target))
        original(*args, **kwargs)

    def _rename(self, original: Callable[..., None], source: Any, target: Any, **options: Any) -> None:
        if os.fspath(source) in self._drafts and os.path.exists(target):
            os.unlink(source)
        else:
            original(source, target, **options)

    def loader_begins(self, count: int) -> None:
        """Dropout draws on the generator that also seeds a shuffle, and it is left out now."""
        if count < len(self.saved["loaders"]):
            rng.restore(self.saved["loaders"][count])

    def forward(self, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.worker.enter("resume")
        is_checked = count == self.forwards and self.state.is_own
        if count > self.forwards or (is_checked and rng.digest((args, kwargs)) != self.saved["inputs"]):
            self.abandon("the data that was passed over is not the data that was trained on")
        batch, strategy = as_batch(args, kwargs), self.loop.strategy
        if self._template is None or not batch.is_splittable:
            sample = batch.part([0] * _ROWS).cut(_TOKENS) if batch.is_splittable else batch
            with torch.no_grad(), torch.random.fork_rng(devices=[]), strategy.eager(), strategy.apart():
                self._template = call(self._model, sample.inputs), sample.length
            torch.clear_autocast_cache()
        template, length = self._template

        def pretend(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            shape = list(leaf.shape)
            if batch.is_splittable and shape[:1] == [_ROWS]:
                shape[0] = batch.rows
                if batch.is_text and shape[1:2] in ([length], [length - 1]):
                    shape[1] += batch.length - length
            value = leaf.flatten()[0].detach().clone().requires_grad_(leaf.is_floating_point())
            return value.clone().expand(shape) if shape else value.clone()

        return outputs.rebuilt(template, map(pretend, outputs.leaves(template)))

    def arrive(self, stateful: list[Any]) -> contextlib.ExitStack:
        """Loads the checkpoint. What the script does with this step's loss is still part of the replay, so the rest is
        done when the stack is closed."""
        loop, later = self.loop, contextlib.ExitStack()
        if self.receipt.notes["untrained"] != loop.strategy.untrained_digest():
            self.abandon("the script has made other frozen weights than last time")
        self.patches.close()
        loop.strategy.load(Path(self.receipt.path))
        loop.take_notes(self.receipt)
        loop.strategy.buffers.note_step()
        for each, state in zip(stateful, self.saved["states"]):
            each.load_state_dict(state)
            if isinstance(each, torch.amp.GradScaler):  # this step's update has no gradients to look at
                later.enter_context(replaced(each, "update", nothing))
        self.state.restore_groups(loop.strategy.optimizers)
        self._check_killed_ranks()
        rng.restore(self.state.random)
        for each, state in zip(api.registered or (), self.saved["registered"]):
            later.callback(each.load_state_dict, state)
        if self.receipt.notes.get("late"):  # what the script now does to the weights is in the checkpoint already
            later.callback(loop.strategy.load_weights, Path(self.receipt.path))
        later.callback(setattr, api, "passing_over", False)
        self.worker.enter(None)
        return later

    def _check_killed_ranks(self) -> None:
        """One with a seed of its own is where the replay has brought it. The others can tell whether that is right."""
        if loop_state.are_all_there(Path(self.receipt.path)):
            return
        elsewhere, lost = peers.largest(rng.doubts(self.state.random), self.loop.strategy.memory.where)
        if elsewhere and lost:
            detail = "the random state of a rank that was killed is lost, so it may draw other samples"
            self.worker.write(Lossy("resume", detail, self.receipt.step))

    def abandon(self, why: str) -> NoReturn:
        self.worker.tell(f"{why}, so the run starts again from step 0")
        for group in self.loop.checkpoints.store.groups():
            receipts.withdraw(self.worker.folder, group[0])
        self.loop.withdraw_checkpoints(why)
        self.loop.rescuer.restart_and_wait(RuntimeError(why))
