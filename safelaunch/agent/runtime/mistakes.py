"""Settings of the job's own that waste memory, and that its owner probably did not intend."""

from __future__ import annotations

from typing import Any

import torch

from safelaunch.agent.runtime import anatomy
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.flags import read_option
from safelaunch.core.memory import size_text

_LENGTH_OPTIONS = (
    "--max_length",
    "--max_seq_len",
    "--max_seq_length",
    "--context_length",
    "--block_size",
    "--cutoff_len",
)
_LORA_OPTIONS = ("--lora_dim", "--lora_r", "--lora_rank")


def look_for(worker: Worker, model: torch.nn.Module, facts: dict[str, Any], *, sharded: bool, foreign: int) -> None:
    full = sum(anatomy.size(parameter) for parameter in model.parameters() if parameter.dtype == torch.float32)
    if facts.get("mixed_precision") and full > sum(map(anatomy.size, model.parameters())) / 2:
        text = f"the weights are held in fp32 under {facts['mixed_precision']} mixed precision"
        worker.tell(f"{text}; in half precision they would take {size_text(full / 2)} less", "mistake")
    look_for_idle_lora(worker, model)
    if facts.get("sharding_asked") and not sharded:
        worker.tell(f"{facts['sharding_asked']} was dropped: the model is not sharded", "mistake")
    if foreign:
        worker.tell(f"other processes hold about {size_text(foreign)} of this job's GPU", "mistake")


def look_for_idle_lora(worker: Worker, model: torch.nn.Module) -> None:
    rank = next(filter(None, (read_option(worker.arguments, name) for name in _LORA_OPTIONS)), "0")
    switched_off = (read_option(worker.arguments, "--use_lora") or "").lower() in ("0", "false")
    if rank != "0" and not switched_off and not any("lora" in name.lower() for name, _ in model.named_parameters()):
        text = "a LoRA rank is given, but the model has no LoRA weights: its pattern matched nothing"
        worker.tell(f"{text}, and the whole model is being trained", "mistake")


def look_at_length(worker: Worker, length: int) -> None:
    for name in filter(None, (worker.policy.flags.length, *_LENGTH_OPTIONS)):
        limit = read_option(worker.arguments, name) or ""
        if limit.isdecimal() and 0 < int(limit) < 0.8 * length:
            worker.tell(f"{name} {limit} is not applied: longer samples reach the model", "mistake")
