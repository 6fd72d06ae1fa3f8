"""What a script may do without ZeRO, and ZeRO would ignore. A job that was moved from stage 0 or 1 is watched."""

from __future__ import annotations

import functools
import sys
import traceback
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy, identity, own_code, peers, traces
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core.records import Lossy

_ON_ITS_BEHALF = ("torch.", "timm.")
_READS = "the script looks at the gradients, as it would to clip them, and ZeRO has taken them away"
_CLEARS = "the script clears or sets gradients before their step, and ZeRO still counts the old ones"


class Habits:
    """ZeRO takes the gradients away, steps a copy of the weights, and trains those that were trainable at its start."""

    def __init__(self, worker: Worker, engine: Any, *, had_zero: bool) -> None:
        """Stage 1 does all that too, but leaves each gradient on its weight until the step."""
        self._worker, self._where, parameters = worker, engine.device, list(engine.module.parameters())
        self._rung = "shard" if worker.in_force.keys() & {"zero_stage_2", "zero_stage_3"} else "offload"
        self._frozen = [each for each in parameters if not (each.requires_grad or had_zero)]
        self._trained = [each for each in parameters if each.requires_grad and not had_zero]
        # In half precision DeepSpeed steps a copy at any stage.
        self._weights = [each for each in self._trained if each.dtype == torch.float32]
        self.has_gradients = False  # between a backward and its step
        self._used: list[set[int]] = []  # the places of the weights, for each backward of this step
        for place, each in enumerate(parameters * (identity.place()[1] > 1)):
            if each.requires_grad:
                each.register_hook(functools.partial(_note_gradient, self._used, place))
        self.note_weights()
        groups = getattr(engine.optimizer, "bit16_groups", None) or engine.optimizer.fp16_groups
        if engine.gradient_clipping() and set(self._weights).difference(*groups):
            worker.doubt(self._rung, "ZeRO clips without the gradients of the weights that the optimizer does not hold")
        real: Any = torch.Tensor.grad

        def gradient(parameter: Any) -> Any:
            self._note_use(is_read=True)
            return real.__get__(parameter)

        def set_gradient(parameter: Any, value: Any) -> None:
            self._note_use(is_read=False)
            real.__set__(parameter, value)

        nn.Parameter.grad = property(gradient, set_gradient, real.__delete__)

    def _note_use(self, *, is_read: bool) -> None:
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            name = frame.f_code.co_name
            is_read &= name != "zero_grad"
            if name == "_apply":
                return
            if name != "zero_grad" and not str(frame.f_globals.get("__name__")).startswith(_ON_ITS_BEHALF):
                if (is_read or self.has_gradients) and own_code.is_own(frame.f_code.co_filename):
                    self._worker.doubt(self._rung, _READS if is_read else _CLEARS)
                return

    def _totals_now(self) -> list[str]:
        return [traces.total(anatomy.local(each)) for each in self._weights]

    def note_weights(self) -> None:
        """DeepSpeed has written them."""
        self._totals = self._totals_now()

    def before_backward(self) -> None:
        self.has_gradients = True
        self._used.append(set())

    def before_update(self, step: int) -> None:
        mark = hash(tuple(map(frozenset, self._used))) % 2**48
        self._used.clear()
        if sum(peers.largest([mark, -mark], self._where)):
            self._worker.doubt(self._rung, "the ranks use different weights, and ZeRO may mix up their gradients")
        if any(each.requires_grad for each in self._frozen):
            self._frozen, detail = [], "the script has unfrozen weights, and ZeRO does not train those"
            self._worker.write(Lossy(self._rung, detail, step))
        if not all(each.requires_grad for each in self._trained):
            self._worker.doubt(self._rung, "the script has frozen weights, and ZeRO may go on moving them")
        if self._totals != self._totals_now():
            self._weights, detail = [], "the script writes to its weights, and ZeRO's next step overwrites that"
            self._worker.write(Lossy(self._rung, detail, step))


def _note_gradient(used: list[set[int]], place: int, gradient: torch.Tensor) -> None:
    if used:
        used[-1].add(place)
