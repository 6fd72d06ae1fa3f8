"""Which parameters an interrupted backward had finished, and how a redo leaves those out."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import nn


def versions(parameters: Sequence[Any]) -> list[int]:
    return [-1 if (gradient := parameter.grad) is None else gradient._version for parameter in parameters]


def changed(parameters: Sequence[Any], before: list[int]) -> frozenset[Any]:
    return frozenset(p for p, old, new in zip(parameters, before, versions(parameters)) if old != new)


def are_consumed_in_backward(parameters: Sequence[Any]) -> bool:
    """An optimizer that steps from a hook has written to the weights by the time that backward fails."""
    return any(getattr(parameter, "_post_accumulate_grad_hooks", None) for parameter in parameters)


@contextlib.contextmanager
def left_out(parameters: Collection[Any]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


@contextlib.contextmanager
def unheard(model: nn.Module) -> Iterator[None]:
    """Stand-ins take the parameters' place, so that the hooks on those do not hear of the gradients."""
    places = [(m._parameters, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
    stand_ins = {p: nn.Parameter(p.data) for _, _, p in places if p.requires_grad}
    for parameter, stand_in in stand_ins.items():
        stand_in.grad = parameter.grad
    for owner, name, parameter in places:
        owner[name] = stand_ins.get(parameter, parameter)
    try:
        yield
    finally:
        for owner, name, parameter in places:
            owner[name] = parameter
        for parameter, stand_in in stand_ins.items():
            parameter.grad = stand_in.grad
