"""Weights and optimizer state, to files and back, with no collective and no second copy in memory."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint import same_objects
from safelaunch.agent.checkpoint.plain_values import digest
from safelaunch.agent.runtime import anatomy, rng, tier, traces
from safelaunch.agent.runtime.patching import wrapped

WEIGHTS = "pytorch_model.bin"
_FROZEN_BYTES = 256 * 2**20  # above this, weights that never train are left out: the script loads them itself


def write(value: Any, path: Path) -> None:
    draft(value, path)()


def draft(value: Any, path: Path) -> Callable[[], object]:
    """Writes a file that no receipt lists, and returns what gives it its name."""
    hidden = path.with_name(f".{path.name}.tmp")
    torch.save(value, hidden)
    return lambda: hidden.replace(path)


def read(path: Path) -> Any:
    """The tensors are views of the file, and must be copied before anything writes to them."""
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)


def trusted() -> contextlib.AbstractContextManager[None]:
    """Around a library's loading of what this run wrote. Older releases cannot read it under torch's safe default."""
    return wrapped(torch, "load", lambda load, *args, **options: load(*args, **{"weights_only": False, **options}))


def _optimizer_file(path: Path, index: int) -> Path:
    return path / f"optimizer{index or ''}.pt"


def untrained_digest(parameters: list[Any], optimizers: list[Any]) -> str:
    """Tells whether the script has made the same frozen weights again, where a checkpoint leaves them out."""
    stepped = set(anatomy.stepped(optimizers))
    frozen = [parameter for parameter in parameters if parameter not in stepped and tier.is_plain(parameter)]
    return rng.digest([parameter.detach().flatten()[:8].cpu().bfloat16() for parameter in frozen])


def share_of(optimizer: Any) -> Any:
    """`ZeroRedundancyOptimizer` has this rank's state in an inner one. Its own `state_dict` may be an old one."""
    return vars(optimizer).get("optim") if hasattr(optimizer, "consolidate_state_dict") else None


def trained_digest(optimizers: list[Any]) -> str:
    """Of a few values of each trained weight and of its optimizer's state."""
    return digest(list(map(traces.fingerprint, trained(optimizers))))


def trained(optimizers: list[Any]) -> list[torch.Tensor]:
    states = [
        (weight, (share_of(each) or each).state.get(weight, {}))
        for each in optimizers
        for weight in anatomy.stepped([each])
    ]
    held = (each for weight, state in states for each in (weight, *(state[key] for key in sorted(state, key=str))))
    return [each for each in held if tier.is_plain(each) and each.numel() > 1]


def state_digest(optimizers: list[Any]) -> str:
    """Of a few values of each tensor in their state."""
    states = (state for each in optimizers for state in list(each.state.values()))
    values = (anatomy.shard(value) for state in states if type(state) is dict for value in state.values())
    return digest([traces.fingerprint(each) for each in values if tier.is_plain(each)])


def is_there(path: Path, optimizers: list[Any]) -> bool:
    """All that `save_whole` writes."""
    return all(each.exists() for each in (path / WEIGHTS, *(_optimizer_file(path, i) for i in range(len(optimizers)))))


def save_whole(path: Path, buffers: dict[str, Any], named: dict[str, Any], optimizers: list[Any]) -> None:
    """`named` are the model's parameters: it may show stand-ins for them now. Its `state_dict` may copy or gather."""
    stepped = set(anatomy.stepped(optimizers))
    frozen = [parameter for parameter in named.values() if parameter not in stepped]
    keeps_frozen = all(map(tier.is_plain, frozen)) and sum(map(anatomy.size, frozen)) <= _FROZEN_BYTES
    kept = {name: parameter for name, parameter in named.items() if keeps_frozen or parameter in stepped}
    write({name: tensor.detach() for name, tensor in {**kept, **buffers}.items()}, path / WEIGHTS)
    for index, optimizer in enumerate(optimizers):
        others = [parameter.detach() for parameter in outside([optimizer], named.values())]
        write({**_state_of(optimizer), **({"parameters": others} if others else {})}, _optimizer_file(path, index))


def _state_of(optimizer: Any) -> dict[str, Any]:
    if share := share_of(optimizer):
        groups = [{**group, "params": None} for group in optimizer.param_groups]
        return {"share": share.state_dict(), "rank": optimizer.rank, "groups": groups}
    return dict(optimizer.state_dict())


