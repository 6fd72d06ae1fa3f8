"""Keeps what forward saves for backward in the tier below."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import tier

_LEAST_BYTES = 64 * 1024


def applied(site: Site) -> Any:
    """Each tensor returns to the card that it came from."""
    worker, kind = site.worker, site.strategy.memory.name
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

    return torch.autograd.graph.saved_tensors_hooks(pack, tier.unpack)
