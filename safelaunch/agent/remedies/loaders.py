"""Fewer loader workers, and no pinned memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker


def apply(worker: Worker) -> None:
    def iterate(original: Callable[..., Any], loader: Any) -> Any:
        if "no_pinning" in worker.settings:
            loader.pin_memory, worker.in_force["no_pinning"] = False, True
        most = worker.settings.get("loader_workers", loader.num_workers)
        if most < loader.num_workers and isinstance(loader.dataset, IterableDataset):
            loader.prefetch_factor = 1  # a stream is divided among the workers, so their number decides its order
            worker.tell("a streamed dataset keeps its loader workers, which fetch less ahead instead")
        elif most < loader.num_workers:
            most = max(most, 1) if loader.persistent_workers else most
            loader.num_workers, loader.timeout = most, loader.timeout if most else 0  # only workers can time out
            worker.in_force["loader_workers"] = most
        return original(loader)

    wrap(DataLoader, "__iter__", iterate)
