"""Keeps optimizer state in the tier below: all of it between steps, or only that of frozen parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from safelaunch.agent.remedies import Site, allocator
from safelaunch.agent.runtime import anatomy, tier
from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker


def steps_one_by_one(optimizer: Any) -> bool:
    """Whether stepping the parameters in turn is the same as stepping them together."""
    step = type(optimizer).step
    known = step.__module__.startswith("torch.optim.") or type(optimizer).__name__ == "Adafactor"
    return known and type(optimizer).__name__ != "LBFGS" and getattr(step, "hooked", False)


def obstacle(site: Site) -> str | None:
    optimizers = site.strategy.optimizers
    is_whole = not all(map(steps_one_by_one, optimizers)) or anatomy.steps_a_weight_twice(optimizers)
    return "the optimizer cannot step one parameter at a time" if is_whole else None


def take(site: Site) -> None:
    for optimizer in site.strategy.optimizers:
        hooks = (getattr(hook, "__self__", None) for hook in optimizer._optimizer_step_post_hooks.values())
        offload = next((each for each in hooks if isinstance(each, StateOffload)), None)
        offload = offload or StateOffload(site.worker, optimizer)
        offload.everything = "offload_optimizer" in site.worker.settings
        offload.sweep()
    if site.strategy.memory.name == "cpu" and "allocator" in site.worker.policy.ladder:
        allocator.keep_returning_memory()  # state that comes and goes would leave the heap in pieces


def load_below(worker: Worker, optimizer: Any) -> None:
    """From now on. torch would copy all of a checkpoint's state onto the device."""
    held_back: list[tuple[Any, str, torch.Tensor]] = []

    def hold_back(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = dict(zip((i for g in saved["param_groups"] for i in g["params"]), anatomy.stepped([optimizer])))
        states = saved["state"].items()
        held_back[:] = [(parameters[i], k, v) for i, state in states for k, v in state.items() if tier.is_large(v)]
        return {**saved, "state": {i: {k: v for k, v in state.items() if not tier.is_large(v)} for i, state in states}}

    def place(optimizer: Any) -> None:
        while held_back:
            parameter, name, value = held_back.pop()
            below = tier.room_below(worker, value.nbytes, parameter.device)
            optimizer.state[parameter][name] = below.view(value.dtype).view(value.shape).copy_(value)

    optimizer.register_load_state_dict_pre_hook(hold_back)
    optimizer.register_load_state_dict_post_hook(place, prepend=True)


class StateOffload:
    """An offload lives in the hooks of one optimizer, and fetches the state that each step needs."""

    def __init__(self, worker: Worker, optimizer: Any) -> None:
        self.worker, self.optimizer = worker, optimizer
        self.everything = False
        self._hidden: list[list[Any]] = []
        load_below(worker, optimizer)
        self._hook = optimizer.register_step_pre_hook(self.before_step)
        wrap(optimizer, "register_step_pre_hook", self._register_ahead)
        last = optimizer.register_step_post_hook(self.after_step)
        optimizer._optimizer_step_post_hooks.move_to_end(last.id, last=False)  # the others see all parameters

    def _register_ahead(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Our hook makes the step, so it stays the last."""
        handle = original(*args, **kwargs)
        self.optimizer._optimizer_step_pre_hooks.move_to_end(self._hook.id)
        return handle

    def sweep(self) -> None:
        for parameter in self.optimizer.state:
            if self.everything or not parameter.requires_grad:
                self._evict(parameter)

    def _evict(self, parameter: Any) -> None:
        state = self.optimizer.state.get(parameter, {})
        for name, value in state.items():
            if tier.is_worth_evicting(value) and value.device == parameter.device:
                state[name] = tier.evict(self.worker, value)

    def _fetch(self, parameter: Any) -> dict[str, torch.Tensor]:
        state = self.optimizer.state.get(parameter, {})
        below = {name: value for name, value in state.items() if tier.holds(value)}
        state.update({name: tier.fetch(value, parameter.device) for name, value in below.items()})
        return below

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.sweep()
        if not self.everything:
            for parameter in optimizer.state:
                if parameter.grad is not None:
                    self._fetch(parameter)
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        with torch.enable_grad():
            loss = closure() if closure else None
        on_host = not torch.cuda.is_initialized()
        with allocator.applied() if on_host else contextlib.nullcontext():
            self._step_in_turn()
        return (optimizer,), {"closure": lambda: loss}

    def _step_in_turn(self) -> None:
        """The step that was called then finds no parameters, so that its hooks and counters still see one step."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        self._hidden = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = []
            for group, parameters in zip(groups, self._hidden):
                for parameter in (parameter for parameter in parameters if parameter.grad is not None):
                    group["params"] = [parameter]
                    below = self._fetch(parameter)
                    type(optimizer).step.__wrapped__(optimizer)
                    state = optimizer.state.get(parameter, {})
                    state.update({name: place.copy_(state[name]) for name, place in below.items()})
                    self._evict(parameter)
                group["params"] = []
        except BaseException:
            self.after_step()
            raise

    def after_step(self, *_: Any) -> None:
        for group, parameters in zip(self.optimizer.param_groups, self._hidden):
            group["params"] = parameters
        self._hidden = []
