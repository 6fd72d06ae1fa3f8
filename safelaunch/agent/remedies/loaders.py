"""Fewer loader workers, and no pinned memory."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from safelaunch.agent.checkpoint.omissions import Sources
from safelaunch.agent.runtime import rng
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.checking import is_a_turn
from safelaunch.core.records import Lossy, Unverified


def apply(worker: Worker) -> None:
    reduced: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # with the state of its own generators
    fetches: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
    copied: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # as persistent workers would have it

    def iterate(original: Callable[..., Any], loader: Any) -> Any:
        if "no_pinning" in worker.settings:
            loader.pin_memory, worker.in_force["no_pinning"] = False, True
        most = worker.settings.get("loader_workers", loader.num_workers)
        if most < loader.num_workers and isinstance(loader.dataset, IterableDataset):
            loader.prefetch_factor = 1  # a stream is divided among the workers, so their number decides its order
            worker.tell("a streamed dataset keeps its loader workers, which fetch less ahead instead")
        elif most < loader.num_workers:
            loader.num_workers, loader.timeout = most, loader.timeout if most else 0  # only workers can time out
            worker.in_force["loader_workers"] = most
            reduced[loader] = None
            if loader.worker_init_fn:
                worker.write(Unverified("loader_workers", "the loader's worker_init_fn may make its samples differ"))
        if loader not in reduced or loader.num_workers:
            return original(loader)
        if loader.persistent_workers and _has_changed(loader, copied):
            worker.doubt("loader_workers", "the dataset has changed, and persistent workers would not have seen that")
        return _as_with_workers(worker, original, loader, reduced)

    def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """Each worker has a stream of random numbers and a copy of the dataset, so their number may decide a sample."""
        if not any(fetcher.dataset is each.dataset for each in reduced):
            return original(fetcher, indices)
        start, count = rng.on_host(), next(fetches.setdefault(fetcher, itertools.count(1)))
        batch = original(fetcher, indices)
        if not rng.are_alike(start, rng.on_host()):
            _announce(worker, "the dataset draws other random numbers with fewer workers")
        elif is_a_turn(count):  # the same samples must come again
            first, batch = rng.digest(batch), None
            if rng.digest(batch := original(fetcher, indices)) != first:
                _announce(worker, "the dataset changes as it is read, so fewer workers give other samples")
        return batch

    wrap(DataLoader, "__iter__", iterate)
    wrap(_MapDatasetFetcher, "fetch", fetch)


def _has_changed(loader: Any, copied: Any) -> bool:
    """Since its first epoch. Its caches fill, and would have done so in the workers."""
    if loader not in copied:
        copied[loader] = Sources([weakref.proxy(loader)])
    return bool(copied[loader].to_save())


def _as_with_workers(worker: Worker, original: Callable[..., Any], loader: Any, reduced: Any) -> Any:
    """The script's generators must go on as they would have, or each later shuffle is another.

    Persistent workers draw their seed in the first epoch only, and a worker's dataset draws on generators of its own.
    """
    before = rng.capture(loader)
    iterator = original(loader)
    if loader.persistent_workers and reduced[loader] is not None:
        rng.restore(before, loader)
    reduced[loader] = reduced[loader] or before

    def fetch(original: Callable[..., Any], *args: Any) -> Any:
        theirs = rng.capture()
        rng.restore(reduced[loader])
        try:
            return original(*args)
        finally:
            reduced[loader] = rng.capture()
            rng.restore(theirs)

    wrap(iterator._dataset_fetcher, "fetch", fetch)
    return iterator


@functools.cache
def _announce(worker: Worker, detail: str) -> None:
    worker.write(Lossy("loader_workers", detail))
