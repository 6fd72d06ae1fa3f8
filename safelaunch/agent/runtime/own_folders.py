"""The folders and checkpoints that the job has made. In a relaunch it may refuse them, or take them for its result."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import json
import os
import pathlib
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions
from safelaunch.core.rungs import OLD_FOLDERS

_MOST = 1000  # from one process
_PYTHONS = ("os", "genericpath", "posixpath", "pathlib", "glob", "shutil", wrap.__module__, __name__)
_stat = os.stat


class OwnFolders:
    """Each may be made a second time. If the plan says so, it also seems absent until then, and empty after that.

    A change in this attempt shows a file or a folder again, so the ranks need not tell each other."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._count = worker, itertools.count()
        self._began = worker.began
        lines = (line for path in worker.folder.made.glob("*") for line in path.read_text().split("\n")[:-1])
        self._earlier = set(map(json.loads, lines))
        shared = (worker.folder.root, worker.policy.checkpoint_dir, *map(os.environ.get, ("HF_HOME", "TORCH_HOME")))
        self._left_alone = tuple(os.path.join(os.path.abspath(each), "") for each in shared if each)

    def install(self) -> None:
        hidden: dict[str, Any] = {"stat": self._stat, "listdir": self._listdir, "scandir": self._scandir}
        hooks = {"mkdir": self._mkdir, **(hidden if OLD_FOLDERS in self._worker.remedies.barred else {})}
        hooks.update(dict.fromkeys(("link", "symlink", "rename", "replace") * (self._worker.attempt > 1), self._put))
        if self._worker.attempt > 1:
            wrap(shutil, "move", self._move)
        for owner in filter(None, (os, getattr(pathlib, "_normal_accessor", None))):  # up to Python 3.10
            for name in hooks.keys() & dir(owner):
                wrap(owner, name, hooks[name])

    def _whole(self, path: Any, options: dict[str, Any]) -> str | None:
        """None for a descriptor, for a cache, and for what is ours."""
        with interruptions.suppress(TypeError, OSError):
            whole = os.path.abspath(os.fsdecode(path))
            is_shared = any(part in f"{whole}/" for part in ("/.cache/", ".safelaunch/"))
            if not (is_shared or options.get("dir_fd") or f"{whole}/".startswith(self._left_alone)):
                return whole
        return None

    def _is_old(self, path: str) -> bool:
        with interruptions.suppress(OSError, ValueError):
            return _stat(path).st_ctime < self._began
        return False

    def _mkdir(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        whole = self._whole(path, options)
        if whole and whole in self._earlier and self._is_old(whole):
            return os.utime(whole)
        original(path, *args, **options)
        return self._note(whole)

    def _put(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **options: Any) -> None:
        """A step that runs again may link a checkpoint, or rename its folder, to where it did the first time."""
        try:
            return original(src, dst, *args, **options)
        except OSError as error:
            is_taken = error.errno in (errno.EEXIST, errno.ENOTEMPTY) and options.get("dst_dir_fd") is None
            whole = self._whole(dst, options) if is_taken else None
            if not (whole and self._is_from_earlier_attempts(path := pathlib.Path(whole))):
                raise
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        return original(src, dst, *args, **options)

    def _move(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **options: Any) -> Any:
        """A folder would refuse what it has got already. A folder that was renamed would go into the one it became."""
        whole = self._whole(dst, {})
        inside = pathlib.Path(dst, pathlib.Path(src).name) if whole else None
        if inside and inside.exists() and self._is_from_earlier_attempts(inside):
            if inside.is_dir() and os.path.isdir(src):
                shutil.copytree(src, inside, dirs_exist_ok=True)
                shutil.rmtree(src)
                return str(inside)
            dst = str(inside)
        is_alike = whole and os.path.isdir(src) and os.path.isdir(whole) and os.listdir(whole)
        if is_alike and {*os.listdir(dst)} <= {*os.listdir(src)} and self._is_from_earlier_attempts(pathlib.Path(dst)):
            with interruptions.suppress(OSError):  # on another disk
                os.rename(src, dst)
                return dst
        return original(src, dst, *args, **options)

    def _is_from_earlier_attempts(self, path: pathlib.Path) -> bool:
        since = self._worker.folder.began(1)
        inside = () if path.is_symlink() else path.rglob("*")
        return all(
            since <= os.lstat(each).st_mtime < self._began
            for each in (path, *inside)
            if not os.path.isdir(each) or os.path.islink(each)
        )

    def saving(self, path: Any) -> None:
        if (whole := self._whole(path, {})) and not os.access(whole, os.F_OK):
            self._note(whole)

    def _note(self, whole: str | None) -> None:
        if whole and not self._worker.adopted and next(self._count) < _MOST:  # a framework's are its checkpoints
            with interruptions.suppress(OSError):
                self._worker.folder.made.mkdir(exist_ok=True)
                with open(self._worker.folder.made / self._worker.journal.writer, "a") as file:
                    file.write(json.dumps(whole) + "\n")

    def _is_hidden(self, path: Any, options: dict[str, Any]) -> bool:
        """Once a loop has begun, its resume needs the files. The folder of a later training is still to come."""
        worker, whole = self._worker, self._whole(path, options)
        if not whole or worker.adopted:
            return False
        above = () if worker.has_trained else map(str, pathlib.PurePath(whole).parents)
        return not self._earlier.isdisjoint((whole, *above)) and self._is_old(whole) and not _is_for_us()

    def _stat(self, original: Callable[..., Any], path: Any, **options: Any) -> Any:
        if self._is_hidden(path, options):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return original(path, **options)

    def _listdir(self, original: Callable[..., Any], path: Any = ".") -> Any:
        if not self._whole(path, {}):
            return original(path)
        return [name for name in original(path) if not self._is_hidden(os.path.join(path, name), {})]

    def _scandir(self, original: Callable[..., Any], path: Any = ".") -> Any:
        if not self._whole(path, {}):
            return original(path)
        with original(path) as entries:
            return _Entries(iter([each for each in entries if not self._is_hidden(each.path, {})]))


class _Entries(contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


def show(path: pathlib.Path) -> None:
    """A file that the script would have saved again by now. Its modification time stays."""
    with interruptions.suppress(OSError):
        path.chmod(_stat(path).st_mode)


own_folders_of = functools.cache(OwnFolders)


def _is_for_us() -> bool:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (name for name in names if name not in _PYTHONS and name.partition(".")[0] not in _PYTHONS)
    return next(callers, "").startswith("safelaunch.")
