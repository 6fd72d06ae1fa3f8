"""Sees whether a split batch that was not checked has written to a tensor, which each of its parts would do."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from safelaunch.agent.runtime import tier
from safelaunch.agent.runtime.places import Place
from safelaunch.agent.runtime.traces import Variables, has_gradient, sample, tensors_in

_MOST_TENSORS = 1024
_Test = Callable[[torch.Tensor], bool]


class Tensors:
    """These are tensors that a pass can reach and does not train, such as buffers or an average of the weights."""

    def __init__(self, variables: Variables, is_wanted: _Test, is_trained: _Test = has_gradient) -> None:
        self._is_wanted, self._is_trained = is_wanted, is_trained
        self._places = [place for place in variables.places() if self._in([place])]
        self.note()

    def _in(self, places: list[Place]) -> dict[str, torch.Tensor]:
        found = tensors_in((place, place.read()) for place in places)
        fixed = ((name, each) for name, each in found if not (self._is_trained(each) or each.is_inference()))
        return {name: each for name, each in fixed if self._is_wanted(each) and not tier.holds(each)}

    def _now(self) -> dict[Hashable, _Samples]:
        kinds = defaultdict[Hashable, dict[str, torch.Tensor]](dict)
        for name, each in itertools.islice(self._in(self._places).items(), _MOST_TENSORS):
            kinds[each.device, each.dtype][name] = each
        return {kind: _Samples(same) for kind, same in kinds.items()}

    def note(self) -> None:
        self._then = self._now() if self._places else {}

    def have_changed(self) -> bool:
        now = self._now() if self._then else {}
        return any(self._then[kind].differ(now[kind]) for kind in self._then.keys() & now.keys())


class _Samples:
    """These are the versions of some tensors of one type, and some values, since a write through `.data` has none."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        pieces = [sample(each) if each.numel() > 1 else each.detach().flatten() for each in tensors.values()]
        self._versions = {(name, id(each)): each._version for name, each in tensors.items()}
        self._counts = {(name, each.shape): piece.numel() for (name, each), piece in zip(tensors.items(), pieces)}
        self._values = torch.cat(pieces)

    def differ(self, later: _Samples) -> bool:
        """A tensor that is new, or has got another shape, is a cache."""
        if any(later._versions.get(key, version) != version for key, version in self._versions.items()):
            return True
        shared = [key for key, count in self._counts.items() if later._counts.get(key) == count]
        return bool(shared) and not self._bytes(shared).equal(later._bytes(shared))

    def _bytes(self, keys: list[tuple[str, torch.Size]]) -> torch.Tensor:
        if keys == list(self._counts):
            return self._values.view(torch.uint8)
        pieces = dict(zip(self._counts, self._values.split(list(self._counts.values()))))
        return torch.cat([pieces[key] for key in keys]).view(torch.uint8)
