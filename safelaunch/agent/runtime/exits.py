"""Records how the process ends, whatever the script does to `sys.excepthook`."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime import failures, threads
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.control import SAVE, STOP
from safelaunch.core.records import Exited

_ORDER_SECONDS = 2.0  # a scheduler signals every process at once, and the supervisor's STOP follows


def watch(worker: Worker) -> None:
    ending = _Ending(worker)
    atexit.register(ending.on_exit)
    if "exit_status" not in worker.lacks("python"):
        # Threading's exit hooks run before the threads are joined, which a stuck thread would hold up for ever.
        threading._register_atexit(ending.on_uncaught)  # type: ignore[attr-defined]
        wrap(sys, "exit", ending.sys_exit)
        wrap(os, "_exit", ending.os_exit)
    if not faulthandler.is_enabled():
        path = worker.folder.crash(worker.attempt, worker.journal.writer)
        path.parent.mkdir(parents=True, exist_ok=True)
        faulthandler.enable(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, ending.on_term)


def stop_follows(worker: Worker) -> bool:
    """After a SIGTERM: whether to go on. A launcher sends one to the surviving ranks, which may have a step to save."""
    deadline = time.monotonic() + _ORDER_SECONDS
    while (loop := worker.loop) and time.monotonic() < deadline:
        orders = worker.orders.read()
        if STOP in orders:
            return True
        if SAVE in orders and not loop.status.parked:
            threads.start("safelaunch sigterm", _signal_when_saved, worker)
            return True
        time.sleep(0.05)
    return False


def _signal_when_saved(worker: Worker) -> None:
    while (loop := worker.loop) and not loop.status.parked:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGTERM)


class _Ending:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.pid = worker, worker.pid
        self.status: int | None = None  # `raise SystemExit` passes unseen, so silence is not success
        self.caught: BaseException | None = None
        self.done = False

    def record(self, status: int | None, error: BaseException | None = None) -> None:
        if self.done or os.getpid() != self.pid:
            return
        if not (status or error) and self.worker.before_success:
            self.worker.before_success()
        self.done = True
        uncaught = isinstance(error, Exception)
        if error is not None and uncaught:
            for _ in range(2):  # what a signal handler raises now must neither hide the error nor hold up the exit
                with contextlib.suppress(Exception):
                    with self.worker.guard("exit"):
                        failures.fatal(self.worker, error)
                    break
        self.worker.write(Exited(status, uncaught, None if status else self.worker.last_step))

    def on_uncaught(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            self.record(-signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, error)
        elif self.status:
            self.record(self.status, self.caught)

    def on_exit(self) -> None:
        self.on_uncaught()  # in case a signal handler cut the first call short
        self.record(self.status)

    def sys_exit(self, original: Callable[..., None], status: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self.status = status if isinstance(status, int) else int(status is not None)
            self.caught = sys.exc_info()[1]
        original(status)

    def os_exit(self, original: Callable[..., None], status: int) -> None:
        self.record(status, sys.exc_info()[1] if status else None)
        original(status)

    def on_term(self, number: int, frame: object) -> None:
        if os.getpid() == self.pid and stop_follows(self.worker):
            return
        self.record(-number)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
