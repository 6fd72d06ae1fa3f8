"""Dropout that drops nothing, so that a batch and its parts can be compared."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Noiseless(TorchDispatchMode):
    """Under this mode every mask is full. Any other random draw stays, and so shows as a difference."""

    supports_higher_order_operators = True
    saw_half = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = dict(kwargs or {}), torch.ops.aten
        if operation is aten.bernoulli_.float:
            return args[0].fill_(1)
        if operation is aten.native_dropout.default and args[2] is not False:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if (place := _place_of_rate(operation)) is not None:  # in a fused attention
            args = tuple(0.0 if index == place else value for index, value in enumerate(args))
            kwargs.pop("dropout_p", None)
        result = operation(*args, **kwargs)
        self.saw_half |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        return result


@functools.cache
def _place_of_rate(operation: Any) -> int | None:
    names = [each.name for each in operation._schema.arguments] if hasattr(operation, "_schema") else []
    return names.index("dropout_p") if "dropout_p" in names else None
