"""Records how the process ends, whatever the script does to `sys.excepthook`."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safelaunch.agent.runtime import failures, identity, whereabouts
from safelaunch.agent.runtime.handlers import handlers_of
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import receipts
from safelaunch.core.records import Exited

_SAVE_SHARE = 1 / 8  # of one of our checkpoints: the weights alone, in half precision
_SAVE_BYTES = 2**20  # more than the last lines of a log


def watch(worker: Worker) -> None:
    ending = _Ending(worker)
    atexit.register(ending.on_exit)
    if "exit_status" not in worker.lacks("python"):
        # Threading's exit hooks run before the threads are joined, which a stuck thread would hold up for ever.
        threading._register_atexit(ending.on_uncaught)  # type: ignore[attr-defined]
        wrap(sys, "exit", ending.sys_exit)
        wrap(os, "_exit", ending.os_exit)
        wrap(os, "execv", ending.execute)  # the other forms call these two
        wrap(os, "execve", ending.execute)
    if not faulthandler.is_enabled():
        path = worker.folder.crash(worker.attempt, worker.journal.writer)
        path.parent.mkdir(parents=True, exist_ok=True)
        faulthandler.enable(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    handlers = handlers_of(worker)
    handlers.on_default, handlers.on_own = lambda number: ending.record(-number), ending.note_sigterm


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


def _is_program(path: Any) -> bool:
    return isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))


class _Ending:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.pid = worker, worker.pid
        self.status: int | None = None  # `raise SystemExit` passes unseen, so silence is not success
        self.caught: BaseException | None = None
        self.done = self.is_past_loop = False
        self.written_by_sigterm: int | None = None

    def record(self, status: int | None, error: BaseException | None = None) -> None:
        if self.done or os.getpid() != self.pid:
            return
        if not (status or error) and self.worker.before_success:
            self.worker.before_success()
        self.done, places = True, []
        with contextlib.suppress(Exception):  # before the error lets go of its frames, and so of any memory
            places = whereabouts.places_of(error)
        uncaught = error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit))
        if error is not None and uncaught:
            for _ in range(2):  # what a signal handler raises now must neither hide the error nor hold up the exit
                with contextlib.suppress(Exception):
                    with self.worker.guard("exit"):
                        failures.fatal(self.worker, error)
                    break
        has_finished = not status
        with self.worker.guard("exit"):
            has_finished = has_finished or (whereabouts.was_past_loop(places) if error else self.is_past_loop)
            self.yield_to_its_own_save()
        self.worker.write(Exited(status, uncaught, self.worker.last_step if has_finished else None))

    def note_sigterm(self) -> None:
        with contextlib.suppress(OSError):
            self.written_by_sigterm = _bytes_written()

    def yield_to_its_own_save(self) -> None:
        """What a job saves on SIGTERM is newer than our checkpoints, and a resume from those would overwrite it."""
        if self.written_by_sigterm is None:
            return
        written, folder = _bytes_written() - self.written_by_sigterm, self.worker.folder
        signed = [group[0] for group in receipts.signed(folder, f"{self.worker.stage}.*")]
        for receipt in [each for each in signed if each.ours and each.loop == max(other.loop for other in signed)]:
            if written >= min(_SAVE_BYTES, _SAVE_SHARE * sum(size for size, _ in receipt.files.values())):
                receipts.withdraw(folder, receipt)

    def on_uncaught(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            sys.last_traceback = None  # it would hold the frames, with the memory that has run out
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
            with self.worker.guard("exit"):
                self.is_past_loop = whereabouts.is_past_loop()
        original(status)

    def os_exit(self, original: Callable[..., None], status: int) -> None:
        self.record(status, sys.exc_info()[1] if status else None)
        original(status)

    def execute(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Another program takes over the process, which ends this worker and may begin another."""
        # A search of PATH comes here for each folder.
        if self.done or os.getpid() != self.pid or not (args and _is_program(args[0])):
            return original(*args, **kwargs)
        name = identity.WORKER_VARIABLE
        environments = [{key: value for key, value in each.items() if key != name} for each in args[2:]]
        self.record(None)
        mine = os.environ.pop(name, None)
        try:
            return original(*args[:2], *environments, **kwargs)
        finally:  # it has failed
            os.environ.update({name: mine} if mine else {})
            self.done = False
            self.worker.write_hello()
