"""A batch as rows that can be picked, trimmed of padding, and cut."""

from __future__ import annotations

import copy
import functools
import math
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from safelaunch.core.memory import Shape

IGNORED = -100  # a label that takes no part in the loss
_MAIN = ("input_ids", "inputs_embeds", "tokens", "idx")
_COLOURS = 3  # with any other number of channels it may be a spectrogram or a latent
_LABELS = ("labels", "shift_labels", "targets")


class Batch:
    """A batch is a model's named inputs, seen as rows. With `group` 2, lines i and i + half count as one row."""

    def __init__(self, inputs: Mapping[Any, Any], group: int = 1) -> None:
        self.inputs, self.group = dict(inputs), group
        self._kind: Any = type(inputs) if hasattr(inputs, "data") else dict
        named = next((value for name in _MAIN if isinstance(value := self.inputs.get(name), torch.Tensor)), None)
        named = None if named is None or named.is_nested else named
        main = max(_tensors(self.inputs), key=torch.numel, default=None) if named is None else named
        self.main: torch.Tensor = torch.zeros(1, 1) if main is None or not (main.ndim and main.numel()) else main
        self.height, *others = self.main.shape
        self.is_text = bool(others) and (named is not None or (len(others) == 1 and self.main.dtype == torch.long))
        self.length = others[0] if self.is_text else math.prod(others)
        self.rows = max(1, self.height // group)
        self.shape = Shape(self.rows, self.length * group)
        self.counts: dict[Any, Any] = {}  # for each row, by the rule of weighting that has counted them

    @property
    def counted_shape(self) -> Shape:
        return Shape(self.shape.rows, self.shape.length, max(self.ends) * self.group)

    def described(self, shape: Shape) -> Shape:
        """The shape of a batch of this kind, with what its rows are."""
        if self.is_text:
            return replace(shape, unit="tokens" if self.group == 1 else "pairs")
        if not self.is_splittable or self.group > 1:  # the rows of its largest input need not be samples
            return shape
        dims = tuple(self.main.shape[1:])
        if shape.length != self.length:
            return replace(shape, unit="values")
        return replace(shape, unit="images" if len(dims) == 3 and dims[0] == _COLOURS else "values", dims=dims)

    @property
    def share(self) -> Batch:
        """What one card gets of it."""
        return self

    @functools.cached_property
    def is_splittable(self) -> bool:
        even = all(len(tensor) in (1, self.rows, self.height) for tensor in _tensors(self.inputs))
        return even and self.height % self.group == 0 and not any(map(_is_opaque, self.inputs.values()))

    @property
    def wants_cache(self) -> bool:
        """The key-value cache of the whole batch, which no split and no recomputation gives."""
        return self.inputs.get("use_cache") is True or "past_key_values" in self.inputs

    def _aligned(self, value: Any) -> bool:
        is_embeddings = value is self.main and self.is_text
        return isinstance(value, torch.Tensor) and (value.ndim == 2 or is_embeddings) and value.shape[1] == self.length

    @property
    def aligned_names(self) -> frozenset[Any]:
        """Of the inputs that are trimmed. One of a fixed width is among them when the text happens to be as long."""
        return frozenset(name for name, value in self.inputs.items() if self._aligned(value))

    @functools.cached_property
    def mask(self) -> torch.Tensor | None:
        mask = self.inputs.get("attention_mask")
        return mask != 0 if self.is_text and self._aligned(mask) and mask.shape[0] == self.height else None  # type: ignore[union-attr]

    @functools.cached_property
    def labels(self) -> torch.Tensor | None:
        return next((value for name in _LABELS if isinstance(value := self.inputs.get(name), torch.Tensor)), None)

    @functools.cached_property
    def labelled(self) -> torch.Tensor | None:
        """The positions that the loss is taken on, where there is a label for each token."""
        if self.is_text and self.labels is not None and self._aligned(self.labels):
            return self.labels != IGNORED
        masks = (self.inputs.get(name) for name in ("completion_mask", "loss_mask"))
        return next((mask != 0 for mask in masks if self.is_text and self._aligned(mask)), None)

    @property
    def is_sequence(self) -> bool:
        """Every input with a dimension for the tokens has it second, so that they can be cut together."""
        aligned = {id(value) for value in self.inputs.values() if self._aligned(value)}
        packed = any("seq_len" in str(name) or "seqlen" in str(name) for name in self.inputs)
        return self.is_text and not packed and all(t.ndim < 3 or id(t) in aligned for t in _tensors(self.inputs))

    @functools.cached_property
    def ends(self) -> list[int]:
        """For each row, the length without the padding on its right."""
        masks = [mask for mask in (self.mask, self.labelled) if mask is not None]
        if not masks or not self.is_sequence:
            return [self.length] * self.rows
        known = self.main, self.labels, self.inputs.get("attention_mask")
        others = (each for each in self.inputs.values() if self._aligned(each) and len(each) == self.height)
        masks += [_before_its_padding(each).to(masks[0].device) for each in others if all(each is not k for k in known)]
        positions = torch.arange(1, self.length + 1, device=masks[0].device)
        ends = (functools.reduce(torch.logical_or, masks) * positions).amax(1).clamp(min=min(2, self.length))
        return ends.view(self.group, -1).amax(0).tolist()

    def tokens(self) -> Any:
        """Without padding. A tensor, so that adding it up does not wait for the device."""
        return self.main.shape[0] * self.length if self.mask is None else self.mask.sum()

    def _lines(self, rows: Sequence[int]) -> list[int]:
        return [row + member * self.rows for member in range(self.group) for row in rows]

    def take(self, rows: Sequence[int], length: int | None = None) -> Any:
        """The inputs of some rows, in the type that they came in."""
        lines = self._lines(rows)

        def pick(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if self.group > 1 and _has_height(value, self.rows):  # one entry for each pair
                    return value[list(rows)]
                return value[lines] if value.ndim and len(value) == self.height else value
            if isinstance(value, Mapping):
                return {name: pick(item) for name, item in value.items()}
            if type(value) in (list, tuple):
                per_row = len(value) == self.height and not all(_has_height(item, self.height) for item in value)
                return type(value)(map(value.__getitem__, lines) if per_row else map(pick, value))
            return value

        def trim(value: Any) -> Any:
            return pick(value)[:, :length].contiguous() if length and self._aligned(value) else pick(value)

        return self._kind({name: trim(value) for name, value in self.inputs.items()})

    def kept(self) -> Batch:
        """For a second run, before which the script may write to its containers and its labels."""
        twin = copy.copy(self)
        twin.inputs = _kept(self.inputs)
        return twin

    def floats(self) -> list[torch.Tensor]:
        """`kept` does not copy these, since they may be large."""
        return [each for each in _tensors(self.inputs) if not _is_whole_numbers(each)]

    def part(self, rows: Sequence[int]) -> Batch:
        return Batch(self.take(rows), self.group)

    def cut(self, length: int, *, lead: int | None = None) -> Batch:
        """At most `length` tokens of each row: its start or, if that has no label, `lead` tokens before the first."""
        if self.length <= length or not self.is_sequence:
            return self
        starts = torch.zeros(self.height, dtype=torch.long, device=self.main.device)
        if self.mask is not None:
            starts = self.mask.int().argmax(1)
        if self.labelled is not None:
            predicted = self.labelled & (torch.arange(self.length, device=starts.device) > starts[:, None])
            first = predicted.int().argmax(1)
            moved = (first - (length // 2 if lead is None else lead)).maximum(starts)
            if lead is None:
                last = torch.tensor(self.ends * self.group, device=starts.device) - length
                moved = torch.where(first < starts + length, starts, moved.minimum(last).maximum(starts))
            starts = moved
        index = starts.clamp(max=self.length - length)[:, None] + torch.arange(length, device=starts.device)
        lines = torch.arange(self.height, device=starts.device)[:, None]

        def window(value: torch.Tensor) -> torch.Tensor:
            return value.expand(self.height, *value.shape[1:])[lines.to(value.device), index.to(value.device)]

        inputs = {name: window(value) if self._aligned(value) else value for name, value in self.inputs.items()}
        return Batch(self._kind(inputs), self.group)

    def split(self, rows: Sequence[int], tokens: int, least: int, *, trim: bool) -> list[list[int]]:
        """Rows of like length go together, the longest first so that a misjudgement shows at once."""
        ends = self.ends if trim else [self.length] * self.rows
        parts: list[list[int]] = []
        for row in sorted(rows, key=lambda row: -ends[row]):
            if parts and (len(parts[-1]) < least or (len(parts[-1]) + 1) * ends[parts[-1][0]] * self.group <= tokens):
                parts[-1].append(row)
            else:
                parts.append([row])
        return parts


def as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    return Batch({**dict(enumerate(args)), **kwargs})


def call(function: Callable[..., Any], inputs: Any) -> Any:
    """With the inputs of a batch that `as_batch` has made."""
    args = [value for name, value in inputs.items() if isinstance(name, int)]
    return function(*args, **{name: value for name, value in inputs.items() if not isinstance(name, int)})


def contents(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Of some inputs, by their places. It changes when anything is written to them."""
    if isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {place: held for key, item in items for place, held in contents(item, (*path, key)).items()}
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return {path: (id(value), value._version if is_counted else None)}


def _before_its_padding(tensor: torch.Tensor) -> torch.Tensor:
    """Of an input that may be a second text. Its padding repeats one value, which may also be its last token.

    Positions that all rows have alike count on to the end, and say nothing."""
    differs = (tensor != tensor[:, -1:]) & (tensor != torch.arange(tensor.shape[1], device=tensor.device)).any()
    return differs | differs.roll(1, 1)


def _kept(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_kept, value))
    if isinstance(value, (dict, UserDict)):
        twin = copy.copy(value)
        for name, item in value.items():
            twin[name] = _kept(item)
        return twin
    return value.clone() if _is_whole_numbers(value) else value


def _is_whole_numbers(value: Any) -> bool:
    return type(value) is torch.Tensor and not (value.is_floating_point() or value.is_complex())


def _has_height(value: Any, height: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and len(value) == height


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield from [value] * (value.ndim > 0 and not value.is_nested)
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _is_opaque(value: Any) -> bool:
    plain = (torch.Tensor, Mapping, list, tuple, str, int, float, type(None), torch.dtype, torch.device)
    if isinstance(value, (list, tuple)) and any(map(callable, value)):  # such as stopping criteria
        return True
    is_irregular = isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided)
    return not isinstance(value, plain) or is_irregular
