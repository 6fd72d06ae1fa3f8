"""DistributedDataParallel, where one rank may treat a batch in its own way."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint import copies_of_ranks, tensors
from safelaunch.agent.runtime import anatomy, gradients, identity, peers, places
from safelaunch.agent.runtime.buffers import MOST_VALUES
from safelaunch.agent.runtime.patching import around, replaced
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.base import Offers, Strategy
from safelaunch.core.rungs import ON_BATCHES

_STATELESS = (type(None), torch.distributed.ProcessGroup, weakref.ref)
_followed: weakref.WeakValueDictionary[int, DdpStrategy] = weakref.WeakValueDictionary()


class DdpStrategy(Strategy):
    """Parts run on the inner module. The wrapper is then taken through what it has not yet done for this batch, with
    gradients of zero, so the peers see the one pass that they expect and no vote is needed."""

    name = "ddp"

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any]) -> None:
        super().__init__(worker, model, optimizers)
        self.ddp = next(each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel))
        self.lockstep |= any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self.may_run_ahead = not any(map(tensors.share_of, optimizers))
        self._entered = self._left = 0  # the wrapper's forwards
        self._armed_at = -1  # after so many backward passes
        self._calls: list[bool] = []  # the forwards in one part, and whether each made a graph
        self._received: dict[str, torch.Tensor] = {}  # the first rank's buffers, as the batch's first forward got them

    def offers(self, *, unsaved: bool) -> Offers:
        static: Offers = dict.fromkeys(ON_BATCHES, "DDP was given a static graph")
        return static if self.ddp.static_graph else super().offers(unsaved=unsaved)

    def unsaved(self) -> str | None:
        """A hook that compresses the gradients may carry its error on."""
        states = (state for _, state in getattr(self.ddp, "_comm_hooks", ()))
        return next((type(each).__name__ for each in states if not isinstance(each, _STATELESS)), None)

    def has_uneven_ranks(self) -> bool:
        return bool(getattr(getattr(self.ddp, "_join_config", None), "enable", False))

    def own_hooks(self) -> list[Any]:
        return [hook for hook, _ in getattr(self.ddp, "_comm_hooks", ()) if places.is_the_scripts(hook)]

    def shares_buffers(self) -> bool:
        return self.ddp.broadcast_buffers or not anatomy.lasting_buffers(self.model)

    def load(self, path: Path) -> None:
        """Each forward begins with the first rank's buffers, so no other rank's can stand in for those."""
        is_lost = not identity.place()[0] and copies_of_ranks.was_killed(path)
        before = (self.unloaded_buffers or self.buffers_digest()) if is_lost else None
        super().load(path)
        self.ddp.require_forward_param_sync = True  # as after a step; an evaluation in a replay has switched it off
        if is_lost and self.buffers_digest() != before:
            self.worker.doubt("resume", "the first rank was killed, and its buffers, such as BatchNorm's, are lost")

    def begin_batch(self) -> None:
        super().begin_batch()
        self._entered, self._left, self._calls, self._received = 0, 0, [], {}
        self.armed &= self._armed_at == self.worker.backwards  # several forwards may share one backward
        if not self.lockstep and _followed.get(id(self.ddp)) is not self:
            _follow(self.ddp.__class__)
            _followed[id(self.ddp)] = self

    def note_call(self, *, is_end: bool) -> None:
        self._entered, self._left = self._entered + (not is_end), self._left + is_end
        if is_end and torch.is_grad_enabled() and self.ddp.require_backward_grad_sync:
            self.armed, self._armed_at = True, self.worker.backwards
        if self._entered == 1 and not is_end and self.ddp.will_sync_module_buffers():
            found = anatomy.lasting_buffers(self.model).items()
            self._received = {name: each.detach().clone() for name, each in found if each.numel() <= MOST_VALUES}

    def can_tell_finished(self, before: list[int]) -> bool:
        """Views of one bucket share a version counter."""
        return not (self.ddp.gradient_as_bucket_view and any(version >= 0 for version in before))

    def part(self, *, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else replaced(self.ddp, "require_backward_grad_sync", False)

    @contextlib.contextmanager
    def apart(self, *, is_trial: bool = False) -> Iterator[None]:
        with self.alone(), contextlib.ExitStack() as stack:
            if not self.lockstep:
                stack.enter_context(self._bypassed(is_trial=is_trial))
                if self.armed:
                    stack.enter_context(gradients.unheard(self.ddp.module))
            elif is_trial:  # the broadcast of the buffers is for the real pass
                stack.enter_context(replaced(self.ddp, "require_forward_param_sync", False))
            yield

    def _take_buffers(self) -> None:
        """The wrapper's forward begins with those of the first rank. Without a graph, nothing will rejoin it."""
        if not self._entered and self.ddp.will_sync_module_buffers():
            with peers.together():
                self.ddp._pre_forward(None)
        if (self._entered, self._left) == (1, 0) and not torch.is_grad_enabled():
            with peers.together():
                self.ddp._post_forward(None)
        for name, buffer in anatomy.lasting_buffers(self.model).items() if self._received else ():
            if name in self._received and buffer.shape == self._received[name].shape:
                buffer.data.copy_(self._received[name])

    @contextlib.contextmanager
    def _bypassed(self, *, is_trial: bool = False) -> Iterator[None]:
        self._calls = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not (is_trial or self._calls):
                self._take_buffers()
            self._calls.append(torch.is_grad_enabled())
            if self.ddp.device_ids:
                where = torch.device(self.ddp.device_type, self.ddp.device_ids[0])
                (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, where, False)
            return self.ddp.module(*args, **kwargs)

        with replaced(self.ddp, "forward", forward):
            yield

    def resume_forward(self, forward: Callable[[], Any]) -> Any:
        if self._entered <= self._left:
            return forward()
        with self._bypassed():
            output = forward()
        return self.ddp._post_forward(output)

    def rejoin(self, touched: Collection[Any]) -> None:
        owned = [parameter for parameter in self.ddp.module.parameters() if parameter in touched]
        if self.lockstep or not owned:
            return
        with torch.enable_grad():
            root = _Zeros.apply(*owned)
        for index, with_graph in enumerate(self._calls):
            with torch.set_grad_enabled(with_graph):
                if index >= self._entered:
                    self.ddp._pre_forward(root)
                if index >= self._left:
                    self.ddp._post_forward(root)
        root.backward()


@functools.cache
def _follow(kind: type) -> None:
    def call(is_end: bool, original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(ddp, *args, **kwargs)
        if strategy := _followed.get(id(ddp)):
            strategy.note_call(is_end=is_end)
        return result

    for name, is_end in (("_pre_forward", False), ("_post_forward", True)):
        setattr(kind, name, torch.compiler.disable(around(getattr(kind, name), functools.partial(call, is_end))))


class _Zeros(torch.autograd.Function):
    """Reaches the parameters in backward and adds nothing to them."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.zeros = [parameter.new_zeros(()).expand_as(parameter) for parameter in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(context.zeros)
