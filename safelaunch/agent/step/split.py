"""A batch that goes through forward in parts, and comes out as if it had gone whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from safelaunch.agent.remedies.checkpointing import recomputed, surroundings
from safelaunch.agent.remedies.earlier_weights import Claim
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.stand_in import made_real
from safelaunch.agent.runtime import graph
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import nothing
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.runtime.traces import Inputs
from safelaunch.agent.step import outputs
from safelaunch.agent.step.executor import Executor
from safelaunch.agent.step.used_weights import UsedWeights
from safelaunch.core import words
from safelaunch.core.rungs import Treatment


class Split:
    """A split runs each part's forward now, and again when the script's own backward gets there."""

    def __init__(
        self, executor: Executor, batch: Batch, treatment: Treatment, *, has_loss: bool, replica: Any = None
    ) -> None:
        self.executor, self.strategy, self.replica = executor, executor.strategy, replica
        self.batch, self.treatment, self.has_loss = batch, treatment, has_loss
        weighting = executor.planner.weighting
        self._whole = Part(batch.kept(), range(batch.rows), trims=bool(weighting and weighting.trims and has_loss))
        self._floats = Inputs(batch.floats(), is_careful=False)
        self.parts = executor.divide(self._whole, treatment)
        self.turns = [*self.parts, *executor.fillers(self.parts, treatment)]
        self._shapes: list[Any] = []
        self._like: Any = None

    def output(self, run: Callable[[Any], Any]) -> Any:
        """Beside a loss, the large outputs are computed only if the script uses them."""

        def is_small(place: int) -> bool:
            return not self._shapes[place]

        def large(place: int, claim: Claim) -> Any:
            self._follow_redo()
            self.turns = [replace(part, trims=False) for part in self.turns]
            with claim.honoured(), draws.repeated():  # a mask must be that of the logits beside it
                whole = self.gather(run, lambda index: index == place)[place]
            if whole.shape != self._shapes[place][0]:
                self.executor.worker.doubt("micro_batch", "the script may have read a wrong shape for a large output")
            return whole

        model, site = self.strategy.model if self.replica is None else self.replica, self.executor.site
        cards = [each.where for each in self.strategy.memories] if self.replica is None else [self.batch.main.device]
        first, draws = surroundings(model, site), Draws(cards)
        joined = self.gather(run, is_small)
        first.first_run_ended()
        for place, outline in enumerate(self._shapes):
            if outline:
                compute = functools.partial(large, place, Claim(site, model, "micro_batch", first))
                joined[place] = outputs.Deferred(outline[0], outline[1], compute)
        return outputs.rebuilt(self._like, iter(joined))

    def _follow_redo(self) -> None:
        """Backward may have failed since, and shown that the parts have to be smaller."""
        now, then = self.executor.planner.treatment, self.treatment
        if not self.strategy.lockstep and now.part_tokens and now.part_tokens < (then.part_tokens or 0):
            self.parts = self.turns = self.executor.divide(self._whole, now)

    def gather(self, run: Callable[[Any], Any], wanted: Callable[[int], bool]) -> list[Any]:
        def forward(part: Part) -> list[Any]:
            if self._floats.have_changed():
                self.executor.worker.doubt("micro_batch", "the script wrote to a batch before a part of it ran again")
            with self.executor.applied(self.treatment, replica=self.replica), self.strategy.alone():
                output = run(part.inputs())
            found = self.executor.dimensions.leaves(output, len(part.rows))
            if not self._shapes:
                self._shapes = [self._outline(leaf, part.length) for leaf in found]
                self._like = outputs.rebuilt(output, (torch.empty(0) for _ in found))
            return [made_real(leaf) if wanted(place) else None for place, leaf in enumerate(found)]

        turns = [functools.partial(forward, part) for part in self.turns]
        model = self.strategy.model if self.replica is None else self.replica
        again = functools.partial(recomputed, within=model, site=self.executor.site)
        results, lengths = list[Any](), set[int]()  # parts with as many nodes in their graphs have the same form
        is_first = not self._shapes  # or else it computes a large output, and no loss
        used = UsedWeights(self.strategy, applies=is_first and len(turns) > 1 and torch.is_grad_enabled())
        checker = self.executor.checker
        weigh = checker.weigher() if is_first and self.has_loss else nothing
        for turn, part in zip(turns, self.turns):
            before = graph.nodes_made()
            with used.part():
                results.append(again(turn) if torch.is_grad_enabled() else turn())
                used.note(results[-1])
            weigh(results[-1], part.weight)
            if is_first and (length := graph.nodes_made() - before) not in lengths:
                lengths.add(length)
                may_stop = self.replica is None and self.executor.is_in_forward
                checker.note_results(results[-1], length, may_stop=may_stop)
        used.settle()
        rows, weights = [part.rows for part in self.parts], [part.weight for part in self.parts]
        if not self.turns[0].trims and any(map(outputs.differ_in_width, zip(*results))):
            self.executor.worker.doubt("micro_batch", words.OTHER_WIDTHS)
        joined = [outputs.join(pieces[: len(rows)], rows, weights) for pieces in zip(*results)]
        place = next((index for index, leaf in enumerate(joined) if getattr(leaf, "requires_grad", False)), None)
        if place is not None and self.strategy.lockstep:  # every part must take its turn in backward
            joined[place] = joined[place] + sum(0 * result[place].nan_to_num().sum() for result in results)
        return joined

    def _outline(self, leaf: Any, length: int | None) -> tuple[tuple[int, ...], torch.Tensor] | None:
        """The shape and kind of a large output of the whole batch, from one part's. A classifier's is not large."""
        length = length or self.batch.length
        if not (self.has_loss and self.batch.is_text and isinstance(leaf, torch.Tensor) and leaf.ndim > 1):
            return None
        if leaf.ndim == 2 and leaf.shape[1] not in (length, length - 1):
            return None
        others = (each for name, each in self.batch.inputs.items() if name not in self.batch.aligned_names)
        is_a_decoders = any(torch.is_tensor(each) and each.shape[1:2] == leaf.shape[1:2] for each in others)
        shape = self.batch.rows, leaf.shape[1] + (0 if is_a_decoders else self.batch.length - length), *leaf.shape[2:]
        return shape, torch.empty(0, dtype=leaf.dtype, device=leaf.device)
