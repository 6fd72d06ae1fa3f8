"""This process as a worker of the run: its plan, its journal, and what it is doing now."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from safelaunch.agent import compat
from safelaunch.agent.runtime import identity
from safelaunch.agent.runtime.status import Status
from safelaunch.core import codec, interruptions
from safelaunch.core.allocator import asks_for_expandable
from safelaunch.core.claims import Claims
from safelaunch.core.control import Order, Orders
from safelaunch.core.folder import PLAN_VARIABLE, RunFolder
from safelaunch.core.journal import Journal, writer_name
from safelaunch.core.memory import Footprint
from safelaunch.core.records import Failure, Hello, Notice, Phase, Plan, Unverified
from safelaunch.core.rungs import Capability


class ActiveLoop(Protocol):
    """This is as much of the loop that is training as the parts below it may know."""

    status: Status

    def hear(self, orders: dict[str, Order]) -> int:
        """On the heartbeat's thread. Returns the step to report."""

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None: ...

    def recover(self) -> None: ...

    def is_in_eval_mode(self) -> bool: ...

    def footprint(self, card: str | None = None) -> Footprint: ...

    def rescue(self, failure: Failure | None) -> None: ...

    def in_hand(self, failure: Failure) -> Failure: ...


class Unsupported(Exception):
    """A library lacks a name without which its loop cannot be followed. The user has been told."""


class _Guard:
    """A guard is for work that only watches: its faults are logged and the training goes on."""

    def __init__(self, worker: Worker, what: str) -> None:
        self._worker, self._what = worker, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        if not isinstance(error, Unsupported):
            interruptions.pass_on(error)
            place = traceback.extract_tb(trace)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            self._worker.tell(f"a fault in our {self._what} hook ({error!r}, {where})", "fault")
        return True


