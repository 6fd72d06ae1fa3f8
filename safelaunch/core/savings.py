"""The bytes that each setting is predicted to save, from what a worker holds."""

from __future__ import annotations

from collections.abc import Callable

from safelaunch.core.memory import Footprint

SMALL_BUCKET = 5_000_000  # elements: a hundredth of DeepSpeed's default, and still 10 MB or more a message


def _state(held: Footprint) -> float:
    """Optimizer state, present and to come."""
    return held.optimizer + max(0, held.pending - held.buckets - (held.trainable - held.gradients))


def temporaries(held: Footprint) -> float:
    return max(0, held.temporaries - 2 * held.largest)


def buckets(held: Footprint) -> float:
    return held.buckets


def higher_stage(stage: int) -> Callable[[Footprint], float]:
    def saving(held: Footprint) -> float:
        now = held.zero_stage or 0
        whole = {1: _state(held), 2: held.trainable, 3: held.trainable + held.frozen}
        return sum(size for level, size in whole.items() if now < level <= stage) * (1 - 1 / held.world)

    return saving


def idle_state(held: Footprint) -> float:
    return held.idle_optimizer


def active_state(held: Footprint) -> float:
    return _state(held) - held.idle_optimizer


def weights(held: Footprint) -> float:
    return held.frozen + held.trainable * (held.zero_stage == 3 or held.device == "cpu")


def half(held: Footprint) -> float:
    full = held.by_dtype.get("float32", 0)
    return full / 2 if held.frozen > held.trainable else (full + held.gradients + held.optimizer + held.pending) / 2
