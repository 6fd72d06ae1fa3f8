"""The settings that are changes to a DeepSpeed configuration: `shard`, and DeepSpeed's own offload."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safelaunch.agent.runtime import tier
from safelaunch.agent.runtime.patching import replaced, wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import zero


def apply(worker: Worker, config: dict[str, Any], arguments: dict[str, Any]) -> None:
    """A framework above DeepSpeed reads the same dictionary later, and must see the change. A script's is kept."""
    config = config if worker.adopted else copy.deepcopy(config)
    worker.in_force.update(zero.change(config, worker.settings))
    arguments.update(config=config, config_params=None)
    if getattr(arguments.get("args"), "deepspeed_config", None):  # DeepSpeed refuses two configurations
        arguments["args"] = copy.copy(arguments["args"])
        arguments["args"].deepspeed_config = None


@contextlib.contextmanager
def stepping_offloaded(worker: Worker, engine: Any) -> Iterator[None]:
    """Where the host is what ran out, the state goes one tier further. Its parameters are a few flat ones, so it is
    used as it lies: fetching one would save nothing."""
    optimizer = engine.basic_optimizer

    def zeros_like(original: Callable[..., torch.Tensor], like: torch.Tensor, **options: Any) -> torch.Tensor:
        if not tier.is_large(like) or options.get("dtype", like.dtype) != like.dtype:
            return original(like, **options)
        return tier.room_below(worker, like.nbytes, like.device).view(like.dtype).view(like.shape)

    def step_on_disk(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with wrapped(torch, "zeros_like", zeros_like):
            return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        if engine.device.type == "cpu":
            stack.enter_context(wrapped(optimizer, "step", step_on_disk))
        elif type(optimizer).__name__ == "FusedAdam":
            stack.enter_context(replaced(optimizer, "step", functools.partial(adam_on_the_host, optimizer)))
        yield


@torch.no_grad()
def adam_on_the_host(optimizer: Any, *_: Any, **__: Any) -> None:
    """FusedAdam's kernel runs only on a GPU. This is the same step on the same state."""
    for group in optimizer.param_groups:
        (first, second), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            state, gradient = optimizer.state[parameter], parameter.grad
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] += 1
            if optimizer.adam_w_mode:
                parameter.mul_(1 - rate * decay)
            else:
                gradient = gradient.add(parameter, alpha=decay)
            state["exp_avg"].lerp_(gradient, 1 - first)
            state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
            biases = [1 - beta ** state["step"] * group["bias_correction"] for beta in (first, second)]
            spread = state["exp_avg_sq"].div(biases[1]).sqrt_().add_(group["eps"])
            parameter.addcdiv_(state["exp_avg"], spread, value=-rate / biases[0])
