"""The memory limit, use and kill counter of this process's control group, for v1 and v2."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from safelaunch.core.values import immutable

_NO_LIMIT = 2**62  # v1 writes "none" as the largest page-aligned 63-bit number


@immutable
class _Files:
    """Names from the kernel's admin-guide/cgroup-v2.rst and cgroup-v1/memory.rst."""

    limit: str
    usage: str
    cache: tuple[str, ...]  # keys of memory.stat: pages that the kernel drops before it kills
    kills: str


_FILES = {
    1: _Files(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
        "memory.oom_control",
    ),
    2: _Files("memory.max", "memory.current", ("inactive_file", "active_file"), "memory.events"),
}


@immutable
class Usage:
    """A usage is the bytes of host memory in use, and the limit that they count against."""

    used: int
    limit: int

    @property
    def free(self) -> int:
        return self.limit - self.used


@immutable
class Cgroup:
    """This is the control group of this process, in v1 or v2, with the groups above it."""

    version: int
    folders: tuple[Path, ...]  # our own group, then its ancestors

    @classmethod
    def find(cls, root: Path = Path("/")) -> Cgroup | None:
        """None where no memory controller is mounted. `root` holds proc/ and sys/."""
        groups = {}
        for line in _text(root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))
        version, group_path = (1, groups["memory"]) if "memory" in groups else (2, groups.get(""))
        for line in _text(root / "proc/self/mountinfo").splitlines():
            fields = line.split()
            holds_memory = fields[-3] == "cgroup" and "memory" in fields[-1].split(",")
            if group_path and (holds_memory if version == 1 else fields[-3] == "cgroup2"):
                mount = root / fields[4].lstrip("/")
                # A container may have its own group mounted at the top.
                own = group_path.relative_to(fields[3]) if group_path.is_relative_to(fields[3]) else PurePosixPath()
                return cls(version, tuple(mount / level for level in (own, *own.parents)))
        return None

    def usage(self) -> Usage | None:
        """Of the limited group that has the least room left, or None if none is limited."""
        files = _FILES[self.version]
        limited = []
        for folder in self.folders:
            limit = _text(folder / files.limit).strip()
            if limit.isdigit() and int(limit) < _NO_LIMIT:
                stat = _table(folder / "memory.stat")
                used = int(_text(folder / files.usage) or 0) - sum(stat.get(key, 0) for key in files.cache)
                limited.append(Usage(max(used, 0), int(limit)))
        return min(limited, key=lambda usage: usage.free, default=None)

    def oom_kills(self) -> int | None:
        """From the nearest group that counts them: those above it also count the kills in other jobs."""
        counts = (_table(folder / _FILES[self.version].kills).get("oom_kill") for folder in self.folders)
        return next((count for count in counts if count is not None), None)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, _text(path).splitlines())}
