"""The one record of a running loop that all parts of the agent share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safelaunch.core.rungs import Capability

if TYPE_CHECKING:  # a worker begins before torch is imported
    from safelaunch.agent.runtime.device import Host


class Capabilities(set[Capability]):
    """The set holds what a loop can do, and `reasons` says why it cannot do the rest."""

    def __init__(self, lost: Mapping[Capability, str]) -> None:
        """What is `lost` with a library's name stays lost, whoever offers it."""
        self.reasons, self._lost = dict(lost), lost

    def offer(self, *names: Capability, unless: str | None = None) -> None:
        for name in names:
            reason = self._lost.get(name, unless)
            (self.discard if reason else self.add)(name)
            self.reasons.pop(name, None)
            self.reasons.update({name: reason} if reason else {})


@dataclass
class Status:
    """The status says where a loop stands now, and what it can do."""

    can: Capabilities
    store: Path  # for our checkpoints
    rank: int = 0
    world: int = 1
    step: int = 0  # the optimizer steps that the host has finished
    first_step: int = 0
    total_steps: int | None = None
    longest_step: float = 0.0
    treated: int = 0  # batches
    unfinished: int = 0  # the training batches that have begun, less the calls of backward that have ended
    output: Path | None = None  # the folder that the job saves to
    name: str = ""  # of the loop, once it has begun
    facts: dict[str, Any] = field(default_factory=dict)
    is_sharded: bool = False
    owner: Any = None  # an object beside the model whose code takes part in a pass
    schedulers: Callable[[], list[Any]] = list  # those that the framework steps and saves
    uses_cache: bool = False  # the script goes on with the key-value cache that a forward returns
    reads_batch_later: bool = False  # the job's own code may look at a batch once it has been through the model
    shuffles_apart: bool = False  # the order of the samples comes from a generator of its own
    may_run_ahead: bool = True  # of the device, since a draft of a checkpoint is cheap and complete
    is_updating: bool = False  # the host is between two steps; it stays so if the optimizer fails
    is_in_own_step: bool = False  # of the job's own code, until the update has ended
    parked: bool = False  # it has answered an order to save, with or without a checkpoint
    swing: float = 0.0  # the bytes that the largest pass so far is predicted to take
    to_read: Sequence[Host] = ()  # the memories, if the next backward is to begin with a reading of them
    at_rest: tuple[int, dict[Host, int]] | None = None  # a step, and what was in use before its first batch
    is_unsure: bool = True  # of the room that the optimizer will find
    in_model: Callable[[], AbstractContextManager[Any]] = nullcontext  # around a call that the script has not made
    thread: int = field(default_factory=threading.get_ident)  # that trains

    @property
    def has_twins(self) -> bool:
        """Other ranks hold the whole model too, so they can save for this one if it is killed."""
        return self.world > 1 and not self.is_sharded
