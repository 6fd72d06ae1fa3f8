"""From an exception to a Failure record."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import traceback
from dataclasses import replace
from typing import Any

from safelaunch.agent.runtime import identity, leaks, own_code, tracebacks
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions
from safelaunch.core.allocator import forbids_expandable
from safelaunch.core.records import Diagnosis, Failure, Phase
from safelaunch.watch import cap

_MARK = "safelaunch_failure"
_TRACEBACK_CHARACTERS = 8000
_OF_CUDA_LIBRARIES = ("CUBLAS_STATUS_EXECUTION_FAILED", "CUDNN_STATUS_EXECUTION_FAILED", "CUDNN_STATUS_INTERNAL_ERROR")
_FULL_BYTES = 64 * 2**20
_DYING_SECONDS = 1.0  # a process closes its sockets before it has an exit status


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def is_failed_allocation(error: BaseException) -> bool:
    """Of torch's or Python's own. It is told without taking memory."""
    is_typed = isinstance(error, (MemoryError, sys.modules["torch"].OutOfMemoryError))
    return is_typed or any(words in str(error) for words in ("DefaultCPUAllocator: ", "std::bad_alloc"))


def diagnose(worker: Worker, error: BaseException, *, is_caught: bool = False) -> tuple[Diagnosis, str]:
    """`is_caught`: by us, while the job's own frames are still running."""
    is_ours = is_caught and is_failed_allocation(error)
    if is_failed_allocation(error):
        worker.exhaustions, worker.is_unanswered = worker.exhaustions + 1, False
    if isinstance(error, MemoryError) or any(word in str(error).lower() for word in ("out of memory", "alloc")):
        if not is_ours:
            leaks.look_at_holders(worker, error)
        with cap.lifted():
            tracebacks.detach(error)  # even reading the error takes memory
    if is_ours:
        leaks.look_at_holders(worker, error)
    with cap.lifted():
        from safelaunch.core.secrets import mask
        from safelaunch.diagnosis.logs import diagnose_text

        text = mask(_text(error))
        read = diagnose_text(text)
    if read.kind == "none":
        read = replace(read, kind="error", evidence=(text.strip().rpartition("\n")[2],))
    if read.kind == "error" and any(word in str(error) for word in _OF_CUDA_LIBRARIES) and _is_card_full():
        read = replace(read, kind="device_oom")
    read, loop = replace(read, line=read.line or own_code.line()), worker.loop
    # Outside a loop, the traceback knows more than we do.
    phase = worker.phase or read.phase if loop else read.phase or worker.phase
    phase = (_unfollowed_phase(worker, error) or phase) if phase == "load" else phase
    step, rank = loop.status.step if loop else None, identity.place()[0]
    return replace(read, phase=phase, rank=rank, stage=worker.stage, step=step), text[-_TRACEBACK_CHARACTERS:]


def _is_card_full() -> bool:
    """A library that cannot load its kernel says only that it has failed."""
    cuda = sys.modules["torch"].cuda
    with interruptions.suppress(RuntimeError):  # after a fault in a kernel, every call fails
        return bool(cuda.is_initialized() and cuda.mem_get_info()[0] < _FULL_BYTES)
    return False


def _unfollowed_phase(worker: Worker, error: BaseException) -> Phase | None:
    """Of a job that trains though no loop was recognised, as under Keras."""
    if worker.loop or worker.last or worker.adopted:
        return None
    names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return "backward" if "backward" in names else "forward" if worker.backwards or "_call_impl" in names else None


def record(worker: Worker, error: BaseException, failure: Failure) -> None:
    setattr(error, _MARK, failure)
    worker.write(failure)


def recorded(error: BaseException | None) -> Failure | None:
    return next((vars(link)[_MARK] for link in interruptions.chain(error) if _MARK in vars(link)), None)


def _parameters_in_sight(error: BaseException) -> list[Any]:
    """Those of the models that the failed code had in hand, also of one that it was still building."""
    module = sys.modules["torch"].nn.Module
    with interruptions.suppress(MemoryError):  # the error has yet to let go of any
        values = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
        models = [value for value in values if issubclass(type(value), module) and "_modules" in vars(value)]
        return list({parameter: None for model in models for parameter in model.parameters()})
    return []


def _killed_loader_worker(error: BaseException) -> int | None:
    """A fetch from one that is dying fails with a broken connection or an end of file, and no word of the kill."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "_get_data"]
    children = [child for frame in frames for child in getattr(frame.f_locals.get("self"), "_workers", ())]
    deadline = time.monotonic() + _DYING_SECONDS
    while children and time.monotonic() < deadline:
        with contextlib.suppress(RuntimeError):  # from torch's handler for SIGCHLD, with the same news
            for child in children:
                if child.exitcode == -signal.SIGKILL:
                    return int(child.pid)
            time.sleep(0.02)
    return None


def fatal(worker: Worker, error: BaseException) -> None:
    """The loop, or the whole process, is ending with this error."""
    killed = _killed_loader_worker(error)
    if worker.loop:
        worker.loop.recover()
    if recorded(error) is None:
        loop = worker.loop
        in_sight = [] if loop else _parameters_in_sight(error)
        diagnosis, text = diagnose(worker, error)
        if killed:
            evidence = (f"loader worker {killed} was killed by SIGKILL",)
            diagnosis = replace(diagnosis, kind="host_oom", cause="loader_worker", phase="data", evidence=evidence)
        can = set(loop.status.can if loop else worker.last[1] if worker.last else worker.able)
        can |= {"spill"} if _unfollowed_phase(worker, error) else set()
        can -= {"allocator"} if diagnosis.kind == "device_oom" and forbids_expandable(os.environ) else set()
        failure = Failure(diagnosis, text, remedies=worker.remedies, can=worker.offered(can))
        if diagnosis.kind in ("device_oom", "host_oom"):
            with worker.guard("measuring"):
                from safelaunch.agent.runtime import measure  # only now that the failed code has let go of its memory

                held = loop.footprint(diagnosis.device) if loop else measure.stray_footprint(worker, in_sight)
                failure = replace(failure, footprint=held)
        if loop and diagnosis.phase in ("forward", "backward") and not interruptions.find(error):
            failure = loop.in_hand(failure)
        record(worker, error, failure)
    if worker.loop:
        worker.loop.rescue(recorded(error))
