"""What an epoch has added up so far, in torchmetrics' metrics and in `self.log`. Lightning's own resume drops it."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from safelaunch.agent.runtime import own_code, places
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.agent.step.any_batch import copied

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")
_SUMS = ("value", "cumulated_batch_size")


class Means:
    """These are noted as each step ends, since a step that fails may already have added to them."""

    def __init__(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._trainer, self._results, self._metrics = trainer, trainer.fit_loop.epoch_loop._results, metrics
        self._keys = {name: places.states_of(each) for name, each in metrics.items()}
        self._noted: dict[str, tuple[dict[str, Any], ...]] = {}  # a metric's own state, and the copy of it
        self._of_steps: set[str] = set()  # the metrics that a training step has updated
        self._owed: dict[str, dict[str, Any]] = {}  # to the entries that `self.log` has yet to make
        self._this_epoch = contextlib.ExitStack()

    def note(self, *, is_after_a_step: bool) -> dict[str, Any]:
        logged = ((key, each) for key, each in self._results.items() if each.meta.on_epoch and not each.has_reset)
        return {
            "metrics": {name: self._state(name, each, is_after_a_step) for name, each in self._metrics.items()},
            "of_steps": sorted(self._of_steps),
            "logged": {**self._owed, **{key: _entry(each) for key, each in logged if "epoch" not in each.meta.fx}},
        }

    def _state(self, name: str, metric: Any, is_after_a_step: bool) -> dict[str, Any]:
        state = {key: getattr(metric, key) for key in self._keys[name]}
        then = self._noted.get(name, ({},))[0]
        if any(then.get(key) is not each for key, each in state.items()):  # an update gives it another count
            if is_after_a_step and state["_update_count"]:
                self._of_steps.add(name)
            self._noted[name] = state, {key: copied(each) for key, each in state.items()}
        return self._noted[name][1]

    def take(self, saved: dict[str, Any] | None) -> None:
        if not saved:
            return
        self._owed = dict(saved["logged"])
        for name in self._metrics.keys() & saved["metrics"].keys():
            metric = self._metrics[name]
            move = functools.partial(torch.Tensor.to, device=metric.device, copy=True)
            for key, value in tree_map_only(torch.Tensor, move, saved["metrics"][name]).items():
                setattr(metric, key, value)

    def steering(self) -> str | None:
        """One of those that were taken, if a scheduler or a callback monitors it."""
        names = (each["options"]["name"] for each in self._owed.values())
        return next((name for name in names if is_monitored(self._trainer, name)), None)

    def tell_of_use(self, saved: dict[str, Any], tell: Callable[[str], None]) -> None:
        """Where the job's own code asks for the value of a training metric, until the end of this epoch."""

        def compute(name: str, original: Callable[[], Any]) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            theirs = (each for each in frames if not each.f_globals.get("__name__", "").startswith("safelaunch."))
            caller = next(each for each in theirs if not _is_on_the_way_to_compute(each))
            if own_code.is_own(caller.f_code.co_filename):
                tell(name)
            return original()

        for name in self._metrics.keys() & saved.get("of_steps", ()):
            self._this_epoch.enter_context(wrapped(self._metrics[name], "compute", functools.partial(compute, name)))

    def pay(self) -> None:
        for key in self._owed.keys() & self._results.keys():
            entry, saved = self._results[key], self._owed.pop(key)
            picks = entry.meta.is_max_reduction or entry.meta.is_min_reduction
            for name, then in saved["sums"].items():
                now = getattr(entry, name)
                setattr(entry, name, (entry.meta.reduce_fx if picks else torch.add)(now, then.to(now.device)))

    @contextlib.contextmanager
    def all_there(self) -> Iterator[None]:
        """Around the end of an epoch. What no step has logged since the resume gets an entry, for only that long."""
        trainer, left, self._owed = self._trainer, self._owed, {}
        for key, saved in left.items():
            options, sums = saved["options"], saved["sums"]
            value = sums["value"] if sums else trainer.lightning_module.get_submodule(options["metric_attribute"])
            self._results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
            for name, then in sums.items():
                setattr(self._results[key], name, then.to(trainer.strategy.root_device, copy=True))
        yield
        self._this_epoch.close()
        for key in left:
            self._results.pop(key, None)


@contextlib.contextmanager
def taken_back_on_failure(results: Any) -> Iterator[None]:
    """What a step logs. Lightning replaces an entry's sums, and never writes to them."""
    before = {key: dict(vars(entry)) for key, entry in (results or {}).items()}
    try:
        yield
    except Exception:
        for key in list(results or ()):
            vars(results[key]).update(before[key]) if key in before else results.pop(key)
        raise


def is_monitored(trainer: Any, name: str) -> bool:
    watched = {getattr(each, "monitor", None) for each in (*trainer.lr_scheduler_configs, *trainer.callbacks)}
    return not watched.isdisjoint((name, f"{name}_step", f"{name}_epoch"))


def _is_on_the_way_to_compute(frame: FrameType) -> bool:
    """As that of a collection is. A metric's `forward` computes the value of the batch alone."""
    return frame.f_globals.get("__name__", "").startswith("torchmetrics.") and "forward" not in frame.f_code.co_name


def _entry(entry: Any) -> dict[str, Any]:
    meta = entry.meta
    options = {name: getattr(meta, name) for name in _OPTIONS}
    options.update(reduce_fx=meta.reduce_fx.__name__, sync_dist=meta.sync.should)
    sums = {name: getattr(entry, name).detach().clone() for name in _SUMS if entry.is_tensor and hasattr(entry, name)}
    return {"options": options, "sums": sums}
