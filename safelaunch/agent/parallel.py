"""How a model is spread over the ranks: what that allows, and how each rank saves its part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safelaunch.agent import anatomy, identity, measure
from safelaunch.agent.checkpoints import tensors
from safelaunch.agent.checkpoints.past import OptimizerPast, Save
from safelaunch.agent.passes.peers import Reducer
from safelaunch.agent.patching import replaced
from safelaunch.agent.worker import Worker
from safelaunch.core.memory import Footprint

Buffer = Callable[[torch.Tensor], torch.Tensor]
PASS_RUNGS = ("micro_batch", "checkpointing", "chunked_loss", "offload", "max_length", "redo")
KINDS: list[Callable[[Worker, nn.Module, list[Any]], Backend | None]] = []
"""An adapter whose framework has its own way of sharding adds a function that recognises it."""


def backend_of(worker: Worker, model: nn.Module, optimizers: list[Any]) -> Backend:
    optimizers = [_innermost(optimizer) for optimizer in optimizers]
    found = next(filter(None, (kind(worker, model, optimizers) for kind in KINDS)), None)
    bases = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    is_sharded = bases & {"FSDPModule", "FullyShardedDataParallel"} or any(
        hasattr(parameter, "_local_tensor") for parameter in model.parameters()
    )
    return found or (Sharded if is_sharded else Backend)(model, optimizers)


def _innermost(optimizer: Any) -> Any:
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def _replicates(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


class Backend:
    """Every rank holds the whole model."""

    sharded = False
    may_run_ahead = True  # `saver` keeps what the host changes in a step

    def __init__(self, model: nn.Module, optimizers: list[Any]) -> None:
        self.ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        outer = anatomy.unwrapped(model)
        is_wrapper = isinstance(outer, (DistributedDataParallel, nn.DataParallel))
        self.model: nn.Module = anatomy.unwrapped(outer.module) if is_wrapper else outer
        self.data_parallel: Any = outer if _replicates(outer) else None
        self.optimizers = optimizers
        stepped = [
            parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]
        ]
        self.parameters: list[Any] = list(dict.fromkeys([*self.model.parameters(), *stepped]))
        self._named = dict(self.model.named_parameters(remove_duplicate=False))
        self.name = "ddp" if self.ddp else "single"
        self.facts: dict[str, Any] = {}
        self.lockstep = bool(self.ddp) and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())

    @property
    def where(self) -> torch.device:
        return next((p.device for p in self.parameters if p.device.type == "cuda"), torch.device("cpu"))

    def cards(self) -> list[torch.device]:
        """All that this process trains on, `where` first."""
        indices = [index for module in self.model.modules() if _replicates(module) for index in module.device_ids]
        indices += self.data_parallel.device_ids if self.data_parallel else []
        others = [*(p.device for p in self.parameters if p.is_cuda), *(torch.device("cuda", i) for i in indices)]
        return list(dict.fromkeys([self.where, *others]))

    @property
    def trained(self) -> set[Any]:
        """The parameters that an optimizer holds, whether or not they are training now."""
        return {p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    def checkpoint_size(self) -> int:
        """Of this rank's part, roughly."""
        factor = max(map(measure.state_factor, self.optimizers), default=2.0)
        return int(sum(map(anatomy.size, self.parameters)) + factor * sum(map(anatomy.size, self.trained)))

    def hold(self, module: nn.Module) -> None:
        """The module will be called several times for one backward."""

    def end(self) -> None:
        """The training is over."""

    def reducer(self) -> Reducer | None:
        return Reducer(self.ddp) if self.ddp else None

    def offers(self, *, unsaved: bool) -> dict[str, str | None]:
        """Names from `Training.can`, with None or with the reason against. `unsaved`: no step is done yet."""
        if self.ddp and self.ddp.static_graph:
            return dict.fromkeys(PASS_RUNGS, "DDP was given a static graph")
        inner = any(map(_replicates, self.model.modules()))
        names = ["offload_weights", "half_weights"] * bool(inner or self.data_parallel)
        return dict.fromkeys(names + ["checkpointing"] * inner, "DataParallel copies the model for each batch")

    def adjusted(self, held: Footprint) -> Footprint:
        return held

    @contextlib.contextmanager
    def part(self, *, last: bool, probe: bool) -> Iterator[None]:
        with (
            replaced(self.ddp, "require_backward_grad_sync", False)
            if self.ddp and not last
            else contextlib.nullcontext()
        ):
            yield

    def weights(self) -> list[torch.Tensor]:
        """This rank's."""
        return self.parameters

    def saver(self, buffer: Buffer) -> Save:
        """Of the state that the host has now. `buffer` gives the values to save for one of the model's buffers."""
        optimizers, addresses = list(map(OptimizerPast, self.optimizers)), self._addresses()

        def save(path: Path, shared: bool) -> None:
            if self._addresses() != addresses:
                raise RuntimeError("the next step has already replaced a weight of the last one that the GPU finished")
            self._write(path, [each.optimizer() for each in optimizers], buffer, shared=shared)

        return save

    def _addresses(self) -> list[int]:
        return [weight.data_ptr() for weight in self.weights() if weight.is_cuda]

    def _write(self, path: Path, optimizers: list[Any], buffer: Buffer, *, shared: bool) -> None:
        if shared:
            buffers = {name: buffer(each) for name, each in anatomy.lasting_buffers(self.model).items()}
            tensors.save_whole(path, buffers, self._named, optimizers)

    def load(self, path: Path) -> None:
        tensors.load_whole(path, self.model, self._named, self.optimizers)


class Sharded(Backend):
    """FSDP. Gradients are reduced after each part, so that no rank holds them whole."""

    sharded = True

    def __init__(self, model: nn.Module, optimizers: list[Any]) -> None:
        _reshard(model)
        super().__init__(model, optimizers)
        self.name, self.lockstep, self._outer = "fsdp", True, model
        # An operation on a DTensor keeps the GIL, so no other thread could save while it waits on a full launch queue.
        self.may_run_ahead = not any(hasattr(parameter, "_local_tensor") for parameter in self.parameters)

    @property
    def where(self) -> torch.device:
        if not torch.cuda.is_initialized():
            return torch.device("cpu")
        return next((p.device for p in self.parameters if p.is_cuda), torch.device("cuda", torch.cuda.current_device()))

    def weights(self) -> list[torch.Tensor]:
        flat = (module._handle.flat_param for module in self._outer.modules() if vars(module).get("_handle"))
        # FSDP 1 names its shard only at the first forward, which is also the first time that it holds anything else.
        return [getattr(each, "_local_shard", each.data) for each in flat] or list(map(anatomy.local, self.parameters))

    def _file(self, path: Path) -> Path:
        return path / f"shard_{identity.place()[0]}.pt"

    def _write(self, path: Path, optimizers: list[Any], buffer: Buffer, *, shared: bool) -> None:
        tensors.save_shards(self._file(path), [*self.weights(), *map(buffer, self.model.buffers())], optimizers)

    def load(self, path: Path) -> None:
        _reshard(self._outer)
        tensors.load_shards(self._file(path), [*self.weights(), *self.model.buffers()], self.optimizers)


def _reshard(model: nn.Module) -> None:
    """After a forward without a backward, the root keeps its gathered parameters and would use them again."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
        elif (handle := vars(module).get("_handle")) and hasattr(handle.flat_param, "_full_param_padded"):
            handle.reshard(not handle.needs_unshard())
