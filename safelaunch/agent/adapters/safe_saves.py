"""The script's saves through safetensors, as `save_pretrained` makes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime.patching import nothing, wrap
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    def save(original: Callable[..., None], tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        getattr(worker.loop, "script_saves", nothing)(tensors, filename)
        original(tensors, filename, *args, **kwargs)

    if hasattr(module, "serialize_file"):  # or else `compat` switches the resume off
        wrap(module, "serialize_file", save)
