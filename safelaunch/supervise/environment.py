"""The job's environment: the user's own, with the way in for the agent."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from safelaunch.core.allocator import allocator_environment
from safelaunch.core.folder import PLAN_VARIABLE, SHIM_VARIABLE, RunFolder
from safelaunch.core.records import Plan
from safelaunch.supervise.command import Command, code_of

SHIM = Path(__file__).resolve().parents[1] / "agent" / "shim"
_HASH_SEED = "PYTHONHASHSEED"
_USES_HASH_SEED = re.compile(  # a Python that is running sets it in vain
    rf"""(?:\$\{{?|(?:getenv|get)\(\s*["']){_HASH_SEED}|{_HASH_SEED}["'](?:\s+(?:not\s+)?in\b|\]\s*[=!]=)"""
)


def job_environment(environ: Mapping[str, str], folder: RunFolder, plan: Plan) -> dict[str, str]:
    """The plan must be stored at `folder.plan(plan.attempt)`."""
    job = dict(environ)
    job["PYTHONPATH"] = os.pathsep.join(filter(None, (str(SHIM), environ.get("PYTHONPATH"))))
    job[PLAN_VARIABLE], job[SHIM_VARIABLE] = str(folder.plan(plan.attempt)), str(SHIM)
    if (plan.policy.memory_limit_bytes or plan.policy.memory_limit_share) and not plan.gpu:
        # This allocator, which pyarrow uses, reserves a GiB wherever it can, and the cap would count that as used.
        job.setdefault("MIMALLOC_ARENA_RESERVE", "0")
    for remedies in plan.stages.values():
        if memory := remedies.settings.get("allocator"):
            job.update(allocator_environment(job, gpu=memory == "device"))
    return job


def hash_seed(command: Command, folder: RunFolder) -> dict[str, str]:
    """One for the whole run, since it decides the order of `list(set(labels))`. A script may choose it where unset."""
    if os.environ.get(_HASH_SEED) or any(map(_USES_HASH_SEED.search, code_of(command))):
        return {}
    return {_HASH_SEED: str(zlib.crc32(os.fsencode(folder.root.name)))}
