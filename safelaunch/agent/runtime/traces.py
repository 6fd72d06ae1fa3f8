"""What a pass leaves behind beside its result: seeing it, and taking it back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy, buffers, operators, own_code, places, tier
from safelaunch.agent.runtime.hook_tables import HookTables
from safelaunch.agent.runtime.places import ABSENT, SCALARS, Encoded, Items, Place

_SAMPLE = 32


def listeners(model: nn.Module, *, to_gradients: bool = False) -> str | None:
    """The script's own hooks would hear of each part, and of each recomputation."""
    for name, module in model.named_modules():
        tables = [module._backward_hooks, *(each._backward_hooks or {} for each in module.parameters(recurse=False))]
        tables += [] if to_gradients else [module._forward_pre_hooks, module._forward_hooks]
        if any(places.is_the_scripts(hook) for table in tables for hook in table.values()):
            return f"a hook listens on `{name or 'the model'}`"
    return None


@contextlib.contextmanager
def unheard(parameters: Iterable[Any]) -> Iterator[None]:
    """The script's own hooks on the parameters are not called."""
    tables = [table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks) if table]
    before = [(table, dict(table)) for table in tables]
    for table, hooks in before:
        for key in (key for key, hook in hooks.items() if places.is_the_scripts(hook)):
            del table[key]
    try:
        yield
    finally:
        for table, hooks in before:
            table.update(hooks)


