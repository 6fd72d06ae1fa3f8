"""The job's small values, such as numbers, lists of them and small tensors: comparing, saving and restoring them."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import math
from collections import deque
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from safelaunch.agent.runtime import buffers, own_code, tier, traces
from safelaunch.agent.runtime.places import MOST_ITEMS, SCALARS, Encoded, Items, Place, is_an_array

_MOST_BYTES = 2**20  # of them all, in a receipt
_ITEMS_COMPARED, _PLAIN_ITEMS_COMPARED, _DEPTH = 16, 2**17, 4
_RUN, _RUNS = 4096, 64
_LIBRARIES = ("numpy", "datetime", "decimal", "fractions", "pathlib")  # whose constants can be saved
_GENERATOR, _TUPLE = "state of a generator", "items of a tuple"


def is_a_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def is_a_constant(value: Any) -> bool:
    """Such as infinity, a NumPy number, a path or a member of an enum: whatever is hashed by its value."""
    kind: Any = type(value)
    is_hashed = kind.__hash__ not in (None, object.__hash__)
    return is_hashed and not (callable(value) or issubclass(kind, (torch.Tensor, tuple, frozenset)))


def _is_a_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and tier.is_plain(value) and not (value.is_nested or value.is_quantized)


def is_a_generator(value: Any) -> bool:
    return type(value) is Encoded and not is_an_array(value.state)


def as_now(place: Place, value: Any) -> Any:
    """It no longer follows the job's."""
    if type(value) is Items:
        held = place.holder
        return dict(held) if isinstance(held, dict) else sorted(held, key=repr) if isinstance(held, set) else list(held)
    if type(value) is tuple and len(value) <= _ITEMS_COMPARED:
        return tuple(as_now(place, each) for each in value)
    is_small = _is_a_tensor(value) and not value.requires_grad and value.numel() <= buffers.MOST_VALUES
    return value.clone() if is_small else value


def outline(value: Any, depth: int = _DEPTH) -> Any:
    """For JSON, the same in any process, and without a text that may be a secret. A result with a graph has none."""
    if is_a_number(value):
        return float(value) if isinstance(value, float) else value
    if isinstance(value, SCALARS) or (is_a_constant(value) and " at 0x" not in repr(value)):
        return digest(value)
    if type(value) is Encoded:
        return digest(value.code)
    if type(value) is MethodType and not own_code.is_own(getattr(getattr(value, "__code__", None), "co_filename", 0)):
        return None  # a library's plumbing, as PEFT's for a generation
    if type(value) is functools.partial and depth:
        given = value.func, *value.args, *value.keywords.values()
        return digest([list(value.keywords), *(outline(each, depth - 1) for each in given)])
    if type(value) is FunctionType and value.__name__ == "<lambda>":
        return digest([value.__qualname__, value.__code__.co_firstlineno])
    if _is_a_tensor(value):
        return None if value.requires_grad and depth == _DEPTH else digest(_sums(value))
    if type(value) is dict and len(value) > MOST_ITEMS and depth:  # a search goes into a smaller one
        return digest([outline(list(each), depth) for each in (value, value.values())])
    if type(value) in (list, tuple) and depth:
        plain = [each for each in spread(value, _PLAIN_ITEMS_COMPARED) if type(each) in SCALARS]
        others = (*value[-_ITEMS_COMPARED:], *spread(value[:-_ITEMS_COMPARED], _ITEMS_COMPARED * (depth == _DEPTH)))
        return digest([len(value), plain, *(outline(each, depth - 1) for each in others)])
    return (value if type(value) is FunctionType or issubclass(type(value), type) else type(value)).__qualname__


def spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    """From all of them, at even distances."""
    return items[:: -(-len(items) // most)] if most and len(items) else ()


def _sums(tensor: torch.Tensor) -> Any:
    is_large = tensor.numel() > buffers.MOST_VALUES or tensor.is_complex()
    return (glance(tensor), not tensor.is_inference() and tensor._version) if is_large else _sums_of_all(tensor)


def glance(tensor: torch.Tensor) -> str:
    """At runs of values from all over it, so that a few rows of a memory bank show. A large one is not copied."""
    if tensor.is_complex() or not (tensor.is_contiguous() or tensor.numel() <= _RUN):
        return traces.fingerprint(tensor)
    values = tensor.detach().flatten()
    return digest([_sums_of_all(values[start : start + _RUN]) for start in spread(range(0, len(values), _RUN), _RUNS)])


def _sums_of_all(tensor: torch.Tensor) -> Any:
    values = tensor.detach().cpu().flatten().double().nan_to_num(0, 1e30, -1e30)
    return values.sum().tolist(), values.cumsum(0).sum().tolist()


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


class _Unfit(Exception):
    """The value is too large, or is no plain data."""


def _plain(value: Any, room: list[int], depth: int = _DEPTH) -> Any:
    room[0] -= value.nbytes + 256 if _is_a_tensor(value) or is_an_array(value) else 9
    room[0] -= len(value) if isinstance(value, str) else 0
    if room[0] < 0 or not depth:
        raise _Unfit
    if isinstance(value, SCALARS) or (is_an_array(value) and not value.dtype.hasobject):
        return value
    if is_a_constant(value) and type(value).__module__.partition(".")[0] in _LIBRARIES:
        return value
    if _is_a_tensor(value):
        return value.detach().to("cpu", copy=True), value.device.type
    if type(value) is Encoded:
        return {_GENERATOR: value.state} if is_a_generator(value) else _plain(value.state, room)
    if type(value) is list:
        return [_plain(each, room, depth - 1) for each in value]
    if type(value) is tuple:
        return {_TUPLE: _plain(list(value), room, depth)}
    if type(value) is dict and all(type(key) in SCALARS for key in value):
        return {key: _plain(each, room, depth - 1) for key, each in value.items()}
    raise _Unfit


def pack(values: dict[str, Any]) -> str:
    """Those that are plain and small, and hold nothing that looks like a secret."""
    from safelaunch.core.secrets import mask

    kept, room, file = {}, _MOST_BYTES, io.BytesIO()
    for name, value in values.items():
        try:
            plain = _plain(value, left := [room])
        except _Unfit:
            continue
        texts = [f"{name}={each}" for each in tree_leaves(plain) if isinstance(each, str)]
        if not any(mask(text) != text for text in texts):
            kept[name], room = plain, left[0]
    if kept:
        torch.save(kept, file)
    return base64.b64encode(file.getvalue()).decode()


def unpack(packed: str) -> dict[str, Any]:
    return _placed(torch.load(io.BytesIO(base64.b64decode(packed)), weights_only=False)) if packed else {}


def _placed(value: Any) -> Any:
    if type(value) is tuple:
        return value[0].to(value[1])
    if type(value) is dict and _GENERATOR in value:
        return Encoded(value[_GENERATOR], None)
    if type(value) is dict and _TUPLE in value:
        return tuple(_placed(value[_TUPLE]))
    if type(value) is dict:
        return {key: _placed(each) for key, each in value.items()}
    return list(map(_placed, value)) if type(value) is list else value


def put(place: Place, key: Any, now: Any, saved: Any) -> None:
    """In place where that can be, since other names may hold the same object."""
    held = place.holder if type(now) is Items else now
    if isinstance(held, dict) and type(saved) is dict:
        held.clear()
        held.update(saved)
    elif type(now) is Items:
        if type(saved) is list and isinstance(place.holder, (list, deque, set)):
            place.holder.clear()
            (place.holder.update if isinstance(place.holder, set) else place.holder.extend)(saved)
    elif type(now) is Encoded:
        if type(saved) is Encoded or (is_an_array(now.state) and now.state.shape == getattr(saved, "shape", None)):
            place.put(key, saved if type(saved) is Encoded else Encoded(saved, None))
    elif _is_a_tensor(now) and _is_a_tensor(saved) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
        place.put(key, saved.to(now.device)) if now.is_inference() or 0 in now.stride() else now.data.copy_(saved)
    elif _is_replaceable(now) and type(saved) is not Encoded:
        place.put(key, saved)


def _is_replaceable(value: Any) -> bool:
    return value is None or type(value) is tuple or is_a_constant(value) or _is_a_tensor(value)
