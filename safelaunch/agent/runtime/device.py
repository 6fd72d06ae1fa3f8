"""Readings of the memory that the model trains in. None of them waits for the device."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib.util
import math
import os
from pathlib import Path

import torch

from safelaunch.agent.runtime import cap
from safelaunch.core import interruptions
from safelaunch.core.memory import MOST_CONTEXT, context_size
from safelaunch.core.policy import Policy
from safelaunch.core.values import immutable
from safelaunch.watch.cgroup import Cgroup

libc = ctypes.CDLL(None)
_cgroup = functools.cache(Cgroup.find)


@immutable
class Reading:
    """A reading is the bytes in use at one moment, and those that the allocator holds free beside them."""

    used: int
    limit: int | None
    slack: int = 0

    @property
    def free(self) -> float:
        return math.inf if self.limit is None else self.limit - self.used


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _heap() -> _HeapInfo:
    if not hasattr(libc, "mallinfo2"):  # glibc before 2.33
        return _HeapInfo()
    libc.mallinfo2.restype = _HeapInfo
    return libc.mallinfo2()


def _kilobytes(path: str, name: str) -> int:
    return 1024 * int(Path(path).read_text().partition(f"{name}:")[2].split()[0])


def host_spare() -> int:
    """This worker's share of the host memory that is free, within the cgroup's limit."""
    free, cgroup = _kilobytes("/proc/meminfo", "MemAvailable"), _cgroup()
    if cgroup and (usage := cgroup.usage()):
        free = min(free, usage.free)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def host_reading() -> Reading:
    """Against RLIMIT_DATA or the host's own limit, whichever is nearer."""
    slack, limit, spare = _heap().fordblks, cap.current(), host_spare()
    mapped = _kilobytes("/proc/self/status", "VmData")
    return Reading(mapped - slack, mapped + spare if limit is None else min(limit, mapped + spare), slack)


class Host:
    """This is the host's memory, for a model that trains on a CPU."""

    name = "cpu"
    uuid: str | None = None
    where = torch.device("cpu")

    def read(self) -> Reading:
        return host_reading()

    def allocated(self) -> int:
        heap = _heap()
        return int(heap.uordblks + heap.hblkhd)

    def release(self) -> None:
        gc.collect()
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)

    def foreign(self) -> int:
        """Bytes that other processes hold."""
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
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.where)
        return Reading(used, min(int(share * total), reserved + free), reserved - used)

    def foreign(self) -> int:
        free, total = torch.cuda.mem_get_info(self.where)
        reserved = torch.cuda.memory_reserved(self.where)
        listed = self._listed()
        context = context_size(listed, reserved)
        # Where the list is whole, it leaves out what the driver keeps for itself.
        taken = total - free if context is None or total - free - sum(listed) > MOST_CONTEXT else sum(listed)
        return max(0, taken - reserved - (MOST_CONTEXT if context is None else context))

    def _listed(self) -> list[int]:
        """The sizes of the card's processes. The job's Python need not have NVML's bindings."""
        if not importlib.util.find_spec("pynvml"):
            return []
        import pynvml

        with interruptions.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(self.uuid))
            return [process.usedGpuMemory or 0 for process in processes]
        return []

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
