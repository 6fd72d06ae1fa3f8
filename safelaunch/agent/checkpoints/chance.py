"""The random generators of a process, and of a data loader."""

from __future__ import annotations

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_INNER = ("base_dataloader", "batch_sampler", "sampler", "generator", "synchronized_generator")


class Draws:
    """Where torch's generators stand before a pass, so that a redo of it draws the same dropout."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._on_host = torch.get_rng_state()
        self._on_cards = {card: torch.cuda.get_rng_state(card) for card in devices if card.type == "cuda"}

    def rewind(self) -> None:
        torch.set_rng_state(self._on_host)
        for card, state in self._on_cards.items():
            torch.cuda.set_rng_state(state, card)

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Afterwards the generators go on from where they were."""
        with torch.random.fork_rng(devices=list(self._on_cards)):
            self.rewind()
            yield


def capture(loader: Any = None) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if loader is not None:
        state["loader"] = [generator.get_state() for generator in _generators(loader)]
    return state


def restore(state: dict[str, Any], loader: Any = None) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"].clone())
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])
    if "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone())
    for generator, saved in zip(_generators(loader), state.get("loader", ())):
        generator.set_state(saved.clone())


def loader_state(loader: Any) -> list[str]:
    """For a receipt, which is JSON."""
    return [bytes(generator.get_state().tolist()).hex() for generator in _generators(loader)]


def restore_loader(states: list[str], loader: Any) -> None:
    for generator, state in zip(_generators(loader), states):
        generator.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8))


def _generators(owner: Any) -> Iterator[torch.Generator]:
    if isinstance(owner, torch.Generator):
        yield owner
    for name in _INNER:
        if (inner := getattr(owner, "__dict__", {}).get(name)) is not None:
            yield from _generators(inner)


def digest(batch: Any) -> str:
    """Tells whether a loader gives the same batch as it did in an earlier process."""
    leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    sample = [_sample(leaf) for leaf in leaves if torch.is_tensor(leaf)]
    return hashlib.sha256(
        repr([sample, [leaf for leaf in leaves if isinstance(leaf, (str, int))]]).encode()
    ).hexdigest()[:16]


def _sample(tensor: torch.Tensor) -> list[Any]:
    """On the host, since picking the values would take memory on a card that may be full."""
    return tensor.detach().cpu().flatten()[:: max(1, tensor.numel() // 4096)].tolist()
