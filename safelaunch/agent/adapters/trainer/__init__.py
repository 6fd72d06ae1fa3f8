"""The transformers Trainer and all that build on it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from safelaunch.agent.adapters.trainer import evaluation
from safelaunch.agent.adapters.trainer.hooks import TrainerHooks
from safelaunch.agent.loop import following
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if worker.adopted:
            return original(trainer, *args, **kwargs)
        call = inspect.signature(original).bind(trainer, *args, **kwargs)
        with contextlib.ExitStack() as patches, worker.adopting():
            hooks = None
            with worker.guard("Trainer"):
                hooks = TrainerHooks(worker, trainer, module, call.arguments)
            if hooks is None:
                return original(trainer, *args, **kwargs)
            call.arguments["resume_from_checkpoint"] = hooks.prepare(patches)
            with following(worker):
                return original(*call.args, **call.kwargs)

    wrap(module.Trainer, "train", train)
    evaluation.install(worker, module.Trainer)
