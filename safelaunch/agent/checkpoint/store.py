"""The checkpoints of one loop on disk: finding room, writing, signing, pruning, and picking one to resume from."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoint import loop_names
from safelaunch.agent.runtime import identity
from safelaunch.agent.runtime.chance_seeds import chance_seeds_of
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import codec, interruptions, receipts
from safelaunch.core.memory import size_text
from safelaunch.core.receipts import Receipt
from safelaunch.core.records import Saved
from safelaunch.core.values import immutable
from safelaunch.watch import disk

_NO_ROOM = ("space", "quota", "write failed", "unexpected pos")  # the last two are torch's words for any short write


def next_loop(worker: Worker, position: dict[str, str] | None = None) -> tuple[str, Receipt | None]:
    """The name of the loop that is about to begin, and the checkpoint that an earlier attempt has left for it.

    `position` is for a hand-written loop, and says where the script made its optimizer."""
    worker.hello()
    worker.enter("init")
    name, has_skipped = loop_names.find(worker, worker.claim("loop"), position or loop_names.position())
    is_barred = "resume" in worker.remedies.barred
    receipt = None if is_barred else receipts.to_resume(worker.folder, name, worker.attempt, identity.place()[0])
    if has_skipped and not receipt:
        worker.doubt("resume", "the script passed over a training that it ran before, and over its random draws")
        chance_seeds_of(worker).draw_anew()
    return name, receipt and _with_own_notes(receipt)


def _with_own_notes(receipt: Receipt) -> Receipt:
    """Where one rank signs for all, each leaves its notes beside the tensors. A rank that was killed has left none."""
    path = Path(receipt.path)
    if (own := _notes_file(path, identity.place()[0])).exists():
        return replace(receipt, notes=codec.load(_Notes, own).notes)
    if not any(path.glob("notes_*.json")):
        return receipt
    lacks = next(iter(receipt.notes.get("moved", ())), receipt.notes.get("lacks"))
    return replace(receipt, notes={**receipt.notes, "lacks": lacks, "is_anothers": True})


def script_files(groups: Iterable[list[Receipt]]) -> set[str]:
    """What a hand-written loop had saved up to these checkpoints, on whichever rank."""
    notes = list[dict[str, Any]]()
    for group in groups:
        notes += [each.notes for each in group]
        with interruptions.suppress(FileNotFoundError):  # another rank may be pruning it
            notes += [codec.load(_Notes, path).notes for path in Path(group[0].path).glob("notes_*.json")]
    return {name for each in notes for name in each.get("script_files", ())}


def _notes_file(path: Path, rank: int) -> Path:
    return path / f"notes_{rank}.json"


@immutable
class _Notes:
    notes: dict[str, Any]


class CheckpointStore:
    """The store is the folder of our checkpoints, and the receipts of all checkpoints of one loop."""

    def __init__(self, worker: Worker, name: str, folder: Path, rank: int = 0) -> None:
        self.worker, self.name, self.folder, self.rank = worker, name, folder, rank
        self._last: Path | None = None
        self._size = 0

    @property
    def size(self) -> int:
        """Of the last checkpoint. Other ranks may have added to it since this one signed."""
        self._size = max(self._size, receipts.bytes_in(self._last) if self._last else 0)
        return self._size

    def groups(self) -> list[list[Receipt]]:
        return receipts.signed(self.worker.folder, self.name)

    def free(self) -> int:
        return disk.free(self.folder)

    def lacks_room(self, path: Path, size: int, *, reserve: int) -> str | None:
        """For a checkpoint at `path`, which another rank may have begun to write."""
        limit = self.worker.policy.checkpoint_max_bytes
        if limit is not None and size > limit:
            return f"one of about {size_text(size)} would exceed the recipe's cap"
        if limit is not None:
            self._shrink_to(limit - size, spare=path)
        if self.free() + receipts.bytes_in(path) < size + reserve:
            return f"{self.folder.parent} lacks room for {size_text(size)} beside the job's own next save"
        return None

    def _shrink_to(self, limit: int, *, spare: Path) -> None:
        """This loop's own go first, since the new one replaces them."""
        held = {path: receipts.bytes_in(path) for path in self._paths() if path != spare}
        for path in sorted(held, key=lambda path: (not path.name.startswith(f"{self.name}-"), path.name)):
            if sum(held.values()) > limit:
                shutil.rmtree(path, ignore_errors=True)
                del held[path]

    def _paths(self) -> list[Path]:
        return list(self.folder.glob("*-checkpoint-*"))

    def open(self) -> None:
        receipts.register_store(self.worker.folder, self.folder)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, step: int, reason: str) -> Path:
        return self.folder / f"{self.name}-attempt-{self.worker.attempt}-{reason}-checkpoint-{step}"

    def write(
        self, step: int, reason: str, save: Callable[[Path], None], notes: dict[str, Any], *, signers: int
    ) -> None:
        """With `signers` 0, this rank only adds its share to a checkpoint that another one signs for."""
        path, began = self.path(step, reason), time.monotonic()
        self.open()
        path.mkdir(exist_ok=True)
        try:
            save(path)
            if signers < identity.place()[1]:
                codec.store(_notes_file(path, self.rank), _Notes(notes))
        except BaseException:
            if signers:  # or else the signer might go on, and sign for what is left
                shutil.rmtree(path, ignore_errors=True)
            raise
        if signers:
            self.sign(step, path, reason, notes, signers=signers, seconds=time.monotonic() - began)

    def sign(
        self, step: int, path: Path, reason: str, notes: dict[str, Any], *, signers: int, seconds: float
    ) -> Receipt:
        worker, files = self.worker, receipts.listing(path)
        rank = self.rank if signers > 1 else 0
        receipt = Receipt(self.name, worker.attempt, step, str(path), reason != "user", rank, signers, files, notes)
        receipts.sign(worker.folder, receipt)
        self._last, self._size = path, sum(size for size, _ in files.values())
        if receipts.completes(worker.folder, receipt):
            worker.write(Saved(step, str(path), reason, round(seconds, 3), self._size))
        receipts.prune(worker.folder, self.name, self.folder)
        return receipt

    def gives_way_to(self, error: Exception) -> bool:
        """Whether a save of the job's own that failed with this error is worth another try."""
        return any(word in str(error).lower() for word in _NO_ROOM) and self.give_way()

    def give_way(self) -> bool:
        """Delete ours. False if there was nothing to delete."""
        paths = self._paths()
        for path in paths:
            with interruptions.suppress(OSError):
                shutil.rmtree(path)
        return bool(paths)
