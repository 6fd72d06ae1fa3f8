"""A few numbers that stand for all the results of a trial, so that two trials can be compared without a copy."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from safelaunch.agent.runtime import anatomy, graph, term_weights, terms, tier

_WIDTH, _DIRECTIONS = 1024, 8
_MOST_UNSEEN = 2**15  # values; the projection of more may need room that only spill can make
_LEAST_LOSS = 0.1  # a smaller loss is a difference of larger numbers, and has their rounding
_LEAST_TERM = 1e-4  # of one that the script may give a large weight
_ROUNDING = 10  # times the tolerance; a gradient below that share of the usual one is mostly rounding
_JOINS: dict[str, Any] = {"sum": sum, "max": max, "min": min}  # any other number is weighted as the loss is
_ONE_PARAMETER = 10  # may be so many times further off than all together


class Sketch:
    """A sketch is one pass's loss, and random projections of its gradients and of each row of its outputs."""

    def __init__(self, rows: Sequence[int], scale: float, values: dict[int, Any], *, leaves_zeros: bool) -> None:
        """`scale` is a factor for the gradients. `values` will get the numbers that the graph's nodes give.

        `leaves_zeros`: a sharding library waits for a gradient, and is given one that adds nothing."""
        self.rows, self.scale, self.loss, self.backwards = rows, scale, 0.0, 0
        self.share = 1.0  # a further factor, as a part has its weight; it is taken out of the gradients again
        self.has_own_loss = True  # or else it is made up for the trial, and the script's is of the joined outputs
        self.is_bent = False  # the loss is not linear in the rows' losses
        self.gradients: dict[int, torch.Tensor] = {}
        self.outputs: list[torch.Tensor | None] = []
        self.numbers: dict[str, tuple[float, str]] = {}  # beside the loss, each with how the parts' are joined
        self.results: dict[str, Any] = {}  # whole, where an adapter has to put those of the parts together
        self.logged: dict[str, Any] = {}  # likewise, but the training does not depend on them
        self.joiner: Any = None  # that will do so
        self.terms: list[terms.Term] = []
        self.term_weights: list[tuple[Any, float]] = []
        self._values, self._leaves_zeros = values, leaves_zeros
        self._hooked: set[Any] = set()

    @contextlib.contextmanager
    def diverting(self, roots: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
        """Around one backward, for which it gives the roots. The parameters get none of its gradients."""
        nodes = [node for node in graph.behind([root.grad_fn for root in roots]) if hasattr(node, "variable")]
        # A reentrant backward's inputs are leaves too, and their gradients have to go on.
        is_inner, self.backwards = bool(self._hooked), self.backwards + 1
        nodes = [
            n for n in nodes if n not in self._hooked and (not is_inner or isinstance(n.variable, torch.nn.Parameter))
        ]
        self._hooked.update(nodes)
        self.is_bent |= not is_inner and any(graph.bends_a_total(root.grad_fn) for root in roots)
        with contextlib.ExitStack() as stack:
            stack.callback(self._hooked.difference_update, nodes)
            self.terms += [] if is_inner else stack.enter_context(terms.followed(roots, self._values))
            for handle in () if is_inner else term_weights.hooked(roots, lambda *told: self.term_weights.append(told)):
                stack.enter_context(handle)
            for node in nodes:
                stack.enter_context(node.register_prehook(functools.partial(self._take, node.variable)))
            factor = self.scale * self.share
            yield roots if is_inner or factor == 1 else [root * factor for root in roots]

    def has_overflowed(self) -> bool:
        return math.isfinite(self.loss) and not math.isfinite(sum(float(g.sum()) for g in self.gradients.values()))

    def _take(self, leaf: torch.Tensor, given: tuple[Any, ...]) -> tuple[Any, ...]:
        if given[0] is not None and isinstance(leaf, torch.nn.Parameter):
            self.gradients[id(leaf)] = self.gradients.get(id(leaf), 0) + _projected(given[0])
        return (torch.zeros_like(given[0]) if self._leaves_zeros and given[0] is not None else None,)

    def note_outputs(self, tensors: Iterable[torch.Tensor | None]) -> None:
        """None stands for one that cannot be compared."""
        for tensor in tensors:
            if tensor is not None and len(tensor) != len(self.rows):
                raise TypeError("an output of the model does not have one row for each sample")
            self.outputs.append(None if tensor is None else _each_projected(tensor.detach()).cpu())


class Comparison:
    """A comparison holds the sketch of a whole batch beside those of its parts."""

    def __init__(self, truth: Sketch, parts: Sequence[Sketch], tolerance: float) -> None:
        keys = list({key: None for sketch in (truth, *parts) for key in sketch.gradients})
        self._truth, self._parts, self._small = truth, parts, _ROUNDING * tolerance
        self._true, *self._gradients = (_stacked(sketch, keys) for sketch in (truth, *parts))
        self.is_known = math.isfinite(truth.loss + float(self._true.sum()))
        self._in_outputs = 0.0
        order = torch.tensor([row for part in parts for row in part.rows]).argsort()
        for outputs in zip(truth.outputs, *(part.outputs for part in parts)):
            if any(each is None for each in outputs):
                continue
            whole, *pieces = (each for each in outputs if each is not None)
            apart = (torch.cat(pieces)[order] - whole).nan_to_num(0, 0, 0).norm()
            self._in_outputs = max(self._in_outputs, float(apart / whole.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)))

    def error(self, weights: Sequence[float]) -> float:
        """Of the parts under these weights, as a share of the truth."""
        errors = [self._in_outputs, self.error_of_loss(weights)]
        gradient = sum(weight * each for weight, each in zip(weights, self._gradients) if weight)
        apart, sizes = (gradient - self._true).norm(dim=1), self._true.norm(dim=1).clamp(min=1e-150)
        if len(sizes):
            each = apart / sizes.clamp(min=self._small * float(sizes.square().mean().sqrt()))
            errors += [float(apart.norm() / sizes.norm()), float(each.max()) / _ONE_PARAMETER]
        return math.inf if math.isnan(sum(errors)) else max(errors)

    def error_of_loss(self, weights: Sequence[float]) -> float:
        loss = sum(weight * part.loss for weight, part in zip(weights, self._parts) if weight)
        return abs(loss - self._truth.loss) / max(abs(self._truth.loss), _LEAST_LOSS)

    def wrong_term(self, weights: Sequence[float]) -> str | None:
        return terms.miscounted(
            self._truth.terms, [(w / part.share, part.terms) for w, part in zip(weights, self._parts)]
        )

    def wrong_number(self, weights: Sequence[float], tolerance: float) -> str | None:
        """One that the parts do not add up to. The joiner learns what it can, also for a split that is lossy."""
        wrong = []
        for name, whole in self._truth.logged.items():
            given = [(p.rows, w, p.logged[name]) for p, w in zip(self._parts, weights) if name in p.logged]
            self._truth.joiner.learn_logged(name, whole, given, tolerance)
        for name, whole in self._truth.results.items():
            given = [(p.rows, w, p.results[name]) for p, w in zip(self._parts, weights) if name in p.results]
            wrong.append(self._truth.joiner.learn(name, whole, given, tolerance) if given else name)
        for name, (true, how) in self._truth.numbers.items():
            found = [(part.numbers.get(name, (math.nan,))[0], w) for part, w in zip(self._parts, weights) if w]
            mean = sum(value * weight for value, weight in found) / (1 if how == "as the loss" else sum(weights) or 1)
            joined = _JOINS[how](value for value, _ in found) if how in _JOINS and found else mean
            least = _LEAST_TERM if how == "as the loss" else _LEAST_LOSS
            if math.isfinite(true) and not abs(joined - true) <= tolerance * max(abs(true), least):
                return name
        return next(filter(None, wrong), None)


