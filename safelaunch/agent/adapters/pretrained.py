"""Loading a transformers model."""

from __future__ import annotations

import contextlib
import fcntl
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safelaunch.agent.runtime.patching import around
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    worker.able.add("half_weights")
    if not {"half_weights", "load_in_turn"} & worker.settings.keys():
        return

    def from_pretrained(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        if "half_weights" in worker.settings:
            from safelaunch.agent.remedies import half_weights

            major, minor = map(int, sys.modules["transformers"].__version__.split(".")[:2])
            kwargs = {name: value for name, value in kwargs.items() if name not in ("dtype", "torch_dtype")}
            kwargs["dtype" if (major, minor) >= (4, 56) else "torch_dtype"] = torch.bfloat16
            half_weights.announce(worker)
        together = module.is_deepspeed_zero3_enabled() or any(map(kwargs.get, ("tp_plan", "distributed_config")))
        with _turn(worker) if "load_in_turn" in worker.settings and not together else contextlib.nullcontext():
            return original(cls, *args, **kwargs)

    model = module.PreTrainedModel
    model.from_pretrained = classmethod(around(model.from_pretrained.__func__, from_pretrained))


@contextlib.contextmanager
def _turn(worker: Worker) -> Iterator[None]:
    with (worker.folder.attempt(worker.attempt) / f"loading-{worker.host}").open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # held by the process, so a model can load its parts
        worker.in_force["load_in_turn"] = True
        yield