class Worker:
    """The worker is this process as a member of the run."""

    def __init__(self) -> None:
        path = Path(os.environ[PLAN_VARIABLE])
        self.plan = codec.load(Plan, path)
        self.policy = self.plan.policy
        self.folder = RunFolder.of_plan(path)
        self.host = os.uname().nodename
        self.script = identity.script()
        self.arguments = identity.arguments()
        self.stage = identity.shared_stage(self.script, self.arguments)
        unshared = identity.stage(self.script, self.arguments)  # under which release 0.1 kept a run's checkpoints
        if unshared != self.stage and any(self.folder.root.glob(f"attempts/*/claims/{unshared}.*")):
            self.stage = unshared
        self._claims = Claims(self.folder, self.plan, self.stage, identity.stage(self.script, ()))
        self.remedies = self._claims.remedies()
        self.in_force: dict[str, Any] = {}  # the settings that took effect
        self.began_expandable = asks_for_expandable(os.environ)  # a later setting may have come too late for torch
        self.able: set[str] = set()  # the settings that the libraries in use offer before a loop has begun
        self.known: dict[str, Any] = {}  # fields of a Footprint that an adapter can tell before a loop has begun
        self.last: tuple[Footprint, tuple[str, ...]] | None = None  # what the last loop held, and could do
        self.may_find_loops = True  # not where the loop of a framework that we cannot follow might be taken for one
        self.on_hello: list[Callable[[], None]] = []
        self.guard = functools.cache(functools.partial(_Guard, self))
        self.forget_process()

    def forget_process(self) -> None:
        """A forked child is no worker until it trains."""
        self.pid = os.getpid()
        writer = writer_name(self.host, self.pid, self.attempt)
        self.journal = Journal(self.folder.journal, writer, attempt=self.attempt)
        self.orders = Orders(self.folder.orders(self.attempt))
        self.greeted = False
        self.start: int | None = None  # how often this rank's command had been started before, in this attempt
        self.loop, self.has_trained = None, False
        self.phase: Phase | None = "load"
        self.moves = 0
        self.last_step: int | None = None  # of a hand-written loop, which has no end that would record it
        self.before_success: Callable[[], None] | None = None  # may ask for a restart instead
        self.is_spilling = False  # spill is armed
        self.backwards = 0  # that have run to their end
        self.exhaustions = 0  # the failed allocations that we have seen
        self.is_unanswered = False  # the last of them has gone on to the job's own code
        self.adopted = False  # a framework's adapter has the loop in hand
        self._told: set[str] = set()

    @property
    def loop(self) -> ActiveLoop | None:
        """Held weakly, so that a script can still free a model that it is done with."""
        return self._loop() if self._loop else None

    @loop.setter
    def loop(self, loop: ActiveLoop | None) -> None:
        self._loop = weakref.ref(loop) if loop else None

    @property
    def attempt(self) -> int:
        return self.plan.attempt

    @property
    def began(self) -> float:
        """This attempt did."""
        return self.folder.began(self.attempt)

    @property
    def settings(self) -> dict[str, Any]:
        return self.remedies.settings

    def claim(self, what: str) -> int:
        return self._claims.claim(what, identity.place()[0])

    def hello(self) -> None:
        if self.greeted:
            return
        self.greeted = True
        self.write_hello()
        with self.guard("start"):
            self.start = self.claim("start")
        for hook in self.on_hello:
            with self.guard("start"):
                hook()

    def write_hello(self) -> None:
        from safelaunch.core.secrets import mask_command

        rank, world = identity.place()
        self.write(Hello(self.pid, self.host, self.stage, self.script, rank, world, mask_command(self.arguments)))

    def write(self, record: Any) -> None:
        self.journal.write(record)

    def tell(self, text: str, topic: str = "note") -> None:
        if text not in self._told:
            from safelaunch.core.secrets import mask

            self._told.add(text)
            self.write(Notice(mask(text), topic))

    def doubt(self, rung: str, detail: str) -> None:
        """Once for each reason."""
        if detail not in self._told:
            self._told.add(detail)
            self.write(Unverified(rung, detail, self.loop.status.step if self.loop else None))

    def point_out(self, mistakes: Iterable[str]) -> None:
        for text in mistakes:
            self.tell(text, "mistake")

    def enter(self, phase: Phase | None) -> None:
        self.phase = phase
        self.moves += 1

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """An exception leaves the phase as it is, for the diagnosis."""
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        before, self.adopted = self.adopted, True
        try:
            yield
        finally:
            self.adopted = before

    def offered(self, can: Iterable[str]) -> tuple[str, ...]:
        """What is left to answer a failure with."""
        return tuple(sorted(name for name in can if name != "spill" or not self.is_spilling))

    def bar(self, name: str) -> None:
        self.remedies = replace(self.remedies, barred=(*self.remedies.barred, name))

    def lacks(self, scope: str) -> dict[Capability, str]:
        """What is lost, and why, with the names of this scope in `compat` that are missing."""
        for line in compat.lines(scope):
            self.tell(line)
        return compat.lost(scope)

    def require(self, *scopes: str) -> dict[Capability, str]:
        lost = {name: reason for scope in scopes for name, reason in self.lacks(scope).items()}
        if "following" in lost:
            raise Unsupported(lost["following"])
        return lost

    def vital(self, what: str, *, resuming: bool = False) -> contextlib.AbstractContextManager[None]:
        """A remedy or a resume that is planned and cannot be applied fails the attempt; without one, we only watch."""
        if resuming:
            return contextlib.nullcontext()
        return contextlib.suppress(Unsupported) if self.settings else self.guard(what)

    @contextlib.contextmanager
    def watching(self, what: str, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
        """A context of ours around the job's code. Its beginning and its end are guarded, and the code is not."""
        stack = contextlib.ExitStack()
        with self.guard(what):
            stack.enter_context(make())
        try:
            yield
        except BaseException as error:
            with self.guard(what):
                stack.__exit__(type(error), error, error.__traceback__)
            raise
        with self.guard(what):
            stack.close()
