"""Follows, in a replay, which tensors come from the pretended outputs or from the untrained weights."""

from __future__ import annotations

import gc
import re
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from safelaunch.agent.adapters.handwritten import hollow
from safelaunch.agent.runtime import anatomy, operators, tier
from safelaunch.agent.runtime.patching import nothing

# The stretches of a script's step. The first ends with a fetch or an evaluation, and the last begins with the forward.
# Our own saves come at the border between the first two, where the script is in the middle of nothing.
AFTER_UPDATE, BORDER, BEFORE_FORWARD, IN_STEP = range(4)
_OVERWRITING = {"zero_", "_foreach_zero_", "fill_", "copy_"}
_TO_ALL = ("allreduce", "allgather", "broadcast")  # the other collectives leave the ranks with different values
_HARMLESS = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "size",
    "dim",
    "numel",
    "__len__",
    "__hash__",
    "requires_grad",
    "grad_fn",
}


class Mark(NamedTuple):
    """A mark says how a made-up tensor came about."""

    stretches: frozenset[int] = frozenset()  # in which it was made or written
    step: int | None = None  # that it belongs to, if it was made in the middle of one
    is_carried: bool = False  # it holds something from the middle of an earlier step
    follows_weights: bool = False  # value by value, as an average or a copy does
    is_kept_up: bool = False  # by writes in place
    is_a_buffer: bool = False  # what a model makes of buffers alone is a cache, such as of positions
    is_shared: bool = False  # with the other ranks, since it comes from collectives and weights alone


