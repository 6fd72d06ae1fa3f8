"""A script may save its first best model before its loop begins, over the true best one of an earlier attempt."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from safelaunch.agent.checkpoint import store
from safelaunch.agent.runtime import identity
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import receipts
from safelaunch.core.claims import Note


@functools.cache
def _early(worker: Worker) -> dict[str, int | None]:
    """What the script has saved before its loop, each with the step at which it first saved that again."""
    return {}


def _note(worker: Worker) -> Note:
    """A rank that is killed leaves no word of its files in a checkpoint."""
    return Note(worker.folder.receipts / f"saved-again-{worker.stage}-{identity.place()[0]}.json")


@functools.cache
def _kept(worker: Worker) -> dict[Path, Path]:
    """The files that the script had saved up to a checkpoint, each with the place where it can wait."""
    groups = receipts.signed(worker.folder, f"{worker.stage}.*") if worker.attempt > 1 else []
    steps = _note(worker).earlier or {}
    noted = (name for name, step in steps.items() if groups and step <= groups[0][0].step)
    paths = map(Path, {*store.script_files(groups), *noted})
    return {path: path.with_name(f".{path.name}.safelaunch") for path in paths}


def set_aside(worker: Worker, target: Path | None) -> None:
    """The script is about to save. Whether it will be resumed is not known yet."""
    _early(worker).setdefault(str(target))
    aside = _kept(worker).get(target) if target else None
    if target and aside and not aside.exists() and not target.is_symlink():
        with contextlib.suppress(FileNotFoundError):
            if target.stat().st_mtime < worker.began:
                target.rename(aside)


def note_save(worker: Worker, target: Path, step: int) -> None:
    """One of the loop's."""
    early = _early(worker)
    if early.get(str(target), step) is None:
        early[str(target)] = step
        note = _note(worker)
        note.keep({str(target): step, **(note.earlier or {})})


def settle(worker: Worker, *, is_resumed: bool) -> None:
    """The first loop begins."""
    kept = _kept(worker)
    while kept:
        path, aside = kept.popitem()
        with contextlib.suppress(FileNotFoundError):
            aside.replace(path) if is_resumed else aside.unlink()
