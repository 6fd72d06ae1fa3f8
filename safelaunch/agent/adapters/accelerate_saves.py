"""Accelerate refuses to save to a numbered folder that exists, as one does that an earlier attempt has saved to."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime.patching import wrap, wrapped
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    def save_state(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if not accelerator.project_configuration.automatic_checkpoint_naming:
            return original(accelerator, *args, **kwargs)
        folder = os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")

        def exists(really: Callable[[Any], bool], path: Any) -> bool:
            return really(path) and not (path == folder and os.path.getmtime(folder) >= began)

        with wrapped(os.path, "exists", exists):
            return original(accelerator, *args, **kwargs)

    if worker.attempt > 1:
        began = worker.folder.began(1)
        wrap(module.Accelerator, "save_state", save_state)
