"""The job's own saves: where each goes, and the name by which a later attempt knows it."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.runtime import own_code
from safelaunch.agent.runtime.patching import wrapped

_COMPILERS = ("triton", "torch._", "torch.utils.cpp_extension")  # they fill their caches in a pass


class Keys:
    """These name the saves of one attempt. Its folder may be another than the last one's, as under Hydra."""

    def __init__(self) -> None:
        self._forwards, self._paths = 0, list[Path]()

    def of(self, forwards: int, path: Path) -> str:
        """Files of one name, as in `unet/` and `unet_ema/`, are told apart by their order."""
        paths = self._paths if forwards == self._forwards else []
        self._forwards, self._paths = forwards, paths if path in paths else [*paths, path]
        turn = [each for each in self._paths if each.name == path.name].index(path)
        return f"{forwards}/{path.name}" + (f"/{turn}" if turn else "")


def target_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Path | None:
    target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
    return path_of(getattr(target, "name", None) if hasattr(target, "write") else target)


def path_of(name: Any) -> Path | None:
    return Path(name).absolute() if isinstance(name, (str, os.PathLike)) and name != os.devnull else None


@contextlib.contextmanager
def noting_saves(tell: Callable[[str], None]) -> Iterator[None]:
    """Of this thread, such as sample images. Text that is appended is taken for a log."""
    thread = threading.get_ident()

    def note(target: Path | None) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inner = itertools.takewhile(lambda frame: not own_code.is_own(frame.f_code.co_filename), frames)
        modules = (frame.f_globals.get("__name__", "") for frame in inner)
        if target and threading.get_ident() == thread and not any(each.startswith(_COMPILERS) for each in modules):
            tell(target.name)

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(target_of(args, kwargs))
        return original(*args, **kwargs)

    def opened(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode or ("b" in mode and "r" not in mode):
            note(path_of(file))
        return original(file, mode, *args, **kwargs)

    with wrapped(torch, "save", save), wrapped(builtins, "open", opened):
        yield
