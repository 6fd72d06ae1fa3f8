"""Keeps weights in the tier below, and fetches a frozen layer's for as long as it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safelaunch.agent.patching import wrap
from safelaunch.agent.remedies import tier
from safelaunch.agent.worker import Worker


def apply(worker: Worker, model: nn.Module) -> None:
    on_host = not any(parameter.is_cuda for parameter in model.parameters())
    # Models tell their device by their first parameter.
    stay = set() if on_host else {next(model.parameters())}
    homes = {parameter: parameter.device for parameter in model.parameters()}  # before a tied one has moved
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None or weight in stay or not tier.is_plain(weight) or weight.ndim != 2:
            continue
        if tier.is_worth_evicting(weight) and (on_host or (weight.is_cuda and not weight.requires_grad)):
            weight.data = tier.evict(worker, weight)
        # A trainable weight is only ever evicted to a mapped file, where it can be used as it lies.
        if tier.holds(weight) and not (on_host and isinstance(module, nn.Embedding)):
            wrap(module, "forward", _fetching(module, homes[weight]))


def _fetching(module: nn.Module, where: torch.device) -> Callable[..., Any]:
    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        below = module._parameters["weight"]
        if below.requires_grad:
            return original(*args, **kwargs)
        fetched = tier.fetch(below, where)
        address = fetched.untyped_storage().data_ptr()

        def pack(tensor: torch.Tensor) -> Any:
            is_weight = tier.is_plain(tensor) and tensor.untyped_storage().data_ptr() == address
            return (tier.view(below.untyped_storage(), tensor),) if is_weight else tensor.detach()

        module._parameters["weight"] = fetched
        try:
            with torch.autograd.graph.saved_tensors_hooks(
                pack, lambda p: tier.fetch(p[0], where) if type(p) is tuple else p
            ):
                return original(*args, **kwargs)
        finally:
            module._parameters["weight"] = below

    return forward


def from_the_start(worker: Worker) -> None:
    """For a model that does not fit while it is built on the host: each weight moves as soon as it is made."""

    def registered(module: nn.Module, name: str, parameter: Any) -> None:
        if tier.is_worth_evicting(parameter) and parameter.device.type == "cpu" and worker.loop is None:
            parameter.data = tier.evict(worker, parameter)

    nn.modules.module.register_module_parameter_registration_hook(registered)
