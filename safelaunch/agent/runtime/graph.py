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


def hook_saved(node: Any, pack: Any, unpack: Any, unless: Callable[[Any], bool] = lambda _: False) -> None:
    """Hands the node's saved tensors to `pack`. Where torch shows one beforehand, `unless` may leave it alone."""
    for name in _saved_names(node.__class__):
        with interruptions.suppress(RuntimeError):  # freed already
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                with interruptions.suppress(RuntimeError):  # or held by other hooks
                    shown = None if getattr(each, "unpack_hook", None) else getattr(each, "data", None)
                    if shown is None or not unless(shown):
                        each.register_hooks(pack, unpack)


def empty(nodes: Iterator[Any]) -> None:
    """Frees what a graph has saved, though the script's variables keep the graph itself alive."""
    for node in nodes:
        hook_saved(node, lambda _: None, lambda _: None)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
