"""A batch whose forward and backward the script calls itself, so that every remedy has to live behind forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safelaunch.agent.remedies import allocator
from safelaunch.agent.remedies.stand_in import StandIn, made_real
from safelaunch.agent.runtime import calls, gradients, graph, leaks, rng
from safelaunch.agent.runtime.batch import Batch, as_batch, call
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.agent.runtime.places import is_the_scripts
from safelaunch.agent.runtime.traces import Inputs
from safelaunch.agent.step import backward, outputs
from safelaunch.agent.step.executor import Executor, Pass
from safelaunch.agent.step.inference import Inference
from safelaunch.agent.step.planner import situation
from safelaunch.agent.step.split import Split
from safelaunch.core import checking
from safelaunch.core.rungs import Treatment

_KEPT_SHARE = 0.1  # of a pass's memory, for the gradients that make a redo of backward possible


class Interceptor:
    """An interceptor stands between the script and its model, and makes a pass of each forward and each backward."""

    def __init__(self, executor: Executor, root: Callable[..., Any]) -> None:
        """`root` calls the outermost wrapper."""
        self.executor, self.root = executor, root
        self.planner, self.strategy, self.status = executor.planner, executor.strategy, executor.status
        self.parts = [1]  # of the last forward that was treated
        self._last: _Forward | None = None
        self._has_loss: bool | None = None
        self._most_free = 0.0  # before any forward with gradients in eval mode
        self._joined: list[torch.Tensor] = []  # the outputs of split batches, until their backward
        self._until_backward = contextlib.ExitStack()

    def around(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """For a framework that calls the model itself."""

        def intercept(*args: Any, **kwargs: Any) -> Any:
            is_ours = not torch.compiler.is_compiling() and torch.is_grad_enabled() != self.planner.evaluating
            return self.forward(args, kwargs) if is_ours and not Inference.is_running else self.root(*args, **kwargs)

        self.root = calls.present(model)
        return calls.diverted(model, intercept)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._last = work = None
        with self.executor.worker.guard("batch"):
            if self.planner.evaluating or not self.executor.runs_freely({**dict(enumerate(args)), **kwargs}):
                self._until_backward.close()
                self._look_for_kept_graphs()
                self._compare_values()  # of an earlier forward that shares this one's backward
                self._take_stock(batch := self._batch(args, kwargs))
                work = _Forward(self, batch)
        if work is None:
            return self.root(*args, **kwargs)
        output = self.executor.run(work)
        if not self.planner.evaluating:
            self._until_backward = self.until_gradients(self.planner.treatment)
            with self.executor.worker.guard("batch"):
                self._has_loss = any(map(self.is_loss, outputs.leaves(output)))
                self._note_joined(output)
                self._last = work.watched(output) if work.may_run_again else None
                for name in ("register_hook", "retain_grad") * work.may_run_again:
                    self._until_backward.enter_context(wrapped(torch.Tensor, name, work.note_listener))
                self.planner.traces.note_values(is_treated=bool(checking.suspects(self.planner.treatment)))
        return output

    def backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        """`simple`: the script keeps no graph, and wants the gradients of all parameters."""
        self.refuse_listeners()
        if self.planner.unprepared is not None:
            return run()
        last, self._last, backward.state.reentered = self._last, None, False

        def run_treated() -> None:
            with self._until_backward:
                run()

        with self.executor.worker.guard("traces"):
            self._compare_values()
        if last:
            last.arrived.clear()  # of an `autograd.grad`
            roots = [roots] if isinstance(roots, torch.Tensor) else roots
            with self.executor.worker.guard("traces"):
                self.planner.traces.before_backward()
                if self.planner.traces.before and last.is_bypassed([root.grad_fn for root in roots]):
                    self.planner.traces.bypass = "the loss uses more of the model than the outputs of its last call"
            _Backward(last, run_treated, roots, simple).finish()
        else:
            run_treated()
            self.planner.prove()
        return None

    def _look_for_kept_graphs(self) -> None:
        """Spill would hide those of an evaluation without `no_grad`."""
        if not (self.planner.evaluating or self.strategy.model.training):
            self._most_free = max(self._most_free, free := self.strategy.memory.read().free)
            if free < self._most_free / 2:
                leaks.look_at_holders(self.executor.worker)

    def _note_joined(self, output: Any) -> None:
        found = [each for each in outputs.leaves(output) if getattr(each, "requires_grad", False) is True]
        if self.planner.treatment.part_tokens and len(self.parts) > 1 and len(found) > 1:
            self._joined += [each for each in found if type(each) is torch.Tensor and each.ndim]

    def refuse_listeners(self) -> None:
        """One output may have gone into another inside the model. Put together from parts, it lacks that gradient."""
        joined, self._joined = self._joined, []
        hooks = (hook for each in joined for hook in (each._backward_hooks or {}).values())
        if joined and (any(each.retains_grad for each in joined) or any(map(is_the_scripts, hooks))):
            why = "the script listens to the gradient of one of the model's outputs"
            decision = situation(self.executor.site, ()).after_wrong_split(why)
            self.planner.control.carry_out(decision, RuntimeError(why))

    def _compare_values(self) -> None:
        self.planner.traces.compare_values(is_treated=bool(checking.suspects(self.planner.treatment)))

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return as_batch(args, kwargs)

    def is_loss(self, value: Any) -> bool:
        return outputs.is_scalar(value)

    def until_gradients(self, treatment: Treatment) -> contextlib.ExitStack:
        """What a treatment needs during backward."""
        stack = contextlib.ExitStack()
        if "allocator" in treatment.switches:
            stack.enter_context(allocator.applied())
        return stack

    def _take_stock(self, batch: Batch) -> None:
        """If the script makes the loss from the logits, a split would hold them all, and a cut misalign them."""
        planner, has_loss = self.planner, batch.labels is not None if self._has_loss is None else self._has_loss
        planner.loss_is_outside = not has_loss
        planner.withheld = set() if has_loss else {"max_length"}
        if not has_loss and self._can_chunk_outside() and not planner.evaluating:
            planner.withheld.add("micro_batch")

    def _can_chunk_outside(self) -> bool:
        """And is it the better way? Small logits cost less whole than the activations that a split would save."""
        appetite, able = self.executor.site.meter.appetite, self.status.can - self.planner.unable
        is_worth_it = appetite.logits > appetite.boundaries + appetite.block
        return is_worth_it and "chunked_loss" in able.intersection(self.executor.worker.policy.ladder)

    def _trial(self, inputs: Any) -> Any:
        return call(self.root, inputs)

    def loss_of(self, inputs: Any) -> Any:
        output = self.executor.dimensions.leaves(self._trial(inputs), Batch(inputs).rows)
        if not outputs.is_plain(output):
            raise TypeError("the model returns counts or objects that cannot be put together from a split batch")
        found = [leaf for leaf in output if isinstance(leaf, torch.Tensor)]
        self._has_loss = any(map(outputs.is_scalar, found))
        if sketch := backward.state.sketch:
            sketch.has_own_loss = self._has_loss
            is_text, scalars = Batch(inputs).is_text, [each.detach() for each in found if outputs.is_scalar(each)]
            count = sum(not (leaf is None or outputs.is_cache(leaf)) for leaf in output)  # a split drops the cache
            sketch.numbers["a list in the model's output"] = count, "max"
            for place, value in enumerate(scalars if scalars[1:] else (), 1):  # in their sum, a small one would be lost
                sketch.numbers[f"number {place} of the model's output"] = float(value), "as the loss"
            rows, is_split = len(sketch.rows), bool(self.planner.treatment.part_tokens)
            tables = (leaf for leaf in found if leaf.ndim and (is_split or len(leaf) == rows))
            sketch.note_outputs(_start_of(leaf, rows) if is_text and leaf.ndim > 2 else leaf for leaf in tables)
        return outputs.as_loss(found)

    def treated(self, batch: Batch, treatment: Treatment) -> Any:
        def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self._in_parts(functools.partial(call, original), as_batch(args, kwargs), treatment)

        with self.executor.eager(treatment), wrapped(self.strategy.model, "forward", forward):
            return call(self.root, batch.inputs)

    def _in_parts(self, run: Callable[[Any], Any], batch: Batch, treatment: Treatment, replica: Any = None) -> Any:
        split = Split(self.executor, batch, treatment, has_loss=bool(self._has_loss), replica=replica)
        self.parts = [len(part.rows) for part in split.parts]
        if len(split.turns) > 1 or (split.parts[0].trims and treatment.part_tokens):  # it may fit without its padding
            return split.output(run)
        with self.executor.applied(treatment, judged=False, replica=replica), self.strategy.alone():
            return run(batch.inputs)


def _start_of(logits: torch.Tensor, rows: int) -> torch.Tensor | None:
    """Those of a text are too large to compare whole, and a part may have lost its padding."""
    return None if isinstance(logits, StandIn) or len(logits) != rows else logits[:, :2]


class _Forward(Pass):
    """One that backward may have to run again."""

    def __init__(self, interceptor: Interceptor, batch: Batch) -> None:
        super().__init__(interceptor.executor, batch, interceptor.loss_of)
        self.interceptor, self.is_complete, kind = interceptor, self.planner.evaluating, self.strategy.memory.name
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.ends: dict[Any, dict[int, int]] = {}  # for each last node, its outputs' places in the leaves
        self.arrived: dict[int, Any] = {}  # the gradients that backward brought, by place
        self._listened_to: set[Any] = set()  # the nodes whose gradients have been asked for since the forward
        self.has_drawn = False  # the forward itself, as for dropout; the script may draw too before backward
        self.may_run_again = "redo" in self.executor.status.can and not (self.strategy.lockstep or self.is_complete)
        self._kept = batch.kept() if self.may_run_again else batch
        self.floats = Inputs(batch.floats() * self.may_run_again, is_careful=False)

    def plain(self) -> Any:
        return call(self.interceptor.root, self.batch.inputs)

    def treated(self, treatment: Treatment) -> Any:
        batch = self.executor.truncation.cut(self.batch, treatment.max_length)
        output = self.strategy.resume_forward(lambda: self.interceptor.treated(batch, treatment))
        self.parts = self.interceptor.parts
        self.note_peak()
        return output

    def note_peak(self) -> None:
        if len(self.interceptor.parts) == 1:  # parts keep nothing until backward runs them again
            self.planner.note_peak()

    def watched(self, output: Any) -> _Forward:
        """Notes the gradients that the script's own loss gives the outputs."""
        self.has_drawn = self.draws.have_moved()
        self.batch = self.batch if self.planner.treatment.max_length else self._kept  # a cut has its account
        for place, leaf in enumerate(outputs.leaves(output)):
            if type(leaf) is torch.Tensor and leaf.grad_fn is not None:
                self.ends.setdefault(leaf.grad_fn, {}).setdefault(leaf.output_nr, place)
        room = max(2**20, _KEPT_SHARE * self.executor.status.swing)
        for node, places in self.ends.items():
            node.register_prehook(functools.partial(_note, self.arrived, places, room))
        return self

    def note_listener(self, original: Callable[..., Any], tensor: torch.Tensor, *hook: Any, **named: Any) -> Any:
        if not backward.state.running and all(map(is_the_scripts, (*hook, *named.values()))):
            self._listened_to.add(tensor.grad_fn)
        return original(tensor, *hook, **named)

    def is_bypassed(self, roots: list[Any]) -> bool:
        """The script's loss reaches into this forward by another way than its outputs, such as a global list."""
        inner = {node for node in graph.behind(list(self.ends)) if not hasattr(node, "variable")} - self.ends.keys()
        shared = (node for node in graph.behind(roots, until=self.ends) if node in inner)
        return any(not all(hasattr(each, "variable") for each in graph.following(node)) for node in shared)

    def keep_outer_gradients(self, roots: list[Any]) -> bool:
        """Keeps those from the script's own loss. False where running the model again would not give it all."""
        outer = list(graph.behind(roots, until=self.ends))
        reached = [node for node in outer if node in self.ends]
        places = [place for node in reached for place in self.ends[node].values()]
        past_the_model = any(hasattr(node, "variable") for node in outer)
        behind_it = any(getattr(leaf, "requires_grad", False) for leaf in outputs.leaves(self.batch.inputs))
        # An output that the model itself goes on with has the gradient of that use in it too.
        mixed = any(node in reached for node in graph.behind([n for node in reached for n in graph.following(node)]))
        complete = bool(places) and set(places) <= self.arrived.keys()
        self.arrived = {place: self.arrived[place] for place in places if self.arrived.get(place) is not None}
        is_heard_inside = bool(self._listened_to.difference(outer, [None]))  # a new graph would lack the hook
        return complete and not (past_the_model or behind_it or mixed or is_heard_inside)


