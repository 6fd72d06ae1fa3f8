"""Gives the script's made-up tensors the values that a checkpoint holds under their names."""

from __future__ import annotations

import threading
import weakref

import torch

from safelaunch.agent.adapters.handwritten import followers
from safelaunch.agent.adapters.handwritten.made_up import Mark
from safelaunch.agent.adapters.handwritten.replay import Replay
from safelaunch.agent.runtime import operators, tier


class Twins:
    """A twin has the value of the moment of the save, by when `loss` or `total` may have meant another tensor.

    So a result stays made up until the script has come that far, and with it all that the script makes of it."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._made_up = replay, replay.made_up
        self._values, self._versions = replay.saved.get("followers", {}), replay.saved.get("versions", {})
        self.wanted: dict[str, torch.Tensor] = {}  # the followers that are made up, or were
        self.loaded: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self.copies: set[str] = set()  # of the weights, which the script replaces in the stretch of the save
        self._early: set[str] = set()  # results that the script has yet to reset, reduce or drop, as before the save
        self._unsure: dict[str, torch.UntypedStorage] = {}  # those that were loaded before the point of the save
        self._counted: dict[int, tuple[str, torch.Tensor, int]] = {}  # by storage, with the version near that point
        self._apart = replay.followers.began_apart(replay.saved)

    def find(self) -> dict[str, torch.Tensor]:
        return self._replay.followers.find(followers.stack(threading.get_ident()))

    def look_again(self, *, only_made_up: bool = False) -> dict[str, torch.Tensor]:
        """They may have gone into a list since. One that could not be loaded is guarded, and must not be touched."""
        now, before = self.find(), {} if only_made_up else self.wanted
        storages = set(map(operators.storage_of, filter(tier.is_plain, before.values())))
        self.wanted = {
            name: each
            for name, each in now.items()
            if name in before or self._made_up.mark_of(each) or operators.storage_of(each) in storages
        }
        return now

    def hold_back(self) -> list[torch.Tensor]:
        """As a stretch between two steps begins. The results stay made up, and are left out of the next load."""
        self._note_unsure({name: self.wanted[name] for name in self.copies & self.wanted.keys()})
        return self._leave_out(
            {name for name, each in self.wanted.items() if _is_a_result(self._made_up.mark_of(each))}
        )

    def _leave_out(self, names: set[str]) -> list[torch.Tensor]:
        left = [self.wanted[name] for name in names]
        storages = set(map(operators.storage_of, left))
        self.wanted = {name: each for name, each in self.wanted.items() if operators.storage_of(each) not in storages}
        return left

    def load_near(self) -> list[torch.Tensor]:
        """Near the point of the save, which may still be ahead. Returns those that must wait further."""
        self.look_again(only_made_up=True)
        self._early = {name for name, each in self.wanted.items() if self._is_early(name, each)}
        for name, each in self.wanted.items():
            self._counted.setdefault(operators.storage_of(each), (name, each, version_of(each)))
            self._made_up.uses.setdefault(operators.storage_of(each), False)
        early = self._leave_out(self._early)
        self._note_unsure(self.wanted)
        self.load()
        return early

    def _note_unsure(self, tensors: dict[str, torch.Tensor]) -> None:
        """They may get a value that the script has yet to give them."""
        self._unsure.update({name: each.untyped_storage() for name, each in tensors.items()})
        self._made_up.uses.update({operators.storage_of(each): False for each in tensors.values()})

    def load_past(self) -> None:
        """The point of the save is behind. What the script has replaced on the way, it may have replaced before."""
        now, uses, self._made_up.uses = self.look_again(only_made_up=True), self._made_up.uses, {}
        used = (name for name, then in self._unsure.items() if uses.get(id(then)))
        replaced = (
            name
            for name in used
            if (now[name].untyped_storage() is not self._unsure[name] if name in now else name in self.copies)
        )
        if name := next(replaced, None) or self.first_moved():
            self._replay.lack(f"the script may have replaced `{name.removeprefix('<module>.')}` before it was saved")
        self._vouch_for_writes()
        self._leave_out({n for n, each in self.wanted.items() if 0 < self._versions.get(n, 0) < version_of(each)})
        self._early, self._unsure = set(), {}
        self.load()

    def _vouch_for_writes(self) -> None:
        """A version tells whether a write came before the save. It counts none of a collective or in inference mode."""
        counted, self._counted = self._counted, {}
        for storage, (name, tensor, version) in counted.items():
            writes = self._made_up.writes[storage]  # one without any may be guarded, and must not be touched
            if writes and name in self._values and writes > version_of(tensor) - version:
                why = f"the script may have changed `{name.removeprefix('<module>.')}` before it was saved"
                self._replay.lack(why) if self._replay.state.is_own else self._doubt()

    def _would_be_there(self, tensor: torch.Tensor) -> bool:
        return self._replay.state.is_own and followers.would_be_saved(tensor, self._values)

    def was_gone(self, name: str) -> bool:
        """A result was, by the time of the save, as the variable of a function that had returned."""
        tensor = self.wanted[name]
        return name not in self._values and _is_a_result(self._made_up.mark_of(tensor)) and self._would_be_there(tensor)

    def _is_early(self, name: str, total: torch.Tensor) -> bool:
        mark, twin, version = self._made_up.mark_of(total), self._values.get(name), version_of(total)
        if twin is None or not mark:
            return bool(mark) and self._would_be_there(total)
        if version >= 0 and (version or self._versions.get(name)):
            return version != self._versions.get(name, version)
        return (mark.is_carried or mark.is_kept_up) and not twin.any()

    def are_due(self) -> bool:
        """Some were held back, and the script has done to them what it had before the save."""
        now = self.find() if self._early else {}
        return bool(now) and not any(self._is_early(name, now[name]) for name in self._early & now.keys())

    def load(self) -> None:
        """A variable such as `loss` may still share its tensor with a list, though it had moved on at the save."""
        made_up, fitting = self._made_up, list[tuple[str, torch.Tensor]]()
        for name, twin in sorted(self._values.items(), key=lambda pair: pair[0].count(".")):
            tensor = self.wanted.get(name)
            if tensor is not None and tier.is_plain(tensor) and tensor.shape == twin.shape and 0 not in tensor.stride():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(twin)
                fitting.append((name, tensor))
                self.loaded[name] = weakref.ref(tensor.untyped_storage())
        if not self._replay.state.is_own:
            made_up.guard([each for name, each in fitting if self._is_a_ranks_own(name, each)], self._doubt)
        made_up.forget(each for _, each in fitting)

    def _is_a_ranks_own(self, name: str, tensor: torch.Tensor) -> bool:
        mark = self._made_up.mark_of(tensor)
        return bool(mark and (not mark.is_shared if _is_a_result(mark) else name in self._apart))

    def first_moved(self) -> str | None:
        """A name that has come to mean what was loaded under another, as in a window of the last losses."""
        now = {name: each.untyped_storage() for name, each in self.find().items() if name in self.loaded}
        changed = {name: then() for name, then in self.loaded.items() if name in now and now[name] is not then()}
        left = set(map(id, changed.values()))
        return next((name for name in changed if id(now[name]) in left), None)

    def _doubt(self) -> None:
        self._replay.worker.doubt("resume", "a rank was killed, and goes on with tensors that another rank had kept")


def _is_a_result(mark: Mark | None) -> bool:
    return bool(mark and not (mark.follows_weights or mark.is_a_buffer))


def version_of(tensor: torch.Tensor) -> int:
    """Nothing is known of one with a graph, which belongs to a step."""
    return -1 if tensor.is_inference() or tensor.requires_grad else int(tensor._version)
