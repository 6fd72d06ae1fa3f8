"""The one place where a pass is run, fails, and is run again."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from safelaunch.agent import remedies
from safelaunch.agent.checkpoint import saves
from safelaunch.agent.remedies import Site, micro_batch, uncompiled
from safelaunch.agent.remedies.max_length import Truncation
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.runtime import anatomy, failures
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import nothing, replaced
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.step import form
from safelaunch.agent.step.check import Checker
from safelaunch.agent.step.joining import Joiner
from safelaunch.agent.step.outputs import Dimensions
from safelaunch.agent.step.planner import BatchPlanner, Control, LossOf
from safelaunch.core import checking, cost, words
from safelaunch.core.rungs import PLAIN, SWITCHES, Capability, Treatment


class Executor:
    """An executor runs passes under the treatments that its planner gives. Training and evaluation have one each."""

    def __init__(self, site: Site, control: Control) -> None:
        self.site, self.worker, self.status, self.strategy = site, site.worker, site.status, site.strategy
        self.planner, self.truncation = BatchPlanner(site, control), Truncation(site)
        self.checker, self.is_in_forward = Checker(self), False
        self.joiner, self.dimensions = Joiner(self.note_guess), Dimensions()

    def runs_freely(self, inputs: Any) -> bool:
        """Far from the limit, a training batch is no pass: nothing is noted for a redo."""
        self.status.unfinished += 1
        if not self.planner.needs_no_care(inputs):
            return False
        self.truncation.skip()
        self.worker.enter("forward")
        return True

    def run(self, work: Pass) -> Any:
        planner, began = self.planner, time.perf_counter()
        attempt, repeats = work.first, 0
        while True:
            try:
                with replaced(self, "is_in_forward", work.has_forward):
                    result = attempt()
                break
            except Exception as caught:
                error = caught
            if work.has_forward and not work.parts and failures.is_failed_allocation(error):
                planner.traces.let_go()
            with work.salvaging() as redoable:
                if isinstance(error, form.Changed):
                    planner.let_go(error)
                else:
                    planner.answer(error, work.batch, repeats=repeats, redoable=redoable)
                    repeats += 1
            attempt = work.again
            del error
        seconds = time.perf_counter() - began
        planner.succeeded(work.batch, work.parts, seconds, redone=bool(repeats), complete=work.is_complete)
        if work.has_forward:
            planner.traces.after_forward()
        if planner.evaluating:
            planner.arming.after_evaluation()
        return result

    def divide(self, whole: Part, treatment: Treatment) -> list[Part]:
        least = 1 if self.site.evaluating else self.worker.policy.min_micro_batch
        return micro_batch.divide(whole, treatment.part_tokens, self.planner.weighting, least)

    def fillers(self, parts: list[Part], treatment: Treatment) -> list[Part]:
        """So many that every rank runs the same number of parts."""
        if not (treatment.part_tokens and self.planner.weighting):
            return []
        count = int(self.strategy.agree([len(parts)])[0]) - len(parts)
        return [micro_batch.filler(parts[0], self.planner.weighting)] * count if count else []

    @contextlib.contextmanager
    def applied(self, treatment: Treatment, *, judged: bool = True, replica: Any = None) -> Iterator[None]:
        """`judged`: the loss is computed inside, so a switch sees its effect. `replica` runs in the model's place."""
        site, model = self.site, self.strategy.model
        twins = {} if replica is None else dict(zip(model.modules(), replica.modules()))
        blocks, head = [twins.get(block, block) for block in site.blocks], twins.get(site.head, site.head)
        tokens = cost.part_tokens(self.planner.shape, treatment, self.worker.policy)
        drops_cache = checking.suspects(treatment) and not (site.evaluating or self.status.uses_cache)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.eager(treatment))
            if treatment.part_tokens:
                stack.enter_context(saves.noting_saves(self._note_save))
            for config in anatomy.configs(model) if drops_cache else ():
                if vars(config).get("use_cache"):
                    stack.enter_context(replaced(config, "use_cache", False))
            for name in (name for name in SWITCHES if name in treatment.switches):
                decline = functools.partial(self._decline, name) if judged else nothing
                here = replace(site, blocks=blocks, head=head, tokens=tokens, decline=decline)
                stack.enter_context(remedies.find(name).applied(here))
            yield

    def eager(self, treatment: Treatment) -> contextlib.AbstractContextManager[None]:
        """A split alone stays outside the model, so a compiled function in it, such as flex attention, can stay so."""
        is_inside = self.strategy.compiled or treatment.switches - {"allocator"}
        return uncompiled.applied() if is_inside else contextlib.nullcontext()

    def note_guess(self, name: str) -> None:
        self.worker.doubt("micro_batch", f"no check has shown how `{name}` is put together from a split batch")

    def _note_save(self, name: str) -> None:
        self.worker.doubt("micro_batch", f"the script saved {name} from only a part of a batch")

    def _decline(self, name: Capability, why: str) -> None:
        self.planner.unable.add(name)
        self.worker.tell(f"{words.remedy(name)} is not possible, because {why}")


class Pass:
    """A pass is the work on one batch that is redone if it fails. Each kind fills in `plain` and `treated`."""

    is_complete = True  # no backward is still to come
    has_forward = True

    def __init__(self, executor: Executor, batch: Batch, loss_of: LossOf) -> None:
        """`loss_of` runs some rows for a trial."""
        self.executor, self.batch, self.loss_of = executor, batch, loss_of
        self.worker, self.planner, self.strategy = executor.worker, executor.planner, executor.strategy
        self.parts: list[int] = []  # the rows of each part that has run under a treatment

    def first(self) -> Any:
        self.worker.enter("eval" if self.planner.evaluating else "forward")
        self.draws, self.planner.treatment = Draws(memory.where for memory in self.strategy.memories), PLAIN
        with contextlib.nullcontext() if self.planner.is_deciding else self.worker.guard("batch"):
            self.strategy.begin_batch()
            if not self.planner.evaluating:
                self.executor.truncation.count(self.batch)
            self.planner.plan(self.batch)
        self.planner.traces.begin(self.batch.inputs, is_large=self.planner.is_record or self.worker.is_spilling)
        if self.planner.treatment != PLAIN:
            self.executor.checker.before_treating(self.batch, self.loss_of)
        if self.planner.treatment != PLAIN:
            return self.treated(self.planner.treatment)
        with self.worker.watching("measuring", lambda: self.planner.observing(self.batch.shape)):
            return self.plain()

    def again(self) -> Any:
        self.executor.checker.before_treating(self.batch, self.loss_of)
        return self.treated(self.planner.treatment)

    def plain(self) -> Any:
        raise NotImplementedError

    def treated(self, treatment: Treatment) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[bool]:
        """Around the answer to a failure. Gives whether the pass can be redone, and then takes back what it did."""
        yield True
        self.planner.traces.take_back()
        self.strategy.buffers.back_to_batch()
        self.draws.rewind()
