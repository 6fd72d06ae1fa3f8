"""Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from safelaunch.agent.adapters.lightning.hooks import LightningHooks
from safelaunch.agent.adapters.lightning.lightning_loop import LightningLoop
from safelaunch.agent.runtime.patching import wrap, wrapped
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    # Not `fit`: a strategy that starts the other ranks itself does so between the two.
    def run(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if worker.adopted:
            return original(trainer, *args, **kwargs)
        with contextlib.ExitStack() as patches, worker.adopting():
            evaluation = _Evaluation(worker, trainer)
            for name in ("validation_step", "test_step", "predict_step"):
                patches.enter_context(wrapped(trainer.strategy, name, evaluation.step))
            if trainer.state.fn == "fit":
                with worker.guard("Lightning"):
                    LightningHooks(worker, trainer, patches)
            else:
                patches.enter_context(worker.during("eval"))
            return original(trainer, *args, **kwargs)

    wrap(module.Trainer, "_run", run)


class _Evaluation:
    """The sanity check, `validate`, `test` and `predict` run where no training loop has begun."""

    def __init__(self, worker: Worker, trainer: Any) -> None:
        self.worker, self.trainer = worker, trainer

    @functools.cached_property
    def _own_loop(self) -> LightningLoop | None:
        with self.worker.guard("evaluation"):
            self.worker.hello()
            return LightningLoop(self.worker, self.trainer)
        return None

    def step(self, original: Callable[..., Any], batch: Any, *args: Any) -> Any:
        loop = self.worker.loop if isinstance(self.worker.loop, LightningLoop) else self._own_loop
        with self.worker.during("eval"):
            if loop is None:
                return original(batch, *args)
            if loop.opaque or isinstance(batch, Iterator):
                with loop.unseen_evaluation(batch):
                    return original(batch, *args)
            return loop.steps.evaluate(original, batch, *args)
