"""A batch that goes through forward in parts, and comes out as if it had gone whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safelaunch.agent.passes import outputs
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.passes.coach import Coach
from safelaunch.agent.remedies.checkpointing import recomputed
from safelaunch.agent.remedies.stand_in import made_real
from safelaunch.core.memory import Treatment


class Split:
    def __init__(
        self, coach: Coach, batch: Batch, treatment: Treatment, *, has_loss: bool, replica: nn.Module | None = None
    ) -> None:
        self.replica = replica
        self.coach, self.batch, self.treatment, self.has_loss = coach, batch, treatment, has_loss
        weighting = coach.weighting
        self.trims = bool(weighting and weighting.trims and has_loss)
        tokens = treatment.part_tokens if weighting else None
        self.parts = batch.split(range(batch.rows), tokens, coach.worker.policy.min_micro_batch, trim=self.trims)
        self.weights = [weighting.of(batch, rows) if weighting else 1.0 for rows in self.parts]
        # Fillers keep this rank in step with the others, and count for nothing.
        fillers = int(coach.agree([len(self.parts)])[0]) - len(self.parts) if tokens else 0
        counting = [row for row in range(batch.rows) if weighting and fillers and weighting.of(batch, [row])]
        self.turns = [*self.parts, *[[min(counting or [0], key=batch.ends.__getitem__)]] * fillers]
        self._shapes: list[Any] = []
        self._like: Any = None

    def inputs(self, rows: list[int]) -> Any:
        return self.batch.take(rows, self._length(rows))

    def _length(self, rows: list[int]) -> int | None:
        return max(self.batch.ends[row] for row in rows) if self.trims else None

    def output(self, run: Callable[[Any], Any]) -> Any:
        """Beside a loss, the large outputs are computed only if the script uses them."""

        def is_small(_: int, leaf: Any) -> bool:
            return not (self.has_loss and isinstance(leaf, torch.Tensor) and leaf.ndim > 1 and self.batch.is_text)

        def large(place: int) -> Any:
            self.trims = False
            return self.gather(run, lambda index, _: index == place)[place]

        joined = self.gather(run, is_small)
        for place, outline in enumerate(self._shapes):
            if outline and joined[place] is None:
                joined[place] = outputs.Deferred(outline[0], outline[1], functools.partial(large, place))
        return outputs.rebuilt(self._like, iter(joined))

    def gather(self, run: Callable[[Any], Any], wanted: Callable[[int, Any], bool]) -> list[Any]:
        def part(rows: list[int], length: int | None) -> list[Any]:
            with self.coach.applied(self.treatment, replica=self.replica), self.coach.alone():
                output = run(self.batch.take(rows, length))
            found = outputs.leaves(output)
            if not self._shapes:
                self._shapes = [self._outline(leaf, length) for leaf in found]
                self._like = outputs.rebuilt(output, (torch.empty(0) for _ in found))
            return [made_real(leaf) if wanted(place, leaf) else None for place, leaf in enumerate(found)]

        turns = [functools.partial(part, rows, self._length(rows)) for rows in self.turns]
        model = self.coach.loop.model if self.replica is None else self.replica
        results = [recomputed(turn, within=model) if torch.is_grad_enabled() else turn() for turn in turns]
        joined = [outputs.join(pieces[: len(self.parts)], self.parts, self.weights) for pieces in zip(*results)]
        place = next((index for index, leaf in enumerate(joined) if getattr(leaf, "requires_grad", False)), None)
        if place is not None and self.coach.loop.lockstep:  # every part must take its turn in backward
            joined[place] = joined[place] + sum(0 * result[place].nan_to_num().sum() for result in results)
        return joined

    def _outline(self, leaf: Any, length: int | None) -> tuple[tuple[int, ...], torch.Tensor] | None:
        """The shape and kind of the whole batch's output, from one part's."""
        if not isinstance(leaf, torch.Tensor) or leaf.ndim < 2:
            return None
        shape = self.batch.rows, leaf.shape[1] + self.batch.length - (length or self.batch.length), *leaf.shape[2:]
        return shape, torch.empty(0, dtype=leaf.dtype, device=leaf.device)
