"""Runs a batch, whole or under a treatment, so that its results can be compared and nothing else remains of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from safelaunch.agent.remedies import Site, uncompiled
from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.sandbox import Sandbox
from safelaunch.agent.runtime import gradients, places, traces
from safelaunch.agent.runtime.batch import contents
from safelaunch.agent.runtime.muted_files import muted
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.runtime.sketch import Sketch
from safelaunch.agent.step import backward
from safelaunch.agent.step.planner import BatchPlanner, LossOf
from safelaunch.agent.step.used_weights import UsedWeights
from safelaunch.core.rungs import Treatment

DRAWS = "Python's or NumPy's random generator"
# A part's backward gets such a factor, as it gets its weight in a split. One that ignores it then stands out, as where
# experts add their balance loss in backward. A power of two changes no rounding, but gradients in fp16 might vanish.
_SHARE, _SHARE_IN_FP16 = 2.0**-12, 2.0**-3
_SCALES = (1.0, 2.0**-6, 2.0**-12, 2.0**-18)  # a loss scaler begins at 2**16, or higher


class Runner(Protocol):
    """This is what a trial needs of the executor."""

    site: Site
    planner: BatchPlanner

    def applied(self, treatment: Treatment, *, judged: bool = True) -> contextlib.AbstractContextManager[None]: ...


@dataclass
class Outcome:
    """An outcome is what the parts of one trial gave, and what they would have left behind."""

    sketches: list[Sketch]
    sandbox: Sandbox
    traces: dict[str, Any]
    recurring: str | None  # a variable that each part changes anew, unlike a cache
    drew_on_host: bool  # from torch's generator
    used_gradients: bool  # the job's code did, which a split would show those of one part
    wrote_to_batch: bool  # a part is a copy, so the script would not find that in its own


class Trials:
    """These are the trials of one check. Each begins with the job's variables and generators as they are now."""

    def __init__(self, runner: Runner, loss_of: LossOf) -> None:
        self._runner, self._site, self._loss_of, self._strategy = runner, runner.site, loss_of, runner.site.strategy
        self._share = 1.0
        self._scale, self._used_gradients, self._wrote_to_batch = _SCALES[0], False, False

    @contextlib.contextmanager
    def apart(self, inputs: Any) -> Iterator[None]:
        """Around them all. A tensor that the script has computed becomes a leaf, or a trial would use up its graph."""
        strategy = self._strategy
        with (
            strategy.apart(is_trial=True),
            uncompiled.applied(),  # torch would never compile what it has once met in the sandbox
            traces.unheard(strategy.parameters),
            (real := self._site.variables_of_a_pass()).as_then(),
        ):
            for place, key, value in real.items():
                if type(value) is torch.Tensor and value.grad_fn is not None:
                    place.put(key, nn.Parameter(value.detach()))
            self.variables = self._site.variables_of_a_pass(*places.of_batch(inputs))
            with muted(value for _, _, value in real.items()):
                yield

    def truth(self, whole: Part, treatment: Treatment) -> Outcome:
        """A loss scaler lets a gradient overflow now and then. This trial and those after it scale that down again."""
        for self._scale in _SCALES:
            outcome = self.run([whole], treatment)
            if not self._strategy.agree([outcome.sketches[0].has_overflowed()])[0]:
                break
        self._share = _SHARE_IN_FP16 if torch.float16 in outcome.sandbox.halves else _SHARE
        return outcome

    def run(self, parts: Sequence[Part], treatment: Treatment) -> Outcome:
        sandbox, draws = Sandbox(self.variables.tensors()), Draws(each.where for each in self._strategy.memories)
        used = UsedWeights(self._strategy, applies=not self._site.evaluating)
        try:
            sketches = [self._part(parts[0], treatment, sandbox, used)]
            after_one = self.variables.now()
            sketches += [self._part(part, treatment, sandbox, used) for part in parts[1:]]
            used.settle()
            sandbox.note_replaced()
            left = {**self.variables.changes(), **sandbox.writes}
            left.update({DRAWS: state} if (state := draws.others_now()) else {})
            sketches = [sketch for sketch, part in zip(sketches, parts) if not part.is_filler]
            drew = sandbox.saw_dropout_on_host or draws.has_moved_on_host()
            recurring = next(iter(after_one.changes()), None)
            return Outcome(sketches, sandbox, left, recurring, drew, self._used_gradients, self._wrote_to_batch)
        finally:
            sandbox.undo()
            if name := self.variables.restore():
                self._site.worker.doubt("redo", f"a check has written to `{name}`, which is too large to put back")
            draws.rewind()
            torch.clear_autocast_cache()

    def _note_use(self) -> None:
        self._used_gradients = True

    def _part(self, part: Part, treatment: Treatment, sandbox: Sandbox, used: UsedWeights) -> Sketch:
        strategy = self._strategy
        sketch = Sketch(part.rows, self._scale, sandbox.numbers, leaves_zeros=strategy.sharded)
        sketch.share = self._share if treatment.part_tokens else 1.0
        with torch.no_grad():
            inputs = part.inputs()
        inputs.update(tree_map_only(torch.Tensor, _own_copy, dict(inputs)))
        given, before = tree_leaves(dict(inputs)), contents(inputs)  # the first keeps their ids from being used again
        applied = self._runner.applied(treatment, judged=False)
        hidden = gradients.hidden(self._note_use)
        with backward.sketched(sketch), used.part(), applied, strategy.part(last=False), hidden, sandbox:
            loss = self._loss_of(inputs)
            if not (sketch.backwards or self._site.evaluating) and getattr(loss, "requires_grad", False):
                strategy.backward(loss)  # as the script would
        self._wrote_to_batch |= bool(given and contents(inputs).items() - before.items())
        sketch.loss = float(torch.as_tensor(loss).detach().float().mean())
        return sketch


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor
