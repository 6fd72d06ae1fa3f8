"""The first tier: what autograd has saved for backward moves to the tier below, the oldest first.

The saved tensors are looked for in the graph, and only once memory is short. Until then autograd keeps them itself, so
a job with room keeps its checks on writes in place, its own saved-tensor hooks and its `torch.func` transforms.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint

from safelaunch.agent.runtime import device, graph, tier
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.ladder import ROOM_BELOW

_LEAST_BYTES = 32 * 1024
_VISITED = "safelaunch"


class _Block:
    """One storage, which any number of saved tensors may view."""

    def __init__(self, storage: Any) -> None:
        self.storage, self.where = storage, storage.device  # the first is None while it is only below
        self.views: weakref.WeakSet[_View] = weakref.WeakSet()
        self.below: torch.Tensor | None = None
        self.copied: Any = None  # the event after a copy that the host did not wait for

    def is_movable(self) -> bool:
        """Moving a storage that anything else holds, such as a weight's, would free nothing and miss later writes."""
        holders = 1 + sum(view.tensor is not None for view in self.views)
        return self.storage is not None and tier.holders(self.storage) == holders


class _View:
    def __init__(self, block: _Block, tensor: torch.Tensor) -> None:
        self.block, self.dtype = block, tensor.dtype
        self.tensor: torch.Tensor | None = tensor
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        block.views.add(self)


class SavedTensors:
    """These are the saved tensors that have been taken over from autograd."""

    def __init__(self, worker: Worker, locked: Callable[[Callable[[], Any]], Any], *, may_pin: bool = True) -> None:
        """`locked` runs an allocation, and makes room for it if need be."""
        self._worker, self._locked, self._may_pin = worker, locked, may_pin
        self._blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()  # the oldest first
        self._checkpointed: list[weakref.ref[Any]] = []

    def take_over(self, tensors: Iterable[torch.Tensor]) -> None:
        """Those in the graphs behind these tensors."""
        waiting, nodes = [tensor.grad_fn for tensor in tensors], []
        while waiting:
            node = waiting.pop()
            if node is not None and _VISITED not in node.metadata:
                node.metadata[_VISITED] = True
                nodes.append(node)
                waiting += graph.following(node)
        found = [frame for reference in self._checkpointed if (frame := reference())]
        self._checkpointed = []
        inputs = [each for frame in found for each in frame.saved_args if hasattr(each, "register_hooks")]
        nodes.sort(key=lambda node: node._sequence_nr())
        for saved in (*inputs, *(each for node in nodes for each in graph.saved_by(node))):
            graph.hook(saved, self.pack, self.unpack, unless=_stays)

    def finding_checkpoints(self) -> contextlib.AbstractContextManager[None]:
        """Newer releases keep the inputs of a checkpointed block outside the graph."""

        def save_inputs(original: Callable[..., None], frame: Any, *args: Any) -> None:
            original(frame, *args)
            self._checkpointed.append(weakref.ref(frame))

        self._checkpointed, kind = [], getattr(torch.utils.checkpoint, "_CheckpointFrame", None)
        return wrapped(kind, "save_inputs", save_inputs) if hasattr(kind, "save_inputs") else contextlib.nullcontext()

    def pack(self, tensor: torch.Tensor) -> Any:
        if _stays(tensor):
            return tensor
        storage = tensor.untyped_storage()
        block = self._blocks.setdefault(storage._cdata, _Block(storage))
        return _View(block, tensor.detach())

    def unpack(self, packed: Any) -> torch.Tensor:
        if not isinstance(packed, _View):
            return packed
        return self._locked(functools.partial(self._fetch, packed))

    def _fetch(self, view: _View) -> torch.Tensor:
        block = view.block
        if view.tensor is not None:
            return view.tensor
        assert block.below is not None
        # A mapped file serves as it is.
        storage = block.below.untyped_storage() if block.where.type == "cpu" else block.storage
        if storage is None:
            torch.cuda.current_stream(block.where).wait_event(block.copied)
            storage = block.storage = block.below.to(block.where, non_blocking=True).untyped_storage()
            self._blocks[storage._cdata] = block
        return torch.empty(0, dtype=view.dtype, device=block.where).set_(storage, *view.layout)

    def move(self, memory: device.Host, wanted: float) -> int:
        """Frees so many bytes, as far as there is room below. Returns how many it has freed."""
        movable = [pair for pair in self._blocks.items() if pair[1].where == memory.where and pair[1].is_movable()]
        freed, spare = 0, tier.spare(self._worker, memory) / ROOM_BELOW if movable else 0
        for key, block in movable:
            if freed >= wanted:
                break
            size = block.storage.nbytes()
            if block.below is None and size <= spare:
                spare -= self._copy(block, may_pin=self._may_pin and 2 * size <= spare)
            if block.below is not None:
                for view in block.views:
                    view.tensor = None
                del self._blocks[key]
                block.storage, freed = None, freed + size
        tier.spilled[memory.where] += freed
        return freed

    def _copy(self, block: _Block, *, may_pin: bool) -> int:
        """Returns the room that it took. torch rounds pinned memory up to a power of two."""
        data = torch.empty(0, dtype=torch.uint8, device=block.where).set_(block.storage)
        if block.where.type == "cpu":
            block.below = tier.room_below(self._worker, len(data), block.where).copy_(data)
            return len(data)
        is_pinned = may_pin and "no_pinning" not in self._worker.settings
        below = torch.empty(len(data), dtype=torch.uint8, pin_memory=is_pinned)
        side = device.side_stream(block.where)
        side.wait_stream(torch.cuda.current_stream(block.where))
        with torch.cuda.stream(side):
            block.below = below.copy_(data, non_blocking=True)
        data.record_stream(side)  # the allocator hands it out again only once the copy is through
        block.copied = side.record_event()
        return len(data) * (1 + is_pinned)


def _stays(tensor: torch.Tensor) -> bool:
    is_weight = tensor.requires_grad and tensor.is_leaf
    if is_weight or type(tensor) is not torch.Tensor or not tier.is_plain(tensor) or tier.holds(tensor):
        return True
    return tensor.is_conj() or tensor.is_neg() or tensor.untyped_storage().nbytes() < _LEAST_BYTES
