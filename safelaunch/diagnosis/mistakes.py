"""Settings of the job's own that waste memory, and that its owner probably did not intend. Each is a line for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from safelaunch.core.flags import read_option
from safelaunch.core.memory import Footprint, size_text

_LENGTH_OPTIONS = "--max_length --max_seq_len --max_seq_length --context_length --block_size --cutoff_len"
_LORA_OPTIONS = ("--lora_dim", "--lora_r", "--lora_rank")


def in_set_up(facts: Mapping[str, Any], held: Sequence[Footprint], *, sharded: bool) -> Iterator[str]:
    """`held` has one for each card."""
    full, weights = sum(each.by_dtype.get("float32", 0) for each in held), sum(e.trainable + e.frozen for e in held)
    if facts.get("mixed_precision") and full > weights / 2:
        text = f"the weights are held in fp32 under {facts['mixed_precision']} mixed precision"
        yield f"{text}; in half precision they would take {size_text(full / 2)} less"
    if facts.get("sharding_asked") and not sharded:
        yield f"{facts['sharding_asked']} was dropped: the model is not sharded"
    if foreign := max(each.foreign for each in held):
        yield f"other processes hold about {size_text(foreign)} of this job's GPU"


def in_lora(arguments: Sequence[str], parameters: Iterable[str]) -> Iterator[str]:
    rank = next(filter(None, (read_option(arguments, name) for name in _LORA_OPTIONS)), "0")
    switched_off = (read_option(arguments, "--use_lora") or "").lower() in ("0", "false")
    if rank != "0" and not switched_off and not any("lora" in name.lower() for name in parameters):
        text = "a LoRA rank is given, but the model has no LoRA weights: its pattern matched nothing"
        yield f"{text}, and the whole model is being trained"


def in_length(arguments: Sequence[str], own_option: str | None, length: int) -> Iterator[str]:
    for name in filter(None, (own_option, *_LENGTH_OPTIONS.split())):
        limit = read_option(arguments, name) or ""
        if limit.isdecimal() and 0 < int(limit) < 0.8 * length:
            yield f"{name} {limit} is not applied: longer samples reach the model"
