"""When a healthy run is worth a checkpoint."""

from __future__ import annotations

import math

from safelaunch.core.policy import Policy

DISK_BYTES_PER_SECOND = 200e6  # until a save has been timed
_NOTICE_SECONDS = 0.75  # three heartbeats, for an order to reach every rank


def timed_interval(policy: Policy, cost: float, age: float) -> float:
    """For a save of `cost` seconds. A run that is hours old can afford to lose minutes, and its disk is spared."""
    return max(policy.timed_min_interval, 1.25 * cost / policy.timed_share, min(600, age / 100))


def steps_of_notice(world: int, step_seconds: float) -> int:
    return (world > 1) * math.ceil(_NOTICE_SECONDS / step_seconds)


def wants_final(policy: Policy, cost: float, age: float, *, is_script: bool) -> bool:
    """A checkpoint of the finished loop spares the training if what comes after it fails."""
    return is_script or cost <= max(1.0, policy.timed_share * age)
