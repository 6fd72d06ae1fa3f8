"""TRL's trainers add a number to each of their lists in each pass, and log the lists' means."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

Run = Callable[[Any], Any]


def _lists(trainer: Any) -> list[tuple[str, list[Any]]]:
    tables = getattr(trainer, "_metrics", None)
    tables = [each for each in tables.values() if isinstance(each, dict)] if isinstance(tables, dict) else []
    return [(str(name), each) for table in tables for name, each in table.items() if type(each) is list]


@contextlib.contextmanager
def as_one(trainer: Any, rows: int, rows_of: Callable[[Any], int], run: Run) -> Iterator[Run]:
    """Gives a `run` for the parts of a batch. They then count as one pass, and each by its rows."""
    before, sizes = {id(each): len(each) for _, each in _lists(trainer)}, list[int]()

    def counted(part: Any) -> Any:
        result = run(part)
        sizes.append(rows_of(part))
        return result

    yield counted
    while sum(sizes) > rows:  # of a try that failed
        del sizes[0]
    for name, numbers in _lists(trainer) if len(sizes) > 1 else ():
        added = numbers[before.get(id(numbers), 0) :][-len(sizes) :]
        if len(added) == len(sizes) and all(type(each) is float for each in added):
            numbers[before.get(id(numbers), 0) :] = [_joined(name, added, sizes)]


def _joined(name: str, numbers: list[float], sizes: list[int]) -> float:
    """TRL names them as in `min_reward` or `rewards/max`."""
    words = re.split("[_/]", name)
    if "min" in words or "max" in words:
        return min(numbers) if "min" in words else max(numbers)
    return sum(number * size for number, size in zip(numbers, sizes)) / sum(sizes)
