"""Watches one launch until there is a reason to end it, and gives that reason."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from safelaunch.core.control import ABORT, GO_ON, STACKS, STOP, Order
from safelaunch.core.records import AttemptEnded, Diagnosis, Kind, Plan, RunEnded
from safelaunch.core.secrets import mask_random
from safelaunch.core.workers import Worker
from safelaunch.diagnosis import faults
from safelaunch.supervise import ends, lines
from safelaunch.supervise.blame import Blame
from safelaunch.supervise.delivery import is_in_our_group
from safelaunch.supervise.entry import EntryWatch, obstacle
from safelaunch.supervise.hangs import HangWatch
from safelaunch.supervise.job import COURTESY_SECONDS, Job
from safelaunch.supervise.leftovers import Leftovers
from safelaunch.supervise.narrator import Narrator
from safelaunch.supervise.nodes import Lost
from safelaunch.supervise.sampler import Sampler
from safelaunch.supervise.saves import Saves, have_answered
from safelaunch.supervise.script import Regard
from safelaunch.supervise.session import Session
from safelaunch.supervise.stopping import Stopping

_TICK_SECONDS = 0.5
_ECHO_SECONDS = 1.2  # DeepSpeed's launcher looks at its workers once a second
_STACK_SECONDS = 1.0  # workers read their orders four times a second
_AGENT_SECONDS = 120.0  # for a Python program to import torch, also from a slow file system
_TEARDOWN_SECONDS = 45.0  # for a failed training's processes to end; torchrun gives them 30 s
_BYSTANDER = Diagnosis("none", evidence=("stopped for another node's sake",))


class Attempt:
    """An attempt is one launch on this node, watched until there is a reason to end it."""

    def __init__(
        self, session: Session, plan: Plan, narrator: Narrator, would_relaunch: Callable[[Diagnosis], bool]
    ) -> None:
        self.verdict: RunEnded | None = None  # the run ends here, whatever the planner would say
        self._session = session
        self._policy = session.policy
        self._narrator = narrator
        self._would_relaunch = would_relaunch
        narrator.begin_attempt()
        self._job = Job(session, plan, narrator)
        self._crew = self._job.crew
        self._began = time.monotonic()
        self._sampler = Sampler(session, self._job.tree)
        self._hangs = HangWatch(session.policy, self._began)
        self._entry = EntryWatch(self._job.tree, self._crew)
        self._saves = Saves(self._job, session.policy, self._hangs.is_frozen)
        self._stopping = Stopping(session, self._job, self._saves)
        self._leftovers = Leftovers(self._job, narrator)
        self._blame = Blame(session.command)
        self._explained: dict[tuple[int, int | None, int | None], Diagnosis] = {}
        self._left_to_the_job: dict[int, float] = {}  # the workers of a failed stage, with the time they have to end
        self._stop_deadline = float("inf")
        self._acts = bool(self._policy.ladder or self._policy.remedies)

    def run(self) -> AttemptEnded:
        try:
            while (diagnosis := self._look()) is None:
                with self._narrator.guard("sampling"):
                    self._sample()
                self._job.pause(_TICK_SECONDS)
            status = self._status(diagnosis)
            if self._may_leave(diagnosis):
                self._job.leave()
        finally:
            if not self._job.end():
                self.verdict = ends.stopped("some of the job's processes cannot be killed")
        if diagnosis.kind not in ("error", "preempted") and diagnosis is not _BYSTANDER:
            self._check_agent(finished=diagnosis.kind == "none")
        recorded = [w.failure.record.diagnosis.evidence for w in self._crew.roster.workers if w.failure]
        if diagnosis.kind in ("error", "transient") and diagnosis.evidence not in recorded:
            diagnosis = replace(diagnosis, evidence=tuple(map(mask_random, diagnosis.evidence)))
        if diagnosis.kind == "hardware" and not diagnosis.host:
            diagnosis = replace(diagnosis, host=self._crew.host)
        return AttemptEnded(status, diagnosis, max((w.step or 0 for w in self._crew.roster.workers), default=None))

    def _may_leave(self, diagnosis: Diagnosis) -> bool:
        job = self._job
        if self.verdict or diagnosis is _BYSTANDER or not self._leftovers.are_background_work():
            return False
        if diagnosis.kind == "none":
            return True
        return not self._would_relaunch(diagnosis) and not job.wait(lambda: job.tree.empty, COURTESY_SECONDS)

    def _look(self) -> Diagnosis | None:
        self._job.refresh()
        orders = self._job.orders.read()
        return (
            self._interrupted()
            or self._stopped()
            or self._deserted(orders.get(ABORT))
            or self._failed()
            or self._ended()
            or self._parked(None if GO_ON in orders else orders.get(STOP))
            or self._hung()
            or self._check_agent(finished=False)
        )

    def _interrupted(self) -> Diagnosis | None:
        signals, tree, relay = self._session.signals, self._job.tree, self._job.relay
        if not signals.interrupts:
            return None
        self._job.delivery.send(signals.interrupted_by, is_in_our_group)
        may_be_debugging = relay.has_shown_debugger and _has_terminal()
        if may_be_debugging and self._job.wait(relay.debugger_took_interrupt, COURTESY_SECONDS):
            signals.interrupts = 0
            return None
        self._job.wait(lambda: tree.status is not None, self._policy.stop_grace, "stopping; Ctrl-C again kills the job")
        self.verdict = ends.INTERRUPTED
        return self._placed(Diagnosis("preempted", evidence=("interrupted by Ctrl-C",)))

    def _stopped(self) -> Diagnosis | None:
        if not (verdict := self._stopping.look()):
            return None
        self.verdict = verdict
        return self._placed(Diagnosis("preempted", evidence=(verdict.summary,)))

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
                self._job.wait(lambda: self._job.tree.status is not None, COURTESY_SECONDS)
            return found[1]
        return self._ended() or _BYSTANDER

    def _failed(self) -> Diagnosis | None:
        """A worker has died of something that a relaunch may mend. After a bug the launcher ends by itself."""
        found = self._fault()
        if not (found and self._acts and found[1].kind != "error"):
            return None
        if deadline := self._left_to_the_job.get(id(found[0].worker)):
            is_stuck = time.monotonic() > deadline and self._job.has_any(self._stage_of(found[0].worker))
            return found[1] if is_stuck else None
        self._job.wait(lambda: not (now := self._fault()) or not now[0].may_be_an_echo, _ECHO_SECONDS)
        found = self._fault()
        if not found or found[1].kind == "error":
            return None
        worker, may_mend = found[0].worker, self._would_relaunch(found[1])
        if may_mend and (self._blame.regard(worker) or Regard.IGNORED) < Regard.WATCHED:
            self._saves.rescue("failure")
            return (self._fault() or found)[1]
        deadline = _TEARDOWN_SECONDS if may_mend else float("inf")
        stage = self._stage_of(worker)
        self._saves.rescue("failure", worker.hello.stage)
        self._left_to_the_job.update(dict.fromkeys(map(id, stage), time.monotonic() + deadline))
        return None

    def _stage_of(self, worker: Worker) -> list[Worker]:
        return next((group for group in self._crew.roster.stages() if any(w is worker for w in group)), [worker])

    def _ended(self) -> Diagnosis | None:
        job, status = self._job, self._job.tree.status
        if status is None or (status == 0 and job.has_working_orphans()):
            return None
        if status:
            self._saves.rescue("failure")
        elif self._leftovers.may_train(self._patience(long=bool(self._crew.living))):
            return None
        job.refresh()
        self._crew.bury_remote()
        job.relay.drain(patient=job.tree.empty)
        diagnosis, passed = self._blame.review(self._crew.roster, status, job.relay.text(), self._sampler.oom_killed)
        for name, failure in passed:
            self._narrator.warn(f"{name} failed, and the job went on from that: {lines.failure(failure)}")
        if diagnosis.kind == "preempted" or status in (-signal.SIGTERM, -signal.SIGINT):
            job.wait(lambda: self._session.signals.ending, _TICK_SECONDS)  # a signal for all may reach us last
            return self._interrupted() or self._stopped() or diagnosis
        return diagnosis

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
        if order.step is None and (spent := self._session.inputs.spent):
            self._narrator.warn(f"a relaunch would help with memory, but {spent}")
            self._job.orders.post(GO_ON, Order())
            return None
        on_gpu = bool(workers[0].training and workers[0].training.device != "cpu") and not self._sampler.acted
        kind: Kind = "transient" if order.reason == "restart" else "device_oom" if on_gpu else "host_oom"
        return replace(self._placed(Diagnosis(kind, cause=order.reason)), phase=None, rank=None)

    def _hung(self) -> Diagnosis | None:
        if not (self._policy.hang_timeout or "restart" in self._policy.remedies):
            return None
        workers = self._job.all_workers() if self._hangs.suspicious else self._crew.roster.workers
        living = [worker for worker in workers if worker.alive]
        hang = self._hangs.look(living, time.monotonic(), excused=self._job.relay.waits_for_user)
        if hang is None:
            return None
        in_loop = [worker for worker in living if worker.in_loop and not worker.has_finished]
        in_own_code = not self._policy.hang_timeout and any(w.heartbeat and w.heartbeat.phase is None for w in in_loop)
        is_a_guess = (in_own_code or not in_loop) and not any(map(self._hangs.is_frozen, living))
        if is_a_guess and not self._job.is_idle():  # preparing data, or a program that is no training loop
            self._hangs.excuse(time.monotonic())
            return None
        found = self._fault()
        if found and any(worker.alive for worker in self._stage_of(found[0].worker)):  # its peers wait for it
            return found[1]
        if not in_loop and any(worker.training for worker in workers):
            self._hangs.excuse(time.monotonic())  # what follows a training may take as long as it likes
            return None
        why = self._session.inputs.spent or (is_a_guess and in_loop and not self._saves.able() and "it cannot be saved")
        if why:
            self._narrator.warn(f"the job may hang ({hang.evidence[0]}), and is left to run, since {why}", "hang")
            self._hangs.excuse(time.monotonic())
            return None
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
            self.verdict = RunEnded("error", ends.NO_AGENT, f"{why}, and the recipe has `require_agent: true`")
            return Diagnosis("error", evidence=(why,))
        is_over = tree.status is not None and tree.empty  # until its status is read, its records may not be either
        is_known = overdue or finished or (is_over and not workers)  # one that failed may have a loop
        if is_known and self._session.peers.leads and not self._narrator.has_introduced:
            reason = None if workers else obstacle(command)
            why = lines.absence(entered=bool(workers)) + f" ({reason})" * bool(reason)
            self._narrator.warn_unfollowed(why, key="unprotected", topic="warning" if reason else "note")
        return None

    def _sample(self) -> None:
        if line := self._entry.look():
            self._narrator.warn_unfollowed(line)
            self._narrator.has_introduced = True
        forecast = self._sampler.look(self._crew.in_loop)
        if forecast:
            self._session.journal.write(forecast)
            self._session.console.say(lines.forecast(forecast))
        if self._sampler.acted and not self._session.inputs.spent:
            self._job.orders.post(STOP, Order("growth"))

    def _fault(self) -> tuple[faults.Fault, Diagnosis] | None:
        roster = self._crew.roster
        if all(worker.alive or worker.status == 0 for worker in roster.workers):
            return None
        fault = faults.first_fault(roster.stages()[-1], oom_killed=self._sampler.oom_killed)
        if not fault or not faults.is_decisive(fault, roster):
            return None
        key = id(fault.worker), fault.worker.status, fault.diagnosis.step  # which another rank's save may tell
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
