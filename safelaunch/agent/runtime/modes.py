"""torch's stack of dispatch modes, for a mode that begins and ends at other places than a `with` block would.

While there is a mode, the thread has two dispatch keys switched on. Guards that put back the keys which they found at
their start would leave those on without a mode, and then each operation fails.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from safelaunch.agent.runtime.patching import replaced, wrap

_KEYS = ("Python", "PythonTLSSnapshot")


def add(mode: Any) -> None:
    """At the bottom, since the script's own may end before it does."""
    _mend_after_inference_mode()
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
        depth = torch._C._len_torch_dispatch_stack()
        original(*args)
        for name in _KEYS:
            torch._C._dispatch_tls_set_dispatch_key_included(getattr(torch._C.DispatchKey, name), depth > 0)

    wrap(torch.inference_mode, "__exit__", leave)


def for_compiled_code() -> contextlib.AbstractContextManager[None]:
    """It enters a guard with the keys that it has read before a mode could be removed."""
    original = torch._C._ForceDispatchKeyGuard

    def guard(*sets: Any) -> Any:
        for name in _KEYS if sets and not torch._C._len_torch_dispatch_stack() else ():
            sets = sets[0].remove(getattr(torch._C.DispatchKey, name)), *sets[1:]
        return original(*sets)

    sys.modules["torch._dynamo.eval_frame"].skip_code(guard.__code__)
    return replaced(torch._C, "_ForceDispatchKeyGuard", guard)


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
