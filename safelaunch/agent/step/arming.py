"""Arms spill for the work that may not fit, and learns from how that work went. Each rank does so alone."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.remedies.spill import managed
from safelaunch.agent.remedies.spill.operations import Spill, Toll
from safelaunch.agent.runtime import device
from safelaunch.agent.runtime.patching import nothing, replaced
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import ladder, peaks
from safelaunch.core.peaks import Peaks, Sizes, Tally
from safelaunch.core.records import Spilled

_MOST_ITEMS = 256  # of a list among the inputs that are looked at
_MOST_SHAPES = 4096
_FETCHES_AHEAD = 2  # a loader's batch is trained on in this step or, as under Accelerate, in the next
_ALL_RECORDED, _RECORD_SECONDS = 32, 60
_LONG_LIFE = 3  # steps
_LONG_LIVED_SHARE = 0.02  # of the memory in use; a library's work space is less


@dataclass
class Kind:
    """A kind of work is one thing that the job does again and again, such as training on a batch or evaluating one."""

    name: str  # in the user's words
    peaks: Peaks = field(default_factory=Peaks)
    tally: Tally = field(default_factory=lambda: Tally(time.perf_counter()))
    trains: bool = False  # it belongs to a step, and so stays armed until that has ended
    passed_shapes: set[Any] = field(default_factory=set)  # of inputs that set no record
    is_treated: bool = False
    is_quiet: bool = False  # it is our own work, and is expected to spill
    has_failed: bool = False  # while it was not armed, perhaps because it is compiled


@dataclass
class _Work:
    kind: Kind
    sizes: Sizes
    toll: Toll
    step: int | None
    on_overflow: Callable[[bool], None]


@dataclass
class _Suspect:
    """A fetched batch that is larger than the largest of its loader."""

    largest: dict[Hashable, int]
    sizes: Sizes
    steps: int = _FETCHES_AHEAD  # that are still to be armed for it


class Arming:
    """The arming is the one place that switches spill on and off. It lasts from some work to the end of its step."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self._goes_first = worker, ladder.goes_first(worker.policy)
        self.spill = self._mechanism if "spill" in worker.policy.ladder else None
        self.memories: Sequence[device.Host] = ()  # of the loop
        self.thread = threading.main_thread().ident
        self._overflows, self._seconds, self._recorded_at = 0, 0.0, 0.0
        self._works: list[_Work] = []  # since it was armed
        self._kinds: dict[int, Peaks] = {}  # those that were measured before the last reading at rest
        self._fresh: dict[int, Peaks] = {}
        self._rest: float | None = None
        self._pools: list[tuple[managed.Pool, int]] = []  # with the steps that each has outlived
        self._fetched: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)  # the largest, by loader
        self._suspects: list[_Suspect] = []

        atexit.register(self.close)  # for the record of what has spilled since the last step

    @functools.cached_property
    def _mechanism(self) -> Spill | None:
        return None if "spill" in self.worker.lacks("spill") else Spill(self.worker)

    def tiers(self, memory: device.Host) -> int:
        """Those that can take what does not fit in this memory."""
        return bool(self._mechanism) * (1 + (memory.name == "cuda" and managed.is_available(self.worker.policy)))

    def note_fetch(self, loader: int, batch: Any) -> None:
        """The script's own loss may get inputs that the model never sees, such as the boxes of an image."""
        if self._goes_first and peaks.sets_record(sizes := sizes_of(batch), self._fetched[loader]):
            self._suspects = [*self._suspects[-_MOST_ITEMS:], _Suspect(self._fetched[loader], sizes)]

    def needs_no_care(self, kind: Kind, inputs: Any) -> bool:
        if self._works or self._suspects or not kind.peaks.is_roomy:
            return False
        shapes = _shapes(inputs)
        if shapes not in kind.passed_shapes:
            if peaks.sets_record(sizes_of(inputs), kind.peaks.passed):
                return False
            kind.passed_shapes |= {shapes} if shapes and len(kind.passed_shapes) < _MOST_SHAPES else set()
        return True

    def before(
        self, kind: Kind, inputs: Any, on_overflow: Callable[[bool], None] = nothing, *, is_nested: bool = False
    ) -> None:
        """`on_overflow` is told, once the step is over, whether spilling has become too dear for this kind.

        `is_nested`: it may be a part of the work in hand."""
        if inputs is None and not (self._works or self.worker.remedies.settings) and kind.peaks.is_roomy:
            return
        if not self.spill or threading.get_ident() != self.thread or "spill" in self.worker.remedies.barred:
            return
        with self.worker.guard("spill"):
            if self._works and not (kind.trains or is_nested or any(work.kind.trains for work in self._works)):
                self.close()
            sizes, failed = sizes_of(inputs), self.worker.settings.get("spill", math.inf)
            has_failed = failed <= 1 or ((kind.has_failed or not kind.is_treated) and peaks.is_like(sizes, failed))
            is_wanted = self._goes_first and (kind.peaks.may_not_fit(sizes) or (kind.trains and bool(self._suspects)))
            if has_failed or is_wanted or self._works:
                self._begin(kind, sizes, on_overflow, eager=has_failed or (is_wanted and kind.has_failed))

    def after_failure(self, kind: Kind, inputs: Any, on_overflow: Callable[[bool], None]) -> bool:
        """Of work that was not armed. False where arming it is not possible."""
        if not self.spill or self.worker.is_spilling or threading.get_ident() != self.thread:
            return False
        kind.peaks.note_overflow(sizes := sizes_of(inputs))
        kind.has_failed = True
        self._begin(kind, sizes, on_overflow, eager=True)
        return True

    @contextlib.contextmanager
    def for_a_check(self) -> Iterator[None]:
        """Whatever the ladder: the check uses spill to measure, and trains on none of it."""
        was_armed = bool(self._works)
        with replaced(self, "spill", self._mechanism), replaced(self, "thread", threading.get_ident()):
            if self.spill:
                self._begin(Kind("a check", trains=True, is_quiet=True), {}, nothing, eager=True)
            try:
                yield
            finally:
                if not was_armed:
                    self.close()

    def _begin(self, kind: Kind, sizes: Sizes, on_overflow: Callable[[bool], None], *, eager: bool) -> None:
        assert self.spill
        if not self._works or (eager and not self.worker.is_spilling):
            self.spill.disarm()
            self.spill.arm(self.memories or device.in_use(), eager=eager)
        free, loop = self.spill.free(), self.worker.loop
        self.spill.toll = Toll(free, free)
        self._works.append(_Work(kind, sizes, self.spill.toll, loop.status.step if loop else None, on_overflow))

    @contextlib.contextmanager
    def beside(self, kind: Kind, inputs: Any, on_overflow: Callable[[bool], None] = nothing) -> Iterator[None]:
        """For work that may come in the middle of other work."""
        outer = self.spill.toll if self.spill and self._works else None
        self.before(kind, inputs, on_overflow, is_nested=self.worker.phase == "eval")
        try:
            yield
        finally:
            if self.spill and outer and any(work.toll is outer for work in self._works):
                outer.least_free, self.spill.toll = min(outer.least_free, self.spill.toll.least_free), outer
            elif not kind.trains:
                self.close()

    def after_evaluation(self) -> None:
        """Of one batch. Near the limit it stays armed, for the script's own loss and metrics."""
        if self._works and not any(work.kind.trains for work in self._works):
            toll = self._works[-1].toll
            if not toll.has_overflowed and toll.least_free > toll.free_before / 2:
                self.close()

    def has_overflowed(self) -> bool:
        """Since it was armed."""
        return any(work.toll.has_overflowed for work in self._works)

    def step_ended(self) -> int:
        """Returns the bytes that have been in managed memory for too long."""
        if not (self._works or self._pools or self._suspects or "spill" in self.worker.remedies.settings):
            return 0
        has_overflowed = self.has_overflowed()
        for suspect in self._suspects:
            suspect.steps -= 1
            if not (suspect.steps or has_overflowed):
                peaks.raise_record(suspect.sizes, suspect.largest)
        self._suspects = [suspect for suspect in self._suspects if suspect.steps and not has_overflowed]
        self.close()
        self._pools = [(pool, age + 1) for pool, age in self._pools]
        self.between_steps()
        staying = [pool for pool, age in self._pools if age == _LONG_LIFE]
        sizes = {pool.live(): device.Gpu(pool.card).read().used for pool in staying}
        return sum(live for live, total in sizes.items() if live > _LONG_LIVED_SHARE * total)

    def between_steps(self) -> None:
        """After a failure outside every batch, it stays armed for the script's own code too."""
        if self.worker.settings.get("spill", math.inf) <= 1:
            self.before(Kind("the script's own code"), ())

    def after_training(self, weights: int) -> None:
        """A merge or an export takes up to two more copies of the weights. Only managed memory can help it."""
        self.close()
        self.between_steps()
        if self.memories and self.memories[0].name == "cuda" and self.memories[0].read().free < 2 * weights:
            self.before(Kind("the code after the training"), ())

    def close(self) -> None:
        if not self.spill or threading.get_ident() != self.thread:
            return
        works, self._works, spill = self._works, [], self.spill
        with self.worker.guard("spill"):
            if works:
                spill.disarm()
            for card in spill.pools:
                torch.cuda.synchronize(card)  # for the time that the paging took
            self._pools, spill.pools = [*self._pools, *((pool, 0) for pool in spill.pools.values())], {}
            for each in [each for each in self._pools if not each[0].live()]:
                self._pools.remove(each)
                each[0].give_back()
            overflowed: dict[int, _Work] = {}  # a kind counts once in a step, with the toll of all its works
            for work in (work for work in works if not work.kind.is_quiet):
                self._learn(work, is_whole=not spill.has_given_way)
                if work.toll.has_overflowed and (first := overflowed.setdefault(id(work.kind), work)) is not work:
                    first.toll.add(work.toll)
            if overflowed and spill.memories[0].name == "cuda":  # torch would keep it all pinned, for the next time
                getattr(torch._C, "_host_emptyCache", nothing)()
            for work in overflowed.values():
                self._report(work)

    def _learn(self, work: _Work, *, is_whole: bool) -> None:
        known, toll = work.kind.peaks, work.toll
        if toll.has_overflowed:
            known.note_overflow(work.sizes)
        else:
            known.note_pass(work.sizes, toll.free_before - toll.least_free if is_whole else None, toll.least_free)
            self._fresh[id(known)] = known

    def _report(self, work: _Work) -> None:
        kind, toll, now = work.kind, work.toll, time.perf_counter()
        # What paging costs cannot be told from the work itself, so all of the time from then on counts.
        seconds = toll.seconds + (now - toll.managed_since if toll.managed_since else 0)
        self._overflows, self._seconds = self._overflows + 1, self._seconds + seconds
        if self.spill and (self._overflows <= _ALL_RECORDED or now - self._recorded_at > _RECORD_SECONDS):
            figures = toll.moved, toll.managed, self._overflows, round(self._seconds, 4), int(toll.free_before)
            self.worker.write(Spilled(work.step, kind.name, toll.phase, self.spill.memories[0].name, *figures))
            self._recorded_at = now
        work.on_overflow(kind.tally.is_too_dear(seconds, now))

    def note_rest(self, free: float) -> None:
        """The memory that is free between two steps. What has gone since is missing at each peak too."""
        for key, each in self._kinds.items():
            if key not in self._fresh and self._rest is not None and each.measured is not None:
                each.headroom += free - self._rest
        self._rest, self._kinds, self._fresh = free, {**self._kinds, **self._fresh}, {}


