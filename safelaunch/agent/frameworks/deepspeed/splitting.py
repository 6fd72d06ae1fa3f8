"""Splits a batch on an engine whose script calls `backward`.

ZeRO frees a gradient only when its backward has ended, and stage 3 counts on one forward for each backward. So the
parts first run without a graph, and the script gets leaves. When it calls `engine.backward`, each part runs again and
goes back by itself with the gradients that arrived at those leaves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from safelaunch.agent.checkpoints import chance
from safelaunch.agent.passes import outputs
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.passes.interceptor import Interceptor, call
from safelaunch.agent.passes.split import Split
from safelaunch.agent.remedies.stand_in import as_now, made_real
from safelaunch.core.memory import Treatment


class _Owed(Split):
    """A split whose backward is still to come."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.leaves: dict[int, torch.Tensor] = {}

    def gather(self, run: Callable[[Any], Any], wanted: Callable[[int, Any], bool]) -> list[Any]:
        self.random, self.run = chance.capture(), as_now(run, self.coach.loop.memory.name)
        with torch.no_grad():
            joined = super().gather(run, wanted)
        torch.clear_autocast_cache()  # the casts that were made without a graph
        for place, value in enumerate(joined):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                self.leaves[place] = value.requires_grad_()
                joined[place] = value.clone()  # the script may change it in place
        return joined

    def share(self, turn: int, gradients: dict[int, torch.Tensor]) -> torch.Tensor:
        """A loss whose gradient is this part's share."""
        rows, found = self.turns[turn], outputs.leaves(self.run(self.inputs(self.turns[turn])))
        counts = turn < len(self.parts)
        weight = self.weights[turn] if counts else 0.0
        shares = {place: given[rows] * counts if given.ndim else given * weight for place, given in gradients.items()}
        return sum((made_real(found[place]).nan_to_num() * share).sum() for place, share in shares.items())


class EngineInterceptor(Interceptor):
    owed: tuple[_Owed, ...] = ()

    def _treated(self, batch: Batch, treatment: Treatment, *, for_backward: bool = False) -> Any:
        if not (treatment.part_tokens and self.coach.weighting):
            return super()._treated(batch, treatment)
        if treatment.max_length:
            batch = self.truncation.cut(batch, treatment.max_length)
        split = _Owed(self.coach, batch, treatment, has_loss=bool(self._has_loss))
        self._parts = list(map(len, split.parts))
        self.owed += (split,)
        return split.output(functools.partial(call, self.root))

    def settle(self, backward: Callable[[torch.Tensor], Any], loss: torch.Tensor) -> None:
        owed, self.owed = self.owed, ()
        leaves = [leaf for split in owed for leaf in split.leaves.values()]
        arrived = dict(zip(leaves, torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)))
        given = [{p: arrived[leaf] for p, leaf in split.leaves.items() if arrived[leaf] is not None} for split in owed]
        turns = [(split, turn, each) for split, each in zip(owed, given) if each for turn in range(len(split.turns))]
        now = chance.capture()
        for count, (split, turn, gradients) in enumerate(turns, 1):
            if not turn:
                chance.restore(split.random)  # for the same dropout
            last = count == len(turns)
            with self.coach.applied(split.treatment), self.loop.part(last=last):
                self.worker.enter("forward")
                share = split.share(turn, gradients)
                backward(share + loss if last else share)  # the loss may also reach parameters in its own way
        if not turns:
            backward(loss)
        chance.restore(now)
        self.coach.prove()
