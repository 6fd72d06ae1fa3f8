"""torch's stack of dispatch modes, for a mode that begins and ends at other places than a `with` block would.

While there is a mode, the thread has two dispatch keys switched on. Guards that put back the keys which they found at
their start would leave those on without a mode, and then each operation fails.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from safelaunch.agent.runtime.patching import wrap

_KEYS = ("Python", "PythonTLSSnapshot")


def add(mode: Any) -> None:
    """At the bottom, since the script's own may end before it does."""
    _mend_after_inference_mode()
    _mend_around_compiled_code()
    _restack(lambda modes: modes if mode in modes else [mode, *modes])


def remove(mode: Any) -> None:
    _restack(lambda modes: [each for each in modes if each is not mode])


def _restack(change: Callable[[list[Any]], list[Any]]) -> None:
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in change(modes[::-1]):
        torch._C._push_on_torch_dispatch_stack(mode)


@functools.cache
def _mend_after_inference_mode() -> None:
    def leave(original: Callable[..., Any], *args: Any) -> Any:
        original(*args)
        _match_keys()

    wrap(torch.inference_mode, "__exit__", leave)


@functools.cache
def _mend_around_compiled_code() -> None:
    """A mode may end as the call begins, after torch has read the keys, and may begin or end within the call."""
    original = torch._C._ForceDispatchKeyGuard

    class Guard:
        def __init__(self, *sets: Any) -> None:
            self.depth = torch._C._len_torch_dispatch_stack()
            for name in _KEYS if sets and not self.depth else ():
                sets = sets[0].remove(getattr(torch._C.DispatchKey, name)), *sets[1:]
            self.guard = original(*sets)

        def __enter__(self) -> None:
            self.guard.__enter__()

        def __exit__(self, *error: Any) -> None:
            self.guard.__exit__(*error)
            if self.depth != torch._C._len_torch_dispatch_stack():
                _match_keys()

    for function in (Guard.__init__, Guard.__enter__, Guard.__exit__, _match_keys):
        importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)
    torch._C._ForceDispatchKeyGuard = Guard


def _match_keys() -> None:
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    for name in _KEYS:
        torch._C._dispatch_tls_set_dispatch_key_included(getattr(torch._C.DispatchKey, name), has_modes)


def as_without_modes(operation: Any, call: Callable[[], Any]) -> Callable[[], Any]:
    """In inference mode, an operation that is made of others reaches a mode whole. Its views of a weight must still
    know what they are, since a matrix product chooses its kernel by that."""

    def tracking_views() -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            return call()

    return tracking_views if torch.is_inference_mode_enabled() and _is_composite(operation) else call


@functools.cache
def _is_composite(operation: Any) -> bool:
    try:
        return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd")
    except RuntimeError:  # one of TorchScript's, which the dispatcher does not have
        return False
