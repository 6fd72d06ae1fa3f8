"""Remedies that hold for a whole process, by their keys in `Remedies.settings`, and what each is predicted to save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from safelaunch.core.memory import Footprint
from safelaunch.core.values import immutable

MMAP_THRESHOLD = 128 * 1024  # glibc's own starting value; setting it stops it from rising to 32 MiB
SMALL_BUCKET = 5_000_000  # elements: a hundredth of DeepSpeed's default, and still 10 MB or more a message


@immutable
class Setting:
    key: str
    rung: str
    value: Any
    text: str
    saving: Callable[[Footprint], float]
    slowdown: float = 1.0
    in_place: bool = False  # a running worker can take it up, unless the model is sharded
    spills: bool = False  # what it saves lands in the tier below


def _state(held: Footprint) -> float:
    """Optimizer state, present and to come."""
    return held.optimizer + max(0, held.pending - held.buckets - (held.trainable - held.gradients))


def _higher_stage(stage: int) -> Callable[[Footprint], float]:
    def saving(held: Footprint) -> float:
        now = held.zero_stage or 0
        whole = {1: _state(held), 2: held.trainable, 3: held.trainable + held.frozen}
        return sum(size for level, size in whole.items() if now < level <= stage) * (1 - 1 / held.world)

    return saving


def _half(held: Footprint) -> float:
    full = held.by_dtype.get("float32", 0)
    return full / 2 if held.frozen > held.trainable else (full + held.gradients + held.optimizer + held.pending) / 2


# In the order in which they are taken within a rung. The slow-downs are rough, and serve to rank the choices.
LADDER_SETTINGS = (
    Setting(
        *("single_tensor", "allocator", True, "stepping the optimizer one tensor at a time (foreach=False)"),
        *(lambda held: max(0, held.temporaries - 2 * held.largest), 1.02, True),
    ),
    Setting("small_buckets", "shard", SMALL_BUCKET, "smaller communication buckets", lambda held: held.buckets, 1.03),
    Setting("zero_stage_2", "shard", True, "ZeRO stage 2", _higher_stage(2), 1.05),
    Setting("zero_stage_3", "shard", True, "ZeRO stage 3", _higher_stage(3), 1.3),
    Setting(
        *("offload_idle", "offload", True, "offloading the optimizer state of frozen layers"),
        *(lambda held: held.idle_optimizer, 1.01, True, True),
    ),
    Setting(
        *("offload_optimizer", "offload", True, "offloading the optimizer state"),
        *(lambda held: _state(held) - held.idle_optimizer, 1.5, True, True),
    ),
    Setting(
        *("offload_weights", "offload", True, "offloading the weights"),
        *(lambda held: held.frozen + held.trainable * (held.zero_stage == 3 or held.device == "cpu"), 2.0, True, True),
    ),
    Setting("half_weights", "half_weights", True, "holding the weights in bfloat16 (lossy)", _half),
)

RUNG_OF = {
    **{setting.key: setting.rung for setting in LADDER_SETTINGS},
    "allocator": "allocator",  # "device" or "host"
    "eval_on_host": "eval_batch",
    "loader_workers": "loader_workers",  # at most so many
    "no_pinning": "no_pinning",
    "load_in_turn": "load_in_turn",
    "resume_via_host": "resume_via_host",
    "flag_micro_batch": "micro_batch",
    "flag_checkpointing": "checkpointing",
    "flag_length": "max_length",
    "flag_resume": "restart",
}

# torch reads the first of these that is set, even if it is empty, and merges nothing.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _allocator_options(environ: Mapping[str, str]) -> list[str]:
    first = next((environ[name] for name in _ALLOCATOR_VARIABLES if name in environ), "")
    return [option for option in first.split(",") if option.strip()]


def forbids_expandable(environ: Mapping[str, str]) -> bool:
    """People switch it off for a reason: it breaks CUDA IPC in some containers, and vLLM's sleep mode."""
    return any("".join(option.split()) == "expandable_segments:False" for option in _allocator_options(environ))


def allocator_environment(environ: Mapping[str, str], *, gpu: bool) -> dict[str, str]:
    """The variables to set for the allocator rung, with the user's own options kept."""
    if not gpu:
        return {"MALLOC_MMAP_THRESHOLD_": environ.get("MALLOC_MMAP_THRESHOLD_") or str(MMAP_THRESHOLD)}
    if forbids_expandable(environ):
        return {}
    options = [each for each in _allocator_options(environ) if each.partition(":")[0].strip() != "expandable_segments"]
    names = [_ALLOCATOR_VARIABLES[0], *(name for name in _ALLOCATOR_VARIABLES if name in environ)]
    return dict.fromkeys(names, ",".join([*options, "expandable_segments:True"]))
