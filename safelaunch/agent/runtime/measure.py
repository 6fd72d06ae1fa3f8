"""What a worker holds, and what a token costs it."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy, calls, device, identity, tier
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.allocator import asks_for_expandable
from safelaunch.core.memory import Appetite, Footprint

LOGIT_BYTES = 14  # the logits in half or full precision, their log-softmax, and the gradients of both
_MOST_TIMES_THE_ROOM = 6  # that a batch is guessed to need, where nothing of it could be weighed

Hooks = contextlib.AbstractContextManager[Any]


def state_factor(optimizer: Any) -> float:
    """Optimizer state for each byte of parameters."""
    name, first = type(optimizer).__name__.lower(), optimizer.param_groups[0] if optimizer.param_groups else {}
    if "sgd" in name:
        return float(bool(first.get("momentum")))
    if "8bit" in name or "adafactor" in name:
        return 0.5 * ("8bit" in name)
    return 2.0 + bool(first.get("amsgrad")) if "adam" in name else 1.0


def resident(tensors: Iterable[Any], memory: device.Host) -> int:
    found = (tensor for tensor in tensors if isinstance(tensor, torch.Tensor))
    return sum(anatomy.size(t) for t in found if anatomy.local(t).device == memory.where and not tier.holds(t))


def stray_footprint(worker: Worker, parameters: list[Any]) -> Footprint:
    """Outside a loop, the model is that of the last one, or else the one with these parameters."""
    memory = min(device.in_use(), key=lambda memory: memory.read().free)
    if worker.last and worker.phase != "init":
        reading = memory.read()
        return replace(worker.last[0], used=reading.used, limit=reading.limit, slack=reading.slack)
    held = footprint(worker, memory, parameters, [])
    coming = sum(anatomy.size(p) for p in parameters if anatomy.local(p).device.type != memory.name)
    by_dtype = {**held.by_dtype, "float32": sum(anatomy.size(p) for p in parameters if p.dtype == torch.float32)}
    held = replace(held, trainable=held.trainable + coming, by_dtype=by_dtype)
    return replace(held, pending=0, world=identity.place()[1], **worker.known)


def footprint(worker: Worker, memory: device.Host, parameters: list[Any], optimizers: list[Any]) -> Footprint:
    reading = memory.read()

    def is_here(parameter: Any) -> bool:
        return not parameter.is_cuda or parameter.device == memory.where

    parameters = list(filter(is_here, parameters))
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    by_dtype: Counter[str] = Counter()
    for parameter in parameters:
        by_dtype[str(parameter.dtype).removeprefix("torch.")] += resident([parameter], memory)
    gradients = resident((parameter.grad for parameter in parameters), memory)
    state = idle = 0
    pending = max(0.0, sum(map(anatomy.size, trainable)) - gradients)
    for optimizer in optimizers:
        coming = state_factor(optimizer) * ("offload_optimizer" not in worker.in_force and not tier.is_paged(optimizer))
        for parameter in filter(is_here, anatomy.stepped([optimizer])):
            held = resident(optimizer.state.get(parameter, {}).values(), memory)
            state += held
            idle += held * (not parameter.requires_grad)
            pending += coming * anatomy.size(parameter) * (parameter.requires_grad and not held)
    return Footprint(
        *(memory.name, reading.limit, reading.used, reading.slack, memory.foreign()),
        trainable=resident(trainable, memory),
        frozen=resident((parameter for parameter in parameters if not parameter.requires_grad), memory),
        by_dtype=dict(by_dtype),
        largest=max(map(anatomy.whole_size, trainable), default=0),
        gradients=gradients,
        optimizer=state,
        idle_optimizer=idle,
        pending=int(pending),
        spare_below=tier.spare(worker, memory),
        is_expandable=worker.began_expandable and asks_for_expandable(os.environ),
    )


class ActivationMeter:
    """The meter weighs what each block keeps for backward. Until it has done so, the layers' sizes stand in."""

    def __init__(self, model: nn.Module, memories: list[device.Host], *, is_replicated: bool = False) -> None:
        """`is_replicated`: DataParallel calls copies of the blocks, which have only their hooks in common."""
        self._is_replicated = is_replicated
        self.blocks = anatomy.blocks(model)
        self.head = anatomy.head(model)
        self.length = 0  # of the longest batch that was weighed
        self._first = memories[0]
        self._weighed = self.blocks or [model]
        self._homes = {each: _home(each, memories) for each in (*self._weighed, self.head) if each is not None}
        width = max((4 if not p.is_floating_point() else p.element_size() for p in model.parameters()), default=4)
        matrices = {block: _matrices(block) or [(1, 0)] for block in self._weighed}
        self._guesses = {block: (width * sum(map(sum, each)), min(each[0]) or 1) for block, each in matrices.items()}
        kept = [self._guesses[block][0] for block in self._weighed]
        self._logits = 0 if self.head is None else LOGIT_BYTES * max(anatomy.matrix_shape(self.head), default=0)
        self.appetite = Appetite(sum(kept), max(kept), sum(kept) / 16, self._logits)

    def recall(self, earlier: Appetite) -> None:
        """What an earlier attempt has weighed. A treated pass is never weighed, and the sizes can be far off."""
        if earlier.measured and len(set(self._homes.values())) < 2:  # or else it is one card's share
            self.appetite = replace(earlier, logits=self._logits)

    def appetite_on(self, memory: device.Host) -> Appetite:
        """Of the layers on one card. The first may also get a copy of the logits."""
        whole, homes = self.appetite, list(map(self._homes.get, self.blocks))
        if len(set(self._homes.values())) < 2:
            return whole
        share = homes.count(memory) / max(1, len(homes))
        logits = whole.logits * (self._homes.get(self.head) is memory or 4 / LOGIT_BYTES * (memory is self._first))
        return replace(whole, activations=share * whole.activations, boundaries=share * whole.boundaries, logits=logits)

    def _memory(self, block: nn.Module) -> device.Host | None:
        """Of DataParallel's copies of a block, the one on the first card is weighed."""
        if block in self._homes:
            return self._homes[block]
        is_first = self._first.name == "cuda" and torch.cuda.current_device() == self._first.where.index
        return self._first if is_first else None

    @contextlib.contextmanager
    def weighing(self, tokens: int, length: int) -> Iterator[None]:
        """Attention can grow faster than the length, so a much longer batch is weighed again, even if it fails."""
        self.length, room = length, self._first.read().free
        before: dict[nn.Module, int] = {}
        kept: dict[nn.Module, int] = {}
        inputs: dict[nn.Module, int] = {}
        guesses: list[float] = []

        def start(block: nn.Module, args: tuple[Any, ...]) -> None:
            if torch.is_grad_enabled() and block not in before and (memory := self._memory(block)):
                inputs[block] = anatomy.size(args[0]) if args and isinstance(args[0], torch.Tensor) else 0
                guesses.append(self._guess(block, args, tokens))
                before[block] = memory.allocated() + tier.spilled[memory.where]

        def end(block: nn.Module, *_: Any) -> None:
            if block in before and block not in kept and (memory := self._memory(block)):
                kept[block] = memory.allocated() + tier.spilled[memory.where] - before[block]

        @contextlib.contextmanager
        def hooks(block: nn.Module) -> Iterator[None]:
            with block.register_forward_pre_hook(start), block.register_forward_hook(end, prepend=True):
                yield

        try:
            with contextlib.ExitStack() as stack:
                for block in self._weighed:
                    stack.enter_context(self._during_calls(block, hooks))
                stack.enter_context(self._watching_head())
                yield
        finally:
            if kept and max(kept.values()) > 0:
                guessed = replace(self.appetite, block=min(self.appetite.block, max(guesses)))
                self.appetite = guessed.learned(kept.values(), inputs.values(), len(self._weighed), tokens)
            elif guesses and min(guesses) < math.inf and not (kept or self.blocks or self.appetite.measured):
                self._hold_guess_to(_MOST_TIMES_THE_ROOM * room / tokens)

    def _hold_guess_to(self, most: float) -> None:
        """A model without repeated blocks has failed, on inputs that are not text. Its layers' sizes say little."""
        known, share = self.appetite, min(1.0, most / max(1.0, self.appetite.activations))
        self.appetite = Appetite(known.activations * share, known.block * share, known.boundaries * share, known.logits)

    def _guess(self, block: nn.Module, args: tuple[Any, ...], tokens: int) -> float:
        """What a block that recomputes takes for a token. Outside text, one of its vectors stands for many tokens."""
        if block not in self._guesses or not (args and torch.is_tensor(args[0]) and args[0].is_floating_point()):
            return math.inf
        each, width = self._guesses[block]
        return each * args[0].numel() / width / tokens

    def _during_calls(self, module: nn.Module, hooks: Callable[[nn.Module], Hooks]) -> Hooks:
        """Hooks that stayed between its calls would get into a copy or a compiled graph that the step makes."""
        present = calls.present(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                return present(*args, **kwargs)
            with hooks(module):
                return present(*args, **kwargs)

        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            return contextlib.nullcontext()
        is_under_way = type(present) is calls.Detour
        return hooks(module) if is_under_way or self._is_replicated else calls.diverted(module, call)

    @contextlib.contextmanager
    def _watching_head(self) -> Iterator[None]:
        """A loss that is fused with the head takes its weight and never calls it, so that there are no logits."""
        if self.head is None:
            yield
            return
        seen: list[None] = []
        with self._during_calls(self.head, lambda head: head.register_forward_pre_hook(lambda *_: seen.append(None))):
            yield
        self.appetite = replace(self.appetite, logits=self._logits * bool(seen))


def _home(module: nn.Module, memories: list[device.Host]) -> device.Host:
    places = {parameter.device for parameter in module.parameters()}
    return next((memory for memory in memories if memory.where in places), memories[0])


def _matrices(module: nn.Module) -> list[tuple[int, ...]]:
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    shapes = [anatomy.matrix_shape(layer) for layer in layers if isinstance(layer, nn.Linear)]
    others = [p for layer in layers if not isinstance(layer, nn.Linear) for p in layer.parameters(recurse=False)]
    return [shape[:2] for shape in (*shapes, *map(anatomy.whole_shape, others)) if len(shape) > 1]
