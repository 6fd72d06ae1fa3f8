"""Gives the script's made-up tensors the values that a checkpoint holds under their names."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch

from safelaunch.agent.adapters.handwritten import followers
from safelaunch.agent.adapters.handwritten.made_up import BEFORE_FORWARD, IN_STEP, Mark
from safelaunch.agent.adapters.handwritten.replay import Replay
from safelaunch.agent.runtime import operators, tier
from safelaunch.agent.runtime.patching import nothing


class Twins:
    """A twin has the value of the moment of the save, by when `loss` or `total` may have meant another tensor.

    So a result stays made up until the script has come that far, and with it all that the script makes of it."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._made_up = replay, replay.made_up
        self._values, self._versions = replay.saved.get("followers", {}), replay.saved.get("versions", {})
        self.wanted: dict[str, torch.Tensor] = {}  # the followers that are made up, or were
        self.loaded: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self._early: set[str] = set()  # results that the script has yet to reset, reduce or drop, as before the save
        self._unsure: dict[str, torch.Tensor] = {}  # results of the stretch in which the save was made
        self._release: Callable[[], None] = nothing  # those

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

    def hold_back(self, saved_in: int | None) -> list[torch.Tensor]:
        """As the stretch before the forward begins. These stay made up, and are left out of the next load."""
        results = {name: each for name, each in self.wanted.items() if _is_a_result(self._made_up.mark_of(each))}
        if saved_in != IN_STEP:
            self._early = {name for name, each in results.items() if self._is_early(name, each)}
            self._unsure = {n: each for n, each in results.items() if n not in self._early and self._is_unsure(each)}
            results = {name: results[name] for name in self._early}
        storages = set(map(operators.storage_of, (*results.values(), *self._unsure.values())))
        self.wanted = {name: each for name, each in self.wanted.items() if operators.storage_of(each) not in storages}
        why = "the script may have changed a result of the training just before it was saved"
        self._release = self._made_up.guard(self._unsure.values(), lambda: self._replay.lack(why))
        return list(results.values())

    def _is_unsure(self, tensor: torch.Tensor) -> bool:
        """Such as the last score. Its twin may be this one or the next, unless the stretch ends without a next."""
        mark = self._made_up.mark_of(tensor)
        return bool(mark and BEFORE_FORWARD in mark.stretches)

    def load_held_back(self, *, is_last: bool) -> None:
        unsure = self._unsure if is_last else {}
        if is_last:
            self._release()
        self.look_again(only_made_up=True)
        storages = set(map(operators.storage_of, unsure.values()))
        self.wanted = {
            name: each
            for name, each in self.wanted.items()
            if unsure.get(name) is each or operators.storage_of(each) not in storages
        }
        self._early.clear()
        unsure.clear()
        self.load()

    def _is_early(self, name: str, total: torch.Tensor) -> bool:
        mark, twin, version = self._made_up.mark_of(total), self._values.get(name), version_of(total)
        if mark and twin is None:  # it was gone by then, as a function's variable is
            return self._replay.state.is_own and followers.would_be_saved(total, self._values)
        if twin is None or not (mark and (mark.is_carried or mark.is_kept_up)):
            return False
        return version != self._versions.get(name, version) if version > 0 else not twin.any()

    def are_only_unsure(self) -> bool:
        """Those that are still held back."""
        return bool(self._unsure and not self._early)

    def are_due(self) -> bool:
        """Some were held back, and the script has done to them what it had before the save."""
        now = self.find() if self._early else {}
        return bool(now) and not any(self._is_early(name, now[name]) for name in self._early & now.keys())

    def load(self) -> None:
        """A variable such as `loss` may still share its tensor with a list, though it had moved on at the save."""
        made_up, fitting = self._made_up, list[tuple[torch.Tensor, Mark | None]]()
        for name, twin in sorted(self._values.items(), key=lambda pair: pair[0].count(".")):
            tensor = self.wanted.get(name)
            if tensor is not None and tier.is_plain(tensor) and tensor.shape == twin.shape and 0 not in tensor.stride():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(twin)
                fitting.append((tensor, made_up.mark_of(tensor)))
                self.loaded[name] = weakref.ref(tensor.untyped_storage())
        if not self._replay.state.is_own:
            made_up.guard(
                [each for each, mark in fitting if mark and _is_a_result(mark) and not mark.is_shared], self._doubt
            )
        made_up.forget(each for each, _ in fitting)

    def first_moved(self) -> str | None:
        """A name that has come to mean what was loaded under another, as in a window of the last losses."""
        now, then = self.find(), {name: held() for name, held in self.loaded.items()}
        storages = {id(each) for each in then.values() if each is not None}
        found = {name: operators.storage_of(now[name]) for name in then if tier.is_plain(now.get(name))}
        return next((name for name, storage in found.items() if storage in storages - {id(then[name])}), None)

    def _doubt(self) -> None:
        self._replay.worker.doubt("resume", "a rank was killed, and goes on with results that another rank had kept")


def _is_a_result(mark: Mark | None) -> bool:
    return bool(mark and not (mark.follows_weights or mark.is_a_buffer))


def version_of(tensor: torch.Tensor) -> int:
    """Nothing is known of one with a graph, which belongs to a step."""
    return -1 if tensor.is_inference() or tensor.requires_grad else int(tensor._version)
