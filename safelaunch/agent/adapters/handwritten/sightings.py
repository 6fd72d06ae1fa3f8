"""What a script has made before and beside its loop."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Sightings:
    """Sightings are the optimizers, schedulers, scalers and loaders that the process has been seen to make."""

    made: list[weakref.ref[Any]] = field(default_factory=list)
    loader_length: int = 0
    loader_workers: int = 0
    newest_load: float = 0.0  # when the newest of the files that it has loaded was written
    others_train: bool = False  # an earlier loop had another model, which may still be training

    def alive(self, kind: type) -> list[Any]:
        return [found for reference in self.made if isinstance(found := reference(), kind)]
