"""A few numbers that stand for all the gradients of a trial, so that two trials can be compared without a copy."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from safelaunch.agent.runtime import anatomy, graph

_WIDTH, _DIRECTIONS = 1024, 8


class Sketch:
    """A sketch is the sum of random projections of each parameter's gradients. The parameters get none of them."""

    def __init__(self, *, leaves_zeros: bool) -> None:
        """`leaves_zeros`: a sharding library waits for a gradient, and is given one that adds nothing."""
        self.weight = 1.0  # of the next backward
        self.backwards = 0
        self.is_coarse = False  # some of it was computed in half precision
        self._leaves_zeros = leaves_zeros
        self._sums: dict[int, torch.Tensor] = {}
        self._hooked: set[Any] = set()

    @contextlib.contextmanager
    def diverting(self, roots: Sequence[torch.Tensor]) -> Iterator[None]:
        """Around one backward."""
        nodes = [node for node in graph.behind([root.grad_fn for root in roots]) if hasattr(node, "variable")]
        # A reentrant backward's inputs are leaves too, and their gradients have to go on.
        is_inner, self.backwards = bool(self._hooked), self.backwards + 1
        nodes = [
            n for n in nodes if n not in self._hooked and (not is_inner or isinstance(n.variable, torch.nn.Parameter))
        ]
        self._hooked.update(nodes)
        with contextlib.ExitStack() as stack:
            stack.callback(self._hooked.difference_update, nodes)
            for node in nodes:
                stack.enter_context(node.register_prehook(functools.partial(self._take, node.variable)))
            yield

    def _take(self, leaf: torch.Tensor, given: tuple[Any, ...]) -> tuple[Any, ...]:
        if given[0] is not None and isinstance(leaf, torch.nn.Parameter):
            self._sums[id(leaf)] = self._sums.get(id(leaf), 0) + _projected(given[0]) * self.weight
        return (torch.zeros_like(given[0]) if self._leaves_zeros and given[0] is not None else None,)

    def distance_from(self, truth: Sketch) -> float:
        """As a share of the true gradient. It is not a number where that has overflowed."""
        if self._sums.keys() != truth._sums.keys() or not truth._sums:
            return math.inf
        apart = sum(float((self._sums[key] - each).square().sum()) for key, each in truth._sums.items())
        size = sum(float(each.square().sum()) for each in truth._sums.values())
        return math.sqrt(apart / max(size, 1e-300)) if math.isfinite(size) else math.nan


def _projected(gradient: torch.Tensor) -> torch.Tensor:
    values = anatomy.local(gradient)
    values = (torch.view_as_real(values) if values.is_complex() else values.to_dense()).flatten()
    main, rest = values.split([len(values) // _WIDTH * _WIDTH, len(values) % _WIDTH])
    across = _directions(_WIDTH, values.device).to(values.dtype)
    with torch.autocast(values.device.type, enabled=False):
        rows = torch.cat([main.view(-1, _WIDTH) @ across, rest[None] @ across[: len(rest)]]).double()
    return (rows * _directions(len(rows) + _WIDTH, values.device)[_WIDTH:]).sum(0)


def _directions(count: int, where: torch.device) -> torch.Tensor:
    return torch.randn(count, _DIRECTIONS, generator=torch.Generator().manual_seed(count), device="cpu").to(where)
