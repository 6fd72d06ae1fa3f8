"""Keeps the state of bitsandbytes' paged optimizers paged after a resume. Their own load puts all of it on the card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime import tier
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker

_PAGED = ("state1", "state2")


def install(worker: Worker, module: Any) -> None:
    def load_state_dict(original: Callable[..., None], optimizer: Any, saved: Any, *args: Any, **kwargs: Any) -> None:
        if not tier.is_paged(optimizer) or args or kwargs:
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
