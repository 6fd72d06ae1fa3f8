"""The operations of a trial: dropout drops nothing, and writes to the job's tensors can be taken back."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from safelaunch.agent.runtime import graph, operators, tier

_COMPARISONS = {torch.ops.aten.ne.Scalar, torch.ops.aten.eq.Scalar}
_PICKING = {torch.ops.aten.index, torch.ops.aten.masked_select, torch.ops.aten.nonzero}
_COUNTING = {torch.ops.aten.sum, torch.ops.aten.mean, torch.ops.aten.count_nonzero}
_CROSS_ENTROPIES, _MEAN = {torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default}, 1


class Sandbox(TorchDispatchMode):
    """Under this mode every mask is full. Any other random draw stays, and so shows as a difference."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """`tensors` are the job's, with their names."""
        super().__init__()
        self.halves: set[torch.dtype] = set()  # the types of half precision that results have had
        self.saw_dropout_on_host = self.saw_class_weights = self.saw_mask_counted = self.saw_noise = False
        self.numbers: dict[int, torch.Tensor] = {}  # the results that are one number, by the place of their nodes
        self._masks: weakref.WeakSet[Any] = weakref.WeakSet()  # storages of full masks, and of what is made of them
        self.special: set[int] = set()  # the labels that the pass ignores, or compares with
        self.writes: Counter[str] = Counter()
        named = list(tensors)
        self._held = [(name, tensor, tensor.data) for name, tensor in named if not tier.holds(tensor)]
        self._names = {operators.storage_of(tensor): name for name, tensor in named}
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = dict(kwargs or {}), torch.ops.aten
        if operation is aten.bernoulli_.float or (operation is aten.native_dropout.default and args[2] is not False):
            self.saw_dropout_on_host |= args[0].is_cpu
            if operation is aten.bernoulli_.float:
                self._masks.update([args[0].untyped_storage()] if tier.is_plain(args[0]) else [])
                return args[0].fill_(1)
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        is_recurrent = "cudnn_rnn" in getattr(operation, "__name__", "")  # or else it may be a fused attention
        if (place := _place_of(operation, "dropout" if is_recurrent else "dropout_p")) is not None:
            args = tuple(0.0 if index == place else value for index, value in enumerate(args))
            kwargs.pop("dropout_p", None)
        elif torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ()):
            self.saw_noise |= operation is not aten.native_dropout.default
        place = 1 if operation in _COMPARISONS else _place_of(operation, "ignore_index")
        if place is not None and place < len(args) and type(args[place]) is int:
            self.special.add(args[place])
        if operation in _CROSS_ENTROPIES and args[2] is not None and args[3] == _MEAN:
            self.saw_class_weights |= len(set(args[2].tolist()) - {0}) > 1
        for tensor in operators.written_by(operation, args, kwargs):
            if (name := self._names.get(operators.storage_of(tensor))) is not None:
                self.writes[name] += 1
                self._before.append((tensor, tensor.to("cpu", copy=True)))
        result = operation(*args, **kwargs)
        if (dtype := getattr(result, "dtype", None)) in (torch.float16, torch.bfloat16):
            self.halves.add(dtype)
        first = result[0] if type(result) is tuple and result else result
        if type(first) is torch.Tensor and not first.ndim and first.is_floating_point() and torch.is_grad_enabled():
            self.numbers.setdefault(graph.nodes_made() - 1, first.clone())
        if self._masks and tier.is_plain(first):
            self._follow_masks(operation, args, first)
        return result

    def _follow_masks(self, operation: Any, args: Any, result: torch.Tensor) -> None:
        """Dropout only scales values. A mask that is counted, or picks labels, decides how the rows are weighted."""
        given = [each for arg in args for each in (arg if type(arg) is list else [arg]) if tier.is_plain(each)]
        masks = [each for each in given if each.untyped_storage() in self._masks]
        if not masks:
            return
        kind = getattr(operation, "overloadpacket", None)
        is_counted = kind in _COUNTING and result.numel() == 1
        is_picking = kind in _PICKING and any(each.dtype == torch.bool for each in masks)
        self.saw_mask_counted |= is_counted or is_picking or operation in _CROSS_ENTROPIES
        if len(masks) == len(given) or not result.is_floating_point():
            self._masks.add(result.untyped_storage())
        else:
            self._masks.discard(result.untyped_storage())

    def note_replaced(self) -> None:
        """An assignment to a tensor's `.data` is no operation, and shows only afterwards."""
        self.writes.update(
            name for name, tensor, data in self._held if operators.storage_of(tensor) != operators.storage_of(data)
        )

    def undo(self) -> None:
        for _, tensor, data in self._held:
            if operators.storage_of(tensor) != operators.storage_of(data):
                tensor.data = data
        while self._before:
            tensor, values = self._before.pop()
            tensor.data.copy_(values)


@functools.cache
def _place_of(operation: Any, argument: str) -> int | None:
    names = [each.name for each in operation._schema.arguments] if hasattr(operation, "_schema") else []
    return names.index(argument) if argument in names else None
