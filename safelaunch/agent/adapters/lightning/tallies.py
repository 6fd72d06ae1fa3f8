"""What a step adds to the module's lists and metrics must be that of the batch and not of each part."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from safelaunch.agent.step import backward


class Entries(NamedTuple):
    """Under this key, a part hands on what it has appended to the list with this name."""

    name: str

    def __str__(self) -> str:
        return self.name


class Tallies:
    """The tallies are put together from the parts, and a check sees whether they come to those of the whole batch."""

    def __init__(self, module: Any, metrics: dict[str, Any]) -> None:
        self._module, self._metrics = module, metrics
        self._seen: dict[str, tuple[int, bool]] = {}  # by list: the most rows, and whether each of them had entries

    @contextlib.contextmanager
    def of_part(self, rows: int, made: dict[Any, Any]) -> Iterator[None]:
        lists = {name: (each, len(each)) for name, each in vars(self._module).items() if type(each) is list}
        sketch, numbers = backward.state.sketch, dict[str, tuple[Any, str]]()
        for metric in self._metrics.values() if sketch else ():  # a trial is taken back, and a large sum would round
            vars(metric).update({key: torch.zeros_like(each) for key, each in _sums(metric).items()})
        before = {name: _sums(metric) for name, metric in self._metrics.items()}
        yield
        for name, (items, start) in lists.items():
            if (added := items[start:]) and self._counts_batches(name, rows, len(added)):
                made[Entries(name)], items[start:] = tuple(added), []
            else:
                numbers[name] = len(added), "sum"
        for name, metric in self._metrics.items():
            numbers.update(self._weigh(name, metric, before[name], rows))
        if sketch:
            sketch.numbers.update({name: (float(value), how) for name, (value, how) in numbers.items()})

    def _counts_batches(self, name: str, rows: int, count: int) -> bool:
        """Rather than rows. The largest part shows that best."""
        if rows >= self._seen.get(name, (0,))[0]:
            self._seen[name] = rows, count % rows == 0
        return not self._seen[name][1]

    def _weigh(self, name: str, metric: Any, before: dict[str, torch.Tensor], rows: int) -> dict[str, tuple[Any, str]]:
        """A mean that is given one number for each batch gets each part's by its share."""
        added = {key: each - before[key] for key, each in _sums(metric).items() if key in before}
        count = int(added["weight"].round()) if _is_a_mean(metric) and "weight" in added else 0
        if is_one_number := count and self._counts_batches(name, rows, count):
            share = 1.0 if backward.state.weight is None else backward.state.weight
            vars(metric).update({key: before[key] + share * each for key, each in added.items()})
        return {f"{name}.{key}": (each.sum(), "mean" if is_one_number else "sum") for key, each in added.items()}


def _is_a_mean(metric: Any) -> bool:
    return any(base.__name__ == "MeanMetric" for base in type(metric).__mro__)


def _sums(metric: Any) -> dict[str, torch.Tensor]:
    """Copies of those that are no counts."""
    summed = (key for key, how in metric._reductions.items() if getattr(how, "__name__", "") == "dim_zero_sum")
    states = ((key, getattr(metric, key)) for key in summed)
    return {key: each.detach().clone() for key, each in states if torch.is_tensor(each) and each.is_floating_point()}
