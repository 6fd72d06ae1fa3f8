"""The second tier, on CUDA: managed memory, which the driver pages between the card and the host."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from safelaunch.agent.remedies import allocator
from safelaunch.agent.runtime import device
from safelaunch.core.allocator import options_in_force
from safelaunch.core.ladder import ROOM_BELOW
from safelaunch.core.policy import Policy
from safelaunch.watch import process

_ATTACH_GLOBAL = 1
_MOST_FAILURES = 4


def is_available(policy: Policy) -> bool:
    """torch has loaded CUDA's runtime for the whole process. Only its own allocator has pools."""
    has_names = hasattr(process.libc, "cudaMallocManaged") and hasattr(torch._C, "_cuda_customAllocator")
    return policy.managed_memory and has_names and torch.cuda.get_allocator_backend() == "native"


class Pool:
    """A pool is the managed memory of one card in one step. It is given back when the last of its tensors has gone."""

    filling: Pool  # the one that the allocator's callback works for

    def __init__(self, card: torch.device) -> None:
        self.card, self.size = card, 0
        self._spare = process.host_room() / ROOM_BELOW  # its pages may all end up on the host
        self._pool: Any = None
        self._share = 0.0  # that was added to the process's cap

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A pool does not go with expandable segments, and a cap on the allocator would count it."""
        Pool.filling, share, before = self, device.share_of(self.card), self.size
        options = options_in_force(os.environ)
        is_expandable = "expandable_segments:True" in options
        with torch.cuda.device(self.card):
            self._pool = self._pool or torch.cuda.MemPool(_allocator()[0])
            self._set_cap(1.0)
            if is_expandable:
                allocator.set_options(options.replace("expandable_segments:True", "expandable_segments:False"))
            try:
                with torch.cuda.use_mem_pool(self._pool):
                    yield
            finally:
                if is_expandable:
                    allocator.set_options(options)
                total = torch.cuda.get_device_properties(self.card).total_memory
                added = min(1 - share, (self.size - before) / total)
                self._share += added
                self._set_cap(share + added)

    def _set_cap(self, share: float) -> None:
        if share != device.share_of(self.card):
            torch.cuda.set_per_process_memory_fraction(min(1.0, share), self.card)

    def allocate(self, size: int) -> int | None:
        address = ctypes.c_void_p()
        if self.size + size > self._spare:
            return None
        if process.libc.cudaMallocManaged(ctypes.byref(address), ctypes.c_size_t(size), _ATTACH_GLOBAL):
            process.libc.cudaGetLastError()  # or the next kernel would report it
            return None
        self.size += size
        return address.value

    def live(self) -> int:
        return sum(segment["allocated_size"] for segment in self._pool.snapshot()) if self._pool else 0

    def give_back(self) -> None:
        with torch.cuda.device(self.card):
            self._pool = None
            torch.cuda.empty_cache()
        self._set_cap(device.share_of(self.card) - self._share)


class Hopeless(dict[Any, list[int]]):
    """These operations keep ending up in managed memory, as a growing cache does, each with the sizes that did.

    They go there at once, since a failure waits for the card, empties the allocator's cache and may print a warning.
    """

    def note(self, operation: Any, args: Any) -> None:
        self.setdefault(operation, []).append(sum(tensor.numel() for tensor in _on_cards(args)))

    def card_for(self, operation: Any, args: Any) -> torch.device | None:
        sizes = self.get(operation, [])
        tensors = _on_cards(args) if len(sizes) >= _MOST_FAILURES else []
        return tensors[0].device if tensors and sum(tensor.numel() for tensor in tensors) >= min(sizes) else None


def _on_cards(args: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


@functools.cache
def _allocator() -> tuple[Any, Any]:
    """With its callback, which must outlive every block. `cudaFree` serves as it is: it reads only the address."""
    kind = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    callback = kind(lambda size, card, stream: Pool.filling.allocate(size))
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (callback, process.libc.cudaFree))
    return torch._C._cuda_customAllocator(*addresses), callback
