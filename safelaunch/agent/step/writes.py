"""Sees whether a split batch that was not checked has written to a tensor, which each of its parts would do."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from safelaunch.agent.runtime import anatomy, tier
from safelaunch.agent.runtime.places import Place
from safelaunch.agent.runtime.traces import Variables, sample, tensors_in

_MOST_TENSORS = 1024


class Buffers:
    """These are a model's buffers, which a forward may write to only now and then."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._buffers = [each for each in anatomy.lasting_buffers(model).values() if not each.is_inference()]
        self.note()

    def note(self) -> None:
        self._versions = [each._version for each in self._buffers]

    def have_changed(self) -> bool:
        return self._versions != [each._version for each in self._buffers]


class Tensors:
    """These are the other tensors that a pass can reach and does not train, such as an average of the weights."""

    def __init__(self, variables: Variables, is_left_out: Callable[[torch.Tensor], bool]) -> None:
        self._is_left_out = is_left_out
        self._places = [place for place in variables.places() if self._in([place])]
        self.note()

    def _in(self, places: list[Place]) -> dict[str, torch.Tensor]:
        found = tensors_in((place, place.read()) for place in places)
        fixed = ((name, each) for name, each in found if not (each.requires_grad or each.is_inference()))
        return {name: each for name, each in fixed if not (self._is_left_out(each) or tier.holds(each))}

    def _now(self) -> tuple[dict[str, tuple[int, int]], dict[Hashable, torch.Tensor]]:
        """Their versions, and some of their values, since a write through `.data` is not counted."""
        found = dict(itertools.islice(self._in(self._places).items(), _MOST_TENSORS))
        kinds = defaultdict[Hashable, dict[str, torch.Tensor]](dict)
        for name, each in found.items():
            kinds[each.device, each.dtype][name] = each
        values: dict[Hashable, torch.Tensor] = {
            (kind, *((name, each.shape) for name, each in same.items())): torch.cat(
                [sample(each) if each.numel() > 1 else each.flatten() for each in same.values()]
            ).view(torch.uint8)
            for kind, same in kinds.items()
        }
        return {name: (id(each), each._version) for name, each in found.items()}, values

    def note(self) -> None:
        self._then = self._now() if self._places else None

    def have_changed(self) -> bool:
        """One that has got another shape is a cache."""
        if not self._then:
            return False
        (versions, values), (versions_now, values_now) = self._then, self._now()
        pairs = ((versions[name], versions_now[name]) for name in versions.keys() & versions_now.keys())
        is_written = any(then[0] == now[0] and then[1] != now[1] for then, now in pairs)
        return is_written or any(not values[kind].equal(values_now[kind]) for kind in values.keys() & values_now.keys())
