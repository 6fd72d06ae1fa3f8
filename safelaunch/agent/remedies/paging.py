"""Keeps the state of bitsandbytes' paged optimizers paged after a resume. Their own load puts all of it on the card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from safelaunch.agent.patching import wrap
from safelaunch.agent.worker import Worker

_PAGED = ("state1", "state2")


def pages(optimizer: Any) -> bool:
    """Its state is in managed memory, which the driver moves off the card when that is full."""
    return bool(getattr(optimizer, "is_paged", False)) and torch.cuda.is_initialized()


def holds(tensor: torch.Tensor) -> bool:
    """Managed memory looks like the host's to torch."""
    return bool(getattr(tensor, "is_paged", False))


def install(worker: Worker, module: Any) -> None:
    def load_state_dict(original: Callable[..., None], optimizer: Any, saved: Any, *args: Any, **kwargs: Any) -> None:
        if not pages(optimizer) or args or kwargs:
            return original(optimizer, saved, *args, **kwargs)
        original(optimizer, saved, move_to_device=False)
        for parameter, state in optimizer.state.items():
            for name in state.keys() & optimizer.non_castable_tensor_keys:
                value = state[name]
                is_paged = name in _PAGED and value.shape == parameter.shape
                place = optimizer.get_state_buffer(parameter, dtype=value.dtype) if is_paged else None
                state[name] = value.to(parameter.device) if place is None else place.copy_(value)
        return None

    if worker.attempt > 1:  # in the first, the job has what it would have without us
        wrap(module.Optimizer8bit, "load_state_dict", load_state_dict)
