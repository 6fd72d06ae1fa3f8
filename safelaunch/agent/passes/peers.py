"""What one rank owes the others when it runs a batch in its own way."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import distributed

from safelaunch.agent.passes import gradients
from safelaunch.agent.patching import around, replaced, wrap

_aborted = False
_refusing: list[Any] = []


class CollectiveInPass(RuntimeError):
    """The ranks talk inside the pass, so one of them cannot split or redo it alone."""


def largest(values: Sequence[float], where: torch.device) -> list[float]:
    """Of all ranks."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.float64, device=where)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return shared.tolist()


def note_abort() -> None:
    global _aborted
    _aborted = True


def was_aborted() -> bool:
    """An aborted NCCL collective returns with part of its data, and the optimizer's queued step then runs on that.

    torch's watchdog notes the error before it aborts, so weights that were read before this says no are sound."""
    for group in list(distributed.distributed_c10d._world.pg_map) if distributed.is_initialized() else ():
        if torch.device("cuda") in group._device_types:
            read = getattr(group._get_backend(torch.device("cuda")), "get_error", None)  # since torch 2.7
            if read and read().name != "SUCCESS":
                note_abort()
    return _aborted


@functools.cache
def watch_for_aborts() -> None:
    """Those that the job makes itself leave no error behind."""

    def abort(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        note_abort()
        original(*args, **kwargs)

    if hasattr(distributed.ProcessGroup, "abort"):
        wrap(distributed.ProcessGroup, "abort", abort)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Every collective is one of the dispatcher's `c10d` operators, whether Python, DTensor or C++ calls it."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1 or _refusing:
        yield
        return
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for operator in _collectives():
            library.impl(operator, functools.partial(_refuse, operator), "BackendSelect", with_keyset=True)
        _refusing.append(library)
        try:
            yield
        finally:
            _refusing.clear()


@functools.cache
def _collectives() -> list[Any]:
    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    operators = [getattr(torch.ops.c10d, name).default for name in names if "." not in name]
    return [operator for operator in operators if "ProcessGroup" in str(operator._schema)]


def _refuse(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    group = next(arg for arg, formal in zip(args, operator._schema.arguments) if "ProcessGroup" in str(formal.type))
    if distributed.ProcessGroup.unbox(group).size() > 1:
        raise CollectiveInPass(f"the loss calls {operator.__name__.partition('.')[0].strip('_')} across the ranks")
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


class _Zeros(torch.autograd.Function):
    """Reaches the parameters in backward and adds nothing to them."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.zeros = [parameter.new_zeros(()).expand_as(parameter) for parameter in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(context.zeros)


_reducers: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


@functools.cache
def _follow(kind: type) -> None:
    """On the class, so that a wrapper can still be copied and pickled."""

    def hook(name: str) -> Callable[..., Any]:
        def call(original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(ddp, *args, **kwargs)
            if reducer := _reducers.get(id(ddp)):
                getattr(reducer, name)()
            return result

        return call

    for name, method in (("_pre_forward", "entered"), ("_post_forward", "left")):
        setattr(kind, name, torch.compiler.disable(around(getattr(kind, name), hook(method))))


class Reducer:
    """Under DDP, parts run on the inner module. The wrapper is then taken through what it has not yet done for this
    batch, with gradients of zero, so the peers see the one pass that they expect and no vote is needed."""

    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        self.begin()
        _follow(ddp.__class__)
        _reducers[id(ddp)] = self

    @property
    def is_inside(self) -> bool:
        """The wrapper's forward was entered and has not returned."""
        return self._entered > self._left

    def begin(self) -> None:
        self._entered = self._left = 0
        self._calls: list[bool] = []  # the forwards in one part, and whether each made a graph
        self.armed = False  # the wrapper waits for gradients, and may have sent some

    def entered(self) -> None:
        self._entered += 1

    def left(self) -> None:
        self._left += 1
        self.armed |= torch.is_grad_enabled() and self.ddp.require_backward_grad_sync

    def can_tell_finished(self, before: list[int]) -> bool:
        """Views of one bucket share a version counter."""
        return not (self.ddp.gradient_as_bucket_view and any(version >= 0 for version in before))

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        self._calls = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._calls.append(torch.is_grad_enabled())
            if self.ddp.device_ids:
                where = torch.device(self.ddp.device_type, self.ddp.device_ids[0])
                (args,), (kwargs,) = distributed.utils._to_kwargs(args, kwargs, where, False)
            return self.ddp.module(*args, **kwargs)

        silent = gradients.unheard(self.ddp.module) if self.armed else contextlib.nullcontext()
        with replaced(self.ddp, "forward", forward), silent:
            yield

    def finish(self, touched: Collection[Any]) -> None:
        """`touched` are the parameters that got gradients unheard."""
        owned = [parameter for parameter in self.ddp.module.parameters() if parameter in touched]
        if not owned:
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
