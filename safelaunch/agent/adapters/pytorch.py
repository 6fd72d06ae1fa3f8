"""What holds for any script that imports torch."""

from __future__ import annotations

import atexit
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.adapters.handwritten import finder_of
from safelaunch.agent.checkpoint import early_saves, saves
from safelaunch.agent.runtime import leaks
from safelaunch.agent.runtime.own_folders import own_folders_of
from safelaunch.agent.runtime.patching import nothing, wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step import backward
from safelaunch.agent.step.arming import Kind, arming_of
from safelaunch.agent.step.other_models import other_models_of
from safelaunch.core import journal, receipts, words
from safelaunch.core.records import Hello, Training
from safelaunch.core.rungs import OLD_FOLDERS
from safelaunch.diagnosis import faults


def install(worker: Worker, _: Any) -> None:
    backward.install(worker)
    torch.jit._recursive.ignored_attributes.append("_compiled_call_impl")  # where we stand in for a model's call
    worker.able.add("allocator")
    if "allocator" in worker.settings:
        worker.in_force["allocator"] = worker.settings["allocator"]
    if {"loader_workers", "no_pinning"} & worker.settings.keys():
        from safelaunch.agent.remedies import loaders

        loaders.apply(worker)
    if not worker.plan.gpu:
        worker.able.add("offload_weights")
        if "offload_weights" in worker.settings:
            from safelaunch.agent.remedies import offload_weights

            offload_weights.from_the_start(worker)
    if (worker.policy.ladder or worker.policy.remedies) and "other_models" not in worker.lacks("torch"):
        other_models_of(worker).install()
    if worker.policy.forecast:
        leaks.watch_loader_workers(worker)
    _make_way_for_saves(worker)
    finder_of(worker)
    if worker.stage == worker.plan.failed_stage:
        atexit.register(_doubt_own_resume, worker)
    if worker.settings.get("spill", math.inf) <= 1:
        _spill_without_a_loop(worker)


def _spill_without_a_loop(worker: Worker) -> None:
    """From the first sign of training, by when the job has chosen its device. A loop that begins later takes over."""

    def arm(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_seen_to = torch.compiler.is_compiling() or worker.is_spilling or worker.loop or worker.last or worker.adopted
        if arming.spill and not is_seen_to:
            arming.before(Kind("a batch", trains=True), ())
            _doubt_own_resume(worker)
        return original(*args, **kwargs)

    arming = arming_of(worker)  # now, since it imports a good deal
    wrap(torch.nn.Module, "_call_impl", arm)
    wrap(torch.optim.Optimizer, "zero_grad", arm)


def _doubt_own_resume(worker: Worker) -> None:
    """Where no loop has begun to tell that by its weights."""
    with worker.guard("saving"):
        has_loaded = finder_of(worker).seen.newest_load > worker.folder.began(1)
        if has_loaded and not (worker.has_trained or _has_left_it_to_others(worker) or _is_tried_again(worker)):
            worker.doubt("resume", words.RESUMED_ITSELF)


def _has_left_it_to_others(worker: Worker) -> bool:
    """As the parent of `torch.multiprocessing.spawn` does, which then loads what they have trained."""
    entries = journal.read(worker.folder.journal)
    hellos = journal.select(entries, Hello, attempt=worker.attempt)
    kin = {each.writer for each in hellos if each.record.stage == worker.stage}
    return any(each.writer in kin for each in journal.select(entries, Training))


def _is_tried_again(worker: Worker) -> bool:
    """What it has loaded may be the best model of an unfinished training, which a checkpoint of ours can go on with."""
    may_retry = "restart" in worker.policy.remedies and OLD_FOLDERS not in worker.remedies.barred
    entries = journal.read(worker.folder.journal)
    return may_retry and bool(receipts.signed(worker.folder) and faults.passed_over(entries, worker.plan))


def _make_way_for_saves(worker: Worker) -> None:
    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        getattr(worker.loop, "script_saves", nothing)(obj, f)
        if worker.loop:
            with worker.guard("folders"):
                own_folders_of(worker).saving(f)
        else:
            with worker.guard("saving"):
                early_saves.set_aside(worker, saves.target_of((obj, f), {}))
        try:
            return original(obj, f, *args, **kwargs)
        except (OSError, RuntimeError) as error:
            loop: Any = worker.loop
            is_theirs = loop and isinstance(f, (str, Path)) and not Path(f).resolve().is_relative_to(loop.status.store)
            if not (is_theirs and loop.checkpoints.store.gives_way_to(error)):
                raise
        return original(obj, f, *args, **kwargs)

    wrap(torch, "save", save)
