"""Tensors that stand in for a result which is computed only if it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_DESCRIPTIONS = {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__", "element_size", "is_contiguous"}
_PROPERTIES = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "layout", "grad_fn", "is_sparse"}


def as_now(function: Callable[..., Any], kind: str, *, with_graph: bool = True) -> Callable[..., Any]:
    """Whenever it is called, it runs in the precision of now and, `with_graph`, makes a graph if one is made now."""
    autocast, grad = (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)), torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        with torch.autocast(kind, *autocast), torch.set_grad_enabled(grad if with_graph else torch.is_grad_enabled()):
            return function(*args)

    return run


def is_description(function: Any) -> bool:
    """It asks about a tensor, and needs none of its values."""
    name = getattr(function, "__name__", "")
    return name in _DESCRIPTIONS or (name == "__get__" and function.__self__.__name__ in _PROPERTIES)


class StandIn(torch.Tensor):
    """It has a shape and no values. Whatever needs those gets the real tensor, or else an error."""

    rung: str

    @classmethod
    def outline(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        _unwrap_for_functions()
        trains = torch.is_grad_enabled() and dtype.is_floating_point
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, requires_grad=trains)
        if trains:
            with torch._C.DisableTorchFunctionSubclass():
                made.register_hook(cls._refuse_gradient)
        return made

    def made_real(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def _refuse_gradient(cls, _: torch.Tensor) -> None:
        """Only code that has gone round `__torch_function__` sends one here, from where it would reach no weight."""
        raise RuntimeError(f"{cls.rung} cannot stand in for a tensor that an extension takes a gradient for")

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(f"{cls.rung} cannot stand in for a tensor in {function}")


def made_real(value: Any) -> Any:
    return value.made_real() if isinstance(value, StandIn) else value


@functools.cache
def _unwrap_for_functions() -> None:
    """An `autograd.Function`, such as a fused cross-entropy, ties its graph to its arguments as they are given.

    The patch lies below `Function.apply`, which libraries bind to a name of their own when they are imported."""
    base = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, cls).apply(*map(made_real, args), **{name: made_real(v) for name, v in kwargs.items()})

    base.apply = classmethod(apply)
