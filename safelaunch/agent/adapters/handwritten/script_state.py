"""What a checkpoint of a hand-written loop holds beside the model: all that a replay of the script will need."""

from __future__ import annotations

import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from safelaunch import api
from safelaunch.agent.adapters.handwritten import followers
from safelaunch.agent.adapters.handwritten.made_up import AFTER_UPDATE, BORDER, IN_STEP
from safelaunch.agent.adapters.handwritten.outlines import Outlines
from safelaunch.agent.adapters.handwritten.readings import Readings
from safelaunch.agent.adapters.handwritten.sightings import Sightings, written_at
from safelaunch.agent.adapters.handwritten.totals import Place
from safelaunch.agent.checkpoint import saves
from safelaunch.agent.checkpoint.loop_state import LoopState
from safelaunch.agent.checkpoint.past import Past, Save, Snapshot
from safelaunch.agent.checkpoint.swaps import Glimpse
from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import anatomy, rng

_BORDER_SECONDS = 1.0  # that a save from the side waits for the script to finish with a step
_TRIES = 10  # to save its own tensors while it stays in one call


class Course(Protocol):
    """This is how far the script has got. A save on another thread sees it change."""

    site: Site
    seen: Sightings
    state: LoopState
    forwards: int
    stretch: int
    place: Place | None
    readings: Readings | None
    outlines: Outlines
    loader_random: list[dict[str, Any]]
    skipped: set[int]
    replay: Any


class ScriptState:
    """The script's state is its own tensors, the objects that it has registered, and the files that it has saved."""

    def __init__(self, course: Course) -> None:
        self._course, self.followers = course, followers.Followers(course.site.strategy)
        self.saves: dict[str, str] = {}  # the script's own, by their keys
        self._keys = saves.Keys()
        self._first_batch: str | None = None
        self._registered: Snapshot | None = None
        self._at_failure: dict[str, Any] | None = None  # the followers
        self._glimpse: Glimpse | None = None

    def note_start(self, first_batch: str | None) -> None:
        self._first_batch = first_batch
        self.followers.note_start(followers.stack(self._course.site.status.thread), self._course.site)

    def stretch_begins(self) -> None:
        """Code that runs only as the script ends, such as a `finally` that loads the best weights, is in no replay."""
        site, strategy = self._course.site, self._course.site.strategy
        if "resume" in site.status.can and not self._course.replay:
            with site.worker.guard("saving"):
                if not self._glimpse:
                    trained = strategy.weights() if strategy.sharded else anatomy.stepped(strategy.optimizers)
                    self._glimpse = Glimpse(trained)
                self._glimpse.take()

    def has_other_weights(self) -> bool:
        """Than as this stretch began."""
        return bool(self._glimpse and self._glimpse.has_changed())

    def note_save(self, target: Path) -> None:
        self.saves[self._keys.of(self._course.forwards, target)] = str(target)

    def files(self) -> list[str]:
        """Those that it has saved and not deleted."""
        return list(filter(os.path.exists, set(self.saves.values())))

    def note_registered(self) -> None:
        self._registered = None
        with self._course.site.worker.guard("resumable"):
            self._registered = Snapshot(api.registered or [])

    def note_failure(self, error: BaseException) -> None:
        """Now, since its frames are about to be cleared."""
        self._at_failure = self._tensors(*(frame for frame, _ in traceback.walk_tb(error.__traceback__)))

    def _tensors(self, *frames: Any) -> dict[str, Any]:
        return self.followers.to_save(self.followers.find([*followers.stack(self._course.site.status.thread), *frames]))

    def saver(self, save_tensors: Save) -> Save:
        course = self._course
        is_beside = threading.get_ident() != course.site.status.thread and self._at_failure is None
        deadline = time.monotonic() + _BORDER_SECONDS * is_beside
        while course.stretch == AFTER_UPDATE and time.monotonic() < deadline:
            time.sleep(0.01)
        state, registered = course.state, Past(self._registered_states(), keep_alive=True)
        stretch, numbers = course.stretch, course.readings or Readings()

        def position() -> tuple[int, Place | None]:
            is_in_step = course.state is state and course.stretch == IN_STEP
            return (IN_STEP, course.place) if is_in_step else (stretch, None)

        def save(path: Path, shared: bool) -> None:
            """The script may go on meanwhile, as far as its next update."""
            for tries_left in reversed(range(_TRIES)):
                now, place = position()
                at = {"stretch": now, "place": place if tries_left else None}
                counters = {**self._counters(state, registered.value, numbers), **at}
                publish = replace(state, counters=counters).draft(path)
                is_known = place or now != IN_STEP or self._at_failure or course.state is not state
                if is_known and position() == (now, place):
                    break
                time.sleep(_BORDER_SECONDS / _TRIES)
            publish()  # only once, since another rank may sign for the file as soon as it is there
            save_tensors(path, shared)

        return save

    def _counters(self, state: LoopState, registered: Callable[[], Any], numbers: Readings) -> dict[str, Any]:
        course, counters = self._course, {**state.counters, "registered": registered()}
        if isinstance(counters["registered"], str):
            raise RuntimeError(counters["registered"])
        counters.update(inputs=rng.digest(counters["inputs"]), loaders=course.loader_random[: counters["loaders"]])
        counters.update(readings=numbers.dump(counters["forwards"]), saves=dict(self.saves))
        kept = self.files()
        counters.update(skipped=list(course.skipped), kept=kept, first_batch=self._first_batch)
        counters["written"] = {path: written_at(path) * (not course.seen.is_from_later(path)) for path in kept}
        counters["outlines"] = course.outlines.dump(counters["forwards"])
        if course.state is state:  # or else the host has run ahead of the step that is saved
            counters.update(self._at_failure or self._tensors())
            counters["has_other_weights"] = course.stretch != BORDER and self.has_other_weights()
            counters["outline"] = self.followers.changes(course.site)
        return counters

    def _registered_states(self) -> list[Any] | str:
        """Or why they cannot be had, which matters only if the step comes to be saved."""
        if api.registered and not self._registered:
            return "the objects given to `resumable` could not be read at the end of the step"
        if self._registered and self._registered.has_changed():
            return "a tensor of an object given to `resumable` has changed since the last step ended"
        return self._registered.states if self._registered else []
