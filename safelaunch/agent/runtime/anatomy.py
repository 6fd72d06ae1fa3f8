"""Finds the parts of any model that remedies work on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
_MOST_STAGES = 7  # of a model such as Swin or a U-Net


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that repeat, in the order in which they were defined. TorchScript's take no hooks."""
    return [block for block in dict.fromkeys(_blocks(model)) if not isinstance(block, torch.jit.ScriptModule)]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    children = [unwrapped(child) for child in module.children()]
    kinds = Counter(type(child).__name__ for child in children)
    listed = isinstance(module, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    for child in children:
        count, inner = kinds[type(child).__name__], list(_blocks(child))
        deep = [each for each in inner if len(_matrices(each)) > 1]  # recomputing a single layer would save nothing
        holds_others = (
            isinstance(child, (nn.ModuleList, nn.ModuleDict))
            or (not listed and isinstance(child, nn.Sequential) and inner)
            or (not listed and len(deep) > count)  # a teacher and its student, or T5's encoder and decoder
            or (len(children) <= _MOST_STAGES and _is_a_stage(child, deep))
        )
        repeated = count > 1 or isinstance(module, nn.ModuleList)
        if child._modules and repeated and not holds_others and next(child.parameters(), None) is not None:
            yield child
        else:
            yield from inner


def _is_a_stage(module: nn.Module, inner: list[nn.Module]) -> bool:
    """It has blocks, and at most one layer that changes the size. Experts, and layers with adapters, have no norm."""
    inner = [block for block in inner if any("Norm" in type(each).__name__ for each in block.modules())]
    return len(set(map(type, inner))) < len(inner) and len(_matrices(module).difference(*map(_matrices, inner))) <= 1


def _matrices(module: nn.Module) -> set[nn.Parameter]:
    return {
        each for each in nn.Module.parameters(module) if not nn.parameter.is_lazy(each) and len(whole_shape(each)) > 1
    }


def head(model: nn.Module) -> nn.Module | None:
    """The layer that turns each token into logits."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings") and (found := module.get_output_embeddings()) is not None:
            return found if hasattr(found, "weight") else None
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if linears and linears[-1].out_features in vocabularies:
        return linears[-1]
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return next((each for each in reversed(linears) if id(each._parameters.get("weight")) in tables), None)


def stepped(optimizers: Iterable[Any]) -> list[Any]:
    """The parameters that the optimizers hold, whether or not they are training now."""
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """A sharded parameter may be an empty placeholder that remembers its shape."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def matrix_shape(layer: nn.Module) -> tuple[int, ...]:
    """Of its weight. FSDP 1 keeps that as a piece of a flat tensor, and a quantised one is packed."""
    if hasattr(layer, "out_features") and hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    return whole_shape(layer.weight)


def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this rank holds."""
    partition = getattr(tensor, "ds_tensor", None)
    return shard(tensor) if partition is None else partition


def shard(value: Any) -> Any:
    """This rank's part of a DTensor, and any other value as it is."""
    return getattr(value, "_local_tensor", value) if issubclass(type(value), torch.Tensor) else value


def size(tensor: Any) -> int:
    return local(tensor).numel() * tensor.element_size()


def whole_size(parameter: Any) -> int:
    return math.prod(whole_shape(parameter)) * parameter.element_size()


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Those that normalise by the batch, so that each row depends on the others."""
    found = [
        module for module in model.modules() if any(base.__name__ == "_BatchNorm" for base in type(module).__mro__)
    ]
    return [module for module in found if module.training or not module.track_running_stats]


def lasting_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that belong in a checkpoint."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in list(module._buffers.items())
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def configs(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "__dict__")}.values())


def steps_a_weight_twice(optimizers: list[Any]) -> bool:
    """As with a tied weight in two lists. For a whole group at once, that is not the same as two steps."""
    return any(len(set(group["params"])) < len(group["params"]) for each in optimizers for group in each.param_groups)
