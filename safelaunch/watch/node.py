"""One node's readings, gathered into samples for the journal."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import psutil

from safelaunch.core.records import Sample
from safelaunch.watch import host
from safelaunch.watch.cgroup import Cgroup, Usage
from safelaunch.watch.nvml import Gpus


class Node:
    """A node is this machine, whose host memory and GPUs are read into samples."""

    def __init__(self, environ: Mapping[str, str], root: Path = Path("/")) -> None:
        self.cgroup = Cgroup.find(root)
        self.gpus = Gpus(environ)

    def usage(self) -> Usage:
        return host.usage(self.cgroup)

    def oom_kills(self) -> int | None:
        return self.cgroup.oom_kills() if self.cgroup else None

    def sample(self, processes: Iterable[psutil.Process], workers: Collection[int], step: int | None) -> Sample:
        usage = self.usage()
        job_rss, loader_rss = host.resident(processes, workers)
        return Sample(usage.used, usage.limit, job_rss, loader_rss, self.oom_kills(), self.gpus.sample(), step)
