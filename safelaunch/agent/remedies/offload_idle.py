"""Keeps the optimizer state of frozen parameters in the tier below."""

from safelaunch.agent.remedies.offload_optimizer import take

__all__ = ["take"]
