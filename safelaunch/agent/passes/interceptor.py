"""Runs a batch where the script calls forward and backward itself, so that every remedy has to live behind forward."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from safelaunch.agent.checkpoints.chance import Draws
from safelaunch.agent.passes import backward, gradients, outputs
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.passes.coach import PLAIN, Coach
from safelaunch.agent.passes.split import Split
from safelaunch.agent.patching import replaced, wrapped
from safelaunch.agent.remedies import heap
from safelaunch.agent.remedies.max_length import Truncation
from safelaunch.agent.remedies.stand_in import made_real
from safelaunch.core.memory import Treatment

if TYPE_CHECKING:
    from safelaunch.agent.loop import Loop

_KEPT_SHARE = 0.1  # of a pass's memory, for the gradients that make a redo of backward possible


def as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    return Batch({**dict(enumerate(args)), **kwargs})


def call(function: Callable[..., Any], inputs: Any) -> Any:
    args = [value for name, value in inputs.items() if isinstance(name, int)]
    return function(*args, **{name: value for name, value in inputs.items() if not isinstance(name, int)})


@dataclass
class _Forward:
    """One that backward may have to run again."""

    batch: Batch
    treatment: Treatment
    autocast: dict[str, Any]
    draws: Draws
    ends: dict[Any, dict[int, int]] = field(
        default_factory=dict
    )  # for each last node, its outputs' places in the leaves
    arrived: dict[int, Any] = field(default_factory=dict)  # the gradients that backward brought, by place


class Interceptor:
    def __init__(self, loop: Loop, root: Callable[..., Any], *, evaluating: bool = False) -> None:
        """`root` calls the outermost wrapper."""
        self.loop, self.worker, self.root = loop, loop.worker, root
        self.coach, self.truncation = Coach(loop, evaluating=evaluating), Truncation(loop)
        self.coach.prior = "rows"
        self._last: _Forward | None = None
        self._has_loss: bool | None = None
        self._parts = [1]
        self._until_backward = contextlib.ExitStack()

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop, coach, batch = self.loop, self.coach, self._batch(args, kwargs)
        phase, began = "eval" if coach.evaluating else "forward", time.perf_counter()
        self.worker.enter(phase)
        self._last, treatment = None, PLAIN
        self._until_backward.close()
        self._take_stock(batch)
        if loop.reducer:
            loop.reducer.begin()
        self.truncation.count(batch)
        loop.statistics.note_batch()
        kind = loop.memory.name
        autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        draws = Draws(memory.where for memory in loop.memories)
        for repeats in itertools.count():
            try:
                if not repeats:
                    treatment = coach.before(batch, self._loss_of)
                if repeats or treatment != PLAIN:
                    output = self._treated(batch, treatment)
                    coach.note_peak()
                    coach.succeeded(batch, treatment, self._parts, time.perf_counter() - began, redone=bool(repeats))
                    if coach.evaluating:
                        coach.prove()
                else:
                    with coach.untreated(batch.shape):
                        output = self.root(*args, **kwargs)
                    if coach.evaluating:
                        coach.note_fit(batch.shape)
                break
            except Exception as caught:
                error = caught
            treatment = coach.after(error, batch, treatment, self._loss_of, repeats=repeats, redoable=True)
            del error
            loop.statistics.back_to_batch()
            draws.rewind()
        if coach.evaluating:
            return output
        self._until_backward = self._until_gradients(treatment)
        self._watch(output, _Forward(batch, treatment, autocast, draws))
        return output

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return as_batch(args, kwargs)

    def _is_loss(self, value: Any) -> bool:
        return outputs.is_scalar(value)

    def _until_gradients(self, treatment: Treatment) -> contextlib.ExitStack:
        """What a treatment needs during backward."""
        stack = contextlib.ExitStack()
        if treatment.allocator:
            stack.enter_context(heap.returning_memory())
        return stack

    def _take_stock(self, batch: Batch) -> None:
        """If the script makes the loss from the logits, a split would hold them all, and a cut misalign them."""
        coach, has_loss = self.coach, batch.labels is not None if self._has_loss is None else self._has_loss
        coach.prior, coach.loss_is_outside = "predicted" if has_loss else "rows", not has_loss
        coach.withheld = set() if has_loss else {"max_length"}
        if not has_loss and self._can_chunk_outside() and not coach.evaluating:
            coach.withheld.add("micro_batch")

    def _can_chunk_outside(self) -> bool:
        """And is it the better way? Small logits cost less whole than the activations that a split would save."""
        appetite, able = self.loop.scales.appetite, self.loop.can - self.coach.unable
        is_worth_it = appetite.logits > appetite.boundaries + appetite.block
        return is_worth_it and "chunked_loss" in able and "chunked_loss" in self.worker.policy.ladder

    def _trial(self, inputs: Any) -> Any:
        return call(self.root, inputs)

    def _loss_of(self, inputs: Any) -> Any:
        output = self._trial(inputs)
        if not outputs.is_plain(output):
            raise TypeError("the model returns counts or objects that cannot be joined from parts")
        self._has_loss = any(map(outputs.is_scalar, outputs.leaves(output)))
        return outputs.as_loss(output)

    def _treated(self, batch: Batch, treatment: Treatment, *, for_backward: bool = False) -> Any:
        loop, reducer = self.loop, self.loop.reducer
        if treatment.max_length:
            batch = self.truncation.cut(batch, treatment.max_length)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._in_parts(functools.partial(call, original), as_batch(args, kwargs), treatment)

        rejoins = bool(reducer and reducer.is_inside and not for_backward)
        with self.coach.eager(), wrapped(loop.model, "forward", forward):
            with reducer.bypassed() if reducer and rejoins else contextlib.nullcontext():
                output = call(self.root, batch.inputs)
            return reducer.ddp._post_forward(output) if reducer and rejoins else output

    def _in_parts(self, run: Callable[[Any], Any], batch: Batch, treatment: Treatment, replica: Any = None) -> Any:
        split = Split(self.coach, batch, treatment, has_loss=bool(self._has_loss), replica=replica)
        self._parts = list(map(len, split.parts))
        if len(split.turns) > 1 or (split.trims and treatment.part_tokens):  # one part may fit only without its padding
            return split.output(run)
        with self.coach.applied(treatment, judged=False, replica=replica), self.coach.alone():
            return run(batch.inputs)

    def _watch(self, output: Any, forward: _Forward) -> None:
        """Notes the gradients that the script's own loss gives the outputs."""
        found = outputs.leaves(output)
        self._has_loss = any(map(self._is_loss, found))
        if self.loop.lockstep or "redo" not in self.loop.can:
            return
        for place, leaf in enumerate(found):
            if type(leaf) is torch.Tensor and leaf.grad_fn is not None:
                forward.ends.setdefault(leaf.grad_fn, {}).setdefault(leaf.output_nr, place)
        room = max(2**20, _KEPT_SHARE * self.loop.growth.swing)
        for node, places in forward.ends.items():
            node.register_prehook(functools.partial(_note, forward.arrived, places, room))
        self._last = forward

    def backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        """`simple`: the script keeps no graph, and wants the gradients of all parameters."""
        loop, coach, last = self.loop, self.coach, self._last
        self._last, backward.state.reentered = None, False
        before = gradients.versions(loop.parameters) if last else []
        with self._until_backward:
            try:
                run()
                coach.prove()
                return
            except Exception as caught:
                if last is None:
                    raise
                error = caught
        nodes = [root.grad_fn for root in ([roots] if isinstance(roots, torch.Tensor) else roots)]
        redoable = simple and _keep_outer_gradients(last, nodes)
        outputs.empty(outputs.graph(nodes))
        last.ends.clear()
        done: frozenset[Any] = frozenset()
        treatment, began, start = last.treatment, time.perf_counter(), gradients.versions(loop.parameters)
        for repeats in itertools.count():
            finished = gradients.changed(loop.parameters, before)
            redoable = redoable and self._can_leave_out(finished, before)
            done |= finished
            if redoable and any(given is not None and not self._is_loss(given) for given in last.arrived.values()):
                coach.withheld |= {
                    "micro_batch",
                    "max_length",
                }  # the gradients belong to the dropout of the whole batch
            with torch.autocast(loop.memory.name, **last.autocast):
                treatment = coach.after(error, last.batch, treatment, self._loss_of, repeats=repeats, redoable=redoable)
            del error
            before = gradients.versions(loop.parameters)
            try:
                self._again(last, treatment, done)
                break
            except Exception as caught:
                error = caught  # noqa: F841
        coach.succeeded(last.batch, treatment, self._parts, time.perf_counter() - began, redone=True)
        coach.prove()
        if loop.reducer and loop.reducer.armed:
            with backward.weighted(1):
                loop.reducer.finish(gradients.changed(loop.parameters, start))

    def _can_leave_out(self, finished: frozenset[Any], before: list[int]) -> bool:
        reducer = self.loop.reducer
        if gradients.are_consumed_in_backward(self.loop.parameters):
            return False
        return not finished or (not backward.state.reentered and (not reducer or reducer.can_tell_finished(before)))

    def _again(self, last: _Forward, treatment: Treatment, done: frozenset[Any]) -> None:
        loop = self.loop
        loop.statistics.back_to_batch()
        with replaced(loop, "masked", done), gradients.left_out(done), self.coach.apart(), last.draws.repeated():
            with torch.enable_grad(), torch.autocast(loop.memory.name, **last.autocast):
                found = outputs.leaves(self._treated(last.batch, treatment, for_backward=True))
            pairs = [(made_real(found[i]), g) for i, g in last.arrived.items() if g is not None]
            with backward.weighted(1), self._until_gradients(treatment):
                torch.autograd.backward(*zip(*pairs))


def _note(arrived: dict[int, Any], places: dict[int, int], room: float, given: tuple[Any, ...]) -> None:
    if sum(gradient.nbytes for gradient in given if gradient is not None) <= room:
        arrived.update({place: given[number] for number, place in places.items()})


def _keep_outer_gradients(forward: _Forward, roots: list[Any]) -> bool:
    """Keeps those that came from the script's own loss. False where running the model again would not give it all."""
    outer = list(outputs.graph(roots, until=forward.ends))
    reached = [node for node in outer if node in forward.ends]
    places = [place for node in reached for place in forward.ends[node].values()]
    past_the_model = any(hasattr(node, "variable") for node in outer)
    behind_it = any(getattr(leaf, "requires_grad", False) for leaf in outputs.leaves(forward.batch.inputs))
    # An output that the model itself goes on with has the gradient of that use in it too.
    mixed = any(node in reached for node in outputs.graph([n for node in reached for n in outputs.following(node)]))
    complete = bool(places) and set(places) <= forward.arrived.keys()
    forward.arrived = {place: forward.arrived.get(place) for place in places}
    return complete and not (past_the_model or behind_it or mixed)
