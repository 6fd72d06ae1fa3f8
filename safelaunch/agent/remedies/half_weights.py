"""Holds the weights in bfloat16. This changes the training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy
from safelaunch.agent.runtime.patching import wrap_marked
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.records import Lossy

_MARK = "safelaunch_half"


def announce(worker: Worker) -> None:
    if not worker.in_force.get("half_weights"):
        worker.in_force["half_weights"] = True
        worker.write(Lossy("half_weights", "the weights are held in bfloat16"))


def apply(worker: Worker, model: nn.Module) -> None:
    """Where most of the model is frozen, the weights that train keep their precision."""
    full = [parameter for parameter in model.parameters() if parameter.dtype == torch.float32]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    mostly_frozen = 2 * sum(map(anatomy.size, frozen)) > sum(map(anatomy.size, model.parameters()))
    for parameter in full:
        if not (mostly_frozen and parameter.requires_grad):
            parameter.data = parameter.data.bfloat16()
    setattr(model, _MARK, True)
    wrap_marked(nn.Module, "_call_impl", _MARK, _in_half)
    announce(worker)


def _in_half(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
        return original(model, *args, **kwargs)
