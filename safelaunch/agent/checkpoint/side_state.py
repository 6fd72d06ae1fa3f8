"""The job's own state around a framework's checkpoint: what is saved of it, and what a resume cannot vouch for."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection
from typing import Any

from safelaunch.agent.checkpoint import samples
from safelaunch.agent.checkpoint.adjustments import Adjustments
from safelaunch.agent.checkpoint.omissions import Copies, Sources, collators_generator, generators_of, other_optimizer
from safelaunch.agent.runtime import own_code, places, traces
from safelaunch.core.receipts import Receipt

_FREE_SECONDS, _HOLD_SHARE = 0.5, 0.005  # of the run's time


class SideState:
    """It is made as a loop begins, and knows how the values stood then."""

    def __init__(
        self,
        strategy: Any,
        variables: Callable[..., traces.Variables],
        owner: Any,
        callbacks: list[Any],
        unsaved: list[Any],
        loaders: list[Any],
        schedulers: Callable[[], list[Any]],
        functions: list[Any],
    ) -> None:
        """`unsaved` are those of the callbacks that export no state. The framework calls the `functions` too."""
        own, model = [each for each in callbacks if own_code.own_bases(each.__class__)], strategy.model
        functions = [*functions, *strategy.own_hooks()]
        reached = functools.partial(variables, *own, *functions, *places.of_optimizers(strategy.optimizers))
        self._adjustments = Adjustments(reached, model, owner, own, lambda: [*schedulers(), *generators_of(loaders)])
        self._strategy, self._copies, self._sources = strategy, Copies(model, variables, unsaved), Sources(loaders)
        self._receipt: Receipt | None = None  # until the first update after it
        self._parted: dict[str, Any] = {}
        self._entries: dict[str, dict[str, Any]] = {}  # that the data's caches had, and have yet to get again
        self._refilled: str | None = None  # one that has got others
        self._reached, self._collators = reached, collators_generator(loaders)
        self._loaders, self._samples = loaders, None
        with strategy.worker.guard("data"):
            self._samples = samples.of_loaders(loaders)
        self._began, self._spent = time.monotonic(), 0.0  # on holding the values
        self._is_unheld = False  # though hooks have begun that a resume would run again
        self._unreached: set[str] = set()  # such as the keys of a batch
        self.moving: dict[str, Any] = {}  # the values that each pass changes, as they were last noted

    def note(self, moving: set[str]) -> None:
        """Between two steps."""
        if names := moving - self._unreached:
            self.moving = self._adjustments.values(names)
            self._unreached |= names - self.moving.keys()

    def notes(
        self, by_passes: Collection[str], moving: set[str], values: dict[str, Any], *, is_in_step: bool
    ) -> dict[str, Any]:
        """For a receipt. `values` are those of `moving`."""
        unnoted = self._adjustments.values(moving - values.keys() - self._unreached)
        lacks = self._copies.first_changed(but=by_passes) or next(iter(unnoted), None) or self._collators
        if not lacks:
            reached = self._reached()
            lacks = None if self._strategy.sharded else other_optimizer(reached, self._strategy.optimizers)
            lacks = lacks or reached.iterator()
        found = self._adjustments.to_save(by_passes, values)
        if self._is_unheld and not is_in_step:
            lacks = lacks or next(iter((*found["adjusted"], *moving)), None)
        if self._samples and self._samples == samples.of_loaders(self._loaders):  # or else the training changes them
            found["data"] = self._samples
        lacks = lacks or self._first_refilled()
        found["entries"] = {
            **self._sources.entries(),
            **{name: dict(each) for name, each in self._entries.items() if each},
        }
        return {**found, "lacks": lacks, "sources": self._sources.to_save(), "copies": self._copies.to_save()}

    @property
    def is_held(self) -> bool:
        return self._adjustments.held is not None

    def hold(self, moving: set[str]) -> None:
        """That takes a search, which a job with very short epochs cannot afford each time."""
        began = time.monotonic()
        self._is_unheld = self._is_out_of_time(began)
        if not self._is_unheld:
            self.note(moving)
            self._adjustments.hold()
            self._spent += time.monotonic() - began

    def release(self) -> None:
        self._adjustments.release()
        self._is_unheld = False

    @property
    def lasting_iterator(self) -> str | None:
        """One that the data had before its first epoch, and that may go on from each epoch to the next."""
        return self._sources.iterator

    @property
    def keeps_workers(self) -> bool:
        inner = (getattr(each, "base_dataloader", each) for each in self._loaders)
        return any(getattr(each, "persistent_workers", False) for each in inner)

    def note_first_update(self) -> None:
        self._sources.note_caches()

    def changed(self, by_passes: Collection[str], *, is_due: bool) -> dict[str, Any] | None:
        """To compare with another rank's. None unless it `is_due` or there is time for it."""
        began = time.monotonic()
        if not is_due and self._is_out_of_time(began):
            return None
        found, copy = self._adjustments.changed(by_passes), self._copies.first_changed(but=by_passes)
        self._spent += time.monotonic() - began
        return {**found, **({copy: "changed"} if copy else {})}

    def _is_out_of_time(self, now: float) -> bool:
        return self._spent > _FREE_SECONDS + _HOLD_SHARE * (now - self._began)

    def take(self, receipt: Receipt, parted: dict[str, Any]) -> None:
        """`parted` are the values in which this rank had differed from the one that was saved."""
        self._receipt, self._parted = receipt, parted
        self._entries = {name: dict(each) for name, each in receipt.notes.get("entries", {}).items()}

    def has_other_samples(self, receipt: Receipt) -> bool:
        then = None if receipt.notes.get("is_anothers") else receipt.notes.get("data")
        return bool(then and self._samples and then != self._samples)

    def put_back(self) -> None:
        """The hooks for the start of the training, or of the epoch that is resumed, have run a second time."""
        if self._receipt:
            self._adjustments.take(self._receipt.notes, self._parted)

    def doubt_about_rank(self) -> str | None:
        """If it was killed, and has been given another's values."""
        now = self._adjustments.changed() if self._parted else {}
        name = next((name for name, then in self._parted.items() if now.get(name) != then), None)
        return name and f"a rank was killed, and its `{name}` is not known"

    def doubt(self) -> str | None:
        """Once, as the first step after a resume updates the weights."""
        notes, self._receipt = self._receipt.notes if self._receipt else {}, None
        if notes and "adjusted" not in notes:
            return "it was saved by a release that did not look at the job's own values"
        if notes and (detail := self.doubt_about_rank()):
            return detail
        if name := self._adjustments.first_in_doubt(saved_in_step=notes.get("in_step", False)):
            return f"the job's code had changed `{name}`, and it is not as it was saved"
        if name := self._sources.first_behind(notes.get("sources", {})):
            return f"the data had changed its `{name}`, so other samples may follow"
        name = self._copies.first_other(notes.get("copies", {}))
        return f"`{name}` is not what it was when the training began" if name else self.doubt_about_caches()

    def doubt_about_caches(self) -> str | None:
        """Also as the training ends, by when they have been filled again."""
        name = self._first_refilled()
        return name and f"the data's `{name}` holds other values than before the restart"

    def _first_refilled(self) -> str | None:
        self._refilled = self._refilled or self._sources.first_refilled(self._entries)
        return self._refilled
