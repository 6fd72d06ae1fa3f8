"""Extensions that torch compiles at first use: their lock is noted, and their compiler is free of the cap."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.records import BuildLock
from safelaunch.watch.cap import lifted


def watch(worker: Worker, module: Any) -> None:
    if worker.lacks("builds"):
        return
    building = contextlib.ExitStack()

    def acquire(original: Callable[..., bool], baton: Any) -> bool:
        held = original(baton)
        if held:
            worker.write(BuildLock(str(baton.lock_file_path), held=True))
            building.enter_context(lifted())
        return held

    def release(original: Callable[..., None], baton: Any) -> None:
        original(baton)
        building.close()
        worker.write(BuildLock(str(baton.lock_file_path), held=False))

    wrap(module.FileBaton, "try_acquire", acquire)
    wrap(module.FileBaton, "release", release)
