"""Keeps the job's code from changing the files that it has saved, where that code runs again with other weights."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import math
import os
import shutil
import sys
import threading
import weakref
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from safelaunch.agent.checkpoint.saves import Keys, path_of, target_of
from safelaunch.agent.runtime import own_code, own_folders
from safelaunch.agent.runtime.patching import nothing, replaced, wrapped
from safelaunch.agent.runtime.worker import Worker

_KEEPING_OPEN = ("tarfile", "bz2")  # they have taken `open` under a name of their own


class FileGuard:
    """The script does to its files what it did before. One that is there stays, and one that has moved is copied."""

    def __init__(
        self, earlier: Mapping[str, str], began: float, lack: Callable[[str], None], *, since: float = math.inf
    ) -> None:
        """`earlier` has the path of each of the earlier attempt's saves, and `began` is when this attempt did.

        The files that were written between `since` and then may be from later steps."""
        self._earlier, self._began, self._lack, self._since = earlier, began, lack, since
        self._folders: dict[Path, Path] = {}  # of this attempt, each with the earlier one's
        self._targets: set[Path] = set()  # to which the script has saved, or has moved a save
        self.forwards, self.patches = 0, contextlib.ExitStack()
        self._last_saved = {Path(path): int(name.partition("/")[0]) for name, path in earlier.items()}
        self.made_up: set[Path] = set()
        self._has_refused = False  # to delete a file, so the script may have been misled about which is the oldest
        self._thread, self._torn = threading.get_ident(), list[Path]()
        self._opened: Any = None
        self._stand_ins: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()
        self._keys, self._seen = Keys(), set[str]()  # of the script's saves
        self._copies: set[Path] = set()  # that this guard has made, which have the time of their originals
        self._at_the_last: Callable[[], None] = nothing
        self.before_making: Callable[[Path], None] = nothing  # a file or a folder that was not there
        self._is_saving = False  # by one saver, which may call another
        savers: list[tuple[Any, str]] = [
            (each, "save") for each in (torch, torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)
        ]
        if hasattr(torch.jit.RecursiveScriptModule, "_save_for_lite_interpreter"):
            savers.append((torch.jit.RecursiveScriptModule, "_save_for_lite_interpreter"))
        if importlib.util.find_spec("safetensors"):  # the script may import it only when it saves
            savers.append((importlib.import_module("safetensors.torch"), "serialize_file"))
        fabrics = (
            sys.modules.get(f"{package}.plugins.io.torch_io") for package in ("lightning.fabric", "lightning_fabric")
        )
        savers += [(each, "_atomic_save") for each in fabrics if hasattr(each, "_atomic_save")]
        scripts = [*own_code.modules(), *filter(None, map(sys.modules.get, _KEEPING_OPEN))]
        for owners, wrapper in (
            (savers, self._save),
            (((os, "replace"), (os, "rename")), self._rename),
            (((os, "remove"), (os, "unlink"), (shutil, "rmtree")), self._delete),
            (((shutil, "copyfile"), (os, "link")), self._copy),
            (((shutil, "copystat"),), self._copy_times),
            (((os, "mkdir"),), self._make_folder),
            (((os, "fsync"),), _sync),
            (((builtins, "open"), (io, "open")), self._open),
        ):
            for owner, name in owners:
                function = getattr(owner, name)  # which the script may have imported by name
                aliases = [(each, alias) for each in scripts for alias, held in vars(each).items() if held is function]
                for holder, alias in ((owner, name), *aliases):
                    self.patches.enter_context(wrapped(holder, alias, wrapper))

    def at_the_last_save(self, end: Callable[[], None]) -> None:
        """Of the earlier attempt's after this forward. It may have failed, but what came before it has been done,
        such as renaming the last checkpoint."""
        self._at_the_last = end
        if not self._has_saves_ahead():
            end()

    def _has_saves_ahead(self) -> bool:
        return any(name.startswith(f"{self.forwards}/") for name in self._earlier.keys() - self._seen)

    def left_out(self) -> str | None:
        """The name of a file that the earlier attempt had saved before this forward, where this one has not."""
        keys = (each.split("/") for each in self._earlier if each not in self._seen)
        return next((name for forwards, name, *_ in keys if 0 < int(forwards) < self.forwards), None)

    def _is_old(self, path: Path | None, *, but: Container[Path] = ()) -> bool:
        """It is, or holds, a file of an earlier attempt."""
        if path is None or path.is_symlink():
            return False
        found = path.rglob("*") if path.is_dir() else [path]
        return any(each.is_file() and each.stat().st_mtime < self._began for each in found if each not in but)

    def stays(self, path: Path | None) -> bool:
        return self._is_old(path, but=self._copies)

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        target = target_of(args, kwargs)
        if self._is_saving:
            return original(*args, **kwargs)
        if (args[1] if args[1:] else kwargs.get("f")) in self._stand_ins:
            return None
        if target:
            self._seen.add(self._keys.of(self.forwards, target))
            self._targets.add(target)
        if self._at_the_last is not nothing and not self._has_saves_ahead():
            self._at_the_last()
            return original(*args, **kwargs)
        if target and self._is_old(target) and target not in self.made_up:
            self._note_if_torn(target)
            return own_folders.show(target)
        if target is None and self._opened and not self._opened.closed:  # a tensor is being pickled
            target = path_of(self._opened.name)
        elif target is None:
            self._lack("the script saves tensors to memory, where they cannot be followed")
        earlier = path_of(self._earlier.get(self._keys.of(self.forwards, target))) if target else None
        if target:
            self.before_making(target)
        with replaced(self, "_is_saving", True):
            original(*args, **kwargs)
        if target and earlier and target != earlier:
            self._folders.update([_where_they_part(target, earlier)])
        if target and earlier and self._is_old(earlier):
            last = self._last_saved.pop(earlier)  # or the copy could not read it
            with replaced(self, "_is_saving", True):
                shutil.copy2(earlier, target)
            self._last_saved.update(dict.fromkeys((earlier, target), last))
            self._copies.add(target)
            self.made_up.discard(target)
        elif target:
            self.made_up.add(target)
        return None

    def _note_if_torn(self, path: Path) -> None:
        """The earlier attempt may have ended while another thread was still writing it."""
        if threading.get_ident() != self._thread and path.is_file():
            with io.FileIO(path) as file:
                start = file.read(2)
                self._torn += [path] * (not start or (start == b"PK" and not zipfile.is_zipfile(file)))

    def _copy(self, original: Callable[..., Any], src: Any, dst: Any, **options: Any) -> Any:
        """An empty file stands in for the copy of one that may hold other weights than it did at this step."""
        old, new = path_of(src), path_of(dst)
        if self.stays(new):
            return dst
        if self._is_saving or not (old and new) or options.get("src_dir_fd") or options.get("dst_dir_fd"):
            return original(src, dst, **options)
        self._copies.add(new)
        self.before_making(new)
        if not self.may_be_wrong(old):
            self.made_up.discard(new)
            return original(src, dst, **options)
        new.unlink(missing_ok=True)
        new.touch()
        self.made_up.add(new)
        return dst

    def may_be_wrong(self, path: Path) -> bool:
        if path in self.made_up or path in self._last_saved:
            return path in self.made_up or self._last_saved[path] > self.forwards
        return path.is_file() and self._since <= path.stat().st_mtime < self._began

    def _copy_times(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        """A script may delete its oldest checkpoint by them."""
        if not self.stays(path_of(dst)):
            original(src, dst, **options)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        """The script may have wanted to delete it first."""
        try:
            original(path, *args, **options)
        except FileExistsError:
            if not self.stays(path_of(path)):
                raise

    def saved(self) -> list[Path]:
        """By this attempt or the earlier one."""
        return sorted({*self._targets, *self._last_saved})

    def _rename(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        old, new = path_of(src), path_of(dst)
        self._targets.update([new] if new and old in self._targets else [])
        if options or not (old and new):
            original(src, dst, **options)
        elif self.stays(new) and not self.stays(old):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        elif not self.stays(old):
            self.before_making(new)
            original(src, dst)
            for each in [each for each in self.made_up | self._copies if each.is_relative_to(old)]:
                moved = new / each.relative_to(old)
                self._copies.update([moved] if each in self._copies else [])
                is_wrong = each in self.made_up or self._last_saved.get(each, 0) > self.forwards
                (self.made_up.add if is_wrong else self.made_up.discard)(moved)

    def _delete(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        """What the earlier attempt deleted at this point is gone, so a file of that name is a later one."""
        if options.get("dir_fd") is not None or not self.stays(path_of(path)):
            original(path, *args, **options)
        else:
            self._has_refused = True

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Pickles, NumPy's files and copies of a checkpoint come this way."""
        path = path_of(file)
        if path and "r" in mode and (path in self.made_up or self._last_saved.get(path, 0) > self.forwards):
            self._lack(f"the script reads {path.name}, which does not hold what it did at that step")
        if not {"w", "b"} <= set(mode) or (path and path.is_dir()):  # `tempfile` names only the folder
            return original(file, mode, *args, **kwargs)
        is_old = self._is_old(path)
        self._opened = _stand_in(path) if path and is_old else original(file, mode, *args, **kwargs)
        if path:
            self._targets.add(path)
        if path and is_old:
            self._stand_ins[self._opened] = path
            self._note_if_torn(path)
        return self._opened

    def still_open(self) -> Path | None:
        """One whose writes go nowhere, and would after the guard has ended."""
        self._opened = None
        return next((path for file, path in list(self._stand_ins.items()) if not file.closed), None)

    def clear_away(self, kept: list[str], until: float = 0) -> Path | None:
        """Ends the guard, and deletes the files with untrained weights. Returns one whose true form is lacking.

        `kept` are those of the earlier attempt's saves that it had not deleted. Its files from before `until` take the
        place of those in a new folder."""
        self.patches.close()
        left = [path for path in self.made_up if path.exists() and not self.stays(path)]
        for path in left:
            path.unlink(missing_ok=True)
        left = [path for path in left if not self._bring_along(path, until)]
        unknown = [path for path in left if not (self._has_refused and path in self._last_saved)]
        return next(iter([*unknown, *self._torn, *(Path(each) for each in kept if not self._is_old(Path(each)))]), None)

    def _bring_along(self, path: Path, until: float) -> bool:
        for new, old in self._folders.items():
            earlier = old / path.relative_to(new) if path.is_relative_to(new) else None
            if earlier and earlier.is_file() and self._since <= earlier.stat().st_mtime <= until:
                shutil.copy2(earlier, path)
                return True
        return False


