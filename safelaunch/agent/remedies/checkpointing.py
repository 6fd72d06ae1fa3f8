"""Recomputes each block's activations in backward instead of keeping them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from safelaunch.agent.remedies import Site, second_runs
from safelaunch.agent.remedies.surroundings import Surroundings
from safelaunch.agent.runtime import buffers, places, rng
from safelaunch.agent.runtime.patching import wrapped
from safelaunch.agent.runtime.traces import Variables

_ARGUMENTS = "a block's arguments"
_treated: set[int] = set()  # the ids of the blocks that are wrapped now


def obstacle(site: Site) -> str | None:
    return None if site.blocks else "the model has no repeated blocks"


@contextlib.contextmanager
def applied(site: Site) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block in site.blocks:
            if id(block) not in _treated:
                _treated.add(id(block))
                stack.callback(_treated.remove, id(block))
                stack.enter_context(wrapped(block, "forward", _recomputing(block, site)))
        stack.enter_context(second_runs.carried("checkpointing", functools.partial(applied, site)))
        yield


def recomputed(
    function: Callable[..., Any], *args: Any, within: nn.Module | None = None, site: Site | None = None
) -> Any:
    """The second run finds `within` and the arguments as the first did, draws the same masks, and changes nothing."""
    runs, count = 0, len(args)
    first = surroundings(within, site, *_places_of(function, args)) if within is not None and site else None

    def run(*inputs: Any) -> Any:
        nonlocal runs
        runs += 1
        if within is None or first is None:
            return function(*inputs[:count])
        if runs == 1:
            output = function(*inputs[:count])
            first.first_run_ended()
            return output
        with first.as_then(), buffers.kept(within):
            return function(*inputs[:count])

    cards = set() if within is None else _cards(within)
    rng.tie_cudnn(cards)
    # torch keeps the random state only of the cards that the positional arguments are on.
    args = (*args, *(torch.empty(0, device=card) for card in cards))
    # Not reentrant: that form trains nothing behind frozen inputs, and is wrong under DDP. A sharded weight changes
    # its shape between the two runs. The second must stop early, or it would put away the weight that backward is at.
    with set_checkpoint_early_stop(True):
        return checkpoint(run, *args, use_reentrant=False, determinism_check="none")


def _places_of(function: Callable[..., Any], args: tuple[Any, ...]) -> list[places.Place]:
    """torch sees to the tensors that are given by position, and they must stay free to spill."""
    given = {index: each for index, each in enumerate(args) if not torch.is_tensor(each)}
    given.update(getattr(function, "keywords", {}))
    return [places.Place(_ARGUMENTS, given), *places.of_batch(given, _ARGUMENTS)]


def surroundings(within: nn.Module, site: Site, *others: places.Place) -> Surroundings:
    variables = Variables(within, *others, is_sharded=site.strategy.sharded)
    return Surroundings(variables, functools.partial(_note_loss, site))


def _note_loss(site: Site, name: str) -> None:
    site.worker.doubt("checkpointing", f"the script changed `{name}` before a forward was run again in backward")


def _cards(module: nn.Module) -> set[torch.device]:
    """A replica under DataParallel has its weights in another place."""
    weights = [w for m in module.modules() for w in vars(m).get("_former_parameters", m._parameters).values()]
    found = {weight.device for weight in weights if weight is not None and weight.is_cuda}
    return found or ({torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set())


def _recomputing(block: nn.Module, site: Site) -> Callable[..., Any]:
    def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(*args, **kwargs)
        options = {name: _uncached(value) for name, value in kwargs.items()}
        run = functools.partial(original, **options)
        with second_runs.carried("checkpointing", None):  # no block lies inside another
            return recomputed(run, *map(_uncached, args), within=block, site=site)

    return forward


def _uncached(value: Any) -> Any:
    """A key-value cache would be appended to twice."""
    return None if type(value).__name__.endswith("Cache") else value
