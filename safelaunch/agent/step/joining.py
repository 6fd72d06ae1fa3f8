"""Puts the results of a batch's parts together, whatever they are. A check shows which way gives those of the whole."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from safelaunch.agent.remedies.stand_in import StandIn, made_real
from safelaunch.agent.runtime import places
from safelaunch.agent.step import outputs
from safelaunch.core import checking, interruptions

_LEAST = 0.1  # a smaller result is a difference of larger numbers, and has their rounding
_FLIPPED = 0.05  # of whole numbers, since rounding may change which logit is the largest
_NOTHING = object()  # from a way that does not apply


class Piece(NamedTuple):
    """A piece is what one part has given."""

    rows: Sequence[int]
    weight: float  # of its loss
    value: Any


Way = Callable[[Sequence[Piece]], Any]


class Joiner:
    """The joiner knows each result by its place, and keeps the ways that have given the right one in every check."""

    def __init__(self, doubt: Callable[[str], None]) -> None:
        """`doubt` is told of a result that is joined on a guess."""
        self._doubt = doubt
        self._ways: dict[str, list[Way]] = {}
        self._records: set[str] = set()  # whose fields are joined one by one
        self._logs: dict[str, bool] = {}  # numbers that are only shown, and whether a check has found no way for them

    def learn(self, name: str, whole: Any, given: Sequence[tuple[Any, ...]], tolerance: float) -> str | None:
        """Gives the name of a result that no way puts together."""
        pieces = list(map(Piece._make, given))
        if any(isinstance(each, StandIn) for each in (whole, *(piece.value for piece in pieces))):
            self._ways.setdefault(name, [_rows, _padded])
            return None
        fields = _fields(whole)
        if fields and all(_fields(piece.value).keys() == fields.keys() for piece in pieces):
            self._records.add(name)
            found = [self.learn(f"{name}.{key}", each, _of(pieces, key), tolerance) for key, each in fields.items()]
            return next(filter(None, found), None)
        left = [way for way in self._ways.get(name, _WAYS) if _is_same(_tried(way, pieces), whole, tolerance)]
        self._ways.update({name: left} if left else {})
        return None if left else name

    def learn_logged(self, name: str, whole: Any, given: Sequence[tuple[Any, ...]], tolerance: float) -> None:
        """A number that no way gives does not rule the split out."""
        self._logs[name] = self._logs.get(name) or not given or bool(self.learn(name, whole, given, tolerance))

    def join_logged(self, name: str, pieces: Sequence[Piece]) -> tuple[Any, bool]:
        """With whether it may be off, as the mean of the parts' F1 scores is."""
        is_off = self._logs.get(name, True)
        ways = [_mean] if is_off else [*self._ways.get(name, ()), _mean]
        return next((each for way in ways if (each := _tried(way, pieces)) is not _NOTHING), pieces[-1].value), is_off

    def join(self, name: str, pieces: Sequence[Piece]) -> Any:
        last, fields = pieces[-1].value, _fields(pieces[-1].value)
        if fields and all(_fields(piece.value).keys() == fields.keys() for piece in pieces):
            has_rows = isinstance(last, (list, tuple)) and all(len(each.value) == len(each.rows) for each in pieces)
            if name in self._records or not (name in self._ways or has_rows):
                return _with_fields(last, {key: self.join(f"{name}.{key}", _of(pieces, key)) for key in fields})
        pieces, ways = [each._replace(value=made_real(each.value)) for each in pieces], self._ways.get(name, [])
        joined = _tried(ways[0], pieces) if ways else _NOTHING
        is_open = _mean in ways and _sum in ways and not _is_same(_tried(_sum, pieces), joined, checking.FINE)
        if is_open or (joined is _NOTHING and not all(each.value is None for each in pieces)):
            self._doubt(name)
        guesses = (_tried(way, pieces) for way in (*ways, *_WAYS))
        return next((each for each in guesses if each is not _NOTHING), last) if joined is _NOTHING else joined


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {}) if _is_a_dataclass(value) else {}


def _is_a_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _with_fields(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, (list, tuple)):
        return type(like)(*fields.values()) if hasattr(like, "_fields") else type(like)(fields.values())
    made: Any = copy.copy(like)
    for key, value in fields.items():
        (made if isinstance(like, Mapping) else vars(made))[key] = value
    return made


def _of(pieces: Sequence[Piece], key: Any) -> list[Piece]:
    return [piece._replace(value=_fields(piece.value)[key]) for piece in pieces]


