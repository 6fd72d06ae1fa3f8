"""The side thread: it sends the heartbeat and takes orders, also while the training thread is stuck."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import threading
import time
import traceback

from safelaunch.agent.runtime import threads
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.control import ABORT, STACKS, Heartbeat
from safelaunch.core.records import Stack

_BEAT_SECONDS = 0.25


def start(worker: Worker) -> None:
    threads.start("safelaunch", _run, worker)


def _run(worker: Worker) -> None:
    path = worker.folder.heartbeat(worker.attempt, worker.journal.writer)
    with worker.guard("heartbeat"):
        path.parent.mkdir(parents=True, exist_ok=True)
    dumped = False
    for beat in itertools.count():
        with worker.guard("heartbeat"):
            orders, loop = worker.orders.read(), worker.loop
            if ABORT in orders:
                os.kill(os.getpid(), signal.SIGKILL)
            if STACKS in orders and not dumped:
                from safelaunch.core.secrets import mask

                dumped = True
                worker.write(Stack(mask(_stacks())))
            if loop is None:
                Heartbeat(beat, worker.moves, phase=worker.phase, parked=bool(orders.keys() - {STACKS})).write(path)
            else:
                parked = loop.status.parked  # first, since the step that it has saved is known by then
                step = loop.hear(orders)
                Heartbeat(beat, worker.moves, step, worker.phase, loop.status.longest_step, parked).write(path)
            del loop
        time.sleep(_BEAT_SECONDS)


def _stacks() -> str:
    frames = sys._current_frames()
    others = [t for t in threading.enumerate() if t.ident in frames and t is not threading.current_thread()]
    return "\n".join(f"Thread {t.name}:\n{''.join(traceback.format_stack(frames[t.ident or 0]))}" for t in others)
