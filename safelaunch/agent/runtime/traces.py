"""What a pass leaves behind beside its result. A pass that leaves anything cannot be run in parts, or twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import tier
from safelaunch.agent.runtime.buffers import BufferCopies

# Their hooks move, gather or cast what a layer needs, and do so again whenever it is called.
_PLUMBING = {"accelerate", "deepspeed", "peft", "safelaunch", "torch", "transformers"}
_OWN = {*vars(nn.Module()), "weight", "bias"} - {"training"}  # FSDP 1 sets the last two anew in each forward


def listeners(model: nn.Module) -> str | None:
    """The script's own hooks would hear of each part, and of each recomputation."""
    for name, module in model.named_modules():
        tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
        tables += tuple(parameter._backward_hooks or {} for parameter in module.parameters(recurse=False))
        for hook in (getattr(hook, "func", hook) for table in tables for hook in table.values()):
            if str(getattr(hook, "__module__", "")).partition(".")[0] not in _PLUMBING:
                return f"a hook listens on `{name or 'the model'}`"
    return None


class Attributes:
    """These are the attributes and buffers of a model's modules at one moment."""

    def __init__(self, model: nn.Module, copies: BufferCopies | None = None, *, is_sharded: bool = False) -> None:
        """A sharding library keeps its own counters on the modules, so there only tensors are looked at.

        The buffers in `copies` may change in place, as BatchNorm's do: a recomputation and a trial take that back."""
        self._model, self._copies, self._is_sharded = model, copies, is_sharded
        self._then = dict(self._read())

    def _read(self) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._model.named_modules():
            if hasattr(module, "_defaults"):  # one of torchmetrics' metrics, which are looked after
                continue
            for name, value in (*vars(module).items(), *module._buffers.items()):
                is_tensor = isinstance(value, torch.Tensor)
                if name not in _OWN and (is_tensor or not (self._is_sharded or name.startswith("_"))):
                    yield (
                        f"{prefix}.{name}".lstrip("."),
                        id(value) if self._copies and self._copies.has(value) else _mark(value),
                    )

    def change(self) -> str | None:
        """The first that is no longer as it was."""
        return next((name for name, mark in self._read() if self._then.get(name) != mark), None)


class Inputs:
    """These are a call's tensors as they were before it. Those of inference mode do not count their changes."""

    def __init__(self, values: Iterable[Any], *, is_careful: bool) -> None:
        tensors = [each for each in values if tier.is_plain(each) and not (each.is_nested or each.is_quantized)]
        self._counted = [(each, each._version) for each in tensors if not each.is_inference()]
        self._summed = [(each, each.sum()) for each in tensors if is_careful and each.is_inference()]

    def have_changed(self) -> bool:
        is_counted = any(each._version != version for each, version in self._counted)
        return is_counted or any(not each.sum().equal(total) for each, total in self._summed)


def _mark(value: Any, depth: int = 2) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), id(value.grad_fn), value.is_inference() or value._version
    if isinstance(value, (list, tuple, dict)) and depth:
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), [_mark(item, depth - 1) for item in items[-16:]]
    return value if isinstance(value, (int, float, str, type(None))) else None
