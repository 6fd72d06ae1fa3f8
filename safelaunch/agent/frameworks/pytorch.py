"""What holds for any script that imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent import cap, device
from safelaunch.agent.frameworks.handwritten import Scout
from safelaunch.agent.passes import backward
from safelaunch.agent.patching import wrap
from safelaunch.agent.worker import Worker


def install(worker: Worker, _: Any) -> None:
    backward.install(worker)
    worker.able.add("allocator")
    if "allocator" in worker.settings:
        worker.in_force["allocator"] = worker.settings["allocator"]
    if {"loader_workers", "no_pinning"} & worker.settings.keys():
        from safelaunch.agent.remedies import loaders

        loaders.apply(worker)
    if not worker.plan.gpu:
        worker.able.add("offload_weights")
        if "offload_weights" in worker.settings:
            from safelaunch.agent.remedies import offload_weights

            offload_weights.from_the_start(worker)
    _apply_memory_limit(worker)
    _make_way_for_saves(worker)
    worker.scout = Scout(worker)
    worker.scout.watch()


def _make_way_for_saves(worker: Worker) -> None:
    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        try:
            return original(obj, f, *args, **kwargs)
        except (OSError, RuntimeError) as error:
            loop = worker.loop
            is_theirs = loop and isinstance(f, (str, Path)) and not Path(f).resolve().is_relative_to(loop.store)
            if not (loop and is_theirs and loop.keeper.shelf.gives_way_to(error)):
                raise
        return original(obj, f, *args, **kwargs)

    wrap(torch, "save", save)


def _apply_memory_limit(worker: Worker) -> None:
    size, share = worker.policy.memory_limit_bytes, worker.policy.memory_limit_share
    if not (size or share):
        return
    if not worker.plan.gpu:
        cap.lower_to(size or int((share or 1) * cap.machine()))
        return

    def set_device(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        device.limit_card(torch.cuda.current_device(), worker.policy)

    def limit_first() -> None:
        """A rank has not chosen its card yet when CUDA starts."""
        device.limit_card(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count(), worker.policy)

    # Only the cards in use, since capping another makes a context on it. A loop adds those that its model is on.
    torch.cuda._lazy_call(limit_first)
    wrap(torch.cuda, "set_device", set_device)