def _stacked(sketch: Sketch, keys: Sequence[int]) -> torch.Tensor:
    stack = torch.zeros(len(keys), _DIRECTIONS, dtype=torch.float64, device="cpu")
    for line, key in zip(stack, keys):
        line.copy_(sketch.gradients.get(key, line))
    return stack / sketch.share


def _each_projected(rows: torch.Tensor) -> torch.Tensor:
    """Narrow rows go together, since there may be very many."""
    width = math.prod(rows.shape[1:])
    if not (tier.is_plain(rows) and 0 < width <= _WIDTH) or rows.is_complex():
        return torch.stack(list(map(_projected, rows)))
    across = _directions(_WIDTH)[:width].to(rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cat([each.flatten(1).float() @ across for each in rows[..., None].split(_WIDTH)])


def _projected(tensor: torch.Tensor) -> torch.Tensor:
    """For a small one, the dispatch modes of a trial would take ten times as long as the work."""
    values = anatomy.local(tensor)
    is_small = type(values) is torch.Tensor and values.numel() <= _MOST_UNSEEN
    with torch._C._DisableTorchDispatch() if is_small else contextlib.nullcontext():
        return _along_directions(values)


def _along_directions(values: torch.Tensor) -> torch.Tensor:
    values = (torch.view_as_real(values) if values.is_complex() else values.to_dense()).flatten()
    main, rest = values.split([len(values) // _WIDTH * _WIDTH, len(values) % _WIDTH])
    across = _directions(_WIDTH).to(values.device)
    with torch.autocast(values.device.type, enabled=False):
        rows = [each.float() @ across for each in main.view(-1, _WIDTH).split(_WIDTH)]  # half precision would overflow
        lines = torch.cat([*rows, rest[None].float() @ across[: len(rest)]]).double()
    return (lines * _directions(len(lines) + _WIDTH)[_WIDTH:].to(values.device)).sum(0)


@functools.lru_cache(32)
def _directions(count: int) -> torch.Tensor:
    options: Any = {"generator": torch.Generator().manual_seed(count), "device": "cpu", "dtype": torch.float32}
    with torch.inference_mode(False):
        return torch.randn(count, _DIRECTIONS, **options)
