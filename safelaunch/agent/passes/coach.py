"""Decides how each batch is run, and what follows when it fails."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from safelaunch.agent import anatomy, cap, failures, mistakes
from safelaunch.agent.passes import backward, peers, weighting
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.patching import replaced
from safelaunch.agent.remedies import checkpointing, chunked_loss, heap, offload_activations
from safelaunch.core import cost, interruptions
from safelaunch.core.ladder import climb
from safelaunch.core.memory import Budget, Footprint, Shape, Treatment
from safelaunch.core.records import Decision, Diagnosis, Failure, Lossy, Measured, Treated

if TYPE_CHECKING:
    from safelaunch.agent.loop import Loop

PLAIN = Treatment()
_SUSPECTS = ("chunked_loss", "offload", "checkpointing", "max_length", "micro_batch")  # the likeliest culprit first
_MOST_REDOS = 12


class Coach:
    """One for training and one for evaluation."""

    def __init__(self, loop: Loop, *, evaluating: bool = False) -> None:
        self.loop, self.worker, self.evaluating = loop, loop.worker, evaluating
        self.weighting: weighting.Weighting | None = None
        self.fitted: Shape | None = None
        self.shape = Shape(1, 1)  # of the batch in hand; under lockstep, the largest of any rank
        self.prior = "predicted"
        self.loss_is_outside = False  # in the script's own code, where no failure can be caught
        self.unable: set[str] = set()
        self.withheld: set[str] = set()  # for the batch in hand
        self.treatment = PLAIN
        self._announced = 0
        self._proven: set[str] = set()
        self._reported: set[tuple[str, ...]] = set()
        self._undone = self._peak = 0
        self._room = math.inf  # for the batch in hand, if it is the largest so far

    @property
    def budget(self) -> Budget | None:
        return self.worker.remedies.eval_budget if self.evaluating else self.worker.remedies.budget

    def able(self, batch: Batch) -> set[str]:
        able = self.loop.can - set(self.worker.remedies.barred) - self.unable - self.withheld
        if self.evaluating:
            able -= {"checkpointing", "max_length", "split_reruns"}
            able -= {"micro_batch"} if "eval_batch" not in self.worker.policy.remedies else set()
        if not batch.is_splittable:
            self.worker.tell("micro_batch does not apply: the inputs are not made of rows")
            able.discard("micro_batch")
        if not self.loop.scales.appetite.logits:
            able.discard("chunked_loss")
        if not batch.is_sequence:
            able.discard("max_length")
        if "micro_batch" in able and self.weighting and self.weighting.inexact:
            able = able - {"micro_batch"} | {"lossy_split"}
        return able

    def before(self, batch: Batch, loss_of: Callable[[Any], Any]) -> Treatment:
        self.shape = shape = batch.shape
        self.treatment, self._peak, self._room = PLAIN, 0, math.inf
        if shape.tokens > self._announced and not self.evaluating:
            self._announced, self.loop.growth.is_unsure = int(1.1 * shape.tokens), True
            with self.worker.guard("measuring"):
                held = self.loop.footprint()
                self.worker.write(Measured(held, shape, tuple(sorted(self.loop.can))))
                mistakes.look_at_length(self.worker, batch.length * batch.is_text)
                self._room = held.room
                self._foresee(batch, held)
        budget = self.budget
        if budget is None:
            return PLAIN
        if self.loop.lockstep:
            self.shape = Shape(*map(int, self.agree([shape.rows, shape.length])))
        if cost.demand(self.shape, PLAIN, budget, self.worker.policy) <= budget.aim:
            return PLAIN
        self.shape = replace(self.shape, longest=int(self.agree([batch.counted_shape.longest or 0])[0]))
        self.probe(batch, loss_of)
        return self.choose(batch)

    def _foresee(self, batch: Batch, held: Footprint) -> None:
        """Where a failure could not be redone, a batch that is predicted to fail is treated without being tried."""
        loop, worker, on_host = self.loop, self.worker, held.device == "cpu"
        is_final = self.loss_is_outside or (on_host and cap.current() is None)  # the kernel kills, and nothing raises
        if self.budget or loop.lockstep or not (is_final and self.fitted and worker.policy.forecast):
            return
        if self.plain_demand(batch.shape) <= held.room:
            return
        can = self.able(batch) & {*_SUSPECTS, "split_reruns", *["allocator"] * on_host}
        diagnosis = Diagnosis("host_oom" if on_host else "device_oom", "forward", stage=worker.stage, step=loop.step)
        failure = Failure(diagnosis, "", held, batch.counted_shape, None, self.fitted, worker.remedies, tuple(can))
        decision = climb(failure, worker.policy, in_place=True, certain=False)
        if decision.action == "redo":
            worker.remedies = decision.remedies
            worker.write(replace(decision, summary=f"before memory runs out, {decision.summary}"))

    def note_fit(self, shape: Shape) -> None:
        if self.fitted is None or shape.tokens > self.fitted.tokens:
            self.fitted = shape
            if not self.evaluating:
                self.loop.growth.swing = self.plain_demand(shape)

    def note_peak(self) -> None:
        """Between forward and backward. The allocator's own peak is the script's to reset."""
        if self._peak or self.treatment.rungs not in self._reported:
            self._peak = max(self._peak, self.loop.memory.read().used)

    def plain_demand(self, shape: Shape) -> float:
        budget = Budget(0, 0, self.loop.scales.appetite, self.loop.memory.name)
        return cost.demand(shape, PLAIN, budget, self.worker.policy)

    def untreated(self, shape: Shape) -> contextlib.AbstractContextManager[Any]:
        """Around a pass that runs as the script would."""
        loop, stack = self.loop, contextlib.ExitStack()
        if shape.length >= 1.5 * loop.scales.length and not (loop.compiled or self.evaluating):
            stack.enter_context(loop.scales.weighing(shape.tokens, shape.length))
        # A pass that fails would leave the heap at the cap and in pieces, where its redo could not get by.
        will_fail = self._room < math.inf and self.plain_demand(shape) > cost.HEAP_WASTE * self._room
        if will_fail and loop.memory.name == "cpu" and "allocator" in self.worker.policy.ladder:
            stack.enter_context(heap.returning_memory())
        return stack

    def in_hand(self, failure: Failure) -> Failure:
        """For a failure in the script's own code, between our hooks."""
        can = tuple(sorted(set(failure.can) - self.unable - self.withheld))
        blameless = failure.diagnosis.kind == "error" and set(self.treatment.rungs) <= self._proven
        return replace(
            failure, shape=self.shape, treatment=PLAIN if blameless else self.treatment, fitted=self.fitted, can=can
        )

    def agree(self, values: list[float]) -> list[float]:
        return peers.largest(values, self.loop.memory.where) if self.loop.lockstep else values

    def choose(self, batch: Batch) -> Treatment:
        assert self.budget
        able, lossy = self.able(batch), self.worker.remedies.lossy
        self.treatment = cost.choose(self.shape, self.budget, self.worker.policy, able, lossy=lossy)
        if self.evaluating and self.treatment.part_tokens:
            self._add_allocator(able)  # each part's results stay between its freed blocks, and the heap would grow
        return self.treatment

    def _add_allocator(self, able: Collection[str]) -> None:
        if self.loop.memory.name == "cpu" and "allocator" in able and "allocator" in self.worker.policy.ladder:
            self.treatment = replace(self.treatment, allocator=True)

    def probe(self, batch: Batch, loss_of: Callable[[Any], Any]) -> None:
        if self.weighting or self.shape.rows < 2 or "micro_batch" not in self.able(batch):
            return
        try:
            loop, sample = self.loop, batch.share
            with self.apart(), self.eager(), backward.weighted(0), loop.part(last=False, probe=True):
                self.weighting = weighting.probe(loop.model, sample, loss_of, prior=self.prior, agree=self.agree)
        except peers.CollectiveInPass:
            raise
        except Exception as error:
            if self.loop.lockstep:
                raise
            if self.is_exhaustion(self._diagnose(error)[0]):  # that says nothing about the loss
                self.let_go(error)
                return
            self.weighting = weighting.Weighting(self.prior, False, f"a trial split failed ({error!r:.200})")
        if self.weighting.inexact:
            self.worker.tell(f"micro_batch would be lossy, so it comes last: {self.weighting.inexact}")

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Out of step with the other ranks."""
        with self.alone(), self.loop.reducer.bypassed() if self.loop.reducer else contextlib.nullcontext():
            yield

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.loop.lockstep else peers.alone()

    def eager(self) -> Any:
        """A compiled graph would ignore the remedies, or be compiled anew for each."""
        return torch.compiler.set_stance("force_eager") if self.loop.compiled else contextlib.nullcontext()

    @contextlib.contextmanager
    def applied(self, treatment: Treatment, *, judged: bool = True, replica: Any = None) -> Iterator[None]:
        """`judged`: the loss is computed inside, so its chunking can be seen. `replica` runs in the model's place."""
        loop, outcome = self.loop, None
        twins = {} if replica is None else dict(zip(loop.model.modules(), replica.modules()))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.eager())
            for config in anatomy.configs(loop.model) if not self.evaluating else ():
                if vars(config).get("use_cache"):
                    stack.enter_context(replaced(config, "use_cache", False))
            if treatment.allocator:
                stack.enter_context(heap.returning_memory())
            if treatment.offload and not self.evaluating:
                stack.enter_context(offload_activations.applied(self.worker, loop.memory.name))
            if treatment.checkpointing:
                stack.enter_context(checkpointing.applied([twins.get(b, b) for b in loop.scales.blocks]))
            if treatment.chunked_loss and loop.scales.head is not None:
                if not self.evaluating:
                    loop.backend.hold(loop.scales.head)
                most = cost.part_tokens(self.shape, treatment, self.worker.policy)
                size = cost.chunk_tokens(most)
                # Each chunk gathers a sharded head, so all ranks need the same number of them.
                chunks = lambda tokens: max(1, -(-(most if loop.lockstep else tokens) // size))  # noqa: E731
                outcome = stack.enter_context(
                    chunked_loss.applied(twins.get(loop.scales.head, loop.scales.head), chunks)
                )
            yield
        if outcome and judged and not outcome.chunked:
            self.unable.add("chunked_loss")
            self.worker.tell("chunked_loss does not apply: the loss needs the logits whole")

    def prove(self) -> None:
        """The batch in hand has got through backward."""
        if self.treatment == PLAIN:
            self.note_fit(self.shape)
        self._proven.update(self.treatment.rungs)
        self._undone = 0

    def succeeded(self, batch: Batch, treatment: Treatment, parts: list[int], seconds: float, *, redone: bool) -> None:
        self.loop.treated += 1
        if redone or treatment.rungs not in self._reported:
            self._reported.add(treatment.rungs)
            self.worker.write(
                Treated(
                    self.loop.step, batch.shape, treatment, len(parts), parts[0], round(seconds, 4), self._peak or None
                )
            )
            if self.weighting and self.weighting.inexact and len(parts) > 1 and not self.evaluating:
                self.worker.write(
                    Lossy("micro_batch", f"batches are split, though {self.weighting.inexact}", self.loop.step)
                )

    def after(
        self,
        error: Exception,
        batch: Batch,
        treatment: Treatment,
        loss_of: Callable[[Any], Any],
        *,
        repeats: int,
        redoable: bool,
    ) -> Treatment:
        """The treatment for a redo. Raises where there is to be none."""
        loop, worker = self.loop, self.worker
        phase = worker.phase
        if loop.rescuer.is_updating:
            raise error
        diagnosis, text = self._diagnose(error)
        exhausted = self.is_exhaustion(diagnosis)
        suspects = [rung for rung in _SUSPECTS if rung in treatment.rungs and rung not in self._proven]
        redoable = redoable and "redo" in loop.can and not loop.lockstep and repeats < _MOST_REDOS
        if isinstance(error, peers.CollectiveInPass) and worker.loop is loop:
            loop.rescuer.restart_in_lockstep(error)
        if not exhausted and (diagnosis.kind != "error" or not suspects):
            raise error
        self.let_go(error)
        failure = Failure(diagnosis, text, treatment=treatment, remedies=worker.remedies)
        if not exhausted:
            failures.record(worker, error, failure)
            if not redoable or self._undone == 2:
                raise error
            self._undone += 1
            worker.bar(suspects[0])
            summary = f"{suspects[0]} brought an error and is undone"
            worker.write(Decision("redo", summary, worker.stage, worker.remedies, step=loop.step))
            return self.choose(batch)

        if not loop.lockstep:
            self.shape = batch.counted_shape
        if redoable:
            try:
                self.probe(batch, loss_of)
            except peers.CollectiveInPass:
                worker.remedies, redoable = replace(worker.remedies, lockstep=True), False
            worker.enter(phase)
        footprint = loop.footprint(diagnosis.device)
        can = tuple(sorted(self.able(batch)))
        failure = replace(
            failure, footprint=footprint, shape=self.shape, fitted=self.fitted, can=can, remedies=worker.remedies
        )
        failures.record(worker, error, failure)
        decision = climb(failure, worker.policy, in_place=True, repeats=repeats) if redoable else None
        if decision is None or decision.action != "redo":
            raise error
        worker.remedies = decision.remedies
        loop.take_settings()
        worker.write(decision)
        self.treatment = decision.treatment or PLAIN
        self._add_allocator(can)  # the failed pass has left the heap in pieces
        return self.treatment

    def _diagnose(self, error: Exception) -> tuple[Diagnosis, str]:
        read = failures.diagnose(self.worker, error)  # first, since it frees the memory that anything else may need
        interruptions.pass_on(error)
        return read

    def is_exhaustion(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.kind == "device_oom" or (diagnosis.kind == "host_oom" and self.loop.memory.name == "cpu")

    def let_go(self, error: BaseException) -> None:
        """The traceback holds the activations, and so does the autograd engine until it has run again."""
        failures.detach(error)
        torch.clear_autocast_cache()  # its casts belong to the graph that failed
        if "could not create a primitive" in str(error):
            torch.backends.mkldnn.enabled = False  # once its compiler has lacked memory, it fails for good
        if not self.loop.lockstep:
            phase = self.worker.phase
            with torch.enable_grad(), backward.weighted(1):
                torch.zeros((), requires_grad=True, device=self.loop.memory.where).exp().backward()
            self.worker.enter(phase)
        self.loop.memory.release()
