"""When a treatment is checked, and what follows from the verdict. Between the checks, the real batches are watched."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from safelaunch.agent.remedies.weighting import Weighting
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import nothing
from safelaunch.agent.step import form, writes
from safelaunch.agent.step.judge import Judge, Verdict
from safelaunch.agent.step.planner import LossOf
from safelaunch.agent.step.trial import Runner
from safelaunch.core import checking, words
from safelaunch.core.records import Checked, Lossy, Unverified
from safelaunch.core.rungs import Capability

_LONE_ROW = "a part of one row"
_MISWEIGHTED = "in some batches the loss does not weight the samples as it did in the checks"
_UNLIKE = "the loss has a term that only some of the samples have"


class Checker:
    """The checker drops each remedy that fails. Its trials add no gradient, so the step is trained on what is left."""

    def __init__(self, runner: Runner) -> None:
        self.planner, self.site = runner.planner, runner.site
        self.worker, self.status, self.strategy = self.site.worker, self.site.status, self.site.strategy
        self.schedule, self._judge = checking.Schedule(), Judge(runner)
        self._switches: form.Switches | None = None
        self._buffers: writes.Tensors | None = None  # those that can be put back
        self._tensors: writes.Tensors | None = None
        self._has_written = False  # to one of those, in a pass that was stopped and could not be taken back
        self._doubts: set[str] = set()  # that have been recorded
        self._is_fresh = False  # the batch in hand has been checked
        self._in_hand: Callable[[], Batch | None] = nothing
        self._is_stopped = False  # it has been, for its form
        self._unchecked_form: set[Hashable] = set()
        self._checked_nodes: set[int] = set()  # the sizes of the graphs of checked batches' parts
        self._with_empty_row: set[Hashable] = set()  # the rules under which a check has had such a row
        self._names: set[str] = set()  # that parts have logged
        self._has_new_log = False  # the training part in hand has logged a number that none before it has
        self._was_whole = False  # the last check had all of its batch
        self._first_part: set[Hashable] | None = None  # the operations in the loss, of the batch that was checked

    def before_treating(self, batch: Batch, loss_of: LossOf) -> None:
        planner, phase = self.planner, self.worker.phase
        self._is_fresh, self._in_hand = self._is_fresh and self._in_hand() is batch, weakref.ref(batch)
        while suspects := checking.suspects(planner.treatment):
            is_split = "micro_batch" in suspects
            if is_split and planner.weighting and planner.weighting.inexact:
                return
            features = self._features(batch.share, suspects)
            is_new = not features <= self.schedule.known or (is_split and self._judge.is_contested(batch.share))
            is_new, self._is_stopped = is_new or self._is_stopped or self._has_new_empty_row(batch.share), False
            is_due = self.schedule.is_due()
            is_needed, is_wanted, is_risky = self.strategy.agree([is_new, is_due, is_due and self._is_cut_up()])
            if not (is_needed or (is_wanted and not is_risky)):
                self.schedule.note_unchecked(self.status.step)
                if self._buffers and self._tensors:
                    self._buffers.note()
                    self._tensors.note()
                return
            planner.traces.note_rerun()
            with planner.arming.for_a_check():
                verdict = self._verdict(batch.share, loss_of)
            self._is_fresh = self._settle(verdict, suspects, batch, features, is_new=is_new)
            planner.arm(batch)
            self.worker.enter(phase)
            if self._is_fresh and not self.strategy.agree([self._has_new_empty_row(batch.share)])[0]:
                return

    def _has_new_empty_row(self, batch: Batch) -> bool:
        return self._counting() not in self._with_empty_row and self._judge.empty_row(batch) is not None

    def _counting(self) -> Hashable:
        found = self.planner.weighting
        return found and (found.rule.input, found.rule.without, found.rule.window)

    def _is_cut_up(self) -> bool:
        """A capped heap that is mostly holes may fail a trial, and under lockstep that would end the attempt."""
        if not (self.strategy.lockstep and self.strategy.memory.name == "cpu"):
            return False
        reading = self.strategy.memory.read()
        return reading.slack > reading.free / 2

    def _features(self, batch: Batch, suspects: list[Capability]) -> set[Hashable]:
        found, features = self.planner.weighting, form.of_inputs(batch.inputs)
        features.add(tuple(suspects))
        if self._switches:
            features.update(self._switches.moved(), self._switches.hooks())
        if found and found.trims and min(batch.ends) < batch.length:
            features.add(batch.aligned_names)
        if _LONE_ROW not in self.schedule.known and self._has_lone_row(batch):
            features.add(_LONE_ROW)
        return features

    def _has_lone_row(self, batch: Batch) -> bool:
        """A `squeeze` or a broadcast may treat a part of one row unlike any other."""
        found, tokens = self.planner.weighting, self.planner.treatment.part_tokens
        parts = batch.split(range(batch.rows), tokens, 1, trim=found.trims) if found and tokens else []
        return len(parts) > 1 and min(map(len, parts)) == 1

    def note_results(
        self, results: Iterable[Any], nodes: int | None = None, *, may_stop: bool, rerun: Callable[[str], Any] = nothing
    ) -> None:
        """Of a real part. A loss that has changed by a way that we could not see beforehand shows in its graph.

        `nodes` are those in that graph. If a checked batch had as many, the model's layers are taken to be the same.
        `may_stop`: the pass can still be taken back, so that this very batch is checked. Failing that, `rerun` is
        given the reason to run it again once it is through, and says whether it can."""
        found, schedule = self.planner.weighting, self.schedule
        has_new_log, self._has_new_log = self._has_new_log, False
        if not (self.planner.treatment.part_tokens and found and not found.inexact):
            return
        features = form.of_graph(results, enters_layers=self._is_fresh or nodes not in self._checked_nodes)
        detail = "a batch that was not checked had a new kind of loss"
        if self._is_fresh:
            self._checked_nodes.update([] if nodes is None else [nodes])
            if not self._unchecked_form <= features or (self._may_have_missed(features) and not rerun(_UNLIKE)):
                self.worker.write(Unverified("micro_batch", detail, self.status.step))
            schedule.known, self._unchecked_form = schedule.known | features, set()
            return
        numbers = self._switches.set_by_batch() if self._switches else []
        self._has_written = bool(self._tensors and self._tensors.have_changed())
        has_written = bool(numbers or self._has_written or (self._buffers and self._buffers.have_changed()))
        new = features - schedule.known | ({"a write"} if has_written else set())
        if (new or has_new_log) and may_stop and "redo" in self.status.can and not self.strategy.lockstep:
            for place, key, value in numbers:
                place.put(key, value)
            self._is_stopped = True
            raise form.Changed
        if new and (has_written or not rerun(_UNLIKE)):
            self._unchecked_form |= new
            if schedule.bring_forward():
                self.worker.write(Unverified("micro_batch", detail, self.status.step, until_checked=True))

    def weigher(self, rerun: Callable[[str], Any] = nothing) -> Callable[[Iterable[Any], float], None]:
        """For the parts of one real batch, which the loss may weight otherwise than we do."""
        found, weights = self.planner.weighting, self._judge.term_weights
        if not (weights.watched and self.planner.treatment.part_tokens and found and not found.inexact):
            return nothing

        def on_difference() -> None:
            if not rerun(_MISWEIGHTED):
                self.worker.doubt("micro_batch", _MISWEIGHTED)

        return weights.of_batch(on_difference)

    def before_rerun(self, batch: Batch, why: str, *, is_second: bool) -> None:
        """The first comes after a check. That may have had room only for samples which do not show the fault."""
        self._is_stopped = not is_second
        if is_second:
            self.planner.drop("micro_batch", why, batch)

    def note_logged(self, names: set[str]) -> None:
        """By a part of a training batch, before its backward."""
        self._has_new_log, self._names = not names <= self._names, self._names | names

    def note_names(self, names: set[str], *, may_stop: bool) -> None:
        """Of the numbers that a part of an evaluation has logged. Only a check shows whether they are means."""
        new, found, self._names = names - self._names, self.planner.weighting, self._names | names
        if new and not self._is_fresh and self.planner.treatment.part_tokens and found and not found.inexact:
            if may_stop and "redo" in self.status.can and not self.strategy.lockstep:
                self._is_stopped = True
                raise form.Changed
            self.worker.doubt("micro_batch", f"no check has shown how `{min(new)}` is put together from a split batch")

    def _may_have_missed(self, features: set[Hashable]) -> bool:
        """A term that only some samples have may not have been in the piece that was checked."""
        operations = form.operations(features)
        self._first_part = operations if self._first_part is None else self._first_part
        is_comparable = not self._was_whole and "chunked_loss" not in self.planner.treatment.switches
        return is_comparable and operations != self._first_part

    def _settle(
        self, verdict: Verdict, suspects: list[Capability], batch: Batch, features: set[Hashable], *, is_new: bool
    ) -> bool:
        """False if a remedy has been dropped. `is_new`: the batches before were not like this one."""
        schedule, step, name = self.schedule, self.status.step, suspects[0]
        has_written, self._has_written = self._has_written, False
        if has_written and verdict.against:  # or else it has only filled a cache
            self.worker.doubt(name, "a part of a batch had written to a tensor of the script's, and was run again")
        if verdict.unknown and self.worker.policy.lossy_split and not verdict.against:
            self.planner.weighting = self.planner.weighting or (Weighting() if name == "micro_batch" else None)
            if verdict.unknown not in self._doubts:
                self._doubts.add(verdict.unknown)
                self.worker.write(Unverified(name, verdict.unknown, step))
        elif verdict.against or verdict.unknown:
            self.worker.write(Checked(step, tuple(suspects), min(verdict.error, 1e9), False, self.site.evaluating))
            if schedule.unchecked_since is not None and (schedule.is_in_doubt or not is_new):
                why = verdict.against or verdict.unknown
                detail = f"{words.remedy(name)} was used up to step {step}, and then failed its check: {why}"
                self.worker.write((Unverified if verdict.unknown else Lossy)(name, detail, schedule.unchecked_since))
            self.schedule = checking.Schedule()
            self.planner.drop(name, verdict.against or f"it cannot be checked: {verdict.unknown}", batch)
            return False
        else:
            is_uneven = "micro_batch" in suspects and bool(self.planner.weighting and self.planner.weighting.is_uneven)
            self.worker.write(Checked(step, tuple(suspects), verdict.error, True, self.site.evaluating, is_uneven))
        schedule.note_checked(features | self._features(batch.share, suspects))
        return True

    def _verdict(self, batch: Batch, loss_of: LossOf) -> Verdict:
        empty = self._judge.empty_row(batch) if self._has_new_empty_row(batch) else None
        self._with_empty_row |= set() if empty is None else {self._counting()}
        verdict = self._judge.verdict(batch, loss_of, empty)
        if verdict.was_whole is not None:
            variables, can_put_back = self.site.variables(), self.strategy.buffers.can_put_back
            self._switches, self._buffers = form.Switches(variables), writes.Tensors(variables, can_put_back)
            self._tensors = writes.Tensors(variables, lambda each: not can_put_back(each), self.site.trained())
            self._was_whole, self._first_part = verdict.was_whole, None
        return verdict
