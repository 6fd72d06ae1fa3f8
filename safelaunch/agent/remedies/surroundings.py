"""What the script may change between a forward and its second run in backward: hooks, tensors, and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from safelaunch.agent.runtime import buffers
from safelaunch.agent.runtime.traces import Variables

_CUDA = torch.backends.cuda
_ATTENTIONS = (
    (_CUDA.flash_sdp_enabled, _CUDA.enable_flash_sdp),
    (_CUDA.mem_efficient_sdp_enabled, _CUDA.enable_mem_efficient_sdp),
    (_CUDA.math_sdp_enabled, _CUDA.enable_math_sdp),
    (_CUDA.cudnn_sdp_enabled, _CUDA.enable_cudnn_sdp),
)


class _Noted(NamedTuple):
    name: str
    tensor: torch.Tensor
    version: int
    address: int  # that of a weight may change with an offload
    copy: torch.Tensor | None

    def has_changed(self) -> bool:
        return self.tensor._version != self.version or (
            self.copy is not None and self.tensor.data_ptr() != self.address
        )


class Surroundings:
    """These are noted before the first run. A large tensor that this run writes to is left to the check."""

    def __init__(self, variables: Variables, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is told of a tensor that has changed, and was too large to copy."""
        self._variables, self._on_loss = variables, on_loss
        self._kernels = _kernels()
        named = ((name, each) for name, each in variables.tensors() if _is_followed(each))
        self._tensors = [_Noted(name, each, each._version, each.data_ptr(), _copy(each)) for name, each in named]
        self._written: list[_Noted] = []  # by the first run, as a spectral norm's vectors are

    def first_run_ended(self) -> None:
        self._written += [each for each in self._tensors if each.has_changed() and each.copy is not None]
        self._tensors = [each for each in self._tensors if not each.has_changed()]

    def have_changed(self) -> bool:
        return self._variables.hooks.have_changed() or any(each.has_changed() for each in self._tensors)

    @contextlib.contextmanager
    def as_then(self) -> Iterator[None]:
        with self._variables.as_then(), contextlib.ExitStack() as stack:
            if (kernels := _kernels()) != self._kernels:
                stack.callback(_allow, kernels)
                _allow(self._kernels)
            for each in (*self._written, *(each for each in self._tensors if each.has_changed())):
                if each.copy is None:
                    self._on_loss(each.name)
                else:
                    stack.callback(setattr, each.tensor, "data", each.tensor.data)
                    each.tensor.data = each.copy.clone()
            yield


def _is_followed(tensor: torch.Tensor) -> bool:
    """A trained weight changes only between the steps."""
    return not ((tensor.requires_grad and tensor.is_leaf) or tensor.is_inference())


def _kernels() -> list[bool]:
    """Those that torch may pick. Each saves other tensors for backward."""
    return [*(is_allowed() for is_allowed, _ in _ATTENTIONS), torch.backends.cudnn.enabled]


def _allow(kernels: list[bool]) -> None:
    for (_, allow), is_allowed in zip(_ATTENTIONS, kernels):
        allow(is_allowed)
    torch.backends.cudnn.enabled = kernels[-1]


def _copy(tensor: torch.Tensor) -> torch.Tensor | None:
    is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad
    return tensor.clone() if is_plain and tensor.numel() <= buffers.MOST_VALUES else None