arming_of = functools.cache(Arming)


def _shapes(inputs: Mapping[Any, Any]) -> tuple[Any, ...]:
    """A quick look, which gives nothing for inputs that hold others."""
    found = []
    for name, value in inputs.items():
        if type(value) is torch.Tensor and not value.is_nested:
            found.append((name, value.shape))
        elif type(value) not in (bool, int, float, str, type(None)):
            return ()
    return tuple(found)


def sizes_of(inputs: Any) -> dict[Hashable, int]:
    """For each input: its values in all, those in its largest tensor, and those in that tensor's longest row."""
    sizes: dict[Hashable, int] = {}

    def add(value: Any, path: tuple[Any, ...]) -> None:
        if isinstance(value, torch.Tensor):
            count = value.numel()
            row = count // max(1, value.size(0)) if value.ndim and not value.is_nested else count
            sizes[path] = sizes.get(path, 0) + count
            sizes[path, 1], sizes[path, 2] = max(count, sizes.get((path, 1), 0)), max(row, sizes.get((path, 2), 0))
        elif isinstance(value, Mapping):
            for name, item in value.items():
                add(item, (*path, name))
        elif isinstance(value, (tuple, list)):
            is_record = len(path) < 1 and len(value) <= 4  # such as a pair of images and labels
            for index, item in enumerate(value[:_MOST_ITEMS]):
                add(item, (*path, index * is_record))

    add(inputs, ())
    return sizes
