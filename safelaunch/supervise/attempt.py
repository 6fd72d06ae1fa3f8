"""Watches one launch until there is a reason to end it, and gives that reason."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace

from safelaunch.core.control import ABORT, STACKS, STOP, Order
from safelaunch.core.records import AttemptEnded, Diagnosis, Kind, Plan, RunEnded
from safelaunch.diagnosis import faults
from safelaunch.supervise import ends, lines
from safelaunch.supervise.crew import Crew
from safelaunch.supervise.hangs import HangWatch
from safelaunch.supervise.job import Job
from safelaunch.supervise.narrator import Narrator
from safelaunch.supervise.nodes import Lost
from safelaunch.supervise.sampler import Sampler
from safelaunch.supervise.saves import Saves, have_answered
from safelaunch.supervise.session import Session

_TICK_SECONDS = 0.5
_ECHO_SECONDS = 1.2  # DeepSpeed's launcher looks at its workers once a second
_STACK_SECONDS = 1.0  # workers read their orders four times a second
_COURTESY_SECONDS = 3.0  # for a process to print its last words or flush its logs
_AGENT_SECONDS = 120.0  # for a Python program to import torch, also from a slow file system
_BUSY_SHARE = 0.05  # of a core: imports take far more, and a monitor or a waiting server less
_BYSTANDER = Diagnosis("none", evidence=("stopped for another node's sake",))


class Attempt:
    """An attempt is one launch on this node, watched until there is a reason to end it."""

    def __init__(self, session: Session, plan: Plan, narrator: Narrator) -> None:
        self.verdict: RunEnded | None = None  # the run ends here, whatever the planner would say
        self._session = session
        self._policy = session.policy
        self._narrator = narrator
        narrator.begin_attempt()
        self._job = Job(session, plan, narrator)
        self._crew = self._job.crew
        self._all_nodes = Crew(session.folder, plan.attempt)
        self._began = time.monotonic()
        self._sampler = Sampler(session, self._job.tree)
        self._hangs = HangWatch(session.policy, self._began)
        self._saves = Saves(self._job, session.policy, self._hangs.is_frozen)
        self._explained: dict[tuple[int, int | None], Diagnosis] = {}
        self._stop_deadline = self._succeeded_at = float("inf")
        self._acts = bool(self._policy.ladder or self._policy.remedies)

    def run(self) -> AttemptEnded:
        try:
            while (diagnosis := self._look()) is None:
                with self._narrator.guard("sampling"):
                    self._sample()
                self._job.pause(_TICK_SECONDS)
            status = self._status(diagnosis)
        finally:
            if not self._job.end():
                self.verdict = ends.stopped("some of the job's processes cannot be killed")
        if diagnosis.kind not in ("error", "preempted") and diagnosis is not _BYSTANDER:
            self._check_agent(finished=diagnosis.kind == "none")
        if diagnosis.kind == "hardware" and not diagnosis.host:
            diagnosis = replace(diagnosis, host=self._crew.host)
        return AttemptEnded(status, diagnosis, max((w.step or 0 for w in self._crew.roster.workers), default=None))

    def _look(self) -> Diagnosis | None:
        self._job.refresh()
        orders = self._job.orders.read()
        return (
            self._interrupted()
            or self._stopped(orders.get(STOP))
            or self._deserted(orders.get(ABORT))
            or self._failed()
            or self._ended()
            or self._parked(orders.get(STOP))
            or self._hung()
            or self._check_agent(finished=False)
        )

    def _interrupted(self) -> Diagnosis | None:
        signals, tree, relay = self._session.signals, self._job.tree, self._job.relay
        may_be_debugging = signals.interrupts and relay.has_shown_debugger and _has_terminal()
        if may_be_debugging and self._job.wait(relay.debugger_took_interrupt, _COURTESY_SECONDS):
            signals.interrupts = 0
        if not signals.interrupts:
            return None
        if not _has_terminal():  # which would have signalled the job as well
            tree.send(signal.SIGINT, lambda process: os.getpgid(process.pid) == os.getpgrp())
        self._job.wait(lambda: tree.status is not None, self._policy.stop_grace, "stopping; Ctrl-C again kills the job")
        self.verdict = ends.INTERRUPTED
        return self._placed(Diagnosis("preempted", evidence=("interrupted by Ctrl-C",)))

    def _stopped(self, order: Order | None) -> Diagnosis | None:
        signals, job, grace = self._session.signals, self._job, self._policy.stop_grace
        if self._session.time_limit.is_near(grace + self._saves.seconds_needed()):
            signals.stop = signals.stop or "the time limit"
            grace = max(grace, self._session.time_limit.left - _COURTESY_SECONDS)
        if not signals.stop and not (order and order.reason == "preempted"):
            return None
        why = signals.stop or "a signal to another node"
        job.orders.post(STOP, Order("preempted"))
        deadline = time.monotonic() + grace
        training = [worker for worker in self._crew.living if worker.training]
        self._session.console.say(f"stopping on {why}" + (", after a save at the next step" if training else ""))
        if training:
            self._saves.await_stop(training, deadline)
            if all(worker.trained for worker in training):
                job.wait(lambda: job.tree.status is not None, min(_COURTESY_SECONDS, deadline - time.monotonic()))
                if job.tree.status == 0 and (diagnosis := self._ended()) and diagnosis.kind == "none":
                    return diagnosis
        elif not self._session.command.fans_out:  # the script may have a handler of its own
            job.tree.send(signal.SIGTERM)
            job.wait(lambda: job.tree.empty, grace, "waiting for the job to end")
        self.verdict = ends.stopped(f"stopped by {why}")
        return self._placed(Diagnosis("preempted", evidence=(f"stopped by {why}",)))

    def _deserted(self, abort: Order | None) -> Diagnosis | None:
        """Another node has failed. If it has gone, the attempt gets no recorded end: it may have run out of memory."""
        try:
            if abort:
                raise Lost(abort.reason)
            if not (failure := self._session.peers.failure()):
                return None
        except Lost:
            self._saves.rescue("failure")
            raise
        if failure.kind != "error":
            self._saves.rescue("failure")
        if found := self._fault():
            if found[1].kind == "error":
                self._job.wait(lambda: self._job.tree.status is not None, _COURTESY_SECONDS)
            return found[1]
        return self._ended() or _BYSTANDER

    def _failed(self) -> Diagnosis | None:
        """A worker has died of something that a relaunch may mend. After a bug the launcher ends by itself."""
        found = self._fault()
        if not (found and self._acts and found[1].kind != "error"):
            return None
        self._job.wait(lambda: not (now := self._fault()) or not now[0].may_be_an_echo, _ECHO_SECONDS)
        found = self._fault()
        if not found or found[1].kind == "error":
            return None
        self._saves.rescue("failure")
        return (self._fault() or found)[1]

    def _ended(self) -> Diagnosis | None:
        job, status = self._job, self._job.tree.status
        if status is None or (status == 0 and job.has_working_orphans()):
            return None
        if status:
            self._saves.rescue("failure")
        elif not self._end_leftovers():
            return None
        job.refresh()
        self._crew.bury_remote()
        job.relay.drain(patient=job.tree.empty)
        piped, oom_killed = self._session.command.is_piped, self._sampler.oom_killed
        diagnosis = faults.diagnose(self._crew.roster, status, job.relay.text(), oom_killed=oom_killed, piped=piped)
        if diagnosis.kind == "preempted" or status in (-signal.SIGTERM, -signal.SIGINT):
            job.wait(lambda: self._session.signals.ending, _TICK_SECONDS)  # a signal for all may reach us last
            return self._interrupted() or self._stopped(None) or diagnosis
        return diagnosis

    def _end_leftovers(self) -> bool:
        """Of a command that has succeeded. False while one may be a training that it started in the background."""
        job, used = self._job, self._job.tree.processor_seconds()
        self._succeeded_at = min(self._succeeded_at, time.monotonic())
        if job.wait(lambda: job.tree.empty, _COURTESY_SECONDS):
            return True
        if job.has_working_orphans():
            return False
        names = ", ".join(sorted(set(job.leftovers())))
        busy = abs(job.tree.processor_seconds() - used) > _BUSY_SHARE * _COURTESY_SECONDS
        if busy and time.monotonic() - self._succeeded_at < self._patience(long=bool(self._crew.living)):
            self._narrator.once(f"the command has ended; waiting for what it left at work: {names}", key="leftovers")
            return False
        self._session.console.say(f"the command has ended, so what it left running is ended too: {names}")
        job.tree.send(signal.SIGTERM)
        job.wait(lambda: job.tree.empty, _COURTESY_SECONDS)
        return True

    def _patience(self, *, long: bool) -> float:
        """For a training loop to begin."""
        return self._policy.startup_timeout if long else min(self._policy.startup_timeout, _AGENT_SECONDS)

    def _parked(self, order: Order | None) -> Diagnosis | None:
        """The workers were asked, or have agreed, to stop for a fresh start."""
        if order is None:
            return None
        self._stop_deadline = min(self._stop_deadline, time.monotonic() + self._policy.rescue_deadline)
        workers = self._crew.in_loop
        if not workers or not (have_answered(workers) or time.monotonic() > self._stop_deadline):
            return None
        on_gpu = bool(workers[0].training and workers[0].training.device != "cpu") and not self._sampler.acted
        kind: Kind = "transient" if order.reason == "restart" else "device_oom" if on_gpu else "host_oom"
        return replace(self._placed(Diagnosis(kind, cause=order.reason)), phase=None, rank=None)

    def _hung(self) -> Diagnosis | None:
        if not (self._policy.hang_timeout or "restart" in self._policy.remedies):
            return None
        crew = self._crew
        if self._hangs.suspicious and self._session.peers.nodes > 1:
            crew = self._all_nodes
            crew.refresh({})
        relay, now = self._job.relay, time.monotonic()
        hang = self._hangs.look(crew.living, now, excused=relay.waits_for_user)
        if hang is None:
            return None
        # A hand-written loop has no end that we could see, so what follows it looks like a long wait between steps.
        in_own_code = not self._policy.hang_timeout and any(
            w.heartbeat and w.heartbeat.phase is None for w in crew.living
        )
        elsewhere = in_own_code or not crew.in_loop
        if elsewhere and not any(map(self._hangs.is_frozen, crew.living)) and not self._job.is_idle():
            self._hangs.excuse(time.monotonic())  # preparing data, or a program that is no training loop
            return None
        if found := self._fault():  # its peers wait for a rank that died of a bug
            return found[1]
        self._job.orders.post(STACKS, Order("hang"))
        self._job.wait(lambda: False, _STACK_SECONDS)
        self._saves.rescue("hang")
        return hang

    def _check_agent(self, *, finished: bool) -> Diagnosis | None:
        workers = self._crew.roster.workers
        if any(worker.training for worker in workers) or self.verdict:
            return None
        command, tree = self._session.command, self._job.tree
        # Loading a model, a shell script's first lines and a wait for nodes may all take long.
        patience = self._patience(long=bool(workers) or command.is_shell or command.fans_out)
        overdue = time.monotonic() - self._began > patience
        if self._policy.require_agent and (overdue or finished):
            why = lines.absence(entered=bool(workers))
            self.verdict = RunEnded("error", ends.NO_AGENT, f"{why}, and the recipe requires it (require_agent)")
            return Diagnosis("error", evidence=(why,))
        is_over = tree.status is not None and tree.empty  # until its status is read, its records may not be either
        is_known = overdue or finished or (is_over and not workers)  # one that failed may have a loop
        if is_known and self._session.peers.leads and not self._narrator.protections_told:
            self._narrator.once(lines.unprotected(entered=bool(workers)), key="unprotected")
        return None

    def _sample(self) -> None:
        forecast = self._sampler.look(self._crew.in_loop)
        if forecast:
            self._session.journal.write(forecast)
            self._session.console.say(lines.forecast(forecast))
        if self._sampler.acted:
            self._job.orders.post(STOP, Order("growth"))

    def _fault(self) -> tuple[faults.Fault, Diagnosis] | None:
        roster = self._crew.roster
        if all(worker.alive or worker.status == 0 for worker in roster.workers):
            return None
        fault = faults.first_fault(roster.stages()[-1], oom_killed=self._sampler.oom_killed)
        if not fault or not faults.is_decisive(fault, roster):
            return None
        key = id(fault.worker), fault.worker.status
        if key not in self._explained or fault.explained:
            self._explained[key] = faults.explain(fault, self._job.relay.text())
        return fault, self._explained[key]

    def _placed(self, diagnosis: Diagnosis) -> Diagnosis:
        return faults.placed(diagnosis, self._crew.roster.furthest)

    def _status(self, diagnosis: Diagnosis) -> int | None:
        """The command's own, or that of the worker whose failure it swallowed or has not seen yet."""
        status = self._job.tree.status
        if status or diagnosis.kind == "none":
            return status
        found = self._fault()
        return (found and found[0].worker.status) or status


def _has_terminal() -> bool:
    """Whether we are in the foreground of one."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
