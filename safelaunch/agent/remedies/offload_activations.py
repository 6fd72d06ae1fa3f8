"""Keeps what forward saves for backward in the tier below."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from safelaunch.agent.remedies import tier
from safelaunch.agent.worker import Worker

_LEAST_BYTES = 64 * 1024


def applied(worker: Worker, kind: str) -> Any:
    """`kind` of device. Each tensor returns to the card that it came from."""
    copies: weakref.WeakKeyDictionary[Any, tuple[int, torch.Tensor]] = weakref.WeakKeyDictionary()

    def pack(tensor: torch.Tensor) -> Any:
        is_weight = isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
        if is_weight:
            return tensor
        if tensor.device.type != kind or not tier.is_worth_evicting(tensor) or tensor.nbytes < _LEAST_BYTES:
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage not in copies or copies[storage][0] != tensor._version:
            copies[storage] = (tensor._version, tier.evict(worker, tensor))
        return (tier.view(copies[storage][1].untyped_storage(), tensor), tensor.device)

    def unpack(packed: Any) -> torch.Tensor:
        return tier.fetch(*packed) if isinstance(packed, tuple) else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