def outside(optimizers: list[Any], parameters: Iterable[Any]) -> list[Any]:
    """What the optimizers train beside these."""
    owned = set(parameters)
    return [parameter for parameter in anatomy.stepped(optimizers) if parameter not in owned]


@torch.no_grad()
def load_whole(path: Path, model: nn.Module, named: dict[str, Any], optimizers: list[Any]) -> None:
    weights, places = read(path / WEIGHTS), {**named, **anatomy.lasting_buffers(model)}
    stepped = set(anatomy.stepped(optimizers))
    if missing := [name for name, parameter in named.items() if parameter in stepped and name not in weights]:
        raise ValueError(f"{path} lacks the trained weights {missing[0]}")
    for name, tensor in weights.items():
        places[name].copy_(tensor)
    for index, optimizer in enumerate(optimizers):
        saved = read(_optimizer_file(path, index))
        for parameter, tensor in zip(outside([optimizer], named.values()), saved.pop("parameters", ())):
            parameter.copy_(tensor)
        (_load_share if "share" in saved else _load_state)(optimizer, saved)


def _load_share(optimizer: Any, saved: dict[str, Any]) -> None:
    for group, then in zip(optimizer.param_groups, saved["groups"]):
        group.update({**then, "params": group["params"]})
    if saved["rank"] == optimizer.rank:
        _load_state(share_of(optimizer), saved["share"])
    elif saved["share"]["state"]:
        raise ValueError(f"rank {optimizer.rank} has not saved its share of the optimizer")


def _load_state(optimizer: Any, saved: dict[str, Any]) -> None:
    with same_objects.kept([optimizer]):
        optimizer.load_state_dict(saved)
    _undo_casts(optimizer, saved.get("state", {}))
    for state in optimizer.state.values():
        on_host = {k: v for k, v in state.items() if torch.is_tensor(v) and v.is_cpu and not tier.is_paged(v)}
        state.update({name: value.clone() for name, value in on_host.items() if not tier.holds(value)})


def _undo_casts(optimizer: Any, saved: dict[Any, Any]) -> None:
    """torch gives a state the dtype of its weight, which would round a master copy of one in half precision."""
    for index, weight in enumerate(anatomy.stepped([optimizer])):
        state = optimizer.state.get(weight, {})
        for name, then in saved.get(index, {}).items():
            if torch.is_tensor(then) and torch.is_tensor(now := state.get(name)) and now.dtype != then.dtype:
                state[name] = then.to(now.device, copy=True)


@torch.no_grad()
def load_parameters(path: Path, named: dict[str, Any], optimizers: list[Any]) -> None:
    for name, tensor in read(path / WEIGHTS).items():
        if name in named:
            named[name].copy_(tensor)
    for index, optimizer in enumerate(optimizers):
        if others := outside([optimizer], named.values()):
            for parameter, tensor in zip(others, read(_optimizer_file(path, index))["parameters"]):
                parameter.copy_(tensor)


def save_shards(path: Path, shards: list[torch.Tensor], optimizers: list[Any]) -> None:
    states = []
    for optimizer in optimizers:
        saved = optimizer.state_dict()
        items = saved["state"].items()
        spread = {i: [name for name, value in state.items() if hasattr(value, "_local_tensor")] for i, state in items}
        local = {i: {name: anatomy.local(value) for name, value in state.items()} for i, state in items}
        states.append({**saved, "state": local, "spread": spread})
    write({"shards": [shard.detach() for shard in shards], "optimizers": states}, path)


@torch.no_grad()
def load_shards(path: Path, shards: list[torch.Tensor], optimizers: list[Any]) -> None:
    saved = read(path)
    if [shard.shape for shard in shards] != [shard.shape for shard in saved["shards"]]:
        raise ValueError(f"{path} was written for another model or another sharding")
    for shard, tensor in zip(shards, saved["shards"]):
        shard.copy_(tensor)
    for optimizer, states in zip(optimizers, saved["optimizers"]):
        parameters = anatomy.stepped([optimizer])
        for index, state in states["state"].items():
            for name, value in state.items():
                if name in states["spread"][index]:
                    state[name] = torch.zeros_like(parameters[index], dtype=value.dtype)
                    anatomy.local(state[name]).copy_(value)
                elif torch.is_tensor(value):
                    state[name] = value.clone()
        with same_objects.kept([optimizer]):
            optimizer.load_state_dict({"state": states["state"], "param_groups": states["param_groups"]})
