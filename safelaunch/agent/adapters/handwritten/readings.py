"""The numbers that a script reads from tensors. They are noted as it trains, and given back to it in a replay."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from safelaunch.agent.adapters.handwritten.made_up import MadeUp, is_dressed
from safelaunch.agent.runtime import anatomy, own_code, tier
from safelaunch.agent.runtime.patching import nothing, wrap
from safelaunch.core import interruptions

MOST_VALUES = 2**22  # 64 MiB with their keys
_SCALAR = ("item", "__float__", "__bool__")
_GIVEN_BACK = 16  # of a larger tensor, so many values are noted, and only compared
_SUMMED_BYTES = 2**12
_SITE_BITS = 24
_ROUNDING = 0.02  # that a card may show between two runs, in half precision
_NOT_THE_SCRIPTS = ("torch.", "deepspeed.", "safelaunch.", "bitsandbytes.")
_ON_ITS_BEHALF = {"torch._tensor", "torch.optim.lr_scheduler", "torch.utils.tensorboard._convert_np"}

Original = Callable[[torch.Tensor], Any]


class Readings:
    """Each reading is kept under the number of forwards so far and the place in the code that made it."""

    def __init__(self) -> None:
        self.keys, self.values = array("q"), array("d")
        self.forwards, self.thread = 0, threading.get_ident()
        self.also: Callable[[list[int], list[Any]], None] | None = None  # is told of each

    def read(self, original: Original, tensor: torch.Tensor, site: int, *, is_scalar: bool) -> Any:
        result = original(tensor)
        self.note(site, [result] if is_scalar else sample(tensor))
        return result

    def note(self, site: int, values: list[Any]) -> None:
        if len(self.values) <= MOST_VALUES:
            keys = [self._key(site)] * len(values)
            self.values.extend(values)
            self.keys.extend(keys)
            if self.also:
                self.also(keys, values)

    def _key(self, site: int) -> int:
        return self.forwards << _SITE_BITS | site % 2**_SITE_BITS

    def dump(self, forwards: int) -> list[bytes]:
        """Those that were made before the next forward."""
        count = bisect.bisect_left(self.keys, forwards + 1 << _SITE_BITS)
        return [self.keys[:count].tobytes(), self.values[:count].tobytes()]


class _Now:
    """It is an instance, since each change to a class makes Python look up all of its methods anew."""

    in_charge: Readings | None = None  # none while a model, a backward, an optimizer or a loader runs


now = _Now()


class Recital(Readings):
    """A recital gives back the readings of an earlier attempt."""

    def __init__(self, dumped: list[bytes], made_up: MadeUp, lack: Callable[[str], None]) -> None:
        """`lack` is told when the script is about to get a number that it did not get then."""
        super().__init__()
        self.keys, self.values = array("q", dumped[0]), array("d", dumped[1])
        self._made_up, self._lack, self.has_arrived = made_up, lack, False
        self._anothers: set[int] = set()  # keys
        self._agreed: set[int] = set()  # sites, at which that rank has so far read what this one did
        self.has_borrowed = False  # one of those, for a result that differs from rank to rank
        self.has_gone_on = False  # the rank that was killed is known to have begun the next step
        self.on_last: Callable[[], None] = nothing  # after the last of the earlier attempt's
        self.on_new: Callable[[], None] = nothing  # before one that it did not make
        self._next, self._left = 0, defaultdict[int, deque[float]](deque)

    def prefer(self, own: list[tuple[int, float]], forwards: int) -> None:
        """For a rank that was killed. It was given another's readings, which serve from where its own end."""
        self.has_gone_on = any(key >> _SITE_BITS > forwards for key, _ in own)
        own = [each for each in own if each[0] >> _SITE_BITS <= forwards]
        last, known = own[-1][0] >> _SITE_BITS if own else 0, {key for key, _ in own}
        rest = [each for each in zip(self.keys, self.values) if each[0] >> _SITE_BITS >= last and each[0] not in known]
        self._anothers = {key for key, _ in rest}
        self._agreed = _sites_of(known) - _sites_of(key for key, _ in set(own) - set(zip(self.keys, self.values)))
        both = own + rest
        self.keys, self.values = array("q", (key for key, _ in both)), array("d", (value for _, value in both))

    def advance(self, forwards: int) -> None:
        self.forwards = forwards
        self._left.clear()
        while self._next < len(self.keys) and self.keys[self._next] >> _SITE_BITS <= forwards:
            self._left[self.keys[self._next] % 2**_SITE_BITS].append(self.values[self._next])
            self._next += 1

    @property
    def is_complete(self) -> bool:
        """The script has read all that it did between the last forward and the next."""
        return not any(self._left.values())

    def is_own(self, site: int) -> bool:
        return self._key(site) not in self._anothers

    def take(self, site: int, count: int, *, is_common: bool = False) -> list[float] | None:
        left = self._left[site % 2**_SITE_BITS]
        self.has_borrowed |= not (self.is_own(site) or is_common)
        return [left.popleft() for _ in range(count)] if len(left) >= count else None

    def note(self, site: int, values: list[Any]) -> None:
        """After the arrival, the script may get further than it did."""
        with self._telling(site) if values else contextlib.nullcontext():
            if self.take(site, len(values), is_common=True) is None and self.has_arrived:
                super().note(site, values)

    @contextlib.contextmanager
    def _telling(self, site: int) -> Iterator[None]:
        if not self._left[site % 2**_SITE_BITS]:
            self.on_new()
        yield
        if self.has_arrived and self.is_complete:
            self.on_last()

    def continued(self) -> Readings:
        readings = Readings()
        readings.keys, readings.values, readings.forwards = self.keys, self.values, self.forwards
        return readings

    def read(self, original: Original, tensor: torch.Tensor, site: int, *, is_scalar: bool) -> Any:
        with self._telling(site):
            return self._read(original, tensor, site, is_scalar=is_scalar)

    def _read(self, original: Original, tensor: torch.Tensor, site: int, *, is_scalar: bool) -> Any:
        is_made_up, is_own = bool(self._made_up.mark_of(anatomy.shard(tensor))), self.is_own(site)
        is_common = self._made_up.is_common(anatomy.shard(tensor))
        if not (is_own or is_made_up or is_common):
            return original(tensor)
        found = [original(tensor)] if is_scalar else sample(tensor)
        is_common &= site in self._agreed  # the script may have mixed something of this rank's into it
        then, rounding = self.take(site, len(found), is_common=is_common), _ROUNDING * tensor.is_floating_point()
        if then is not None and then != list(map(float, found)) and tensor.numel() <= _GIVEN_BACK:
            with torch.inference_mode(False):
                given = torch.tensor(then, dtype=torch.float64, device="cpu").view(tensor.shape)
            return original(given.to(tensor.dtype))
        if is_made_up and (then is None or tensor.numel() > _GIVEN_BACK):
            self._lack("the script reads more of the model's results than the numbers that were kept")
        elif then and is_own and not (math.isnan(then[0]) or math.isclose(then[0], found[0], rel_tol=rounding)):
            self._lack("the script reads a tensor that has other values than it had")
        is_new = then is None and self.has_arrived
        return super().read(original, tensor, site, is_scalar=is_scalar) if is_new else original(tensor)


