"""Sees each of torch's operations while spill is armed: measures the peak, and repeats one that ran out of memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import TensorWeakRef

from safelaunch.agent.remedies import allocator
from safelaunch.agent.remedies.spill import managed
from safelaunch.agent.remedies.spill.saved import SavedTensors
from safelaunch.agent.runtime import device, failures, graph, modes, rng
from safelaunch.agent.runtime.patching import nothing, wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.records import Phase
from safelaunch.watch import cap

_READINGS = 64  # while the memory that is free at the start fills up
_LEAST_RESERVE = 4 * 2**20  # on the host, Python and the libraries allocate beside the operations
_MOST_RESULTS = 4096  # that are remembered before the dead ones are dropped
_PRODUCTS = {torch.ops.aten.prod, torch.ops.aten.cumprod}  # under a mode, their gradients round in another way


@dataclass
class Toll:
    """A toll is what one piece of work took, and what had to be done for it."""

    free_before: float = math.inf
    least_free: float = math.inf
    moved: int = 0
    managed: int = 0
    seconds: float = 0.0  # that moving took
    managed_since: float | None = None
    phase: Phase | None = None  # in which memory first ran short

    @property
    def has_overflowed(self) -> bool:
        return bool(self.moved or self.managed)

    def add(self, later: Toll) -> None:
        self.moved, self.managed = self.moved + later.moved, self.managed + later.managed
        self.seconds, self.managed_since = self.seconds + later.seconds, self.managed_since or later.managed_since


class Spill(TorchDispatchMode):
    """Spill is armed on one thread, from where torch carries it into backward. It changes only where tensors live."""

    supports_higher_order_operators = True

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.worker, self.toll, self.saved = worker, Toll(), SavedTensors(worker, self._unpacking)
        self.memories: Sequence[device.Host] = ()
        self.pools: dict[torch.device, managed.Pool] = {}
        self.has_given_way = False  # to compiled code, since it was armed
        self._patches = contextlib.ExitStack()
        self._margins: dict[torch.device, contextlib.ExitStack] = {}  # for the driver, on cards that have run out
        self._lock = threading.RLock()
        self._results: list[TensorWeakRef] = []  # the graphs are behind them
        self._hopeless, self._managed_calls = managed.Hopeless(), 0
        self._short: set[torch.device] = set()
        self._unread = self._largest = self._interval = 0.0
        self._most_results, self._has_products = _MOST_RESULTS, False
        os.register_at_fork(after_in_child=self._leave)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs inside compiled code

    def arm(self, memories: Sequence[device.Host], *, eager: bool) -> None:
        """`eager`: compiled code runs uncompiled. Otherwise spill gives way to it."""
        self.memories, self._largest, self.has_given_way, enter = memories, 0, False, self._patches.enter_context
        for memory in memories:
            memory.prepare()
        self._interval = max(2**18, self.free() / _READINGS)
        enter(wrapped(torch.UntypedStorage, "resize_", lambda resize, *args: self._repeated(lambda: resize(*args))))
        enter(wrapped(torch.nn.DataParallel, "parallel_apply", self._on_each_card))
        enter(wrapped(sys.modules["torch._dynamo.eval_frame"], "_callback_from_stance", self._give_way))
        enter(wrapped(torch.autograd, "_engine_run_backward", self._backward))
        enter(self.saved.finding_checkpoints())
        if eager:
            enter(torch.compiler.set_stance("force_eager"))
        if memories[0].name == "cpu" and cap.current() and "allocator" in self.worker.policy.ladder:
            enter(allocator.applied())  # or what is freed would leave only holes in the heap
        modes.add(self)
        self.worker.is_spilling = True

    def disarm(self) -> None:
        self._leave()
        self._patches.close()
        while self._margins:
            self._margins.popitem()[1].close()
        self._results, self._short, self._has_products = [], set(), False
        self._hopeless.clear()

    def _leave(self) -> None:
        modes.remove(self)
        self.worker.is_spilling = False

    def _give_way(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """Under a mode, torch would not compile."""
        chosen = original(callback)
        if chosen is not None:
            self.has_given_way = True
            self._leave()
        return chosen

    def _on_each_card(self, original: Callable[..., Any], wrapper: Any, replicas: Sequence[Any], *given: Any) -> Any:
        def run(replica: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.worker.is_spilling:
                modes.add(self)
            return replica(*args, **kwargs)

        return original(wrapper, [functools.partial(run, replica) for replica in replicas], *given)

    def free(self) -> float:
        return min(memory.read().free for memory in self.memories)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() < 0 and self.worker.is_spilling:
            with self.worker.guard("spill"):
                self._before_backward()
        return original(*args, **kwargs)

    def _before_backward(self) -> None:
        """Each card has a thread in backward, and none may take over what another is reading."""
        if len(self.memories) > 1 and self.toll.least_free < self.toll.free_before / 2:
            with self._unseen():
                self._take_over(None)
        for node in graph.behind([each.grad_fn for each in self._alive()]) if self._has_products else ():
            if node.name().startswith(("ProdBackward", "CumprodBackward")):
                node.register_prehook(lambda _: modes.remove(self))  # the engine puts it back after the node

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call: Callable[[], Any] = functools.partial(operation, *args, **(kwargs or {}))
        if torch._C._len_torch_dispatch_stack() or not isinstance(operation, torch._ops.OpOverload):
            return call()  # it is being traced, or is made of other operations
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor comes back with the plain operations that it is made of
        self._has_products |= operation.overloadpacket in _PRODUCTS
        call, prepare = modes.as_without_modes(operation, call), _preparation(operation)
        if prepare is None:
            result = call()
        elif self._hopeless and (card := self._hopeless.card_for(operation, args)):
            result = self._in_managed_memory(call, card)
        else:
            before = self._managed_calls
            result = self._repeated(call, prepare(self, operation, args, kwargs or {}))
            if self._managed_calls > before:
                self._hopeless.note(operation, args)
        if not operation.is_view:
            self._note(result)
        return result

    def _note(self, result: Any) -> None:
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if type(each) is torch.Tensor:
                size = each.numel() * each.element_size()
                self._results.append(TensorWeakRef(each))
                self._unread, self._largest = self._unread + size, max(self._largest, size)
        if self._unread > self._interval or len(self._results) > self._most_results:
            with self._unseen(), self.worker.guard("spill"):
                self._look()

    def _look(self) -> None:
        """Makes room ahead, so that the copies overlap with the work. A card has to have run out first."""
        self._unread, toll = 0, self.toll
        if len(self._results) > self._most_results:
            self._results = [result for result in self._results if result() is not None]
            self._most_results = max(_MOST_RESULTS, 2 * len(self._results))
        for memory in self.memories:
            free = memory.read().free - self._interval
            toll.least_free = min(toll.least_free, free)
            if memory.name == "cpu" or memory.where in self._short:
                missing = _LEAST_RESERVE + min(2 * self._largest, 16 * self._interval) - free
                if missing > 0:
                    self._move(memory, missing + 2 * self._interval)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        with self._lock, torch._C._DisableTorchDispatch():
            yield

    def _unpacking(self, fetch: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        with self._unseen():
            tensor = self._repeated(fetch)
        self.toll.seconds += time.perf_counter() - began
        return tensor

    def _alive(self) -> list[torch.Tensor]:
        return [tensor for result in self._results if (tensor := result()) is not None]

    def _take_over(self, where: torch.device | None) -> None:
        self.saved.take_over(tensor for tensor in self._alive() if where in (None, tensor.device))

    def _move(self, memory: device.Host, wanted: float) -> int:
        began, toll = time.perf_counter(), self.toll
        self._take_over(memory.where)
        freed = self.saved.move(memory, wanted)
        if freed:
            toll.phase = toll.phase or self.worker.phase
            toll.moved, toll.seconds = toll.moved + freed, toll.seconds + time.perf_counter() - began
        return freed

    def _repeated(self, call: Callable[[], Any], undo: Callable[[], None] = nothing) -> Any:
        wanted = 4 * self._interval
        while True:
            try:
                return call()
            except (RuntimeError, MemoryError) as error:
                memory = self._exhausted(error)
                if memory is None:
                    raise
                self.worker.exhaustions += 1
                with self._unseen():
                    undo()
                    self._short.add(memory.where)
                    wanted *= 2
                    if self._make_room(memory, wanted):
                        continue
                if memory.name == "cpu" or not (managed.is_available(self.worker.policy) and self._is_passing()):
                    self.worker.is_unanswered = self.worker.phase != "eval"
                    raise
            return self._in_managed_memory(call, memory.where)

    def _make_room(self, memory: device.Host, wanted: float) -> bool:
        """A card that has run out keeps a margin from then on, for as long as there is anything to move."""
        card, has_moved = memory.where, bool(self._move(memory, wanted))
        if memory.name == "cuda" and has_moved and card not in self._margins and card not in self.pools:
            self._margins[card] = contextlib.ExitStack()
            self._margins[card].enter_context(device.leaving_room(card))
            torch.cuda.empty_cache()
        if not has_moved and card in self._margins:
            share = device.share_of(card)
            self._margins[card].close()
            return device.share_of(card) > share
        return has_moved

    def _is_passing(self) -> bool:
        """The first step of a sharded optimizer makes its state, which only a relaunch can put in another place."""
        status = self.worker.loop and self.worker.loop.status
        return not (status and status.is_sharded and self.worker.phase == "optimizer" and not status.step)

    def _in_managed_memory(self, call: Callable[[], Any], card: torch.device) -> Any:
        with self._lock:
            pool, toll = self.pools.get(card) or self.pools.setdefault(card, managed.Pool(card)), self.toll
            toll.phase, toll.managed_since = toll.phase or self.worker.phase, toll.managed_since or time.perf_counter()
            before, self._managed_calls = pool.size, self._managed_calls + 1
            with pool.in_use():
                result = call()
            toll.managed += max(pool.size - before, not toll.managed)
        return result

    def _exhausted(self, error: Exception) -> device.Host | None:
        """The memory that ran out, if it is one that the model trains in."""
        if not failures.is_failed_allocation(error):
            return None
        card = re.search(r"GPU (\d+)", str(error))
        where = torch.device("cuda", int(card[1])) if card else torch.device("cpu")
        return next((memory for memory in self.memories if memory.where == where), None)


Preparation = Callable[[Spill, Any, Any, dict[str, Any]], Callable[[], None]]


@functools.cache
def _preparation(operation: Any) -> Preparation | None:
    """What gives the means to take back a call that has failed. None if there are none.

    torch's own operations allocate before they write, except those that work through a list of tensors.
    """
    schema = operation._schema
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    is_foreign = operation.namespace != "aten"
    if "c10d" in operation.namespace or any(is_foreign or str(each.type).startswith("List") for each in written):
        return None
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return _note_draws
    return _note_statistics if any(each.name == "running_mean" for each in schema.arguments) else lambda *_: nothing


def _note_draws(spill: Spill, operation: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
    own = kwargs.get("generator") or next((each for each in args if isinstance(each, torch.Generator)), None)
    if own is not None:
        return functools.partial(own.set_state, own.get_state())
    if spill.memories[0].name == "cuda" and torch.cuda.is_current_stream_capturing():
        return nothing
    # Other threads may be drawing on the other devices.
    where = torch.device(kwargs.get("device") or getattr(args[0], "device", "cpu"))
    return rng.rewinder(where)


def _note_statistics(spill: Spill, operation: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
    """A batch norm updates them without saying so in its schema."""
    names = (each.name for each in operation._schema.arguments)
    live = [value for name, value in zip(names, args) if name.startswith("running_") and value is not None]
    copies = spill._repeated(lambda: [each.clone() for each in live])
    # Through `.data`, since autograd has saved them already and would count the write.
    return functools.partial(torch._foreach_copy_, [each.data for each in live], copies) if live else nothing
