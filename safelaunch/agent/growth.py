"""Watches memory from step to step, and acts before growth reaches the limit."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from safelaunch.agent import anatomy, device, measure
from safelaunch.agent.remedies import paging, single_tensor
from safelaunch.core.forecast import Outlook, Trend
from safelaunch.core.memory import Footprint, size_text
from safelaunch.core.records import Decision, Forecast, Progress
from safelaunch.core.settings import LADDER_SETTINGS, RUNG_OF

if TYPE_CHECKING:
    from safelaunch.agent.loop import Loop

_LOOK_SHARE = 0.002  # of the run's time
_WARM_STEPS = 2
_SEGMENT_BYTES = 20 * 2**20  # the CUDA allocator takes this much at a time for tensors of 1 to 10 MiB
_ROUNDING = 1.1  # and leaves the end of each segment unused
_TEXTS = {setting.key: setting.text for setting in LADDER_SETTINGS}


class Growth:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.worker = loop, loop.worker
        self.next_look = 0
        self.swing = 0.0  # what the largest pass so far is predicted to take
        self.is_unsure = True  # of the room that the optimizer will find
        self._trends: defaultdict[str, Trend] = defaultdict(Trend)  # by card
        self._overheads: dict[device.Host, int] = {}
        self._began = self._reported_at = time.monotonic()
        self._reported_step: int | None = None
        self._stateless = -1  # parameters that had no optimizer state at the last step
        self._warned = False

    def unexplained(self, memory: device.Host, held: Footprint) -> int:
        return max(0, _overhead(held) - self._overheads.get(memory, _overhead(held)))

    def report_progress(self, readings: Iterable[device.Reading] = ()) -> None:
        loop, now = self.loop, time.monotonic()
        reading = min(readings or [memory.read() for memory in loop.memories], key=lambda reading: reading.free)
        steps = loop.step - (loop.first_step if self._reported_step is None else self._reported_step)
        if steps > 0:
            pace, step = round((now - self._reported_at) / steps, 5), loop.rescuer.lead.sure_step(loop.step)
            self.worker.write(Progress(step, reading.used, reading.limit, pace, loop.treated))
            self._reported_at, self._reported_step = now, loop.step

    def look(self) -> None:
        loop, began = self.loop, time.monotonic()
        done, self.is_unsure = max(1, loop.step - loop.first_step), True
        readings = {str(memory.where): memory.read() for memory in loop.memories}
        if done <= 10 or began - self._reported_at >= max(0.25, (began - self._began) / 200):
            self.report_progress(readings.values())
        if not self._overheads and done >= _WARM_STEPS:
            self._overheads = {memory: _overhead(loop.footprint_on(memory)) for memory in loop.memories}
        urgent = False
        if self.worker.policy.forecast:
            readings.update({} if loop.memory.name == "cpu" else {"host": device.host_reading()})
            urgent = any([self._forecast(name, seen) for name, seen in readings.items()])  # noqa: C419
        spent, pace = time.monotonic() - began, (began - self._began) / done
        self.next_look = loop.step + (
            1 if urgent or done < 16 else max(1, min(int(spent / _LOOK_SHARE / pace), done // 8))
        )

    def _forecast(self, name: str, reading: device.Reading) -> bool:
        """True while the limit is in sight."""
        loop, trend = self.loop, self._trends[name]
        trend.add(loop.step, reading.used)
        if reading.limit is None:
            return False
        outlook = trend.forecast(reading.limit, loop.total_steps, swing=0 if name == "host" else self.swing)
        if outlook.full_at_step is None:
            return False
        if outlook.act or not self._warned:
            self._answer(outlook, reading, on_host=name == "host" or loop.memory.name == "cpu")
        return outlook.full_at_step - loop.step < 4 * max(
            1, self.next_look - loop.step, (loop.step - loop.first_step) // 8
        )

    def _answer(self, outlook: Outlook, reading: device.Reading, *, on_host: bool) -> None:
        loop, held = self.loop, self.loop.footprint()
        is_state = held.idle_optimizer > held.grown and on_host == (loop.memory.name == "cpu")
        what = "optimizer state" if is_state else "host memory" if on_host else "live tensors"
        self._announce(outlook.shape, what, reading, outlook.bytes_per_step, outlook.full_at_step or loop.step)
        if not outlook.act or (is_state and self._offload("offload_idle", held)):
            return
        if {"rescue", "resume"} <= loop.can and "restart" in self.worker.policy.remedies and not is_state:
            loop.rescuer.restart("growth")

    def _announce(self, shape: str, what: str, reading: device.Reading, rate: float, full_at: int) -> None:
        if not self._warned:
            self._warned = True
            self.worker.write(Forecast(self.loop.step, shape, what, reading.used, reading.limit or 0, rate, full_at))

    def make_room_for_update(self) -> None:
        """A failure inside the optimizer cannot be redone, so its new state and its temporaries are weighed first."""
        loop = self.loop
        if not self.worker.policy.forecast or not (self._stateless or self.is_unsure):
            return
        self.is_unsure = False
        coming = self._coming_state() if self._stateless else Counter[torch.device]()
        for memory in loop.memories:
            if isinstance(memory, device.Gpu) and self._may("single_tensor"):
                self._spare_temporaries(memory, coming[memory.where])
            if coming[memory.where] and not loop.backend.sharded:
                self._make_room_for_state(loop.footprint_on(memory), coming[memory.where])

    def _coming_state(self) -> Counter[torch.device]:
        coming: Counter[torch.device] = Counter()
        self._stateless = 0
        for optimizer in self.loop.optimizers:
            factor, state = measure.state_factor(optimizer) * (not paging.pages(optimizer)), optimizer.state
            fresh = [p for group in optimizer.param_groups for p in group["params"] if factor and p not in state]
            self._stateless += len(fresh)
            for parameter in fresh if "offload_optimizer" not in self.worker.in_force else ():
                coming[parameter.device] += int(factor * anatomy.size(parameter)) * (parameter.grad is not None)
        return coming

    def _spare_temporaries(self, memory: device.Gpu, coming: int) -> None:
        size = single_tensor.temporaries(self.loop.optimizers, memory.where)
        if size and memory.read().free - memory.scattered() / 2 < _ROUNDING * (coming + size) + _SEGMENT_BYTES:
            self._take("single_tensor", f"{_TEXTS['single_tensor']}, which spares {size_text(size)},")

    def _make_room_for_state(self, held: Footprint, coming: int) -> None:
        if held.limit is None:
            return
        room = held.limit - held.used - coming
        # What the allocator holds free may be in pieces too small to use, and this remedy costs next to nothing.
        if held.idle_optimizer and room - held.slack < max(self.swing, 3 * held.largest) + 2 * coming:
            reading, step = device.Reading(held.used, held.limit), self.loop.step
            self._announce("staircase", "optimizer state", reading, held.optimizer / max(1, step), step + 1)
            room += held.idle_optimizer * self._offload("offload_idle", held)
        if room < 2 * held.largest:  # a step needs two temporaries of a parameter's size
            self._offload("offload_optimizer", replace(held, optimizer=held.optimizer + coming))

    def _offload(self, key: str, held: Footprint) -> bool:
        size = held.idle_optimizer if key == "offload_idle" else held.optimizer
        if not self._may(key) or 1.2 * size > (held.spare_below or 0):
            return False
        self._take(key, f"{_TEXTS[key]} ({size_text(size)})")
        self._trends = defaultdict(Trend, host=self._trends["host"])
        return True

    def _may(self, key: str) -> bool:
        worker = self.worker
        is_able = key in self.loop.can and key not in worker.remedies.barred
        return is_able and RUNG_OF[key] in worker.policy.ladder and key not in worker.settings

    def _take(self, key: str, text: str) -> None:
        worker = self.worker
        worker.remedies = replace(worker.remedies, settings={**worker.settings, key: True})
        summary = f"{text} before memory runs out"
        worker.write(Decision("redo", summary, worker.stage, worker.remedies, (RUNG_OF[key],), self.loop.step))
        self.loop.take_settings()


def _overhead(held: Footprint) -> int:
    return held.used - held.trainable - held.frozen - held.gradients - held.optimizer
