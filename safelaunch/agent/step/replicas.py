"""Runs a batch under DataParallel. Its scatter and gather stay as they are, and each replica treats its own share.

So the loss is made up from the replicas in whatever way the script does it, on any number of cards.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from safelaunch.agent.remedies.stand_in import StandIn, made_real
from safelaunch.agent.runtime.batch import Batch, as_batch, call
from safelaunch.agent.runtime.patching import replaced, wrapped
from safelaunch.agent.step import outputs
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.core.memory import Shape
from safelaunch.core.rungs import Treatment


class _Scattered(Batch):
    """A batch that is planned for by the share that one card gets."""

    def __init__(self, inputs: Mapping[Any, Any], cards: int) -> None:
        super().__init__(inputs)
        self._cards = cards
        self.shape = Shape(-(-self.rows // cards), self.length)

    @functools.cached_property
    def share(self) -> Batch:
        return Batch(tree_map_only(torch.Tensor, lambda t: t.chunk(self._cards)[0] if t.ndim else t, self.inputs))

    @functools.cached_property
    def is_splittable(self) -> bool:
        return self.share.is_splittable


class ReplicaInterceptor(Interceptor):
    """This interceptor is for a model that is wrapped in DataParallel."""

    _wrapper: Any = None
    _boxed: Mapping[int, tuple[int, ...]] = {}  # the places and shapes of losses that are not scalars, as Trainer's

    @property
    def wrapper(self) -> Any:
        return self._wrapper or self.strategy.data_parallel

    def around(self, wrapper: Any) -> contextlib.AbstractContextManager[None]:
        """A framework may make a new wrapper for each evaluation."""
        self._wrapper = wrapper
        return super().around(wrapper)

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return _Scattered({**dict(enumerate(args)), **kwargs}, len(self.wrapper.device_ids))

    def is_loss(self, value: Any) -> bool:
        """The gather makes a vector of the replicas' losses."""
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return False
        return not value.ndim or value.numel() == len(value) <= len(self.wrapper.device_ids)

    def _unboxed(self, output: Any) -> Any:
        found = enumerate(outputs.leaves(output))
        return outputs.rebuilt(output, (leaf.reshape(()) if i in self._boxed else leaf for i, leaf in found))

    def _boxed_again(self, output: Any) -> Any:
        found, shapes = enumerate(outputs.leaves(output)), self._boxed
        return outputs.rebuilt(output, (leaf.reshape(shapes[i]) if i in shapes else leaf for i, leaf in found))

    def _can_chunk_outside(self) -> bool:
        self.planner.withheld.add("chunked_loss")  # the gather wants the logits whole
        return False

    def _trial(self, inputs: Any) -> Any:
        def on_the_first_card(*args: Any, **kwargs: Any) -> Any:
            (args, *_), (kwargs, *_) = self.wrapper.scatter(args, kwargs, self.wrapper.device_ids[:1])
            return self.wrapper.module(*args, **kwargs)

        with replaced(self.wrapper, "forward", on_the_first_card):
            output = call(self.root, inputs)
        if Batch(inputs).rows > 1:
            tensors = {i: leaf for i, leaf in enumerate(outputs.leaves(output)) if isinstance(leaf, torch.Tensor)}
            self._boxed = {i: tuple(leaf.shape) for i, leaf in tensors.items() if leaf.ndim and leaf.numel() == 1}
        return self._unboxed(output)

    def until_gradients(self, treatment: Treatment) -> contextlib.ExitStack:
        """Each card has a thread for backward, and a recomputation patches what they all share."""
        stack = super().until_gradients(treatment)
        if treatment.rungs:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        return stack

    def treated(self, batch: Batch, treatment: Treatment) -> Any:
        turn = threading.Lock()  # the cards still work side by side, since their kernels are only queued

        def treated(replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            card = torch.cuda.current_device()

            def run(inputs: Any) -> Any:
                with torch.cuda.device(card):
                    return self._unboxed(call(replica, inputs))

            with turn:
                return self._boxed_again(self._in_parts(run, as_batch(args, kwargs), treatment, replica))

        def apply(original: Callable[..., Any], replicas: Sequence[nn.Module], *given: Any) -> Any:
            return original([functools.partial(treated, replica) for replica in replicas], *given)

        wrapper = self.wrapper
        with (
            self.executor.eager(treatment),
            wrapped(wrapper, "parallel_apply", apply),
            wrapped(wrapper, "gather", _gather),
        ):
            return call(self.root, batch.inputs)


def _gather(original: Callable[..., Any], results: Sequence[Any], card: int) -> Any:
    """The logits of all cards go to the first only if the script uses them."""

    def joined(*pieces: Any) -> Any:
        def compute() -> Any:
            return original(list(map(made_real, pieces)), card)

        if not any(isinstance(piece, StandIn) for piece in pieces):
            return compute()
        like = torch.empty(0, dtype=pieces[0].dtype, device=torch.device("cuda", card))
        return outputs.Deferred((sum(map(len, pieces)), *pieces[0].shape[1:]), like, compute)

    return outputs.rebuilt(results[0], map(joined, *map(outputs.leaves, results)))
