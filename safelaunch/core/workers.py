"""What is known of each worker in an attempt: its records, folded, and what the supervisor saw of its process."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from typing import Any

from safelaunch.core.control import Heartbeat
from safelaunch.core.journal import Entry
from safelaunch.core.records import (
    BuildLock,
    Decision,
    Exited,
    Failure,
    Hello,
    Phase,
    Progress,
    Reaped,
    Saved,
    Trained,
    Training,
)

_FAILED_CHILD = ("subprocess.CalledProcessError", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError")


@dataclass
class Worker:
    """A worker is one process of the job, as its records and the supervisor's looks at it show it."""

    hello: Hello
    began: float
    last_heard: float
    training: Training | None = None
    progress: Progress | None = None
    trained: Trained | None = None
    failure: Entry[Failure] | None = None  # its last
    redone: bool = False  # since that failure
    exited: Exited | None = None
    reaped: int | None = None
    longest_save: float = 0.0
    rescued: Saved | None = None  # by any rank of its loop
    locks: set[str] = field(default_factory=set)

    heartbeat: Heartbeat | None = None
    beat_before_loop: int = 0  # a heartbeat that is hardly newer may not know of the loop yet
    gone_at: float | None = None
    crash: str = ""
    may_have_lost_records: bool = False  # the run folder was missing since it was last heard

    @property
    def status(self) -> int | None:
        if self.reaped is not None:
            return self.reaped
        return self.exited.status if self.exited else None

    @property
    def alive(self) -> bool:
        return self.gone_at is None and self.exited is None and self.reaped is None

    @property
    def in_loop(self) -> bool:
        if self.heartbeat and self.heartbeat.step is not None:
            return self.alive
        is_stale = self.heartbeat is None or self.heartbeat.beat <= self.beat_before_loop + 1
        return self.alive and self.training is not None and self.trained is None and is_stale

    @property
    def has_finished(self) -> bool:
        """Its last training loop has run to its end."""
        if self.exited and self.exited.step is not None:
            return True
        return bool(self.trained or (not self.exited and self.heartbeat and self.heartbeat.past_loop))

    def answers(self, number: int) -> bool:
        """With a handler of the job's own."""
        return bool(self.heartbeat and number in self.heartbeat.handled)

    @property
    def step(self) -> int | None:
        failed = self.failure and self.failure.record.diagnosis
        seen = (self.heartbeat, self.progress, self.trained, self.training, self.exited, self.rescued, failed)
        return max((source.step for source in seen if source and source.step is not None), default=None)

    @property
    def phase(self) -> Phase | None:
        """As of its last heartbeat, unless its records show that it has moved on since."""
        if self.heartbeat is None or self.heartbeat.step != (None if self.trained else self.step):
            return None
        return self.heartbeat.phase

    @property
    def open_failure(self) -> Entry[Failure] | None:
        """Its last failure, unless it has got past that. A native library that lacks memory in the redo may crash."""
        if self.failure is None or (self.exited and self.exited.uncaught):
            return self.failure
        step = self.failure.record.diagnosis.step
        passed = self.step is not None and step is not None and self.step > step
        is_answered = self.redone and not (self.crash and step is not None)
        return None if is_answered or passed else self.failure

    def learn(self, entry: Entry[Any]) -> None:
        record = entry.record
        self.last_heard, self.may_have_lost_records = entry.time, False
        if isinstance(record, Hello):  # after an exec
            self.hello, self.exited = record, None
        elif isinstance(record, Training):
            self.training, self.trained, self.rescued = record, None, None
            self.beat_before_loop = self.heartbeat.beat if self.heartbeat else 0
        elif isinstance(record, Progress):
            self.progress = record
            self.redone |= bool(self.failure and self.failure.record.diagnosis.step is None)
        elif isinstance(record, Trained):
            self.trained, self.redone = record, True
        elif isinstance(record, Failure):
            self.failure, self.redone = entry, False
        elif isinstance(record, Decision):
            self.redone = record.action == "redo"
        elif isinstance(record, Exited):
            self.exited = record
        elif isinstance(record, Saved):
            self.longest_save = max(self.longest_save, record.seconds)
        elif isinstance(record, BuildLock):
            (self.locks.add if record.held else self.locks.discard)(record.path)


class Roster:
    """A roster is the workers of one attempt, built up from the journal's entries."""

    def __init__(self) -> None:
        self.by_writer: dict[str, Worker] = {}
        self._statuses: dict[tuple[str, int], int] = {}  # a launcher's word may arrive before the worker's own

    def learn(self, entry: Entry[Any]) -> None:
        record = entry.record
        if isinstance(record, Reaped):
            self.reap(record.host, record.pid, record.status)
        elif entry.writer in self.by_writer:
            self.by_writer[entry.writer].learn(entry)
            if isinstance(record, Saved) and record.reason == "rescue":
                self._share(self.by_writer[entry.writer], record)
        elif isinstance(record, Hello):
            status = self._statuses.pop((record.host, record.pid), None)
            self.by_writer[entry.writer] = Worker(record, entry.time, entry.time, reaped=status)

    def _share(self, saver: Worker, saved: Saved) -> None:
        """A rank that was killed had come as far as the others, whatever its last heartbeat says."""
        for each in self.workers:
            if each.hello.stage == saver.hello.stage and each.training and each.training.world > 1:
                each.rescued = saved

    def reap(self, host: str, pid: int, status: int) -> None:
        worker = next((w for w in self.workers if (w.hello.host, w.hello.pid) == (host, pid)), None)
        if worker:
            worker.reaped = status
        elif status:
            self._statuses[host, pid] = status

    @property
    def workers(self) -> list[Worker]:
        return list(self.by_writer.values())

    @property
    def others(self) -> list[int]:
        """The statuses, other than 0, of processes that the agent did not enter."""
        return list(self._statuses.values())

    @property
    def furthest(self) -> Worker | None:
        """Of the stage that was last active."""
        return max(self.stages()[-1], key=lambda worker: worker.step or 0) if self.by_writer else None

    def stages(self) -> list[list[Worker]]:
        """Each stage's latest launch, the most recently active stage last."""
        stages: dict[str, list[Worker]] = {}
        for worker in sorted(self.workers, key=lambda worker: worker.began):
            group = stages.setdefault(worker.hello.stage, [])
            if any(w.hello.rank == worker.hello.rank and _ended_before(w, worker) for w in group):
                group[:] = [w for w in group if w.alive]
            group.append(worker)
        return sorted(stages.values(), key=lambda group: max(map(self._active_until, group)))

    def _active_until(self, worker: Worker) -> float:
        """A program that started the job's ranks, and only ends because they do, counts as having come before."""
        failure = worker.failure.record if worker.failure else None
        lines = (*failure.diagnosis.evidence, *failure.traceback.splitlines()) if failure else ()
        is_stopped = failure.diagnosis.kind == "preempted" if failure else worker.status == -signal.SIGTERM
        if not worker.training and (is_stopped or any(line.startswith(_FAILED_CHILD) for line in lines)):
            later = [other for other in self.workers if worker.began < other.began < worker.last_heard]
            latest = max(later, key=lambda other: other.last_heard, default=None)
            if any(latest and other.hello.stage == latest.hello.stage and other.status for other in later):
                return worker.began
        return worker.last_heard


def _ended_before(earlier: Worker, later: Worker) -> bool:
    # A child that a worker spawned shares its stage and rank, but began while the worker lived.
    ended = earlier.last_heard if earlier.exited else earlier.gone_at
    return ended is not None and ended <= later.began
