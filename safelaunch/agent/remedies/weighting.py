"""How the losses of a batch's parts add up to that of the whole. It is found by trial: the loss may be anything."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import anatomy, buffers, device
from safelaunch.agent.runtime.batch import IGNORED, Batch
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.core.values import immutable

RULES = ("sum", "predicted", "labels", "rows", "tokens")
_PROBE_TOKENS = 24
_SHORT_TOKENS = 4  # a loss over so few labels differs enough from the other rows' to tell the rules apart


@immutable
class Weighting:
    """A weighting says what the loss of some rows counts for in that of their batch."""

    rule: str
    trims: bool  # padding on the right can go
    inexact: str | None = None  # why no split gives the same loss

    def of(self, batch: Batch, rows: Sequence[int]) -> float:
        counts = row_counts(batch, self.rule)
        if self.rule == "sum" or not counts:
            return 1.0 if self.rule == "sum" else len(rows) / batch.rows
        return sum(counts[row] for row in rows) / sum(counts) if sum(counts) else len(rows) / batch.rows


def row_counts(batch: Batch, rule: str) -> list[int]:
    """What each row counts for under a rule; nothing where the batch lacks what the rule needs."""
    if rule in ("rows", "sum"):
        return [1] * batch.rows
    marked = batch.mask if rule == "tokens" else batch.labelled
    if marked is None and rule != "tokens" and batch.labels is not None and batch.labels.shape[:1] == (batch.height,):
        marked = (batch.labels != IGNORED).reshape(batch.height, -1)
    if marked is None:
        return []
    return marked[:, int(rule == "predicted") :].sum(1).view(batch.group, -1).sum(0).tolist()


def known_coupling(model: nn.Module) -> str | None:
    if anatomy.batch_norms(model):
        return "BatchNorm makes each row depend on the others"
    for config in anatomy.configs(model):
        if getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0):
            return "the router's balance loss depends on the whole batch"
    return None


def probe(
    model: nn.Module,
    batch: Batch,
    loss_of: Callable[[Any], Any],
    *,
    prior: str,
    agree: Callable[[list[float]], list[float]],
) -> Weighting:
    """Compares the loss of three short rows with that of their parts, in four passes whatever the batch.

    `prior` is the rule for a split that is lossy anyway. `agree` gives the largest values of all ranks that must agree.
    """
    if coupling := known_coupling(model):
        return Weighting(prior, False, coupling)
    sample = _sample(batch)
    trimmed = sample.ends[0]
    with torch.no_grad(), _without_noise(model), _dtypes_seen() as dtypes, buffers.kept(model) as changed:
        try:
            losses = [loss_of(sample.take(*which)) for which in (([0, 1, 2],), ([0],), ([1, 2],), ([0], trimmed))]
        finally:
            torch.clear_autocast_cache()  # up to torch 2.9, a weight that was cast without a graph gets no gradient
    whole, first, rest, short = (float(torch.as_tensor(loss).float().mean()) for loss in losses)
    scale = max(abs(whole), abs(first), abs(rest), 1e-12)

    def error(rule: str) -> float:
        if not sum(row_counts(sample, rule)):
            return math.inf
        weighting = Weighting(rule, False)
        miss = abs(weighting.of(sample, [0]) * first + weighting.of(sample, [1, 2]) * rest - whole) / scale
        return miss if math.isfinite(miss) else math.inf

    trim_error = abs(short - first) / scale if trimmed < sample.length and math.isfinite(short + first) else math.inf
    *errors, trim_error = agree([*map(error, RULES), trim_error])
    kind = torch.as_tensor(losses[0]).device.type
    tolerance = 5e-3 if dtypes & {torch.float16, torch.bfloat16} or uses_tf32(model, kind) else 2e-5
    best = min(errors)
    if changed:
        return Weighting(prior, False, f"each forward changes the model's `{changed[0]}`")
    if best > tolerance:
        return Weighting(prior, False, "the loss of a batch is not made up of the losses of its rows")
    ranked = sorted(zip(RULES, errors), key=lambda pair: pair[0] != prior)
    rule = next(rule for rule, miss in ranked if miss <= min(tolerance, max(2 * best, tolerance / 10)))
    return Weighting(rule, trim_error <= tolerance)


def uses_tf32(model: nn.Module, kind: str) -> bool:
    """cuDNN does by default. The older switches raise when they are read after the newer ones were set."""
    if kind != "cuda":
        return False
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    kinds = {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    used = [name for name, kind in kinds.items() if any(isinstance(module, kind) for module in model.modules())]
    if hasattr(cudnn, "conv"):  # since torch 2.9
        return any(each.fp32_precision == "tf32" for each in (matmul, *(getattr(cudnn, name) for name in used)))
    return matmul.allow_tf32 or (bool(used) and cudnn.allow_tf32)


@contextlib.contextmanager
def _dtypes_seen() -> Iterator[set[Any]]:
    dtypes: set[Any] = set()
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: dtypes.add(getattr(out, "dtype", None))):
        yield dtypes


@contextlib.contextmanager
def _without_noise(model: nn.Module) -> Iterator[None]:
    """Only the layers that draw noise leave training mode: any other might mix the rows in that mode alone."""

    def is_noisy(module: nn.Module) -> bool:
        names = [type(module).__name__, *(key for key, value in vars(module).items() if type(value) is float and value)]
        return any(word in name.lower() for name in names for word in ("drop", "noise", "stochastic", "jitter"))

    def train(original: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        """A framework sets the mode anew in each step."""
        original(module, mode)
        if module in modes:
            modes[module], module.training = mode, False
        return module

    modes = {module: module.training for module in model.modules() if is_noisy(module)}
    for module in modes:
        module.training = False
    devices = [memory.where for memory in device.in_use() if memory.name == "cuda"]
    try:
        with torch.random.fork_rng(devices=devices), wrapped(nn.Module, "train", train):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _sample(batch: Batch) -> Batch:
    """Three rows that differ as much as can be arranged: in their class, and in their length."""
    counts = row_counts(batch, "predicted" if batch.labelled is not None else "rows")
    rows = [row for row in range(batch.rows) if counts[row]] or list(range(batch.rows))
    if batch.labels is not None and batch.labels.shape == (batch.rows,):
        classes = batch.labels.tolist()
        rows = [*{classes[row]: row for row in rows}.values(), *rows]
    sample = batch.part([rows[index % len(rows)] for index in range(3)])
    if any(torch.is_tensor(value) and value.is_floating_point() and value.ndim > 2 for value in sample.inputs.values()):
        return sample  # the tokens may hold places for images or sounds
    return sample.cut(_PROBE_TOKENS, lead=2).with_first_row_ending(_SHORT_TOKENS)