class MadeUp(TorchDispatchMode):
    """This mode marks the results of each operation that is given a marked tensor."""

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.marks: weakref.WeakKeyDictionary[Any, Mark] = weakref.WeakKeyDictionary()
        self.step, self.stretch, self.is_paused = 0, IN_STEP, False
        self.watched: set[int] = set()  # storages, of which `on_write` is told
        self.on_write: Callable[[], None] = nothing
        self.uses: dict[int, bool] = {}  # storages, with whether an operation has been given one
        self.writes: Counter[int] = Counter()  # to those
        self.has_shaped = False  # a made-up tensor has decided the shape of another
        self.has_compared = False  # or has given Python an answer that is no reading
        self.has_summed = False  # a step has made a new tensor from one that an earlier step had left
        self._common: weakref.WeakSet[Any] = weakref.WeakSet()  # storages with what a collective gave to all ranks
        self.is_in_model = False  # while it is paused; a hook or an attribute may hand on any result of the model
        self.is_in_update = False  # as may a hook of the optimizer's, with the weights and the buffers
        self.lacks_gradients = False  # that backward would have made, so their norm is a new nought
        self._numbers: list[tuple[Any, Any]] = []  # tensors and their values, read by torch for its next operation
        self._set(map(anatomy.local, weights), Mark(follows_weights=True, is_shared=True))

    def add_buffers(self, buffers: Iterable[torch.Tensor]) -> None:
        self._set(map(anatomy.local, buffers), Mark(follows_weights=True, is_a_buffer=True))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a replay

    def mark_of(self, value: Any) -> Mark | None:
        return None if (storage := _storage_of(value)) is None else self.marks.get(storage)

    def _follows(self, value: Any) -> bool:
        mark = self.mark_of(value)
        return bool(mark and mark.follows_weights)

    def is_common(self, tensor: torch.Tensor) -> bool:
        """It comes of what all ranks had. Only the rank that sent that may know whether it is made up."""
        mark = self.mark_of(tensor)
        return mark.is_shared if mark else _storage_of(tensor) in self._common

    def is_carried(self, values: Any) -> bool:
        marks = filter(None, map(self.mark_of, tree_leaves(values)))
        return any(mark.is_carried or (mark.step is not None and mark.step < self.step) for mark in marks)

    def add(self, values: Any) -> None:
        self._set(tree_leaves(values), self._now())

    def forget(self, values: Iterable[Any]) -> None:
        """They have got their true values."""
        for value in filter(self.mark_of, values):
            del self.marks[_storage_of(value)]

    def _now(self, **how: Any) -> Mark:
        return Mark(frozenset({self.stretch}), self.step if self.stretch == IN_STEP else None, **how)

    def _set(self, values: Iterable[Any], mark: Mark) -> None:
        self.marks.update({storage: mark for storage in map(_storage_of, values) if storage is not None})

    def guard_the_rest(self, on_use: Callable[[], None], *, but: Iterable[torch.Tensor] = ()) -> None:
        """Those that are still made up are most likely leftovers, such as the last batch's logits."""
        self._guard(set(self.marks) - set(map(_storage_of, but)), on_use)

    def guard(self, values: Iterable[torch.Tensor], on_use: Callable[[], None]) -> None:
        self._guard(set(map(_storage_of, values)), on_use)

    def _guard(self, storages: set[Any], on_use: Callable[[], None]) -> None:
        """They lose their marks, and `on_use` is told as the first of them is used."""
        kinds: list[tuple[weakref.ref[torch.Tensor], type]] = []

        def release() -> None:
            while kinds:
                held, kind = kinds.pop()
                if (each := held()) is not None:
                    each.__class__ = kind

        class Leftover(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
                if name not in _HARMLESS:
                    release()
                    on_use()
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **(kwargs or {}))

        guarded: dict[type, type] = {torch.Tensor: Leftover}
        for each in gc.get_objects() if storages else ():
            if issubclass(kind := type(each), torch.Tensor) and self.mark_of(each) and _storage_of(each) in storages:
                if kind not in guarded:
                    guarded[kind] = type(kind.__name__, (Leftover, kind), {})
                kinds.append((weakref.ref(each), kind))
                each.__class__ = guarded[kind]
        for each in filter(self.marks.__contains__, storages):
            del self.marks[each]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = [each for each in args if hollow.is_hollow(each) and self.mark_of(each)]
        largest = max(found, key=torch.numel, default=None)
        result = operation(*args, **kwargs) if largest is None else hollow.run(operation, args, kwargs, largest)
        seen = args, kwargs, result
        self._follow(operation, *(tree_map(anatomy.shard, seen) if types else seen))
        return result

    def _follow(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        if getattr(operation, "overloadpacket", None) is torch.ops.aten.set_:  # `deepcopy` looks at a storage so
            return
        written = list(operators.written_by(operation, args, kwargs))
        if not self.watched.isdisjoint(map(operators.storage_of, written)):
            self.on_write()
        is_collective = getattr(operation, "namespace", None) == "c10d"
        if self.uses:
            used = self.uses.keys() & map(operators.storage_of, filter(tier.is_plain, tree_leaves((args, kwargs))))
            self.uses.update(dict.fromkeys(used, True))
            self.writes.update(used if is_collective else used.intersection(map(operators.storage_of, written)))
        if self.is_paused:
            marks = map(self.mark_of, tree_leaves((args, kwargs))) if self.is_in_model or self.is_in_update else ()
            if any(mark and (self.is_in_update or not mark.is_a_buffer) for mark in marks):
                self._set((each for each in (*written, *tree_leaves(result)) if not self.mark_of(each)), Mark())
            return
        if self.lacks_gradients and operation is torch.ops.aten.lift_fresh.default and not result.ndim:
            self.add(result)
        is_to_all = is_collective and operation.__name__.lstrip("_").startswith(_TO_ALL)
        if is_collective:  # its schema does not say what it writes
            result = args
        if is_to_all or (self._common and any(_storage_of(each) in self._common for each in tree_leaves(args))):
            self._common.update(storage for storage in map(_storage_of, tree_leaves(result)) if storage is not None)
        if operation.__name__.partition(".")[0] in _OVERWRITING and not any(map(self.mark_of, args[1:])):
            self.forget(
                each for each in tree_leaves(args[0]) if _is_all_of_its_storage(each) and not self._follows(each)
            )
        given = [each for each in tree_leaves((args, kwargs)) if self.mark_of(each)]
        if operation is torch.ops.aten._local_scalar_dense.default:
            self._numbers += [(each, result) for each in given if not _is_a_reading()]
            return
        read, self._numbers = self._numbers, []
        numbers = [tensor for tensor, _ in read]
        self.has_shaped |= any(_is_a_size(value, operation, args) for _, value in read)
        if getattr(operation, "is_view", False):
            for view in tree_leaves(result) if numbers else ():  # the script may write to the values that it has picked
                now = self._now(is_carried=self.is_carried([*given, *numbers]), follows_weights=self._follows(view))
                self._mark_written(view, now)
            return
        if not (given := given + numbers):
            return
        if torch.Tag.dynamic_output_shape in getattr(operation, "tags", ()) and "ctc_loss" not in operation.__name__:
            is_index = operation is torch.ops.aten.index.Tensor
            self.has_shaped |= not is_index or any(each.dtype == torch.bool and each is not args[0] for each in given)
        self.has_compared |= torch.Tag.data_dependent_output in getattr(operation, "tags", ())
        shapes = {each.shape for each in given if self._follows(each)}
        is_shared = is_to_all if is_collective else all(mark.is_shared for mark in map(self.mark_of, given) if mark)
        now = self._now(is_carried=self.is_carried(given), is_shared=is_shared)
        if written and "batch_norm" in operation.__name__:  # a second model's statistics, which are saved as totals
            self._set(tree_leaves(result), now)
            earlier = (mark.stretches for mark in map(self.mark_of, written) if mark)
            self._set(written, Mark(now.stretches.union(*earlier), is_kept_up=True, is_a_buffer=True))
            return
        self.has_summed |= now.is_carried and not written and self.stretch == IN_STEP
        for tensor in written:
            self._mark_written(tensor, now._replace(follows_weights=tensor.shape in shapes))
        for tensor in tree_leaves(result) if not written else ():
            if tier.is_plain(tensor) and not self.mark_of(tensor):
                self._set([tensor], now._replace(follows_weights=tensor.shape in shapes))
        if is_collective and (old := self.mark_of(first := tree_leaves(args)[0])):
            self._set([first], old._replace(is_shared=is_to_all))

    def one_hot(self, original: Callable[..., Any], tensor: torch.Tensor, num_classes: int = -1) -> Any:
        """It reads the largest class in any case, but takes its size from that only if it is not told one."""
        has_shaped = self.has_shaped or bool(num_classes < 0 and not self.is_paused and self.mark_of(tensor))
        result = original(tensor, num_classes)
        self.has_shaped = has_shaped
        return result

    def _mark_written(self, tensor: torch.Tensor, now: Mark) -> None:
        old = self.mark_of(tensor) or Mark(is_kept_up=True)
        self._set([tensor], now._replace(stretches=now.stretches | old.stretches, is_kept_up=old.is_kept_up))


def is_dressed(value: Any) -> bool:
    """It is an ordinary tensor in a class of a library's, such as MONAI's or fastai's. The loss is then one too."""
    kind: Any = type(value)
    if kind is torch.Tensor or not issubclass(kind, torch.Tensor) or issubclass(kind, torch.nn.Parameter):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        is_ordinary = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return is_ordinary and value.layout == torch.strided and not value.is_meta


def _storage_of(value: Any) -> Any:
    if is_dressed(value):
        with torch._C.DisableTorchFunctionSubclass():
            return value.untyped_storage()
    return value.untyped_storage() if tier.is_plain(value) else None


def _is_all_of_its_storage(tensor: torch.Tensor) -> bool:
    return tier.is_plain(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_a_size(number: Any, operation: Any, args: Any) -> bool:
    """As the `k` of `topk` is."""
    if type(number) is not int or operation is torch.ops.aten.select.int or not hasattr(operation, "_schema"):
        return False
    names = re.findall(r"(?:SymInt\S*|Scalar(?= end)) (\w+)", str(operation._schema))
    return number in tree_leaves([each for kind, each in zip(operation._schema.arguments, args) if kind.name in names])


def _is_a_reading() -> bool:
    """One such as `item`, which goes through our code and gives the script the number that it got then."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith(("torch.", __name__))), "").startswith("safelaunch.")
