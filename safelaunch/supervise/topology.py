"""Which node of how many this is, as the launcher or the scheduler has it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.core.values import immutable
from safelaunch.supervise.command import Command
from safelaunch.supervise.refusal import Refused

_COUNT_OPTIONS = ("nnodes", "num-nodes", "num-machines")
_RANK_OPTIONS = ("node-rank", "machine-rank")
_PROCESS_OPTIONS = ("nproc-per-node", "nproc", "n", "num-gpus", "num-accelerators", "num-processes", "world-size")
_MEETING_OPTIONS = ("rdzv-id", "rdzv-endpoint", "master-addr", "master-port", "main-process-ip", "main-process-port")
# The launcher's count is sure, so any of these may give the rank that its command line leaves to a rendezvous.
_RANK_VARIABLES = ("PET_NODE_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX", "RANK")
_ARRAY_VARIABLES = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "SGE_TASK_ID", "LSB_JOBINDEX", "JOB_COMPLETION_INDEX")
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


@immutable
class Topology:
    """A topology says which node of how many this is, as the launcher or the scheduler has it."""

    node: int | None = 0  # None: a rendezvous numbers the nodes, so the supervisors number themselves
    nodes: int = 1
    world: str = ""  # what sets the number of workers, as written
    array_index: str | None = None
    job: str | None = None  # the scheduler's id
    meeting: str = ""  # the same on all nodes of one launch, and different for another launch


def find(command: Command, environ: Mapping[str, str]) -> Topology:
    node, nodes = _place(command, environ)
    if node is not None and not 0 <= node < nodes:
        raise Refused(f"this is node {node}, but the job has {nodes} nodes, numbered from 0")
    options = command.options
    processes = _first(options, _PROCESS_OPTIONS) or environ.get("PET_NPROC_PER_NODE") or options.get("include", "")
    if command.fans_out:
        processes += f" tasks {environ.get('SLURM_NTASKS', '')}"
    arrays = _ARRAY_VARIABLES if nodes == 1 else _ARRAY_VARIABLES[:-1]  # there, the pod's index is its node
    job = _first(environ, _JOB_VARIABLES)
    meeting = " ".join([job or "", *(options.get(name, "") for name in _MEETING_OPTIONS if nodes > 1 and not job)])
    return Topology(node, nodes, f"{nodes} x {processes or 'default'}", _first(environ, arrays), job, meeting)


def _place(command: Command, environ: Mapping[str, str]) -> tuple[int | None, int]:
    if command.fans_out:
        return 0, 1
    options = command.options
    count = _first(options, _COUNT_OPTIONS) or (command.launcher == "torchrun" and environ.get("PET_NNODES"))
    if not count and "no-ssh" in options:
        count = str(_hosts(options.get("hostfile") or options.get("H", "/job/hostfile")))
    if count and count != "-1":
        if (nodes := _count(count)) == 1:
            return 0, 1
        by_rendezvous = options.get("rdzv-backend", environ.get("PET_RDZV_BACKEND", "static")) != "static"
        rank = _first(options, _RANK_OPTIONS) or _first(environ, _RANK_VARIABLES)
        return (None if by_rendezvous else 0) if rank is None else _whole(rank), nodes
    # A command that does not say: a shell script, or one process for each task.
    typed = "SLURM_PTY_PORT" in environ and os.isatty(0)  # in the shell of `srun --pty`, whose other tasks run nothing
    if environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PROCID" in environ and not typed:
        return _whole(environ["SLURM_PROCID"]), _whole(environ["SLURM_STEP_NUM_TASKS"])
    count, rank = _first(environ, ("PET_NNODES", "NNODES")), _first(environ, _RANK_VARIABLES[:2])
    return (_whole(rank), _count(count)) if count and rank and _count(count) != 1 else (0, 1)


def _count(text: str) -> int:
    """An elastic job's nodes come and go, so each stands alone."""
    least, _, most = text.partition(":")
    return _whole(least) if most in ("", least) else 1


def _hosts(hostfile: str) -> int:
    try:
        lines = Path(hostfile).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return 1  # the launcher will say so
    return max(1, sum(bool(line.strip()) and not line.strip().startswith("#") for line in lines))


def _first(values: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next((values[name] for name in names if values.get(name)), None)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise Refused(f"a node's rank and the number of nodes must be whole numbers, not {text!r}")
    return int(text)
