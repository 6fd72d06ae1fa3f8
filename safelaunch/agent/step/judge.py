"""Compares the results under a treatment with those of the same batch run whole, which spill makes possible."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from safelaunch.agent.remedies import micro_batch, weighting
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.weighting import Weighting
from safelaunch.agent.runtime import device, failures, peers, traces
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.sketch import Comparison
from safelaunch.agent.runtime.term_weights import TermWeights
from safelaunch.agent.step.planner import LossOf
from safelaunch.agent.step.trial import DRAWS, Outcome, Runner, Trials
from safelaunch.core import checking, interruptions
from safelaunch.core.rungs import PLAIN, Treatment

_PARTS_AFTER_FAILURES = 3
_MOST_PIECES = 6  # of one batch, while they leave its weighting open
_TOO_LARGE = "too little of a batch fits in memory at once to compare the results"


class Verdict(NamedTuple):
    error: float = 0.0
    against: str | None = None  # the treatment
    unknown: str | None = None  # why nothing can be said
    was_whole: bool | None = None  # all of the batch was compared; None if nothing was


class Judge:
    """The judge runs the trials of one check, and finds the weighting on the way."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.planner, self.site = runner, runner.planner, runner.site
        self.worker, self.status, self.strategy = self.site.worker, self.site.status, self.site.strategy
        self.term_weights = TermWeights()
        self._hooks: str | None = None  # on the gradients; they are taken off for a trial
        self._tolerance = checking.FINE
        self._has_own_loss = True  # in the last check; or else that has shown nothing of the weighting

    def empty_row(self, batch: Batch) -> int | None:
        found = self.planner.weighting
        return found.empty_row(batch) if found and not found.inexact and self.planner.treatment.part_tokens else None

    def is_contested(self, batch: Batch) -> bool:
        found = self.planner.weighting
        return not found or bool(self._telling_rows(batch))

    def _telling_rows(self, batch: Batch) -> list[int]:
        found, tokens = self.planner.weighting, self.planner.treatment.part_tokens
        if not (found and found.rivals and tokens):
            return []
        return found.telling_rows(batch, batch.split(range(batch.rows), tokens, 1, trim=found.trims), self._tolerance)

    def verdict(self, batch: Batch, loss_of: LossOf, with_row: int | None, turn: int = 0) -> Verdict:
        """On the largest piece of the batch that runs whole."""
        planner, tokens = self.planner, self._tokens_that_fit(batch)
        self._hooks = None if self.site.evaluating else traces.listeners(self.strategy.model, to_gradients=True)
        wanted = self._telling_rows(batch) if with_row is None else [with_row]
        while True:
            least = 2 if planner.treatment.part_tokens else 1
            piece = micro_batch.piece(batch, tokens, least=least, with_rows=wanted)
            if self.strategy.agree([piece is None])[0] or piece is None:
                return Verdict(against=self._known_obstacle(), unknown=_TOO_LARGE)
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
                return Verdict(math.inf, f"it failed when it was tried ({text})")
            tokens = piece.shape.tokens // 2
        verdict = verdict._replace(was_whole=piece is batch)
        is_open = planner.treatment.part_tokens and not verdict.against and self.is_contested(batch)
        if is_open and piece is not batch and not self.site.evaluating:  # where it weighs only a reported mean
            if turn + 1 < _MOST_PIECES and piece.rows < batch.rows and not self.strategy.lockstep:
                return self.verdict(batch, loss_of, None, turn + 1)._replace(was_whole=False)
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

    def _compare(self, trials: Trials, piece: Batch) -> Verdict:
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

    def _in_parts(self, trials: Trials, whole: Part, treatment: Treatment, truth: Outcome) -> Verdict:
        """Each part runs once, and their sketches are then added up under each rule that is left."""
        piece, earlier = whole.batch, self.planner.weighting if self._has_own_loss else None
        first, *rest = piece.split(whole.rows, treatment.part_tokens or 1, 1, trim=whole.trims)
        # The first and the last are as they will be. Those between them run as two, since one would be most of the
        # batch, and so hide a wrong weight.
        halves = rest[: len(rest) // 2], rest[len(rest) // 2 : -1]
        others = [*([row for rows in half for row in rows] for half in halves), rest[-1]] if rest else [first[1:]]
        groups = [rows for rows in (first if rest else first[:1], *others) if rows]
        if (empty := self.empty_row(piece)) is not None:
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
                self.term_weights.learn(told, self._tolerance, is_uneven=self.planner.weighting.is_uneven)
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

    def _agreed(self, comparison: Comparison, error: float, against: str | None) -> Verdict:
        error = error if comparison.is_known else 0
        error, is_against, is_unknown = self.strategy.agree([error, bool(against), not comparison.is_known])
        if error > self._tolerance:
            what = "its results are" if self.site.evaluating else "its gradient is"
            against = against or f"{what} {min(error, 9):.2%} away from that of the whole batch"
        against = against or ("it has side effects on another rank" if is_against else None)
        return Verdict(error, against, "the gradient of the whole batch is not finite" if is_unknown else None)
