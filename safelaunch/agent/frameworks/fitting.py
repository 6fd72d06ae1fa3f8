"""What Lightning and Composer have in common: passes inside the optimizer's closure, and a resume from a mark."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent import exits
from safelaunch.agent.checkpoints import marks, shelf
from safelaunch.agent.checkpoints.past import Save
from safelaunch.agent.loop import Loop, following
from safelaunch.agent.patching import wrapped
from safelaunch.agent.remedies.offload_state import steps_one_by_one
from safelaunch.agent.worker import Worker


class Saved:
    """The checkpoint that an earlier attempt left for the loop that is about to begin, if any."""

    def __init__(self, worker: Worker) -> None:
        worker.hello()
        worker.enter("init")
        self.name = shelf.next_name(worker)
        self.receipt = shelf.to_resume(worker, self.name)
        self.mark: dict[str, Any] = {}
        if self.receipt:
            self.mark, is_own = marks.read(Path(self.receipt.path))
            if not is_own:
                self.mark["epoch"] = {**self.mark["epoch"], "first_batch": None}


class MarkedLoop(Loop):
    """A mark is the framework's small state when the last step was complete, and how that step's epoch began."""

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any], output: Path | None) -> None:
        super().__init__(worker, model, optimizers, output)
        self.mark: dict[str, Any] = {}
        self.epoch: dict[str, Any] = {}
        self.offer("half_weights", "the framework's precision setting decides the weights' type")

    def follow(self, patches: contextlib.ExitStack, saved: Saved, step: int, total_steps: int | None) -> None:
        receipt = saved.receipt
        for optimizer in filter(_calls_closure_once, self.optimizers):
            patches.enter_context(wrapped(optimizer, "step", _closure_first))
        self.take_settings()
        if receipt:
            self.worker.enter("resume")
            self.backend.load(Path(receipt.path))
            self.take_notes(receipt)
            self.mark, step = saved.mark, receipt.step
            self.restore_rates()
        self.check_agreement(step)
        self.begin(saved.name, step, total_steps, receipt.path if receipt else None)

    def set_mark(self, **state: Any) -> None:
        self.mark = {**state, "epoch": self.epoch, "groups": marks.rates(self.optimizers)}

    def restore_rates(self) -> None:
        marks.restore_rates(self.optimizers, self.mark["groups"])

    def saver(self, save_tensors: Save) -> Save:
        mark = self.mark

        def save(path: Path, shared: bool) -> None:
            if not mark:
                raise RuntimeError("no step has ended since the job's own checkpoint")
            marks.write(mark, path)
            save_tensors(path, shared)

        return save

    @contextlib.contextmanager
    def passing_over(self) -> Iterator[None]:
        """Batches that were trained on already. Their time is not that of a step."""
        with self.worker.during("resume"):
            yield
        self._stepped_at = time.monotonic()


def _calls_closure_once(optimizer: Any) -> bool:
    return steps_one_by_one(optimizer) or type(optimizer).__module__.startswith(("composer.optim", "llmfoundry.optim"))


def _closure_first(original: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    """The hooks that move the optimizer's state have to see this step's gradients, and may be added by its redo."""
    if closure is None:
        return original(**options)
    with torch.enable_grad():
        loss = closure()
    return original(closure=lambda: loss, **options)


@contextlib.contextmanager
def training(worker: Worker) -> Iterator[None]:
    with _sigterm_held_back(worker), following(worker):
        yield


@contextlib.contextmanager
def _sigterm_held_back(worker: Worker) -> Iterator[None]:
    """The frameworks' own handlers end the process before it has saved."""
    theirs = signal.getsignal(signal.SIGTERM)
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: exits.stop_follows(worker) or theirs(number, frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, theirs)
