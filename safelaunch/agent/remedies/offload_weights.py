"""Keeps weights in the tier below, and fetches a frozen layer's for as long as it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import tier
from safelaunch.agent.runtime.patching import wrap_marked
from safelaunch.agent.runtime.worker import Worker

_HOME = "safelaunch_home"


def obstacle(site: Site) -> str | None:
    plain = any(tier.is_plain(parameter) and parameter.ndim == 2 for parameter in site.strategy.parameters)
    return None if plain else "the weights are quantised"


def take(site: Site) -> None:
    model, on_host = site.strategy.model, site.strategy.memory.name == "cpu"
    # Models tell their device by their first parameter.
    stay = set() if on_host else {next(model.parameters())}
    homes = {parameter: parameter.device for parameter in model.parameters()}  # before a tied one has moved
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None or weight in stay or not tier.is_plain(weight) or weight.ndim != 2:
            continue
        if _may_move(weight) and (on_host or (weight.is_cuda and not weight.requires_grad)):
            weight.data = tier.evict(site.worker, weight)
        # A trainable weight is only ever evicted to a mapped file, where it can be used as it lies.
        if tier.holds(weight) and not (on_host and isinstance(module, nn.Embedding)):
            vars(module).setdefault(_HOME, homes[weight])
    wrap_marked(nn.Module, "_call_impl", _HOME, _fetching)


def _may_move(weight: Any) -> bool:
    return tier.is_worth_evicting(weight) and not tier.is_held_elsewhere(weight)


def _fetching(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Also for a copy of the layer, which the script may have moved since."""
    below, where = module._parameters["weight"], vars(module)[_HOME]
    is_wanted_on_a_card = any(getattr(value, "is_cuda", False) for value in (*args, *kwargs.values()))
    if below.requires_grad and below.is_cpu and is_wanted_on_a_card:  # it has been unfrozen
        below.data = tier.fetch(below, where)
    if below.requires_grad or not (tier.holds(below) if where.type == "cpu" else below.is_cpu and is_wanted_on_a_card):
        return original(module, *args, **kwargs)
    fetched = tier.fetch(below, where)
    address, checksum = fetched.untyped_storage().data_ptr(), tier.checksum(fetched)

    def pack(tensor: torch.Tensor) -> Any:
        is_weight = tier.is_plain(tensor) and tensor.untyped_storage().data_ptr() == address
        return (tier.view(below.untyped_storage(), tensor), where) if is_weight else tensor.detach()

    module._parameters["weight"] = fetched
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, tier.unpack):
            return original(module, *args, **kwargs)
    finally:
        left, module._parameters["weight"] = module._parameters["weight"], below
        if tier.checksum(left) != checksum:  # nothing else would show a write through `.data`
            _write_back(left, below)


def _write_back(left: torch.Tensor, below: torch.Tensor) -> None:
    if (left.shape, left.dtype) == (below.shape, below.dtype):
        below.data.copy_(left.detach())
    else:
        below.data = left.detach().to(below.device)


def from_the_start(worker: Worker) -> None:
    """For a model that does not fit while it is built on the host: each weight moves as soon as it is made."""

    def registered(module: nn.Module, name: str, parameter: Any) -> None:
        if _may_move(parameter) and parameter.device.type == "cpu" and worker.loop is None:
            parameter.data = tier.evict(worker, parameter)

    nn.modules.module.register_module_parameter_registration_hook(registered)
