"""One launch of the command: its processes, its output and its workers, from their start until none is left."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from safelaunch.core.control import ABORT, SAVE, Order, Orders
from safelaunch.core.flags import rewrite
from safelaunch.core.records import Plan, Training
from safelaunch.core.workers import Worker
from safelaunch.supervise.backup import Backup
from safelaunch.supervise.command import Command, shell_texts
from safelaunch.supervise.crew import Crew, remove_build_locks
from safelaunch.supervise.delivery import Delivery, is_in_our_group
from safelaunch.supervise.environment import hash_seed, job_environment
from safelaunch.supervise.narrator import Narrator
from safelaunch.supervise.relay import Relay
from safelaunch.supervise.script import Script
from safelaunch.supervise.session import Session, store
from safelaunch.supervise.tree import Tree

COURTESY_SECONDS = 3.0  # for a process to print its last words or flush its logs
_HURRIED_SECONDS = 0.05
_IDLE_SECONDS = 3.0
_IDLE_SHARE = 0.02  # of a core for each worker, whose heartbeat takes a little
_REMOTE_SECONDS = 10.0  # for a launcher to see its workers on other nodes obey ABORT
_DEATH_SECONDS = 120.0  # a process that is inside the GPU driver or a dead mount takes time to die


class Job:
    """A job is the processes, the output and the workers of one launch, from their start until none is left."""

    def __init__(self, session: Session, plan: Plan, narrator: Narrator) -> None:
        self._session = session
        self._attempt = plan.attempt
        self._narrator = narrator
        self._has_left = False
        self._saving: list[Worker] | None = None  # those that were training when SAVE was first seen
        folder = session.folder
        self.orders = Orders(folder.orders(plan.attempt))
        self._backup = Backup(folder, session.journal.writer)
        self._backup.keep(folder.plan(plan.attempt), folder.identity, folder.leases / str(folder.last_lease()))
        below = os.getpid() if session.peers.nodes > 1 else None
        self.crew = Crew(folder, plan.attempt, below=below, reader=self._backup.reader)
        self._all_nodes = Crew(folder, plan.attempt) if below else self.crew
        will = folder.orders(plan.attempt) / f".will-{session.peers.node}"
        store(session, will, Order(f"the supervisor of node {session.peers.node} ({self.crew.host}) died"))
        self.relay = session.console.relay = Relay(lambda: session.signals.ending)
        session.signals.on_resize = self.relay.follow_window
        self.tree = Tree(
            _words(session, plan),
            job_environment({**os.environ, **hash_seed(session.command, folder)}, folder, plan),
            stdout=self.relay.stdout.inlet,
            stderr=self.relay.stderr.inlet,
            ignored=[*session.signals.ignored, *_ignored(session.command)],
            last_will=(will, will.with_name(ABORT)),
        )
        self.relay.hand_over()
        self.delivery = Delivery(self.tree, self.crew, self.orders, session.signals.witness)
        session.signals.on_job_control = lambda number: self.tree.send(number, is_in_our_group)

    def refresh(self) -> None:
        self._hear(self.tree.reaped())
        waiting = self._session.signals.for_the_job
        while waiting and self.tree.command:
            self.delivery.pass_on(waiting.pop(0))

    def all_workers(self) -> list[Worker]:
        """With those that other nodes' supervisors follow."""
        if self._all_nodes is not self.crew:
            self._all_nodes.refresh({})
        own = self.crew.roster.by_writer
        return [*own.values(), *(w for name, w in self._all_nodes.roster.by_writer.items() if name not in own)]

    def _hear(self, statuses: dict[int, int]) -> None:
        self._mend_folder()
        is_ordered = SAVE in self.orders.read()  # first, so that all whom it is for are among the news
        news = self.crew.refresh(statuses)
        for entry, worker in news:
            with self._narrator.guard("reporting"):
                self._narrator.hear(entry.record, worker, self._attempt)
        is_begun = any(isinstance(entry.record, Training) for entry, _ in news)
        self._backup.keep(*[self._session.folder.identity] * is_begun)
        if is_ordered:
            self._retire_save()

    def _retire_save(self) -> None:
        """A script may go on to another training, for which the order after a failure was not meant."""
        if self._saving is None:
            self._saving = [worker for worker in self.crew.living if worker.training]
        has_gone_on = self._all_nodes is self.crew or self.crew.living  # or else other nodes may still need it
        if has_gone_on and not any(worker.alive for worker in self._saving):
            self.orders.withdraw(SAVE)
            self._saving = None

    def _mend_folder(self) -> None:
        if self._backup.restore():
            with contextlib.suppress(OSError):
                self._session.folder.heartbeat(self._attempt, "any").parent.mkdir(exist_ok=True)
            for worker in self.crew.living:
                worker.may_have_lost_records = True
            self._narrator.warn("the run folder was deleted while the job ran; keep it elsewhere with --run-dir")

    def pause(self, seconds: float) -> None:
        """Ends early on a signal or on the end of a process."""
        self._session.signals.pause(seconds, *([] if self.tree.empty else [self.tree.line.fileno()]))

    def wait(self, done: Callable[[], bool], seconds: float, what: str | None = None) -> bool:
        """A further Ctrl-C ends any wait, and a signal to stop cuts it to the grace period."""
        signals, deadline = self._session.signals, time.monotonic() + seconds
        interrupts = signals.interrupts
        show = self._session.console.progress(what, seconds) if what else lambda: None
        while True:
            self.refresh()
            if done():
                return True
            if signals.interrupts > interrupts or time.monotonic() > deadline:
                return False
            if signals.stop:
                deadline = min(deadline, signals.stopped_at + self._session.policy.stop_grace)
            show()
            self.pause(_HURRIED_SECONDS)

    def has_working_orphans(self) -> bool:
        """The command has ended, but workers that it started train on."""
        return self.has_any([worker for worker in self.crew.living if worker.training or worker.hello.world > 1])

    def has_any(self, workers: list[Worker]) -> bool:
        """Whether the process of one of them is still there, whatever it has recorded."""
        pids = {worker.hello.pid for worker in workers}
        return bool(pids) and not self.tree.empty and any(p.pid in pids for p in self.tree.processes())

    def is_idle(self) -> bool:
        """Watches for some seconds: no output, and next to no processor time. What runs on other nodes is unknown."""
        if self._session.peers.nodes > 1 or self._session.command.fans_out:
            return False
        written, used = self.relay.written, self.tree.processor_seconds()
        self.wait(lambda: False, _IDLE_SECONDS)
        allowed = _IDLE_SHARE * _IDLE_SECONDS * max(1, len(self.crew.living))
        return written == self.relay.written and abs(self.tree.processor_seconds() - used) < allowed

    @property
    def fans_out(self) -> bool:
        """Its launcher starts workers on other hosts."""
        return self._session.command.fans_out or any(w.hello.host != self.crew.host for w in self.crew.living)

    def end(self) -> bool:
        """Whether every process is gone, and with it the GPU memory that it held."""
        if self._session.peers.nodes == 1 and not self._has_left and self.fans_out:
            self.orders.post(ABORT, Order())
            # srun and mpirun end their remote tasks on SIGTERM. DeepSpeed would end the user's other jobs too.
            self.tree.send(signal.SIGTERM, lambda process: process.name() in ("srun", "mpirun", "mpiexec"))
            self.wait(lambda: self.tree.status is not None, _REMOTE_SECONDS)
        self.tree.kill()
        show = self._session.console.progress("waiting for the job's processes to die", _DEATH_SECONDS)
        deadline = time.monotonic() + _DEATH_SECONDS
        while not self.tree.empty and time.monotonic() < deadline:
            show()
            time.sleep(0.005)
        self.relay.drain()
        self._hear({})
        if self.tree.empty and not self._has_left:
            remove_build_locks(self.crew.roster)
        return self.tree.empty

    def leave(self) -> None:
        """Before `end`: what the command has left in the background runs on, as it would without us."""
        self._narrator.warn(f"the command has ended, and has left this running, unwatched: {self.names()}")
        with contextlib.suppress(OSError):
            self._session.folder.over(self._attempt).touch()
        self.tree.leave()
        self.relay.leave()
        self._has_left = True

    def names(self) -> str:
        """Of its processes."""
        names = set()
        for process in [] if self.tree.empty else self.tree.processes():
            with contextlib.suppress(psutil.Error):
                names.add(process.name())
        return ", ".join(sorted(names))


def _ignored(command: Command) -> list[int]:
    """Slurm sends its warning to every process of a step, and it would kill a launcher."""
    if "SLURM_JOB_ID" not in os.environ:
        return []
    # A shell cannot trap a signal that was ignored when it started.
    return [] if command.is_shell and Script(shell_texts(command)).traps(signal.SIGUSR1) else [signal.SIGUSR1]


def _words(session: Session, plan: Plan) -> list[str]:
    if "" not in plan.stages:
        return session.words
    start = len(session.words) - len(session.command.arguments)
    return [*session.words[:start], *rewrite(session.words[start:], plan.policy.flags, plan.stages[""].settings)]
