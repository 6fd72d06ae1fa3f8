"""FSDP 1 and 2, and any other model whose parameters are DTensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint import tensors
from safelaunch.agent.runtime import anatomy, identity
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.base import Buffer, Strategy


class FsdpStrategy(Strategy):
    """Each rank holds and saves its own shards. Gradients are reduced after each part, so that none is ever whole."""

    name, sharded = "fsdp", True

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any]) -> None:
        self._outer = model
        self.reshard()
        super().__init__(worker, model, optimizers)
        # An operation on a DTensor keeps the GIL, so no other thread could save while it waits on a full launch queue.
        self.may_run_ahead = not any(map(_is_sharded, self.parameters))

    def _where(self) -> torch.device:
        is_offloaded = torch.cuda.is_initialized() and not any(parameter.is_cuda for parameter in self.parameters)
        return torch.device("cuda", torch.cuda.current_device()) if is_offloaded else super()._where()

    @contextlib.contextmanager
    def gathered(self, module: nn.Module) -> Iterator[None]:
        """With `reshard_after_forward`, the FSDP 2 module around it has put the weights away, as backward will."""
        owner: Any = None
        if any(map(_is_sharded, module.parameters())) and not hasattr(module, "unshard"):
            around = [each for each in self._outer.modules() if hasattr(each, "unshard") and module in each.modules()]
            owner = around[-1] if around else None
        if owner is not None:
            owner.unshard()
        yield
        if owner is not None and not torch.is_grad_enabled() and not any(map(_is_sharded, module.parameters())):
            owner.reshard()

    def _flat(self) -> list[Any]:
        """FSDP 1's parameters."""
        return [module._handle.flat_param for module in self._outer.modules() if vars(module).get("_handle")]

    def weights(self) -> list[torch.Tensor]:
        """With those that FSDP 1 was told to ignore, or that lie outside its wrappers."""
        flat = self._flat()
        others = (anatomy.local(each) for each in self.parameters if not (flat and _is_in_a_flat_one(each)))
        # FSDP 1 names its shard only at the first forward, which is also the first time that it holds anything else.
        return [*(getattr(each, "_local_shard", each.data) for each in flat), *others]

    def scratch(self) -> list[Any]:
        return [value for each in self._flat() for value in vars(each).values() if torch.is_tensor(value)]

    def _write(self, path: Path, optimizers: list[Any], buffer: Buffer, *, shared: bool) -> None:
        tensors.save_shards(_file(path), [*self.weights(), *map(buffer, self.model.buffers())], optimizers)

    def load(self, path: Path) -> None:
        self.reshard()
        tensors.load_shards(_file(path), [*self.weights(), *self.model.buffers()], self.optimizers)

    def reshard(self) -> None:
        """After a forward without a backward, the root keeps its gathered parameters and would use them again."""
        for module in self._outer.modules():
            if hasattr(module, "reshard"):
                module.reshard()
            elif (handle := vars(module).get("_handle")) and hasattr(handle.flat_param, "_full_param_padded"):
                handle.reshard(not handle.needs_unshard())


def _is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_local_tensor")


def _is_in_a_flat_one(parameter: torch.Tensor) -> bool:
    return bool(sys.modules["torch.distributed.fsdp._common_utils"]._is_fsdp_flattened(parameter))


def _file(path: Path) -> Path:
    return path / f"shard_{identity.place()[0]}.pt"
