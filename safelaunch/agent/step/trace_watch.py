"""Notes the job's variables before a real pass, so that a failed one can be taken back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import TensorWeakRef

from safelaunch.agent.remedies import Site
from safelaunch.agent.remedies.surroundings import Surroundings
from safelaunch.agent.runtime.buffers import MOST_VALUES
from safelaunch.agent.runtime.places import BATCH, SCALARS, of_batch
from safelaunch.agent.runtime.traces import Variables
from safelaunch.core import interruptions
from safelaunch.core.records import Unverified
from safelaunch.core.rungs import ON_BATCHES

_FIRST_PASSES = 2
_STATISTICS = ("running_mean", "running_var")  # each forward writes to them uncounted


class TraceWatch:
    """The watch looks at the first passes and the large ones. Once one has left traces, it looks at them all."""

    def __init__(self, site: Site) -> None:
        self._site, self._worker = site, site.worker
        self.before: Variables | None = None  # the pass in hand
        self.attributes: dict[str, tuple[Any, Any]] = {}  # of modules, that passes have changed, with their places
        self.other: str | None = None  # any other variable that one has changed
        self.changed: set[str] = set()  # all of both kinds
        self.bypass: str | None = None  # how results leave a forward beside its outputs
        self.iterator: str | None = None  # that a pass can reach
        self.recurring: set[str] = set()  # of those; what only the first pass changes is a cache
        self.written: str | None = None  # a weight or a large buffer that passes write to
        self._writes = False  # they do so to any tensor that `BufferCopies` cannot put back
        self._passes = 0
        self._is_late = False  # `before` was noted only once the pass had failed
        self._around: Surroundings | None = None
        self._is_meddled_with = False  # the script changes something between forward and backward
        self._watched: list[tuple[str, TensorWeakRef]] = []  # the tensors that the last search has found
        self._sums: list[tuple[str, torch.Tensor, int, torch.Tensor]] = []  # as the forward left them
        self._unseen_write: str | None = None  # a tensor that is written to through `.data` between the two

    @property
    def are_lasting(self) -> bool:
        return bool(self.changed or self._writes or self.iterator)

    @property
    def recur(self) -> bool:
        return bool(self.recurring)

    def begin(self, inputs: Any, *, is_large: bool) -> None:
        self._passes, self.before, self._around, self._is_late = self._passes + 1, None, None, False
        if is_large or self._passes <= _FIRST_PASSES or self.recur or self._writes or self._is_meddled_with:
            self._note(*of_batch(inputs), inputs)

    def _now(self, *inputs: Any) -> Variables:
        return self._site.variables_of_a_pass(*inputs).with_tensors(copies=True, is_trained=self._site.trained())

    def _note(self, *inputs: Any) -> None:
        with self._worker.guard("traces"):
            self.before = self._now(*inputs)
            self._around = Surroundings(self.before, self._note_loss)
            self.note_iterator(self.before)

    def _first_change(self, then: Variables) -> str | None:
        can_put_back = self._site.strategy.buffers.can_put_back
        written = (name for name, each in then.written_tensors(by_value=True).items() if not can_put_back(each))
        return next((place.path(key) for place, key, _, _ in then.differences()), None) or next(written, None)

    def _note_repeat(self, name: str | None) -> None:
        if name:
            self._worker.doubt("redo", f"a batch ran a second time, and may have changed `{name}` twice")

    def _note_loss(self, name: str) -> None:
        self._worker.doubt("redo", f"the script changed `{name}` before a forward was run again")

    def note_iterator(self, variables: Variables) -> None:
        """A trial or a failed pass would use up its items. Without spill, that is still better than giving up."""
        policy = self._worker.policy
        if not self.iterator and (name := variables.iterator()):
            self.iterator = name
            if "spill" in policy.ladder or not policy.lossy_split:
                self._site.status.can.offer(*ON_BATCHES, unless=f"the model's code can take from the iterator `{name}`")

    def note_values(self, *, is_treated: bool) -> None:
        """After a forward whose backward the script calls. torch does not count a write through `.data`."""
        if self.before:
            found = ((name, each) for name, each in self.before.tensors() if _may_be_written(each))
            self._watched = [(name, TensorWeakRef(each)) for name, each in found if not name.endswith(_STATISTICS)]
        is_early = self._passes <= _FIRST_PASSES or self._worker.is_spilling
        is_due = not self._unseen_write and (is_treated or is_early)
        alive = ((name, each) for name, reference in self._watched * is_due if (each := reference()) is not None)
        watched = ((name, each) for name, each in alive if is_early or not each.requires_grad)  # there are many weights
        self._sums = [(name, each, each._version, each.detach().sum()) for name, each in watched]

    def compare_values(self, *, is_treated: bool) -> None:
        """Before that backward. A second run of the forward would find the new values, so there had better be none."""
        sums, self._sums = self._sums, []
        changed = (name for name, each, version, then in sums if each._version == version and _differs(each, then))
        if not self._unseen_write and (name := next(changed, None)):
            self._unseen_write, policy = name, self._worker.policy
            if "spill" in policy.ladder or not policy.lossy_split:
                why = f"the script writes to `{name}` through `.data` between forward and backward"
                self._site.status.can.offer("micro_batch", "checkpointing", "redo", unless=why)
        if is_treated:
            self.note_second_run()

    def note_second_run(self) -> None:
        """Of a forward, in backward."""
        if self._unseen_write:
            self._note_loss(self._unseen_write)

    def note_rerun(self) -> None:
        if self.iterator:
            self._worker.doubt("redo", f"a batch ran more than once, and may have taken more from `{self.iterator}`")

    def after_forward(self) -> None:
        if self.before and self._around:
            with self._worker.guard("traces"):
                self._around.first_run_ended()
                self._note_repeat(self._first_change(self.before) if self._is_late else None)
                found = [(place, key) for place, key, _, _ in self.before.differences()]
                self._writes |= any(place.name.startswith(BATCH) for place, _ in found)
                found = [(place, key) for place, key in found if not place.name.startswith(BATCH)]
                self.attributes.update({place.path(key): (place, key) for place, key in found if place.is_attribute})
                self.changed.update(place.path(key) for place, key in found)
                other = next((place.path(key) for place, key in found if not place.is_attribute), None)
                self.other = other or (self.other if self.recur else None)
                self.recurring.update(place.path(key) for place, key in found if self._passes > 1)
                if self._passes > 1 and not self._site.strategy.sharded:
                    self._note_writes(self.before)

    def _note_writes(self, before: Variables) -> None:
        strategy = self._site.strategy
        tensors = before.written_tensors(by_value=self._passes <= _FIRST_PASSES or self._is_late)
        lasting = {name: each for name, each in tensors.items() if not strategy.buffers.can_put_back(each)}
        saved = set(map(id, (*strategy.parameters, *strategy.model.buffers()))) if lasting else ()
        self._writes |= bool(lasting)
        changed = (name for name, each in lasting.items() if id(each) in saved and not before.has_its_values(each))
        self.written = self.written or next(changed, None)

    def before_backward(self) -> None:
        if self.before and self._around and self._passes > 1:
            self._is_meddled_with |= self._around.have_changed() or any(self.before.differences())

    def attributes_now(self) -> dict[str, Any]:
        """For a checkpoint. Only numbers, text and tensors can be saved."""
        found = {name: place.read().get(key) for name, (place, key) in self.attributes.items()}
        for name, value in list(found.items()):
            if not all(type(each) in SCALARS or torch.is_tensor(each) for each in tree_leaves(value)):
                self.other = name if name in self.recurring else self.other
                del found[name]
        return tree_map_only(torch.Tensor, torch.detach, found)

    def take_attributes(self, saved: dict[str, Any]) -> None:
        where = self._site.strategy.memory.where
        for place, key, now in self._site.variables().items() if saved else ():
            if place.is_attribute and place.path(key) in saved:
                self.attributes[place.path(key)] = place, key
                move = functools.partial(torch.Tensor.to, device=now.device if torch.is_tensor(now) else where)
                place.put(key, tree_map_only(torch.Tensor, move, saved[place.path(key)]))

    def let_go(self) -> None:
        """At once after a failure, since what the pass has put into a variable holds its graph."""
        with interruptions.suppress(MemoryError):
            if self.before:
                self.before.restore()

    def take_back(self) -> None:
        """Where nothing was noted, what the failed pass may have changed shows in its redo."""
        self.note_rerun()
        if not self.before:
            self._is_late = True
            self._note()
        elif name := self.before.restore():
            detail = f"a batch that failed had already changed `{name}`, and was run again"
            self._worker.write(Unverified("redo", detail, self._site.status.step))

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """Around the second run of a forward, in a backward that has failed."""
        self.note_second_run()
        with self._around.as_then() if self._around else contextlib.nullcontext():
            then = None
            with self._worker.guard("traces"):
                then = self._now()
            yield
            with self._worker.guard("traces"):
                if then:
                    self._note_repeat(then.lost() if self._around else self._first_change(then))


def _may_be_written(tensor: torch.Tensor) -> bool:
    """The sum of a large mask would take a copy in 64 bits, and frozen weights may be most of the memory."""
    is_cheap = tensor.numel() <= MOST_VALUES or (
        tensor.requires_grad if type(tensor) is torch.nn.Parameter else tensor.is_floating_point()
    )
    return is_cheap and tensor.is_leaf and not tensor.is_inference()


def _differs(tensor: torch.Tensor, total: torch.Tensor) -> bool:
    return repr(tensor.detach().sum().item()) != repr(total.item())  # NaN is the same as NaN
