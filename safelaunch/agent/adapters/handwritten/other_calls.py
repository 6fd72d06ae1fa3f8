"""Calls of a hand-written loop's model that are not one of its batches."""

from __future__ import annotations

from typing import Any

import torch

from safelaunch.agent.loop import Loop
from safelaunch.agent.step import outputs
from safelaunch.agent.step.inference import Inference
from safelaunch.core import checking


def is_one(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The model is generating, or is being traced or transformed, or another loop has it in hand."""
    traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    captured = loop.strategy.memory.name == "cuda" and torch.cuda.is_current_stream_capturing()
    elsewhere = loop.worker.loop is not loop or loop.worker.adopted or Inference.is_running
    goes_on = kwargs.get("past_key_values") is not None or any(map(outputs.is_cache, (*args, *kwargs.values())))
    if (goes_on or "past_key_values" in kwargs) and not (traced or elsewhere or loop.status.uses_cache):
        _note_cache(loop, is_given=goes_on)
    return traced or captured or elsewhere or goes_on


def _note_cache(loop: Loop, *, is_given: bool) -> None:
    """A training batch that is split or recomputed returns None in its place, or an empty one."""
    is_lost = bool(checking.suspects(loop.training.planner.treatment))
    loop.status.uses_cache = is_given or is_lost
    if is_lost:
        loop.worker.doubt("micro_batch", "the script may have gone on without the key-value cache of a batch")