def _tried(way: Way, pieces: Sequence[Piece]) -> Any:
    with interruptions.suppress(TypeError, ValueError, RuntimeError, LookupError):
        return way(pieces)
    return _NOTHING


def _is_a_table(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _rows(pieces: Sequence[Piece]) -> Any:
    """One after the other. With one for each row of the batch, they go back into its order."""
    values, order = [piece.value for piece in pieces], [row for piece in pieces for row in piece.rows]
    has_moved = order != sorted(order) and all(len(piece.value) == len(piece.rows) for piece in pieces)
    back, last = sorted(range(len(order)), key=order.__getitem__), values[-1]
    if torch.is_tensor(last) or places.is_an_array(last):
        whole = torch.cat(values) if torch.is_tensor(last) else sys.modules["numpy"].concatenate(values)
        return whole[back] if has_moved else whole
    if type(last) in (list, tuple, dict):
        items = [item for each in values for item in (each.items() if type(each) is dict else each)]
        return type(last)(map(items.__getitem__, back) if has_moved else items)
    if _is_a_table(last) and not has_moved:
        pandas = sys.modules["pandas"]
        return pandas.concat(values, ignore_index=isinstance(last.index, pandas.RangeIndex))
    return _NOTHING


def _padded(pieces: Sequence[Piece]) -> Any:
    values = [piece.value for piece in pieces]
    if not all(map(torch.is_tensor, values)):
        return _NOTHING
    return _rows([piece._replace(value=outputs.widened(piece.value, values)) for piece in pieces])


def _unsqueezed(pieces: Sequence[Piece]) -> Any:
    """`squeeze()` also takes the batch's dimension from a part of one row."""
    return _rows([each._replace(value=each.value[None]) if len(each.rows) == 1 else each for each in pieces])


def _is_a_number(value: Any) -> bool:
    is_numeric = places.is_an_array(value) and value.dtype.kind in "fiub"
    return torch.is_tensor(value) or is_numeric or isinstance(value, numbers.Real)


def _added(pieces: Sequence[Piece], shares: Sequence[float]) -> Any:
    if not all(_is_a_number(piece.value) for piece in pieces) or len({_shape(each.value) for each in pieces}) > 1:
        return _NOTHING
    return sum(piece.value * share for piece, share in zip(pieces, shares) if share)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _sum(pieces: Sequence[Piece]) -> Any:
    return _added(pieces, [1] * len(pieces))


def _mean(pieces: Sequence[Piece]) -> Any:
    total = sum(piece.weight for piece in pieces) or 1
    is_whole = _is_a_number(last := pieces[-1].value) and not torch.as_tensor(last).is_floating_point()
    return _NOTHING if is_whole else _added(pieces, [piece.weight / total for piece in pieces])


def _mean_of_rows(pieces: Sequence[Piece]) -> Any:
    return _mean([piece._replace(weight=len(piece.rows)) for piece in pieces])


def _constant(pieces: Sequence[Piece]) -> Any:
    last = pieces[-1].value
    return last if all(_is_same(piece.value, last, 0) for piece in pieces) else _NOTHING


_WAYS: list[Way] = [_rows, _padded, _mean, _mean_of_rows, _sum, _constant, _unsqueezed]


def _is_same(joined: Any, whole: Any, tolerance: float) -> bool:
    if _is_a_number(joined) and _is_a_number(whole):
        return _is_near(torch.as_tensor(joined).detach(), torch.as_tensor(whole).detach(), tolerance)
    if type(joined) is not type(whole):
        return False
    if places.is_an_array(whole):
        return _is_same(joined.tolist(), whole.tolist(), tolerance)
    if _is_a_table(whole):
        return _is_same(joined.to_dict("split"), whole.to_dict("split"), tolerance)
    if fields := _fields(whole):
        others = _fields(joined)
        return list(others) == list(fields) and all(_is_same(others[key], fields[key], tolerance) for key in fields)
    return joined is whole or (joined == whole) is True


def _is_near(joined: torch.Tensor, whole: torch.Tensor, tolerance: float) -> bool:
    if joined.shape != whole.shape or (joined.dtype == torch.bool) != (whole.dtype == torch.bool):
        return False
    if whole.ndim and not whole.is_floating_point():
        return tolerance > checking.FINE or bool((joined != whole).sum() <= bool(tolerance) * _FLIPPED * whole.numel())
    joined, whole = (each.float().nan_to_num(0, 0, 0) for each in (joined, whole))
    return bool((joined - whole).norm() <= tolerance * whole.norm().clamp(min=_LEAST))
