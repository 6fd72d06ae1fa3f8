"""The agent's way into a process."""

from __future__ import annotations

import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime import builds, exits, heartbeat, identity, options
from safelaunch.agent.runtime.chance_seeds import chance_seeds_of
from safelaunch.agent.runtime.own_folders import own_folders_of
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import secrets
from safelaunch.core.flags import rewrite
from safelaunch.core.records import Reaped
from safelaunch.core.rungs import Capability

# Once the job has imported the first module, the second one's `install(worker, module)` is called, unless its scope
# in `compat` has lost the capability.
ADAPTERS: tuple[tuple[str, str, str, Capability], ...] = (
    ("torch", "adapters.limits", "torch", "memory_limit"),
    ("torch", "adapters.pytorch", "torch", "following"),
    ("safetensors.torch", "adapters.safe_saves", "torch", "resume"),
    ("transformers.trainer", "adapters.trainer", "transformers", "following"),
    ("transformers.modeling_utils", "adapters.pretrained", "pretrained", "load_in_turn"),
    ("transformers.generation.utils", "adapters.generation", "generation", "generation"),
    ("accelerate.utils.deepspeed", "adapters.accelerate_config", "accelerate", "offload_at_load"),
    ("accelerate.accelerator", "adapters.accelerate_saves", "accelerate.saves", "numbered_saves"),
    ("accelerate.utils.memory", "adapters.accelerate_batches", "accelerate.memory", "own_batches"),
    ("deepspeed", "adapters.deepspeed", "deepspeed", "following"),
    ("lightning.pytorch.trainer.trainer", "adapters.lightning", "lightning.pytorch", "following"),
    ("pytorch_lightning.trainer.trainer", "adapters.lightning", "pytorch_lightning", "following"),
    ("lightning.fabric.wrappers", "adapters.fabric", "lightning.fabric", "fabric"),
    ("lightning_fabric.wrappers", "adapters.fabric", "lightning_fabric", "fabric"),
    ("composer.trainer.trainer", "adapters.composer", "composer", "following"),
    ("bitsandbytes.optim.optimizer", "remedies.paging", "bitsandbytes", "paged_state"),
    ("wandb", "adapters.trackers", "wandb", "trackers"),
    ("mlflow.tracking.client", "adapters.trackers", "mlflow", "trackers"),
    ("torch.utils.tensorboard.writer", "adapters.trackers", "tensorboard", "trackers"),
    ("lightning.pytorch.loggers.tensorboard", "adapters.trackers", "lightning.pytorch.loggers", "trackers"),
    ("lightning.fabric.loggers.csv_logs", "adapters.trackers", "lightning.fabric.loggers", "trackers"),
    ("lightning_fabric.loggers.csv_logs", "adapters.trackers", "lightning_fabric.loggers", "trackers"),
    ("pytorch_lightning.loggers.tensorboard", "adapters.trackers", "pytorch_lightning.loggers", "trackers"),
)

AfterImport = Callable[[str, Callable[[Any], None]], None]
current: Worker | None = None


def enter(after_import: AfterImport) -> None:
    global current
    worker = Worker()
    if "exit_status" not in worker.lacks("python"):
        _report_children(worker)
    if identity.is_launcher(worker.script):
        os.environ.pop(identity.WORKER_VARIABLE, None)  # its ranks are no helpers of the program that started it
        return
    current = worker
    secrets.learn(sys.argv, environ=os.environ)
    if any(key.startswith("flag_") for key in worker.settings):
        sys.argv[:] = rewrite(sys.argv, worker.policy.flags, worker.settings)
    worker.on_hello += [lambda: exits.watch(worker), lambda: heartbeat.start(worker)]
    os.register_at_fork(after_in_child=worker.forget_process)
    options.watch_parsers(worker)
    with worker.guard("folders"):
        own_folders_of(worker).install()
    if worker.attempt > 1:
        from safelaunch.agent.checkpoint import stand_ins
        from safelaunch.agent.checkpoint.log_files import log_files_of
        from safelaunch.agent.checkpoint.read_back import read_back_of

        with worker.guard("folders"):
            stand_ins.clear_away(worker)
        with worker.guard("log files"):
            log_files_of(worker).watch()
            read_back_of(worker).watch()
    after_import("omegaconf", options.watch_omegaconf)
    after_import("jsonargparse", lambda module: options.watch_jsonargparse(worker, module))
    after_import("torch", lambda torch: _greet(worker, torch, after_import))
    after_import("torch.utils.file_baton", lambda module: builds.watch(worker, module))
    for imported, name, scope, needs in ADAPTERS:
        after_import(imported, functools.partial(_install, worker, name, scope, needs))


def _install(worker: Worker, name: str, scope: str, needs: Capability, module: Any) -> None:
    with worker.guard(name.rpartition(".")[2]):
        if needs in worker.lacks(scope):
            worker.may_find_loops &= needs != "following" or scope == "deepspeed"  # an engine is known by its class
        elif scope == "torch" or "following" not in worker.lacks("torch"):
            importlib.import_module(f"safelaunch.agent.{name}").install(worker, module)


def _greet(worker: Worker, torch: Any, after_import: AfterImport) -> None:
    """A worker's helpers (loader workers, compilers) say nothing unless they train. A rank that it starts does."""
    mark = ".elastic" * ("TORCHELASTIC_RUN_ID" in os.environ)
    me = f"{worker.stage}.{identity.place()[0]}{mark}"
    parent = os.environ.get(identity.WORKER_VARIABLE)
    spawned = getattr(sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__"
    # A rank runs the same script, or the worker has run torchrun inside its own process, as torchtune does.
    if parent is None or (parent != me and not spawned and (parent.startswith(worker.stage) or mark not in parent)):
        os.environ[identity.WORKER_VARIABLE] = me
        worker.hello()
        with worker.guard("seeds"):
            chance_seeds_of(worker).torch_imported(torch)
            after_import("numpy.random", chance_seeds_of(worker).numpy_imported)


def _report_children(worker: Worker) -> None:
    """Only a process's parent learns which signal ended it."""

    def collected(handle: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        handle(child, *args, **kwargs)
        if child.returncode and (current is None or child.returncode < 0):
            worker.write(Reaped(child.pid, worker.host, child.returncode))

    wrap(subprocess.Popen, "_handle_exitstatus", collected)
