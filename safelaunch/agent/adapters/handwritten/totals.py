"""The script's running totals, where a checkpoint is from the middle of a step that had added to them already."""

from __future__ import annotations

import threading
from typing import Any

import torch

from safelaunch.agent.adapters.handwritten import followers
from safelaunch.agent.adapters.handwritten.made_up import Mark

Place = tuple[int, str]  # the count of forwards, and the call: forward, backward or update


class Totals:
    """That step runs again, and adds to them a second time. So each is loaded once more: in the call where it was
    saved or, if that was in the script's own code, when it has been written to as often as then."""

    def __init__(self, saved: dict[str, Any], found: followers.Followers) -> None:
        self._twins, self._versions = saved.get("followers", {}), saved.get("versions", {})
        self._place, self._followers = saved.get("place"), found
        self._waiting: dict[str, bool] = {}  # with whether it is known to be a total
        self._uncounted: set[str] = set()  # torch does not count a batch norm's writes to its statistics

    def add(self, name: str, tensor: torch.Tensor, mark: Mark, *, script_sums: bool) -> None:
        """A total that holds only one step so far looks like any other result, unless the script is seen to sum."""
        is_known = mark.is_carried or ((mark.is_kept_up or script_sums) and tensor.grad_fn is None)
        if is_known or tensor.grad_fn is None or tensor.numel() == 1:
            self._waiting[name] = is_known
        if mark.is_a_buffer:
            self._uncounted.add(name)

    @torch.no_grad()
    def load(self, place: Place) -> None:
        if not self._waiting or self._place not in (None, place):
            return
        found = self._followers.find(followers.stack(threading.get_ident()))
        for name in list(self._waiting):
            total, twin = found.get(name), self._twins.get(name)
            if total is None:
                del self._waiting[name]
            elif twin is not None and twin.shape == total.shape and self._is_due(name, total):
                with torch.inference_mode(total.is_inference()):
                    total.data.copy_(twin)
                del self._waiting[name]

    def _is_due(self, name: str, total: torch.Tensor) -> bool:
        if 0 in total.stride() or (self._place is None and name in self._uncounted):
            return False
        return self._place is not None or (not total.is_inference() and 0 < total._version == self._versions.get(name))

    def lost(self) -> dict[str, torch.Tensor]:
        """Once, when there is no further chance to load them. One that came out as it was saved is no total."""
        waiting, self._waiting = [name for name, is_known in self._waiting.items() if is_known], {}
        found = self._followers.find(followers.stack(threading.get_ident())) if waiting else {}
        return {name: found[name] for name in waiting if name in found and not self._is_as_saved(name, found[name])}

    def _is_as_saved(self, name: str, tensor: torch.Tensor) -> bool:
        twin = self._twins.get(name)
        return twin is not None and twin.dtype == tensor.dtype and tensor.cpu().equal(twin)
