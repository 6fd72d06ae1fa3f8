"""Whether a rank that was killed had kept the same values as the others, whose checkpoint it is given."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from typing import Any

import torch

from safelaunch.agent.checkpoint.plain_values import digest
from safelaunch.agent.runtime import traces
from safelaunch.agent.runtime.status import Status
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions

TRAINED = "the weights and the optimizer"


class Notes:
    """All ranks make them on the same occasions. A note is written once its samples have come from the device."""

    def __init__(self, worker: Worker, status: Status) -> None:
        self._worker, self._status = worker, status
        self._waiting: deque[tuple[str, dict[str, Any], list[torch.Tensor], list[torch.cuda.Event]]] = deque()

    def add(self, occasion: str, changed: dict[str, Any], trained: list[torch.Tensor]) -> None:
        """`changed` has the outlines of what differs from the loop's start."""
        samples = [traces.sample(each).to("cpu", non_blocking=True, copy=True) for each in trained]
        cards = {each.device for each in trained if each.is_cuda}
        events = [torch.cuda.current_stream(card).record_event() for card in cards]
        self._waiting.append((f"{self._worker.attempt} {self._status.step} {occasion}", changed, samples, events))

    def write(self, *, may_wait: bool) -> None:
        while self._waiting and (may_wait or all(event.query() for event in self._waiting[0][-1])):
            occasion, changed, samples, events = self._waiting.popleft()
            for event in events if may_wait else ():
                event.synchronize()
            trained = {TRAINED: digest([repr(each.tolist()) for each in samples])} if samples else {}
            path = self._worker.folder.likeness(self._status.name, self._status.rank)
            with interruptions.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a") as file:
                    file.write(f"\n{json.dumps([occasion, {**changed, **trained}])}")


def parted(worker: Worker, loop: str, rank: int, world: int) -> dict[str, Any] | None:
    """The values in which this rank has ever differed from another, as it last had them. None without evidence."""
    seen: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for each in (rank, *set(range(world)) - {rank}):
        path = worker.folder.likeness(loop, each)
        for line in path.read_text().splitlines() if path.exists() else ():
            with interruptions.suppress(ValueError):  # the kill may have cut it short
                occasion, seen[occasion][each] = json.loads(line)
    own = [ranks for ranks in seen.values() if rank in ranks]
    pairs = [(ranks[rank], other) for ranks in own for each, other in ranks.items() if each != rank]
    names = {name for one, other in pairs for name in (*one, *other) if one.get(name) != other.get(name)}
    return {name: own[-1][rank].get(name) for name in sorted(names)} if pairs else None
