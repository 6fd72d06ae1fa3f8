"""The parameters' gradients: which of them a backward had finished, and who else works on them in a pass."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import graph, tier, traces
from safelaunch.agent.runtime.patching import replaced

_SPREADING = ("deepspeed.", "torch.distributed.", "torch.nn.parallel.")  # they know of the parts of a batch


def versions(parameters: Sequence[Any]) -> list[int]:
    return [-1 if (gradient := parameter.grad) is None else gradient._version for parameter in parameters]


def changed(parameters: Sequence[Any], before: list[int]) -> frozenset[Any]:
    return frozenset(p for p, old, new in zip(parameters, before, versions(parameters)) if old != new)


def are_consumed_in_backward(parameters: Sequence[Any]) -> bool:
    """An optimizer that steps from a hook has written to the weights by the time that backward fails."""
    return any(getattr(parameter, "_post_accumulate_grad_hooks", None) for parameter in parameters)


@contextlib.contextmanager
def left_out(parameters: Collection[Any], roots: Sequence[torch.Tensor]) -> Iterator[None]:
    """Around one backward. They, or their stand-ins, get none of its gradients, and their hooks hear of none."""
    addresses = {parameter.data_ptr() for parameter in parameters if tier.is_plain(parameter)}
    leaves = (node for node in graph.behind([root.grad_fn for root in roots]) if hasattr(node, "variable"))
    with traces.unheard(parameters), contextlib.ExitStack() as stack:
        for node in leaves:
            leaf = node.variable
            if leaf in parameters or (type(leaf) is nn.Parameter and leaf.data_ptr() in addresses):
                stack.enter_context(node.register_prehook(lambda _: (None,)))
        yield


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


@contextlib.contextmanager
def hidden(on_use: Callable[[], None]) -> Iterator[None]:
    """From the job's code, which may clip or perturb by them. `on_use` is told when it looks for one."""
    real: Any = torch.Tensor.grad

    def is_hidden() -> bool:
        if is_the_jobs := _is_the_jobs(sys._getframe(2)):
            on_use()
        return is_the_jobs

    def get(parameter: Any) -> Any:
        return None if is_hidden() else real.__get__(parameter)

    def put(parameter: Any, gradient: Any) -> None:
        if not is_hidden():
            real.__set__(parameter, gradient)

    with replaced(nn.Parameter, "grad", property(get, put)):
        yield


def _is_the_jobs(frame: FrameType | None) -> bool:
    """The first caller outside torch decides."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_a_move = module == "torch.nn.modules.module" and frame.f_code.co_name == "_apply"  # as in `layer.to(dtype)`
        if is_a_move or module.startswith((*_SPREADING, "safelaunch.")):
            return False
        if not module.startswith("torch."):
            return True
        frame = frame.f_back
    return False
