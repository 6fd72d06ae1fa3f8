"""A script may first read an output after the optimizer's step. If it is computed then, it needs the old weights."""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint.swaps import Norms
from safelaunch.agent.remedies import Site
from safelaunch.agent.remedies.surroundings import Surroundings
from safelaunch.agent.runtime import anatomy, tier
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.ladder import ROOM_BELOW

_FIRST_UPDATES = 2  # show whether the script reads in every step
_CHEAP_SHARE = 0.005  # of the time between two updates
_LATE = "the script read the model's output after the optimizer's step, and got that of the new weights"
_SWAPPED = "the script read the model's output after it had put other weights in, and got theirs"


class Claim:
    """A claim is an output's need of a module and its weights as they are now. It lasts as long as that output."""

    def __init__(self, site: Site, module: nn.Module, rung: str, surroundings: Surroundings) -> None:
        self.site, self.module, self._rung = site, module, rung
        self._surroundings, self._is_in_force = surroundings, False
        self.is_overtaken = False  # by an update
        self.copies: dict[Any, torch.Tensor] | None = None
        self._norms = Norms(() if site.strategy.sharded else module.parameters())
        earlier_weights_of(site.worker).claims.add(self)

    @contextlib.contextmanager
    def as_then(self) -> Iterator[None]:
        """All but the weights' values, such as the adapter that was switched on."""
        if self._is_in_force:
            yield
        else:
            with self._surroundings.as_then(), replaced(self, "_is_in_force", True):
                yield

    @contextlib.contextmanager
    def honoured(self) -> Iterator[None]:
        """The module gets copies in the place of its weights, since those may be saved at any moment."""
        with self.site.status.in_model(), self.as_then(), contextlib.ExitStack() as stack:
            if self.is_overtaken:
                earlier_weights_of(self.site.worker).has_read_late = True
                self._put_in_place(stack)
            elif self._norms.have_changed():
                self.site.worker.doubt(self._rung, _SWAPPED)
            yield

    def _put_in_place(self, stack: contextlib.ExitStack) -> None:
        own = set(self.module.parameters())
        copies = {weight: copy for weight, copy in (self.copies or {}).items() if weight in own}
        on_cards = sum(copy.nbytes for weight, copy in copies.items() if weight.is_cuda)
        is_crowded = on_cards and on_cards > min(each.read().free for each in self.site.strategy.memories) / 2
        if self.copies is None or is_crowded:
            self.site.worker.doubt(self._rung, _LATE)
            return
        fetched = {weight: copy.to(weight.device) for weight, copy in copies.items()}
        for table in (each._parameters for each in self.module.modules()):
            stack.callback(table.update, dict(table))
            table.update({name: fetched[weight] for name, weight in table.items() if weight in fetched})


class EarlierWeights:
    """This copies the claimed weights to the tier below before an update, unless that is dear and the script has not
    been seen to need it."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.has_read_late = worker, False
        self.claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._updates, self._seconds, self._last = 0, 0.0, time.monotonic()

    def before_update(self) -> None:
        claims, began = list(self.claims), time.monotonic()
        self.claims.clear()
        is_cheap, self._last = self._seconds < _CHEAP_SHARE * (began - self._last), began
        self._updates += 1
        for claim in claims:
            claim.is_overtaken = True
        if self.has_read_late or is_cheap or self._updates <= _FIRST_UPDATES:
            with self._worker.guard("outputs"):
                copies = self._copies(claims)
                for claim in claims:
                    claim.copies = copies
            self._seconds = time.monotonic() - began

    def _copies(self, claims: list[Claim]) -> dict[Any, torch.Tensor] | None:
        strategy = claims[0].site.strategy
        weights = {each for claim in claims for each in claim.module.parameters() if each.requires_grad}
        has_room = ROOM_BELOW * sum(map(anatomy.size, weights)) < tier.spare(self._worker, strategy.memory)
        if strategy.sharded or strategy.data_parallel or not (has_room and all(map(tier.is_plain, weights))):
            return None
        return {weight: tier.evict(self._worker, weight.detach()) for weight in weights}


earlier_weights_of = functools.cache(EarlierWeights)