def _sites_of(keys: Iterable[int]) -> set[int]:
    return {key % 2**_SITE_BITS for key in keys}


def sample(tensor: torch.Tensor) -> list[float]:
    """One value stands for a large tensor, and none for one that gives no list, as a quantised one.

    For whole numbers that is a checksum, since the first of some labels is often the same by chance."""
    with interruptions.suppress(RuntimeError):
        is_whole = tensor.numel() > _GIVEN_BACK and not (tensor.is_floating_point() or tensor.is_quantized)
        if is_whole and tensor.is_cpu and tensor.is_contiguous():
            return [zlib.crc32(ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, _SUMMED_BYTES)))]
        return (tensor if tensor.numel() <= _GIVEN_BACK else tensor[(0,) * tensor.ndim]).detach().flatten().tolist()
    return []


def _read(original: Original, tensor: torch.Tensor, name: str) -> Any:
    readings, caller = now.in_charge, sys._getframe(2)
    module = caller.f_globals.get("__name__", "")
    is_the_scripts = module in _ON_ITS_BEHALF or not module.startswith(_NOT_THE_SCRIPTS)
    local = anatomy.shard(tensor) if name in _SCALAR else tensor
    # A dressed tensor comes here twice, and the second time its class has stepped aside.
    is_plain = tier.is_plain(local) or (is_dressed(local) and not torch._C._is_torch_function_enabled())
    is_plain = is_plain and not (local.is_complex() or local.is_nested)
    if not (readings and is_the_scripts and is_plain and readings.thread == threading.get_ident()):
        return original(tensor)
    return readings.read(original, tensor, _site(caller), is_scalar=name in _SCALAR)


def _get_scale(original: Callable[[Any], float], scaler: Any) -> float:
    """By this a script tells whether a step was skipped, and a replay leaves the scale as it is."""
    scale, readings, caller = original(scaler), now.in_charge, sys._getframe(2)
    if not (readings and readings.thread == threading.get_ident() and own_code.is_own(caller.f_code.co_filename)):
        return scale
    value = torch.tensor(scale, dtype=torch.float64, device="cpu")
    return readings.read(torch.Tensor.item, value, _site(caller), is_scalar=True)


def _site(caller: FrameType) -> int:
    return (caller.f_code.co_firstlineno * 4099 + caller.f_lasti) % 2**_SITE_BITS


def _patch(name: str, original: Any) -> None:
    @functools.wraps(original)
    def method(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if now.in_charge is None or torch.compiler.is_compiling():
            return original(tensor, *args, **kwargs)
        return _read((lambda each: original(each, *args, **kwargs)) if args or kwargs else original, tensor, name)

    method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"  # where a pickle looks for it
    setattr(torch.Tensor, name, method)


@functools.cache
def install() -> None:
    """For good, so that the class is changed only once."""
    for name in (*_SCALAR, "__int__", "__index__", "tolist", "numpy", "__repr__"):
        _patch(name, getattr(torch.Tensor, name))
    wrap(torch.amp.GradScaler, "get_scale", _get_scale)
    os.register_at_fork(after_in_child=lambda: setattr(now, "in_charge", None))
