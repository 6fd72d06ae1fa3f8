"""The agent's way into a process."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from safelaunch.agent import builds, exits, identity, sideline
from safelaunch.agent.patching import wrap
from safelaunch.agent.worker import Worker
from safelaunch.core.flags import rewrite
from safelaunch.core.records import Reaped

# Once the job has imported the first module, the second one's `install(worker, module)` is called.
ADAPTERS = (
    ("torch", "frameworks.pytorch"),
    ("transformers.trainer", "frameworks.trainer"),
    ("transformers.modeling_utils", "frameworks.pretrained"),
    ("accelerate.utils.deepspeed", "frameworks.accelerate_config"),
    ("deepspeed", "frameworks.deepspeed"),
    ("lightning.pytorch.trainer.trainer", "frameworks.lightning"),
    ("pytorch_lightning.trainer.trainer", "frameworks.lightning"),
    ("composer.trainer.trainer", "frameworks.composer"),
    ("bitsandbytes.optim.optimizer", "remedies.paging"),
    ("wandb", "frameworks.trackers"),
    ("mlflow.tracking.client", "frameworks.trackers"),
    ("torch.utils.tensorboard.writer", "frameworks.trackers"),
    ("lightning.pytorch.loggers.tensorboard", "frameworks.trackers"),
    ("pytorch_lightning.loggers.tensorboard", "frameworks.trackers"),
)
_PARENT_VARIABLE = "SAFELAUNCH_WORKER"

current: Worker | None = None


def enter(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    global current
    worker = Worker()
    _report_children(worker)
    if identity.is_launcher(worker.script):
        return
    current = worker
    if any(key.startswith("flag_") for key in worker.settings):
        sys.argv[:] = rewrite(sys.argv, worker.policy.flags, worker.settings)
    worker.on_hello += [lambda: exits.watch(worker), lambda: sideline.start(worker)]
    os.register_at_fork(after_in_child=worker.forget_process)

    def adapter(name: str) -> Callable[[Any], None]:
        def install(module: Any) -> None:
            with worker.guard(name.rpartition(".")[2]):
                importlib.import_module(f"safelaunch.agent.{name}").install(worker, module)

        return install

    after_import("torch", lambda _: _greet(worker))
    after_import("torch.utils.file_baton", lambda module: builds.watch(worker, module.FileBaton))
    for imported, name in ADAPTERS:
        after_import(imported, adapter(name))


def _greet(worker: Worker) -> None:
    """A worker's helpers (loader workers, compilers) say nothing unless they train. A rank that it starts does."""
    me = f"{worker.stage}.{identity.place()[0]}"
    parent = os.environ.get(_PARENT_VARIABLE)
    spawned = getattr(sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__"
    if parent is None or (parent != me and parent.startswith(worker.stage) and not spawned):
        os.environ[_PARENT_VARIABLE] = me
        worker.hello()


def _report_children(worker: Worker) -> None:
    """Only a process's parent learns which signal ended it."""

    def collected(handle: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        handle(child, *args, **kwargs)
        if child.returncode and (current is None or child.returncode < 0):
            worker.write(Reaped(child.pid, worker.host, child.returncode))

    wrap(subprocess.Popen, "_handle_exitstatus", collected)
