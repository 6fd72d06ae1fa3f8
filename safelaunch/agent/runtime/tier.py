"""The tier below the memory that the model trains in: the host for a GPU, and mapped files for the host."""

from __future__ import annotations

import ctypes
import os
import tempfile
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.runtime import device
from safelaunch.agent.runtime.worker import Worker
from safelaunch.watch import disk, process

SMALL_BYTES = 4096  # a mapping takes a page at least

spilled: Counter[torch.device] = Counter()  # the bytes that spill has freed on each device, since the process began
_evicted: weakref.WeakSet[Any] = weakref.WeakSet()


def _folder(worker: Worker) -> Path:
    chosen = worker.policy.offload_dir or worker.policy.checkpoint_dir
    return Path(chosen) if chosen else worker.loop.status.store.parents[1] if worker.loop else worker.folder.root


def spare(worker: Worker, memory: device.Host) -> int:
    return disk.free(_folder(worker)) if memory.name == "cpu" else process.host_room()


def holds(tensor: torch.Tensor) -> bool:
    return bool(_evicted) and is_plain(tensor) and tensor.untyped_storage() in _evicted


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def checksum(tensor: torch.Tensor) -> int:
    """Of its whole storage. It takes no memory, and nothing is lost to rounding."""
    values = _bytes(tensor)
    return int(values[: len(values) // 8 * 8].view(torch.int64).sum())


def view(storage: Any, like: torch.Tensor) -> torch.Tensor:
    """`like`, on a copy of its storage."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def room_below(worker: Worker, size: int, where: torch.device) -> torch.Tensor:
    if where.type != "cpu":
        below = torch.empty(size, dtype=torch.uint8)
    else:
        with tempfile.NamedTemporaryFile(dir=disk.nearest_existing(_folder(worker)), prefix=".safelaunch-") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk is an error here, and not SIGBUS later
            below = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    _evicted.add(below.untyped_storage())
    return below


def evict(worker: Worker, tensor: torch.Tensor) -> torch.Tensor:
    """A copy in the tier below, with the same strides."""
    below = room_below(worker, tensor.untyped_storage().nbytes(), tensor.device)
    return view(below.copy_(_bytes(tensor)).untyped_storage(), tensor)


def fetch(tensor: torch.Tensor, where: torch.device) -> torch.Tensor:
    return view(_bytes(tensor).to(where, copy=True).untyped_storage(), tensor)


def unpack(packed: Any) -> torch.Tensor:
    """For saved-tensor hooks that pack a tensor below as a pair with its device."""
    return fetch(*packed) if type(packed) is tuple else packed


def is_paged(each: Any) -> bool:
    """Of an optimizer or its state: it is in managed memory, which looks like the host's and leaves a full card."""
    return bool(getattr(each, "is_paged", False)) and torch.cuda.is_initialized()


def is_large(value: Any) -> bool:
    return is_plain(value) and value.nbytes >= SMALL_BYTES


def is_worth_evicting(tensor: Any) -> bool:
    return is_large(tensor) and not holds(tensor)


def is_held_elsewhere(weight: torch.Tensor) -> bool:
    """Another tensor has its storage. Moving it would free nothing, and would part the two."""
    return holders(weight.untyped_storage()) > 2


def holders(storage: Any) -> int:
    """torch 2.6 tells their number only in its CUDA builds. There it follows the pointer to the class's methods."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata)
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value