def _note(arrived: dict[int, Any], places: dict[int, int], room: float, given: tuple[Any, ...]) -> None:
    if sum(gradient.nbytes for gradient in given if gradient is not None) <= room:
        arrived.update({place: given[number] for number, place in places.items()})


class _Backward(Pass):
    """Its redo runs the forward again, and gives that the gradients which had arrived from the script's own loss."""

    has_forward = False

    def __init__(self, last: _Forward, run: Callable[[], None], roots: Any, simple: bool) -> None:
        super().__init__(last.executor, last.batch, last.loss_of)
        self._last, self._run, self._roots, self._redoable = last, run, roots, simple
        self._before, self._start = gradients.versions(self.strategy.parameters), list[int]()
        self._done: frozenset[Any] = frozenset()

    def finish(self) -> None:
        self.executor.run(self)
        if self.parts and self.strategy.armed:
            with backward.weighted(1):
                self.strategy.rejoin(gradients.changed(self.strategy.parameters, self._start))

    def first(self) -> None:
        self._run()

    def again(self) -> None:
        """With the model as the forward found it."""
        with self.strategy.buffers.as_at_batch(), self.planner.traces.as_before(), self._last.draws.repeated():
            with torch.enable_grad(), torch.autocast(*self._last.autocast):
                self.executor.checker.before_treating(self.batch, self.loss_of)
            self.treated(self.planner.treatment)

    def treated(self, treatment: Treatment) -> None:
        last, strategy, done = self._last, self.strategy, self._done
        self._before = gradients.versions(strategy.parameters)
        batch = self.executor.truncation.cut(self.batch, treatment.max_length)
        batch = batch if treatment.max_length else batch.kept()  # a forward may write to it
        with backward.leaving_out(done), strategy.apart():
            with torch.enable_grad(), torch.autocast(*last.autocast):
                found = outputs.leaves(last.interceptor.treated(batch, treatment))
            last.note_peak()
            with backward.weighted(1), last.interceptor.until_gradients(treatment):
                torch.autograd.backward([made_real(found[place]) for place in last.arrived], [*last.arrived.values()])
        self.parts = last.interceptor.parts

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[bool]:
        last, parameters = self._last, self.strategy.parameters
        if not self._start:
            nodes, self._start = [root.grad_fn for root in self._roots], gradients.versions(parameters)
            self._redoable = self._redoable and last.keep_outer_gradients(nodes) and not last.floats.have_changed()
            graph.empty(graph.behind(nodes))
            last.ends.clear()
        finished = gradients.changed(parameters, self._before)
        is_known = not finished or (not backward.state.reentered and self.strategy.can_tell_finished(self._before))
        self._redoable = self._redoable and is_known and not gradients.are_consumed_in_backward(parameters)
        self._done |= finished
        if self._redoable and not all(map(last.interceptor.is_loss, last.arrived.values())):
            # These gradients belong to the dropout of the whole batch.
            self._redoable = not rng.has_cudnn_dropout(self.strategy.model)
            self.planner.withheld |= {"micro_batch", "max_length"} if last.has_drawn and self._redoable else set()
        with torch.autocast(*last.autocast):
            yield self._redoable
