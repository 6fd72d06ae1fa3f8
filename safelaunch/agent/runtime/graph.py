"""Autograd's graph, and the tensors that its nodes have saved."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from safelaunch.core import interruptions

_MOST_STEPS = 3  # from a stack of numbers to their sum
_NOT_LINEAR = {
    "Abs",
    "Clamp",
    "ClampMax",
    "ClampMin",
    "Exp",
    "Log",
    "Log1P",
    "Log2",
    "Log10",
    "Maximum",
    "Minimum",
    "Pow",
}
_NOT_LINEAR |= {"Reciprocal", "Relu", "Rsqrt", "Sigmoid", "Softplus", "Sqrt", "Tanh"}
_PICKING = "Cat Index IndexPut MaskedFill MaskedSelect NanToNum Select Slice Stack Where"
_SHAPING = "Clone Expand Permute ReshapeAlias Squeeze T ToCopy Transpose UnsafeView Unsqueeze View"
_LINEAR = frozenset(f"Add Mean Neg Sub Sum {_PICKING} {_SHAPING}".split())
_MOST_LINEAR = 256


def behind(roots: Sequence[Any], *, until: Collection[Any] = ()) -> Iterator[Any]:
    """The nodes behind `roots`. Those in `until` are given too, but not what lies behind them."""
    seen, waiting = {None}, list(roots)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += [] if node in until else following(node)


def nodes_made() -> int:
    """By this thread, so far."""
    return torch.autograd._get_sequence_nr()


def following(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def bends_a_total(root: Any) -> bool:
    """Something that is not linear, such as a root or an absolute value, is done to a sum or a mean."""
    waiting, seen = [root], {None}
    while waiting:
        node = waiting.pop()
        inputs = [each for each in following(node) if each is not None] if node not in seen else []
        seen.add(node)
        if all(map(_gives_a_number, inputs)):
            totals = [each for each in inputs if not all(map(_gives_a_number, behind([each])))]
            name = node.name().partition("Backward")[0] if totals else ""
            if name in _NOT_LINEAR or (name in ("Mul", "Div") and len(totals) > 1):
                return True
            waiting += totals
    return False


def totals(roots: Sequence[Any]) -> Iterator[Any]:
    """The nodes that make one number of many, and after which only numbers are worked on."""
    waiting, seen = list(roots), {None}
    while waiting:
        node = waiting.pop()
        if node not in seen and _gives_a_number(node):
            seen.add(node)
            if all(map(_gives_a_number, following(node))):
                waiting += following(node)
            else:
                yield node
                waiting += _stacked_numbers(node)


def summands(roots: Sequence[Any]) -> list[Any]:
    """The nodes whose results are only picked, scaled and added up on their way to the roots."""
    nodes, found = list(dict.fromkeys(roots)), []
    for node in nodes:
        name, inputs = node.name().partition("Backward")[0], following(node)
        is_scaling = (name == "Mul" and sum(map(bool, inputs)) == 1) or (name == "Div" and not any(inputs[1:]))
        if (name in _LINEAR or is_scaling) and len(nodes) < _MOST_LINEAR:
            nodes += [each for each in dict.fromkeys(inputs) if each and each not in nodes]
        elif not hasattr(node, "variable"):
            found.append(node)
    return found


def _stacked_numbers(node: Any) -> list[Any]:
    """As in `(torch.stack(losses) * weights).sum()`."""
    level, found = following(node), []
    for _ in range(_MOST_STEPS):
        lines = [each for each in level if each and _dimensions(each) == {1}]
        level = [each for line in lines for each in following(line)]
        found += [each for each in level if _gives_a_number(each)]
    return found


def constant_factor(node: Any) -> float | None:
    """Of a product. A Python number is saved as a tensor that no dispatch mode can be given."""
    for saved in saved_by(node):
        with torch._C._DisableTorchDispatch():
            value = None if getattr(saved, "unpack_hook", None) else getattr(saved, "data", None)
            if value is not None and value.is_cpu and not value.ndim and value.dtype in (torch.float64, torch.int64):
                return value.item()
    return None


def place_of(node: Any) -> int:
    """How many nodes its thread had made before it."""
    return node._sequence_nr()


def values_taken(node: Any) -> int:
    """In the largest of its inputs that have a gradient."""
    inputs = (each._input_metadata[place] for each, place in node.next_functions if each is not None)
    return max((math.prod(each.shape) for each in inputs if not each.is_nested_tensor), default=0)


def share_left_out(node: Any) -> float:
    """Of the values that it takes."""
    taken, given = values_taken(node), node._input_metadata[0]
    return max(0, 1 - math.prod(given.shape) / taken) if taken and not given.is_nested_tensor else 0


def _gives_a_number(node: Any) -> bool:
    return _dimensions(node) <= {0}


def _dimensions(node: Any) -> set[int]:
    return {len(each.shape) for each in getattr(node, "_input_metadata", ())}


def saved_by(node: Any) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError as error:  # freed already
            interruptions.pass_on(error)
        else:
            yield from saved if isinstance(saved, tuple) else (saved,)


def hook(saved: Any, pack: Any, unpack: Any, unless: Callable[[Any], bool] = lambda _: False) -> None:
    """Hands one saved tensor to `pack`. Where torch shows it beforehand, `unless` may leave it alone.

    A Python number fails to be packed under a dispatch mode, and a later look at it would crash the process."""
    with interruptions.suppress(RuntimeError):  # freed already, or held by other hooks
        shown = None if getattr(saved, "unpack_hook", None) else getattr(saved, "data", None)
        if shown is None or (shown.ndim and not unless(shown)):
            saved.register_hooks(pack, unpack)


def empty(nodes: Iterator[Any]) -> None:
    """Frees what a graph has saved, though the script's variables keep the graph itself alive."""
    for node in nodes:
        for saved in saved_by(node):
            hook(saved, lambda _: None, lambda _: None)
            for cell in getattr(getattr(saved, "unpack_hook", None), "__closure__", None) or ():
                if type(cell.cell_contents).__name__ == "_CheckpointFrame":  # with what it has just recomputed
                    cell.cell_contents.recomputed.clear()


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
