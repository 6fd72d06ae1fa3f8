"""Readings of the memory that the model trains in. None of them waits for the device."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator

import torch
from torch import nn

from safelaunch.core.memory import MOST_CONTEXT, context_size
from safelaunch.core.policy import Policy
from safelaunch.watch import process
from safelaunch.watch.process import Reading

_DRIVER_BYTES, _DRIVER_SHARE = 2**29, 0.02  # whichever is less
_highest: dict[torch.device, int] = {}  # of the readings since the peak was last taken
_allocator_peaks: dict[torch.device, int] = {}


class Host:
    """This is the host's memory, for a model that trains on a CPU."""

    name = "cpu"
    uuid: str | None = None
    where = torch.device("cpu")

    def read(self) -> Reading:
        return self._noted(process.host_reading())

    def _noted(self, reading: Reading) -> Reading:
        _highest[self.where] = max(reading.used, _highest.get(self.where, 0))
        return reading

    def take_peak(self) -> int:
        """The most that anyone has found in use since the last call."""
        return _highest.pop(self.where, 0)

    def allocated(self) -> int:
        return process.host_allocated()

    def release(self) -> None:
        gc.collect()
        if hasattr(process.libc, "malloc_trim"):
            process.libc.malloc_trim(0)

    def foreign(self) -> int:
        """Bytes that other processes hold."""
        return 0

    def prepare(self) -> None:
        """Makes what a failure will need, while there is room for it."""

    def failures(self) -> int:
        """The allocations that have failed, if anyone counts them."""
        return 0

    def exhausted(self, why: str) -> Exception:
        """An error that is read as this memory running out."""
        return MemoryError(why)


class Gpu(Host):
    """This is the memory of one card."""

    name = "cuda"

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.uuid = f"GPU-{getattr(torch.cuda.get_device_properties(self.where), 'uuid', self.where.index)}"

    def read(self) -> Reading:
        free, total = torch.cuda.mem_get_info(self.where)
        used, reserved = self.allocated(), torch.cuda.memory_reserved(self.where)
        return self._noted(Reading(used, min(int(share_of(self.where) * total), reserved + free), reserved - used))

    def take_peak(self) -> int:
        """The allocator's own peak is the script's to reset, so it is news only when it has changed."""
        before, now = _allocator_peaks.get(self.where), torch.cuda.max_memory_allocated(self.where)
        _allocator_peaks[self.where] = now
        return max(super().take_peak(), now * (now != before))

    def foreign(self) -> int:
        free, total = torch.cuda.mem_get_info(self.where)
        reserved = torch.cuda.memory_reserved(self.where)
        listed = process.sizes_on_card(self.uuid)
        context = context_size(listed, reserved)
        # Where the list is whole, it leaves out what the driver keeps for itself.
        taken = total - free if context is None or total - free - sum(listed) > MOST_CONTEXT else sum(listed)
        return max(0, taken - reserved - (MOST_CONTEXT if context is None else context))

    def failures(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.where).get("num_ooms", 0)

    def prepare(self) -> None:
        """torch makes all of its streams at the first call, and they take memory on the card."""
        side_stream(self.where)

    def scattered(self) -> int:
        """Free bytes between the blocks in use, which the allocator cannot give back."""
        return torch.cuda.memory_stats(self.where).get("inactive_split_bytes.all.current", 0)

    def exhausted(self, why: str) -> Exception:
        return torch.cuda.OutOfMemoryError(f"CUDA out of memory: {why}")

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.where)

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


@functools.cache
def side_stream(card: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(card)


def share_of(card: torch.device) -> float:
    """That torch's allocator may take."""
    return getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(card)


@contextlib.contextmanager
def leaving_room(card: torch.device) -> Iterator[None]:
    """For the driver, which loads each kernel at its first use. On a full card, cuBLAS has been seen to fail."""
    (free, total), before = torch.cuda.mem_get_info(card), share_of(card)
    share = (torch.cuda.memory_reserved(card) + free - min(_DRIVER_BYTES, _DRIVER_SHARE * total)) / total
    torch.cuda.set_per_process_memory_fraction(max(0.0, min(before, share)), card)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, card)


def of(where: torch.device) -> Host:
    return Gpu(where) if where.type == "cuda" else Host()


def in_use() -> list[Host]:
    """The cards that this process has tensors on. Asking any other would make a context there."""
    if not torch.cuda.is_initialized():
        return [Host()]
    cards = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    return [Gpu(torch.device("cuda", index)) for index in cards or [torch.cuda.current_device()]]


def limit_card(index: int, policy: Policy) -> None:
    """To `--memory-limit`, if there is one."""
    size, share = policy.memory_limit_bytes, policy.memory_limit_share
    if size or share:
        total = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total if size else float(share or 1)), index)


def uses_tf32(model: nn.Module, kind: str) -> bool:
    """cuDNN does by default. The older switches raise when they are read after the newer ones were set."""
    if kind != "cuda":
        return False
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    kinds = {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    used = [name for name, kind in kinds.items() if any(isinstance(module, kind) for module in model.modules())]
    if hasattr(cudnn, "conv"):  # since torch 2.9
        return any(each.fp32_precision == "tf32" for each in (matmul, *(getattr(cudnn, name) for name in used)))
    return matmul.allow_tf32 or (bool(used) and cudnn.allow_tf32)
