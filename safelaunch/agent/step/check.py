"""Compares the results under a treatment with those of the same batch run whole, which spill makes possible."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from safelaunch.agent.remedies import micro_batch, weighting
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.weighting import Weighting
from safelaunch.agent.runtime import device, failures, peers, traces
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import nothing
from safelaunch.agent.runtime.sketch import Comparison
from safelaunch.agent.runtime.term_weights import TermWeights
from safelaunch.agent.step import form, writes
from safelaunch.agent.step.planner import LossOf
from safelaunch.agent.step.trial import DRAWS, Outcome, Runner, Trials
from safelaunch.core import checking, interruptions, words
from safelaunch.core.records import Checked, Lossy, Unverified
from safelaunch.core.rungs import PLAIN, Capability, Treatment

_PARTS_AFTER_FAILURES = 3
_MOST_PIECES = 4  # of one batch, while they leave its weighting open
_LONE_ROW = "a part of one row"
_MISWEIGHTED = "in some batches the loss does not weight the samples as it did in the checks"
_UNLIKE = "the loss has a term that only some of the samples have"
_TOO_LARGE = "too little of a batch fits in memory at once to compare the results"


class _Verdict(NamedTuple):
    error: float = 0.0
    against: str | None = None  # the treatment
    unknown: str | None = None  # why nothing can be said


class Checker:
    """The checker drops each remedy that fails. Its trials add no gradient, so the step is trained on what is left."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.planner, self.site = runner, runner.planner, runner.site
        self.worker, self.status, self.strategy = self.site.worker, self.site.status, self.site.strategy
        self.schedule, self._term_weights = checking.Schedule(), TermWeights()
        self._switches: form.Switches | None = None
        self._buffers: writes.Tensors | None = None  # those that can be put back
        self._tensors: writes.Tensors | None = None
        self._has_written = False  # to one of those, in a pass that was stopped and could not be taken back
        self._hooks: str | None = None  # on the gradients; they are taken off for a trial
        self._tolerance = checking.FINE
        self._doubts: set[str] = set()  # that have been recorded
        self._is_fresh = False  # the batch in hand has been checked
        self._in_hand: Callable[[], Batch | None] = nothing
        self._is_stopped = False  # it has been, for its form
        self._unchecked_form: set[Hashable] = set()
        self._with_empty_row: set[Hashable] = set()  # the rules under which a check has had such a row
        self._names: set[str] = set()  # that parts have logged
        self._has_new_log = False  # the training part in hand has logged a number that none before it has
        self._has_own_loss = True  # in the last check; or else that has shown nothing of the weighting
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
            is_new = not features <= self.schedule.known or (is_split and self._is_contested(batch.share))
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

    def _empty_row(self, batch: Batch) -> int | None:
        found = self.planner.weighting
        return found.empty_row(batch) if found and not found.inexact and self.planner.treatment.part_tokens else None

    def _has_new_empty_row(self, batch: Batch) -> bool:
        return self._counting() not in self._with_empty_row and self._empty_row(batch) is not None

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

    def _is_contested(self, batch: Batch) -> bool:
        found = self.planner.weighting
        if not (found and found.rivals):
            return not found
        parts = batch.split(range(batch.rows), self.planner.treatment.part_tokens or 1, 1, trim=found.trims)
        return found.is_contested(batch, parts, self._tolerance)

    def note_results(self, results: Iterable[Any], *, may_stop: bool, rerun: Callable[[str], Any] = nothing) -> None:
        """Of a real part. A loss that has changed by a way that we could not see beforehand shows in its graph.

        `may_stop`: the pass can still be taken back, so that this very batch is checked. Failing that, `rerun` is
        given the reason to run it again once it is through, and says whether it can."""
        found, schedule = self.planner.weighting, self.schedule
        has_new_log, self._has_new_log = self._has_new_log, False
        if not (self.planner.treatment.part_tokens and found and not found.inexact):
            return
        features, detail = form.of_graph(results), "a batch that was not checked had a new kind of loss"
        if self._is_fresh:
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

        def on_difference() -> None:
            if not rerun(_MISWEIGHTED):
                self.worker.doubt("micro_batch", _MISWEIGHTED)

        found = self.planner.weighting
        is_vouched_for = self.planner.treatment.part_tokens and found and not found.inexact
        return self._term_weights.of_batch(on_difference) if is_vouched_for else nothing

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
        self, verdict: _Verdict, suspects: list[Capability], batch: Batch, features: set[Hashable], *, is_new: bool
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

    def _verdict(self, batch: Batch, loss_of: LossOf, turn: int = 0) -> _Verdict:
        """On the largest piece of the batch that runs whole."""
        planner, tokens = self.planner, self._tokens_that_fit(batch)
        self._hooks = None if self.site.evaluating else traces.listeners(self.strategy.model, to_gradients=True)
        empty = self._empty_row(batch) if self._has_new_empty_row(batch) else None
        self._with_empty_row |= set() if empty is None else {self._counting()}
        while True:
            least = 2 if planner.treatment.part_tokens else 1
            piece = micro_batch.piece(batch, tokens, least=least, with_row=empty, turn=turn)
            if self.strategy.agree([piece is None])[0] or piece is None:
                return _Verdict(against=self._known_obstacle(), unknown=_TOO_LARGE)
            try:
                with (trials := Trials(self.runner, loss_of)).apart(piece.inputs):
                    verdict = self._compare(trials, piece)
                break
            except Exception as error:
                if self.strategy.lockstep or isinstance(error, peers.CollectiveInPass):
                    raise
                diagnosis = failures.diagnose(self.worker, error, is_caught=True)[0]
                text, is_exhaustion = f"{error!r:.200}", planner.is_exhaustion(diagnosis)
                interruptions.pass_on(error)
                planner.let_go(error)
            if not is_exhaustion:
                return _Verdict(math.inf, f"it failed when it was tried ({text})")
            tokens = piece.shape.tokens // 2
        variables, can_put_back = self.site.variables(), self.strategy.buffers.can_put_back
        self._switches, self._buffers = form.Switches(variables), writes.Tensors(variables, can_put_back)
        self._tensors = writes.Tensors(variables, lambda each: not can_put_back(each))
        self._was_whole, self._first_part = piece is batch, None
        is_open = planner.treatment.part_tokens and not verdict.against and self._is_contested(batch)
        if is_open and piece is not batch and not self.site.evaluating:  # where it weighs only a reported mean
            if turn + 1 < _MOST_PIECES and piece.rows < batch.rows and not self.strategy.lockstep:
                return self._verdict(batch, loss_of, turn + 1)
            return verdict._replace(unknown="too few samples fit at once to show how the loss weights them")
        return verdict

    def _tokens_that_fit(self, batch: Batch) -> int:
        reading, tiers = self.strategy.memory.read(), self.planner.arming.tiers(self.strategy.memory)
        # A trial that fails under lockstep ends the attempt, and the free pieces of a heap may be too small to use.
        room = 0.6 * (reading.free - reading.slack) if self.strategy.lockstep else reading.free
        fitting = checking.tokens_that_fit(self.site.meter.appetite, room, tiers, evaluating=self.site.evaluating)
        treatment = self.planner.treatment
        one_part = (treatment.part_tokens or 0) * (checking.suspects(treatment) == ["micro_batch"])
        if self.site.evaluating and self.strategy.memory.name == "cpu":  # nothing spills, and it would cut up the heap
            fitting = min(fitting, 6 * batch.shape.length)
        if self.strategy.lockstep and self.worker.attempt > 2 and one_part:  # it may be the trial that keeps failing
            fitting = min(fitting, _PARTS_AFTER_FAILURES * one_part)
        return int(min(batch.shape.tokens, max(fitting, one_part)))

    def _compare(self, trials: Trials, piece: Batch) -> _Verdict:
        planner, strategy, whole = self.planner, self.strategy, Part(piece, range(piece.rows))
        treatment = replace(planner.treatment, max_length=None)
        truth = trials.truth(whole, Treatment(switches=treatment.switches & {"allocator"}))
        is_coarse = bool(truth.sandbox.halves) or device.uses_tf32(strategy.model, strategy.memory.name)
        self._tolerance = checking.COARSE if is_coarse else checking.FINE
        if not treatment.part_tokens:
            tried = trials.run([whole], treatment)
            names = (name for name in {**truth.traces, **tried.traces})
            other = next(
                (name for name in names if truth.traces.get(name, PLAIN) != tried.traces.get(name, PLAIN)), None
            )
            comparison = Comparison(truth.sketches[0], tried.sketches, self._tolerance)
            return self._agreed(comparison, comparison.error([1]), other and f"it would change `{other}` twice")
        may_trim = (
            planner.weighting.trims if planner.weighting else not (planner.loss_is_outside or self.site.evaluating)
        )
        may_trim &= not strategy.agree([truth.sandbox.saw_noise])[0]  # its strength may depend on the padded length
        verdict = self._in_parts(trials, replace(whole, trims=may_trim), treatment, truth)
        if verdict.against and strategy.agree([may_trim and min(piece.ends) < piece.length])[0]:
            verdict = self._in_parts(trials, whole, treatment, truth)
        return verdict

    def _in_parts(self, trials: Trials, whole: Part, treatment: Treatment, truth: Outcome) -> _Verdict:
        """Each part runs once, and their sketches are then added up under each rule that is left."""
        piece, earlier = whole.batch, self.planner.weighting if self._has_own_loss else None
        first, *rest = piece.split(whole.rows, treatment.part_tokens or 1, 1, trim=whole.trims)
        # The first and the last are as they will be. Those between them run as two, since one would be most of the
        # batch, and so hide a wrong weight.
        halves = rest[: len(rest) // 2], rest[len(rest) // 2 : -1]
        others = [*([row for rows in half for row in rows] for half in halves), rest[-1]] if rest else [first[1:]]
        groups = [rows for rows in (first if rest else first[:1], *others) if rows]
        if (empty := self._empty_row(piece)) is not None:
            groups = [*filter(None, ([row for row in rows if row != empty] for rows in groups)), [empty]]
        parts = [replace(whole, rows=rows) for rows in groups]
        parts += [replace(parts[-1], is_filler=True)] * (int(self.strategy.agree([len(parts)])[0]) - len(parts))
        tried = trials.run(parts, treatment)
        comparison = Comparison(truth.sketches[0], tried.sketches, self._tolerance)
        self._has_own_loss = truth.sketches[0].has_own_loss
        rules = weighting.rules(piece, truth.sandbox.special) if self._has_own_loss else [weighting.Rule()]
        if earlier and all(rule._replace(is_clamped=False) in rules for rule in (earlier.rule, *earlier.rivals)):
            rules = [earlier.rule, *earlier.rivals]
        rules += [rule._replace(is_clamped=True) for rule in rules if empty is not None and rule.input]
        weights = {rule: [rule.of(piece, rows) for rows in groups] for rule in rules}
        errors = {rule: comparison.error(weights[rule]) for rule in rules}
        # Where the gradients point elsewhere, the smallest weights come nearest. A lossy split needs the right scale.
        to_scale = [rule for rule in rules if comparison.error_of_loss(weights[rule]) <= checking.COARSE]
        best = min(to_scale or rules, key=errors.__getitem__)
        left = [rule for rule in rules if errors[rule] <= min(self._tolerance, 2 * errors[best] + checking.FINE / 10)]
        before = earlier.rivals if earlier and earlier.rule == best else {}
        rivals = {r: max(before.get(r, 0), weighting.distance(best, r, piece, groups)) for r in left if r != best}
        if comparison.is_known:
            self.planner.weighting = Weighting(best, whole.trims, None, rivals)
        against = self._known_obstacle() or self._traces_of_parts(truth, tried)
        if name := comparison.wrong_number(weights[best], self._tolerance):
            against = against or f"`{name}` cannot be put together from the parts of a batch"
        if errors[best] <= self._tolerance:
            against = against or comparison.wrong_term(weights[best])
            told = [(weight, each.term_weights) for weight, each in zip(weights[best], tried.sketches)]
            if self._has_own_loss and self.planner.weighting:
                self._term_weights.learn(told, self._tolerance, is_uneven=self.planner.weighting.is_uneven)
        return self._agreed(comparison, errors[best], against)

    def _known_obstacle(self) -> str | None:
        if not self.planner.treatment.part_tokens:
            return None
        return weighting.known_coupling(self.strategy.model) or self.planner.traces.bypass or self._hooks

    def _traces_of_parts(self, truth: Outcome, tried: Outcome) -> str | None:
        if name := tried.recurring or next(iter(truth.sandbox.writes), None):
            return f"each forward changes `{name}`"
        if truth.sandbox.saw_class_weights:  # the classes that count for more may be rare
            return "the loss is a mean that weights the classes"
        if truth.sandbox.saw_mask_counted and not self.site.evaluating:
            return "the loss is taken where a random mask says, so the weight of each sample is not known beforehand"
        if truth.used_gradients:
            return "the step's own code works on the gradients, and would do so for each part"
        if truth.sketches[0].is_bent:
            return "the loss is not a sum or a mean over the samples"
        if DRAWS in truth.traces or (truth.drew_on_host and not self.status.shuffles_apart):
            return "the model or its loss uses a random generator that may also pick the samples"
        is_lost = truth.wrote_to_batch and self.status.reads_batch_later
        return "the forward writes to its batch, which the script may read afterwards" if is_lost else None

    def _agreed(self, comparison: Comparison, error: float, against: str | None) -> _Verdict:
        error = error if comparison.is_known else 0
        error, is_against, is_unknown = self.strategy.agree([error, bool(against), not comparison.is_known])
        if error > self._tolerance:
            what = "its results are" if self.site.evaluating else "its gradient is"
            against = against or f"{what} {min(error, 9):.2%} away from that of the whole batch"
        against = against or ("it has side effects on another rank" if is_against else None)
        return _Verdict(error, against, "the gradient of the whole batch is not finite" if is_unknown else None)
