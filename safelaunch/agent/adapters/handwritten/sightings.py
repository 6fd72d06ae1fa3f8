"""What a script has made before and beside its loop."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from safelaunch.agent.checkpoint import tensors
from safelaunch.agent.runtime import anatomy, device, rng, tier
from safelaunch.agent.runtime.rng import Draws, digest, sample
from safelaunch.agent.strategies import innermost
from safelaunch.core import interruptions


@dataclass
class Sightings:
    """Sightings are the optimizers, schedulers, scalers and loaders that the process has been seen to make."""

    made: list[weakref.ref[Any]] = field(default_factory=list)
    made_at: dict[str, str] | None = None  # the position of the script, as it made the optimizer of the next loop
    loader_length: int = 0
    loader_workers: int = 0
    newest_load: float = 0.0  # when the newest of the files that it has loaded was written
    later: dict[str, int] = field(default_factory=dict)  # files that are newer than a resumed step, with their times
    retired: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # the optimizers of earlier loops
    generators: Draws | None = None  # as the optimizer was made, or as the last batch came from a loader
    samples: list[Any] | None = None  # of the tensors in that batch, with the labels that the model may never see
    makers: dict[int, int] = field(default_factory=dict)  # the thread that made each optimizer, by its id
    is_in_parallel: bool = False  # another thread trains a model of its own

    def note_loader(self, loader: Any) -> None:
        """Any other sampler's `__len__` may shuffle, or go through all of the data."""
        self.loader_workers = max(self.loader_workers, loader.num_workers)
        samplers = (type(each).__module__ for each in rng.parts(loader) if each is not loader)
        if not rng.is_a_stream(loader) and all(name.partition(".")[0] in ("torch", "accelerate") for name in samplers):
            with contextlib.suppress(TypeError):
                batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
                self.loader_length = max(self.loader_length, len(batches))

    def note_generators(self) -> None:
        self.generators = Draws(memory.where for memory in device.in_use())

    def note_batch(self, batch: Any) -> None:
        leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        self.samples = [sample(each).clone() for each in leaves if tier.is_plain(each) and not each.is_nested]

    @property
    def first_batch(self) -> str | None:
        """Only now, since a script may go through all of its data before it trains."""
        return None if self.samples is None else digest(self.samples)

    def has_drawn(self) -> bool:
        """The script itself, on its way to the first forward, as for samples or noise."""
        return bool(self.generators and self.generators.have_moved())

    def put_to_work(self, optimizers: list[Any], model: nn.Module) -> list[Any]:
        """A retired one may only be waiting for a garbage collection. It returns if no new one trains the model."""
        weights, shares = set(model.parameters()), list(map(tensors.share_of, optimizers))
        optimizers = [each for each in optimizers if each not in shares]
        able = [each for each in optimizers if not weights.isdisjoint(anatomy.stepped([each]))]
        if threading.current_thread() is not threading.main_thread():  # the rest may be for other threads
            here = threading.get_ident()
            optimizers = [each for each in optimizers if each in able or self.makers.get(id(each)) == here]
        if all(each in self.retired for each in able):
            self.retired.difference_update(able)
        return [each for each in optimizers if each not in self.retired]

    def is_from_later(self, path: str) -> bool:
        return path in self.later and self.later[path] == written_at(path)

    def alive(self, kind: type) -> list[Any]:
        return [found for reference in self.made if isinstance(found := reference(), kind)]

    def stateful(self) -> list[Any]:
        """An earlier loop's scheduler lives until a garbage collection, which comes at another time in a replay."""
        schedulers = self.alive(torch.optim.lr_scheduler.LRScheduler)
        if self.retired:
            schedulers = [each for each in schedulers if innermost(each.optimizer) not in self.retired]
        return [*schedulers, *self.alive(torch.amp.GradScaler)]


def written_at(path: str) -> int:
    with interruptions.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
