"""What a framework's skipped steps have saved. The script may have a new output folder now, or have cleared its own."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoint.read_back import first_began, read_back_of
from safelaunch.agent.runtime.status import Status
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import interruptions
from safelaunch.core.receipts import Receipt

_MOST_FILES = 10_000  # that are looked at; the output folder may also hold the data


def _files(worker: Worker, folder: Path, since: float) -> Iterator[tuple[Path, float]]:
    """The job's that have been written since then, with their times."""

    def paths() -> Iterator[Path]:
        for parent, folders, names in os.walk(folder):
            is_ours = parent.endswith(".safelaunch") or Path(parent) == worker.folder.root
            folders[:] = [] if is_ours else [name for name in folders if not name.startswith(".")]
            yield from (Path(parent, name) for name in names if not (is_ours or name.startswith(".")))

    for path in itertools.islice(paths(), _MOST_FILES):
        with interruptions.suppress(OSError):
            if (time := path.lstat().st_mtime) >= since:
                yield path, time


def listed(worker: Worker, status: Status) -> dict[str, Any] | None:
    """For a receipt: the folder, and what has been written into it since the loop first began."""
    if not (status.output and (since := first_began(worker, status.name))):
        return None
    folder = status.output.resolve()
    names = sorted(str(path.relative_to(folder)) for path, _ in _files(worker, folder, since))
    return {"folder": str(folder), "since": since, "names": names}


def take(worker: Worker, receipt: Receipt, status: Status) -> None:
    """A new folder gets links to the old one's files."""
    saved = receipt.notes.get("outputs")
    if not (saved and status.output):
        return
    old, new = Path(saved["folder"]), status.output.resolve()
    gone = {(old / name).parent: name for name in saved["names"] if not os.path.lexists(old / name)}
    if name := next((name for folder, name in gone.items() if _is_cleared(worker, folder, saved["since"])), None):
        worker.doubt("resume", f"the script has deleted what the finished steps had saved, such as {name}")
    for name in (name for name in saved["names"] if old != new and (old / name).is_file()):
        if (new / name).is_file() and (new / name).stat().st_size < (old / name).stat().st_size:
            read_back_of(worker).note_loss(new / name)
        elif not (status.rank or (new / name).exists()):
            _link(worker, old / name, new / name)


def _is_cleared(worker: Worker, folder: Path, since: float) -> bool:
    """Steps that were lost may have deleted an older save, but then they have left a newer one."""
    nearest = folder if folder.exists() else folder.parent
    return not any(time < worker.began for _, time in _files(worker, nearest, since))


def _link(worker: Worker, source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.link(source, target)
    except OSError as error:
        interruptions.pass_on(error)
        worker.doubt("resume", "the script's new output folder lacks files that the finished steps have saved")
