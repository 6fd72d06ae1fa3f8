"""What each way of spreading a model allows, how its ranks keep in step, and how each saves its part."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint import copies_of_ranks, plain_values, tensors
from safelaunch.agent.checkpoint.past import OptimizerPast, Save
from safelaunch.agent.runtime import anatomy, device, identity, measure, peers, tier, traces
from safelaunch.agent.runtime.buffers import BufferCopies, large
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.memory import Footprint
from safelaunch.core.rungs import Capability

Buffer = Callable[[torch.Tensor], torch.Tensor]
Offers = dict[Capability, "str | None"]


def digest_of_buffers(model: nn.Module) -> str:
    buffers = filter(tier.is_plain, anatomy.lasting_buffers(model).values())
    return plain_values.digest(list(map(traces.fingerprint, buffers)))


class Strategy:
    """A strategy is the way in which a model is spread. In this one, a single process holds all of it."""

    name = "single"
    sharded = False
    may_run_ahead = True  # `saver` keeps what the host changes in a step
    armed = False  # a wrapper waits for this batch's gradients, and may have sent some
    unloaded_buffers: str | None = None  # their digest, where the job's hooks load a checkpoint before we do

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any]) -> None:
        self.worker, self.optimizers, outer = worker, optimizers, anatomy.unwrapped(model)
        is_wrapper = isinstance(outer, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        self.model: nn.Module = anatomy.unwrapped(outer.module) if is_wrapper else outer
        self.data_parallel: Any = outer if _replicates(outer) else None
        self.parameters: list[Any] = list(dict.fromkeys([*self.model.parameters(), *anatomy.stepped(optimizers)]))
        self._named = dict(self.model.named_parameters(remove_duplicate=False))
        self.facts: dict[str, Any] = {}
        self.lockstep = self.sharded or worker.remedies.lockstep  # the ranks wait for each other inside a pass
        self.compiled = any(map(_is_compiled, model.modules()))
        self.buffers = BufferCopies(self.model)
        indices = [index for m in (outer, *self.model.modules()) if _replicates(m) for index in m.device_ids]
        self.is_replicated = bool(indices)
        cards = [*(p.device for p in self.parameters if p.is_cuda), *(torch.device("cuda", i) for i in indices)]
        self.memories = list(map(device.of, dict.fromkeys([self._where(), *cards])))  # all that this process trains in
        self.memory = self.memories[0]
        self.facts.update({"cards": len(self.memories)} if len(self.memories) > 1 else {})

    def _where(self) -> torch.device:
        return next((p.device for p in self.parameters if p.is_cuda), torch.device("cpu"))

    def offers(self, *, unsaved: bool) -> Offers:
        """Each with None, or with the reason against it. `unsaved`: no step is done yet."""
        inner = any(map(_replicates, self.model.modules()))
        names: list[Capability] = ["offload_weights", "half_weights", "checkpointing"]
        copied = names[: 3 if inner else 2 if self.data_parallel else 0]
        return dict.fromkeys(copied, "DataParallel copies the model for each batch")

    def adjusted(self, held: Footprint) -> Footprint:
        return held

    def end(self) -> None:
        """The training of a sharded model is over."""

    # Around the passes of one batch.

    def begin_batch(self) -> None:
        self.buffers.note_batch()

    def agree(self, values: list[float]) -> list[float]:
        """The largest of all ranks that have to treat the batch alike."""
        return peers.largest(values, self.memory.where) if self.lockstep else values

    def alone(self) -> AbstractContextManager[Any]:
        """Refuses the collectives that the other ranks would not join."""
        return contextlib.nullcontext() if self.lockstep else peers.alone()

    def apart(self, *, is_trial: bool = False) -> AbstractContextManager[Any]:
        """As `alone`, and out of the wrapper's sight. `rejoin` makes up for that, and a trial needs none."""
        return self.alone()

    def rejoin(self, touched: Collection[Any]) -> None:
        """`touched` are the parameters that got gradients apart."""

    def resume_forward(self, forward: Callable[[], Any]) -> Any:
        """Runs a forward through the wrapper, which may be in the middle of one that failed."""
        return forward()

    def can_tell_finished(self, before: list[int]) -> bool:
        """Whether the gradients' versions show which of them a failed backward had finished."""
        return True

    def part(self, *, last: bool) -> AbstractContextManager[Any]:
        """Around the forward and backward of one part."""
        return contextlib.nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def reshard(self) -> None:
        """After a forward that no backward follows."""

    def hold(self, module: nn.Module) -> None:
        """The module will be called several times for one backward."""

    def gathered(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Around a call of the module that may come after the model's forward has ended."""
        return contextlib.nullcontext()

    # Checkpoints.

    def checkpoint_size(self) -> int:
        """Of this rank's part, roughly."""
        factor, stepped = max(map(measure.state_factor, self.optimizers), default=2.0), anatomy.stepped(self.optimizers)
        return int(sum(map(anatomy.size, self.parameters)) + factor * sum(map(anatomy.size, stepped)))

    def untrained_digest(self) -> str:
        return tensors.untrained_digest([] if self.sharded else self.parameters, self.optimizers)

    def has_untrained(self, digest: str) -> bool:
        """Release 0.1 noted none of a sharded model's."""
        return digest in (self.untrained_digest(), tensors.untrained_digest([], []) if self.sharded else None)

    def scheduled(self) -> list[Any]:
        """The optimizers whose groups a scheduler sets."""
        return self.optimizers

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
        buffers = {name: buffer(each) for name, each in anatomy.lasting_buffers(self.model).items()}
        copies_of_ranks.save(path, buffers, self._named, optimizers, shared=shared)

    def load_weights(self, path: Path) -> None:
        """Of a checkpoint that has been loaded before. The small buffers stay as they are."""
        if not self.sharded:
            named = {**self._named, **large(self.model)}
            tensors.load_parameters(copies_of_ranks.source(path, self.optimizers), named, self.optimizers)

    def masters(self) -> list[Any]:
        """The copies of the weights in full precision that a library's optimizer keeps."""
        return []

    def scratch(self) -> list[Any]:
        """The tensors that a sharding library gathers into."""
        return []

    def frozen_in(self, path: Path) -> list[Any]:
        """The weights that no optimizer has, as far as this checkpoint holds them."""
        if self.sharded:
            return []
        saved, stepped = tensors.read(path / tensors.WEIGHTS), set(anatomy.stepped(self.optimizers))
        return [each for name, each in self._named.items() if name in saved and each not in stepped]

    def load(self, path: Path) -> None:
        if not copies_of_ranks.load(path, self.model, self._named, self.optimizers, are_alike=self.shares_buffers()):
            self.worker.doubt("resume", "a rank was not saved, and may have had other buffers or optimizer state")

    def unsaved(self) -> str | None:
        """The name of some state that the wrapper keeps from step to step."""
        return None

    def has_uneven_ranks(self) -> bool:
        """One that has run out of batches only answers the others' collectives."""
        return False

    def own_hooks(self) -> list[Any]:
        """The job's own functions that the wrapper calls."""
        return []

    def shares_buffers(self) -> bool:
        """All ranks get the first one's."""
        return False

    def notes_of_rank(self) -> dict[str, Any]:
        """For the job's own checkpoint, which has the first rank's buffers, or none beside an adapter."""
        is_lacking = identity.place()[0] or hasattr(self.model, "peft_config")
        buffers = anatomy.lasting_buffers(self.model) if is_lacking else {}
        packed = plain_values.pack(dict(buffers))
        return {"trained": self.trained_digest(), "buffers": packed, "all_buffers": self.buffers_digest()}

    def buffers_digest(self) -> str | None:
        """Of those that no other rank will give this one."""
        if self.sharded or (identity.place()[0] and self.shares_buffers()):
            return None
        return digest_of_buffers(self.model)

    def trained_digest(self) -> str | None:
        return None if self.sharded else tensors.trained_digest(self.optimizers)


def _replicates(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


def _is_compiled(module: Any) -> bool:
    forward = getattr(inspect.getattr_static(module, "forward", None), "__dict__", {})
    has_compiled_forward = "_torchdynamo_orig_callable" in forward and not forward.get("_torchdynamo_disable")
    return bool(hasattr(module, "_orig_mod") or module._compiled_call_impl or has_compiled_forward)
