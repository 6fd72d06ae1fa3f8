"""The script's own tensors that follow the training, such as an average of the weights or the best ones so far."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from safelaunch.agent.checkpoint.plain_values import glance, is_a_generator
from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import anatomy, operators, own_code, places, tier, traces
from safelaunch.agent.strategies.base import Strategy

_SMALL, _MOST_SMALL = 4096, 2000
_ITEMS_COMPARED = 16


def stack(thread: int) -> list[FrameType]:
    frames, frame = list[FrameType](), sys._current_frames().get(thread)
    while frame:
        frames, frame = [frame, *frames], frame.f_back
    return frames


class Followers:
    """These are found by their names among the variables of the script's frames."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._shapes = {anatomy.shard(each).shape for each in (*strategy.parameters, *strategy.model.buffers())}
        self._at_start: dict[str, str] = {}
        self._outline: dict[str, str] = {}
        self.first_names: set[str] = set()
        self._modules: weakref.WeakSet[Any] = weakref.WeakSet()  # the sealed ones that the loop began with
        self._first: dict[str, weakref.ref[torch.UntypedStorage]] = {}

    def note_start(self, frames: list[FrameType], site: Site) -> None:
        self._modules.update(filter(_is_sealed, self._search(frames).modules))
        found = self.find(frames).items()
        self._at_start = {name: traces.fingerprint(each) for name, each in found if each.shape in self._shapes}
        self._outline, self.first_names = outline(site), {name for name, _ in found}
        shaped = ((name, each) for name, each in found if each.ndim and each.shape in self._shapes)
        self._first = {name: weakref.ref(each.untyped_storage()) for name, each in shaped}

    def are_others(self, frames: Iterable[FrameType]) -> bool:
        """Than those of a weight's shape that the loop began with, as when the next fold has made its own."""
        found = self.find(frames) if self._first else {}
        return any(
            name not in found or found[name].untyped_storage() is not then() for name, then in self._first.items()
        )

    def changes(self, site: Site) -> dict[str, str]:
        """To the model's variables since the loop began. By these, a replay sees that it has missed one."""
        return {name: value for name, value in outline(site).items() if value != self._outline.get(name)}

    def _is_like_a_weight(self, tensor: torch.Tensor) -> bool:
        return tensor.shape in self._shapes and tensor.numel() > _SMALL

    def _search(self, frames: Iterable[FrameType]) -> places.Search:
        search = places.Search(enters_stateful=True)
        search.leave_out(self._strategy.model)
        for frame in (frame for frame in frames if own_code.is_own(frame.f_code.co_filename)):
            search.add(places.Place(frame.f_code.co_name, dict(own_code.variables(frame))))
        return search

    def has_a_sealed_copy(self, frames: Iterable[FrameType]) -> bool:
        """A module that the loop has scripted or quantized keeps its weights where they cannot be loaded."""
        own = set(map(operators.storage_of, filter(tier.is_plain, self._strategy.parameters)))
        sealed = (each for each in self._search(frames).modules if each not in self._modules and _is_sealed(each))
        return any(own.isdisjoint(map(operators.storage_of, each.parameters())) for each in sealed)

    def find(self, frames: Iterable[FrameType]) -> dict[str, torch.Tensor]:
        """All but the model's own."""
        search, model = self._search(frames), self._strategy.model
        states = (state for each in self._strategy.optimizers for state in list(each.state.values()))
        moments = [each for state in states if type(state) is dict for each in state.values() if torch.is_tensor(each)]
        weights = map(anatomy.local, (*self._strategy.parameters, *model.buffers(), *moments))
        own = {operators.storage_of(each) for each in weights if tier.is_plain(each)}
        found = traces.tensors_in(search.found, with_shards=True)
        return {name: each for name, each in found if operators.storage_of(each) not in own}

    def drop_untouched(self, saved: dict[str, Any]) -> None:
        """Before a replay from another rank's checkpoint. That rank may have left alone what this one kept up."""
        twins = saved.get("followers", {})
        for name, first in self.find(stack(threading.get_ident())).items():
            if name in twins and first.dtype == twins[name].dtype and first.detach().cpu().equal(twins[name]):
                del twins[name]
                saved.get("versions", {}).pop(name, None)

    def began_apart(self, saved: dict[str, Any]) -> set[str]:
        """From the other rank's, as an average does that each rank has copied from its own random weights."""
        return {name for name, then in saved.get("starts", {}).items() if self._at_start.get(name, then) != then}

    def to_save(self, found: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The small ones, and those of a weight's shape that have changed, which spares a frozen second model."""
        small = [name for name, each in found.items() if _is_small(each)]
        large = [name for name, each in found.items() if self._is_like_a_weight(each) and each.grad_fn is None]
        changed = [name for name in large if traces.fingerprint(found[name]) != self._at_start.get(name)]
        twins = {name: found[name].detach() for name in (*small[:_MOST_SMALL], *changed)}
        return {
            "followers": twins,
            "starts": {name: self._at_start[name] for name in twins.keys() & self._at_start.keys()},
            "versions": {n: each._version for n, each in twins.items() if not each.is_inference()},
        }


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= 8 * _SMALL


def would_be_saved(tensor: torch.Tensor, twins: dict[str, Any]) -> bool:
    return _is_small(tensor) and len(twins) < _MOST_SMALL


def _is_sealed(module: torch.nn.Module) -> bool:
    return any(type(each) in (torch.ScriptObject, torch._C.ScriptModule) for each in vars(module).values())


def outline(site: Site) -> dict[str, str]:
    """Of all that the model's code, its gradients' hooks and its optimizers can reach, less what a checkpoint holds."""
    model = site.strategy.model
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    tables = [getattr(each, name, None) for each in model.parameters() for name in names]
    hooks = [hook for table in tables if table for hook in table.values() if places.is_the_scripts(hook)]
    hooks += site.strategy.own_hooks()
    items = site.variables(*hooks, *places.of_optimizers(site.strategy.optimizers)).unsaved(model)
    return {place.path(key): text for place, key, value in items if key != "training" and (text := _text(value))}


def _text(value: Any) -> str:
    if type(value) is places.Items:
        return "".join((str(value.length), *map(_text, (value.items or ())[-_ITEMS_COMPARED:])))
    if type(value) is tuple:
        return "".join(map(_text, value[-_ITEMS_COMPARED:]))
    if type(value) is places.Encoded and not is_a_generator(value):
        return repr(value.code)
    if type(value) is torch.Tensor and tier.is_plain(value) and not (value.is_nested or value.is_quantized):
        return glance(value)
    return repr(value) if type(value) in places.SCALARS else ""