def tensors_in(
    found: Iterable[tuple[Place, dict[Any, Any]]], *, with_shards: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    for place, values in found:
        for key, value in values.items():
            many = (value.items or ()) if type(value) is Items else value if type(value) is tuple else None
            for index, held in [("", value)] if many is None else enumerate(many):
                each = anatomy.shard(held) if with_shards else held
                if tier.is_plain(each) and not (each.is_nested or each.is_quantized or _is_freed(each)):
                    yield f"{place.path(key)}.{index}".strip("."), each


def _is_freed(tensor: torch.Tensor) -> bool:
    """A sharding library keeps the tensor that it gathers into, and takes only its memory away."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view into the middle of its storage, which takes no memory on a card. It shows writes through `.data` too."""
    count = min(_SAMPLE, tensor.numel() // 2) * (0 not in tensor.stride())
    return tensor.detach().as_strided((count,), (1,), tensor.storage_offset() + tensor.numel() // 2 * bool(count))


def fingerprint(tensor: torch.Tensor) -> str:
    return repr((sample(tensor) if tensor.numel() > 1 else tensor).tolist())


def total(tensor: torch.Tensor) -> str:
    """It shows a write to any of the values. As text, so that NaN is the same as NaN."""
    return repr(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item())


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


class Variables:
    """These are the values that a model's code can reach, as they were at one moment."""

    def __init__(self, model: nn.Module, *others: Any, is_sharded: bool = False) -> None:
        """`others` are objects whose code or values take part in the pass."""
        search = places.Search(is_sharded=is_sharded)
        search.enter("", model)
        for other in others:
            search.enter(type(other).__name__, other)
        self._then, self._codes, self.hooks = search.found, search.codes, HookTables(search.modules)
        self._is_trained: Callable[[torch.Tensor], bool] = has_gradient
        self._storages: list[tuple[str, torch.Tensor, int]] = []
        self._samples: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # of the tensors that are too large to copy
        self._tensors: list[tuple[str, torch.Tensor, int, torch.Tensor | None]] = []

    def now(self) -> Variables:
        """The same places, as they are now."""
        later = object.__new__(Variables)
        later._then = [(place, place.read()) for place, _ in self._then]
        later.hooks = HookTables(self.hooks.modules)
        later._tensors, later._storages, later._samples = [], [], []
        return later

    def places(self) -> list[Place]:
        return [place for place, _ in self._then]

    def items(self) -> Iterator[tuple[Place, Any, Any]]:
        return ((place, key, value) for place, values in self._then for key, value in values.items())

    def unsaved(self, model: nn.Module) -> Iterator[tuple[Place, Any, Any]]:
        """The items that are not in the model's `state_dict`."""
        weights = {id(each._parameters) for each in model.modules()}
        passing = {id(each._buffers): each._non_persistent_buffers_set for each in model.modules()}
        for place, key, value in self.items():
            is_weight = id(place.holder) in weights or isinstance(place, places.Trainable)
            if not is_weight and (id(place.holder) not in passing or key in passing[id(place.holder)]):
                yield place, key, value

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return tensors_in(self._then)

    def named(self) -> set[str]:
        """The attributes that the job's own functions on the way name."""
        return {name for code in self._codes for name in code.co_names}

    def only_added_to(self) -> set[str]:
        """The names of such lists, in all of the job's functions and in its script."""
        running = (each.f_code for each in own_code.frames() if own_code.is_own(each.f_code.co_filename))
        uses = list(map(own_code.uses, (*self._codes, *own_code.codes(), *running)))
        return set[str]().union(*(each[0] for each in uses)).difference(*(each[1] for each in uses))

    def iterator(self) -> str | None:
        """What a pass takes from one cannot be seen, or put back."""
        found = ((place, key) for place, key, value in self.items() if is_a_stream(type(value)))
        return next((place.path(key) for place, key in found), None)

    def with_tensors(self, *, copies: bool, is_trained: Callable[[torch.Tensor], bool] = has_gradient) -> Variables:
        """Writes in place are seen too. With `copies`, those to small, untrained tensors can be taken back."""
        self._is_trained = is_trained
        for name, tensor in self.tensors():
            is_kept = copies and not is_trained(tensor)
            is_copied = is_kept and tensor.numel() <= buffers.MOST_VALUES
            self._storages += [] if tier.holds(tensor) else [(name, tensor, operators.storage_of(tensor))]
            if not tensor.is_inference():
                self._tensors.append((name, tensor, tensor._version, tensor.detach().clone() if is_copied else None))
            if is_kept and not is_copied:
                self._samples.append((name, tensor, sample(tensor).clone()))
        return self

    def differences(self) -> Iterator[tuple[Place, Any, Any, Any]]:
        """Each with its key, the value then, and the value now."""
        for place, then in self._then:
            now = place.read()
            for key in {**then, **now}:
                old, new = then.get(key, ABSENT), now.get(key, ABSENT)
                if not (
                    old is new or (type(old) is type(new) and type(old) in (*SCALARS, Items, Encoded) and old == new)
                ):
                    yield place, key, old, new

    def changes(self) -> dict[str, Any]:
        """By name, each with as much of its new value as two runs of one pass must agree on."""
        found = {place.path(key): _outline(new) for place, key, _, new in self.differences()}
        return {**found, **dict.fromkeys(self.written())}

    def written(self) -> list[str]:
        return [name for name, tensor, version, _ in self._tensors if tensor._version != version] + self._replaced()

    def written_tensors(self, *, by_value: bool) -> dict[str, torch.Tensor]:
        """A write through `.data` shows only `by_value`, which waits for the device."""
        names = set(self.written())
        if by_value:
            copied = ((name, each, copy) for name, each, _, copy in self._tensors if copy is not None)
            names.update(self._with_other_samples(), (name for name, each, copy in copied if _differs(each, copy)))
        return {name: tensor for name, tensor in self.tensors() if name in names} if names else {}

    def has_its_values(self, tensor: torch.Tensor) -> bool:
        """As far as a copy shows. DDP writes to all buffers before each forward."""
        return any(each is tensor and copy is not None and copy.equal(each) for _, each, _, copy in self._tensors)

    def _replaced(self) -> list[str]:
        """Through `.data`, other than by an offload of ours."""
        return [
            name for name, each, was in self._storages if operators.storage_of(each) != was and not tier.holds(each)
        ]

    def restore(self) -> str | None:
        """Gives the name of a tensor or an array whose values are lost."""
        self.hooks.restore()
        changed = list(self.differences())
        for place, key, old, _ in changed:
            place.put(key, old)
        arrays = (each.name for each, key, old, _ in changed if type(old) is Encoded and each.read()[key] != old)
        for _, tensor, _, copy in self._tensors:
            if copy is not None and copy.shape == tensor.shape and 0 not in tensor.stride():
                tensor.data.copy_(copy)
        return next(arrays, None) or self.lost()

    def lost(self) -> str | None:
        """The name of a tensor that has been written to, and cannot be put back."""
        counted = (name for name, tensor, version, copy in self._tensors if copy is None and tensor._version != version)
        return next(itertools.chain(counted, self._replaced(), self._with_other_samples()), None)

    def _with_other_samples(self) -> Iterator[str]:
        return (name for name, tensor, then in self._samples if fingerprint(tensor) != repr(then.tolist()))

    @contextlib.contextmanager
    def as_then(self) -> Iterator[None]:
        """Afterwards, all is as it is now."""
        now = self.now().with_tensors(copies=True, is_trained=self._is_trained) if self._tensors else self.now()
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Inputs:
    """These are a call's tensors as they were before it. Those of inference mode do not count their changes."""

    def __init__(self, values: Iterable[Any], *, is_careful: bool) -> None:
        tensors = [each for each in values if tier.is_plain(each) and not (each.is_nested or each.is_quantized)]
        self._counted = [(each, each._version) for each in tensors if not each.is_inference()]
        self._summed = [(each, each.sum()) for each in tensors if is_careful and each.is_inference()]

    def have_changed(self) -> bool:
        is_counted = any(each._version != version for each, version in self._counted)
        return is_counted or any(not each.sum().equal(total) for each, total in self._summed)


def _differs(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """One that an offload has moved is taken to be the same."""
    is_comparable = (tensor.shape, tensor.dtype, tensor.device) == (copy.shape, copy.dtype, copy.device)
    return is_comparable and not (tier.holds(tensor) or copy.equal(tensor) or total(copy) == "nan")


def _outline(value: Any) -> Any:
    return value.length if type(value) is Items else value if type(value) in (int, bool, str, Encoded) else None


def is_a_stream(kind: type) -> bool:
    return hasattr(kind, "__next__") and not hasattr(kind, "write")
