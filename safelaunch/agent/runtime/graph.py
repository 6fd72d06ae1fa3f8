"""Autograd's graph, and the tensors that its nodes have saved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from safelaunch.core import interruptions


def behind(roots: Sequence[Any], *, until: Collection[Any] = ()) -> Iterator[Any]:
    """The nodes behind `roots`. Those in `until` are given too, but not what lies behind them."""
    seen, waiting = {None}, list(roots)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += [] if node in until else following(node)


def following(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def saved_by(node: Any) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError as error:  # freed already
            interruptions.pass_on(error)
        else:
            yield from saved if isinstance(saved, tuple) else (saved,)


def hook(saved: Any, pack: Any, unpack: Any, unless: Callable[[Any], bool] = lambda _: False) -> None:
    """Hands one saved tensor to `pack`. Where torch shows it beforehand, `unless` may leave it alone."""
    with interruptions.suppress(RuntimeError):  # freed already, or held by other hooks
        shown = None if getattr(saved, "unpack_hook", None) else getattr(saved, "data", None)
        if shown is None or not unless(shown):
            saved.register_hooks(pack, unpack)


def empty(nodes: Iterator[Any]) -> None:
    """Frees what a graph has saved, though the script's variables keep the graph itself alive."""
    for node in nodes:
        for saved in saved_by(node):
            hook(saved, lambda _: None, lambda _: None)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