def _stand_in(path: Path) -> Any:
    """The null device would not do for an archive or a mapped array."""
    return TemporaryFile(dir=path.parent)


def _where_they_part(first: Path, second: Path) -> tuple[Path, Path]:
    """Of two paths that end alike, such as `monday/best/model.pt` and `tuesday/best/model.pt`."""
    while first.name and first.name == second.name:
        first, second = first.parent, second.parent
    return first, second


class _Sealed(FileGuard):
    """To this thread, every file is one that stays as it is."""

    def __init__(self) -> None:
        super().__init__({}, 0, nothing)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        if not self._is_old(path_of(path)):
            original(path, *args, **options)

    def _is_old(self, path: Path | None, *, but: Container[Path] = ()) -> bool:
        return path is not None and threading.get_ident() == self._thread

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_muted = "r" not in mode and self._is_old(path_of(file))
        return original(*(os.devnull, mode.replace("x", "w")) if is_muted else (file, mode), *args, **kwargs)


def untouched() -> contextlib.AbstractContextManager[Any]:
    """Around one of the job's hooks, where the job itself would not have called it."""
    return _Sealed().patches


def _sync(original: Callable[[Any], None], file: Any) -> None:
    """The null device refuses it."""
    with contextlib.suppress(OSError):
        original(file)


@contextlib.contextmanager
def as_they_are(worker: Worker, *, has_loaded: bool = True) -> Iterator[None]:
    """Around hooks that a resume runs a second time. `has_loaded`: they find other weights than they did."""

    def doubt(why: str) -> None:
        if has_loaded:
            worker.doubt("resume", f"in a hook that ran a second time, {why}")

    guard = FileGuard({}, worker.began, doubt)
    with guard.patches:
        yield
    if path := guard.still_open():
        worker.doubt("resume", f"a hook ran a second time and opened {path.name}, to which nothing more is written")
    for path in sorted(guard.made_up)[:1]:
        doubt(f"the script saved {path.name} with other weights than at first")
