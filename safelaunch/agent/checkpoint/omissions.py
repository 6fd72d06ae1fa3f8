"""What the training changes beside the model, and a framework's checkpoint does not hold."""

from __future__ import annotations

import functools
import itertools
import operator
import re
import zlib
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, IterableDataset, Sampler, TensorDataset

from safelaunch.agent.checkpoint import samples
from safelaunch.agent.checkpoint.plain_values import digest, glance, is_a_generator, outline, spread
from safelaunch.agent.runtime import anatomy, operators, own_code, places, rng, tier, traces
from safelaunch.agent.runtime.traces import Variables

_PARTS = ("base_dataloader", "dataset", "datasets", "batch_sampler", "sampler", "collate_fn")
_NO_HELPERS = ("builtins", "deepspeed", "functools", "safelaunch", "torch")
_FIRST_ITEMS, _ITEMS_SPREAD, _DEPTH = 16, 1024, 3
_ENTRIES = 64


class Copies:
    """These are tensors with the shape of a weight, such as an EMA's or a teacher's."""

    def __init__(self, model: Any, variables: Callable[[], Variables], callbacks: list[Any]) -> None:
        self._model, self._variables, self._callbacks = model, variables, callbacks
        self._at_start = self._now()

    def _now(self) -> dict[str, Any]:
        search, weights = places.Search(enters_stateful=True), list(self._model.parameters())
        search.leave_out(self._model)
        for callback in self._callbacks:
            search.enter(type(callback).__name__, callback)
        for module in self._model.modules():  # a library's helper, such as the one that ranks AdaLoRA's weights
            for key, value in list(vars(module).items()):
                if not (key.startswith("_") or type(value).__module__.partition(".")[0] in _NO_HELPERS):
                    search.enter(key, value, _DEPTH, is_own=True)
        shapes, held = set(map(anatomy.whole_shape, weights)), map(anatomy.local, (*weights, *self._model.buffers()))
        own = {operators.storage_of(each) for each in held if tier.is_plain(each)}
        return {
            name: (not each.is_inference() and each._version, traces.fingerprint(each))
            for name, each in (*traces.tensors_in(search.found), *self._variables().tensors())
            if each.shape in shapes and each.numel() > 1 and not each.grad_fn and operators.storage_of(each) not in own
        }

    def first_changed(self, but: Collection[str]) -> str | None:
        return next(
            (name for name, now in self._now().items() if now != self._at_start.get(name) and name not in but), None
        )

    def to_save(self) -> dict[str, str]:
        return {name: digest(values) for name, (_, values) in self._at_start.items()}

    def first_other(self, saved: dict[str, str]) -> str | None:
        """After a resume. A hook for the start may now have copied the trained weights."""
        return next((name for name, now in self.to_save().items() if saved.get(name, now) != now), None)


def other_optimizer(variables: Variables, saved: list[Any]) -> str | None:
    """One that the job steps by itself."""
    states = [each.state for each in saved]
    found = ((place.path(key), each) for place, key, each in variables.items() if isinstance(each, Optimizer))
    return next((name for name, each in found if each.state and not any(each.state is s for s in states)), None)


class Sources:
    """These are the samples, transforms, generators and counters of the job's datasets, samplers and collators."""

    def __init__(self, loaders: list[Any]) -> None:
        self._loaders = loaders
        found = self._found()
        self.at_start = {name: _outline(each) for name, each in found.items()}
        self.iterator = next((name for name, each in found.items() if traces.is_a_stream(type(each))), None)
        self._caches: set[str] | None = None
        self._unfilled = {name for name, each in found.items() if _may_be_filled(each)}

    def _found(self) -> dict[str, Any]:
        items = ((place, *item) for place, values in of_loaders(self._loaders) for item in values.items())
        return {place.path(key): place.holder if type(each) is places.Items else each for place, key, each in items}

    def _now(self) -> dict[str, Any]:
        return {name: _outline(each) for name, each in self._found().items()}

    def note_caches(self) -> None:
        """At the first update. Fetching has added to a cache by then, and no hook for an epoch's end has run."""
        found, then = self._found(), self.at_start
        new = {name for name in found.keys() - then.keys() if _may_be_filled(found[name])}
        tables = new | (self._unfilled & found.keys())
        filled = {name for name in tables if _outline(found[name]) != then.get(name)}
        self._caches = {name for name in filled if name in then or name.rpartition(".")[0] not in filled}

    def to_save(self) -> dict[str, Any]:
        """Until the caches are known, a value that is new may be in one."""
        then, caches = self.at_start, self._unfilled if self._caches is None else self._caches
        inside = tuple(f"{name}." for name in caches)

        def has_changed(name: str, now: Any) -> bool:
            if name in then:
                return then[name] not in (None, now)
            return not (self._caches is None or now is None or name.startswith(inside))

        return {name: now for name, now in self._now().items() if name not in caches and has_changed(name, now)}

    def entries(self) -> dict[str, dict[str, Any]]:
        """The first of each cache. If they come out otherwise after a resume, it is no mere cache."""
        found = self._found() if self._caches else {}
        firsts = {name: itertools.islice(_entries(found.get(name)), _ENTRIES) for name in self._caches or ()}
        return {name: {key: _entry(each) for key, each in first} for name, first in firsts.items()}

    def first_refilled(self, saved: dict[str, dict[str, Any]]) -> str | None:
        """With other entries. Those that are as they were are struck from `saved`."""
        found = self._found() if any(saved.values()) else {}
        for name, then in saved.items():
            for key, each in _entries(found.get(name)) if then else ():
                if key in then and then.pop(key) != _entry(each):
                    return name
        return None

    def first_behind(self, saved: dict[str, Any]) -> str | None:
        """At the first update after a resume, by when a counter may have gone further."""
        now = self._now() if saved else {}
        for name, then in saved.items():
            counts = type(then) is type(now.get(name)) is type(first := self.at_start.get(name)) is int
            if not (now.get(name) == then or (counts and first < then < now[name])):
                return name
        return None


def of_loaders(loaders: list[Any], *, with_tables: bool = True) -> list[tuple[places.Place, dict[Any, Any]]]:
    """What their parts hold. A `generator` is left out, since it is saved with the random state.

    `with_tables`: also those of a library's dataset or sampler, which are dear to read."""
    search = places.Search()
    is_wanted = functools.partial(_may_be_assigned, own_code.assigned()) if with_tables else None
    alike = Counter[str]()
    for part in {id(part): part for loader in loaders for part in _parts(loader)}.values():
        kind: Any = type(part)
        name = f"{kind.__name__}[{alike[kind.__name__]}]".removesuffix("[0]")
        alike[kind.__name__] += 1
        if own_code.own_bases(kind) or kind is TensorDataset:
            values = getattr(part, "__dict__", {})
            search.add(places.Place(name, values, lambda key, _: key != "generator"), _DEPTH)
        elif is_wanted and _picks_samples(part):
            search.add(places.Place(name, getattr(part, "__dict__", {}), is_wanted), 2)
        search.enter("", kind if own_code.own_bases(kind) else part, _DEPTH)
    return search.found


def _picks_samples(part: Any) -> bool:
    """A stream keeps its position among its values."""
    return isinstance(part, Sampler) or (hasattr(type(part), "__getitem__") and not isinstance(part, IterableDataset))


def _may_be_assigned(assigned: frozenset[str], key: str, value: Any) -> bool:
    """Of a library's object, such as a sampler's weights, a subset's indices or the format of a `datasets.Dataset`."""
    is_a_table = isinstance(value, (Tensor, list, tuple, dict)) or places.is_an_array(value)
    is_a_setting = type(value) in places.SCALARS and key in assigned
    return (is_a_table or is_a_setting or callable(value)) and (not key.startswith("_") or key == "_format_kwargs")


def collators_generator(loaders: list[Any]) -> str | None:
    """transformers' collator for masked language models makes one of its own if it has a seed. Trainer may wrap it."""
    outer = (getattr(getattr(each, "base_dataloader", each), "collate_fn", None) for each in loaders)
    for collator in (getattr(each, "data_collator", each) for each in outer):
        values = getattr(collator, "__dict__", {})
        if "generator" in values and (values["generator"] is not None or values.get("seed")):
            return f"{type(collator).__name__}.generator"
    return None


def generators_of(loaders: list[Any]) -> list[Any]:
    """They come back with the position in the data."""
    found = of_loaders(loaders, with_tables=False)
    own = (place.holder for place, values in found if is_a_generator(values.get("")))
    return [*own, *(each for loader in loaders for each in rng.generators(loader))]


class Generators(places.Place):
    """These are the random generators of some loaders or datasets. They are saved like the job's other values."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(generators_of(self.holder())))


def _parts(part: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """A wrapper may hold a dataset under any name."""
    if part is not None and id(part) not in above:
        yield part
        for name, held in list(getattr(part, "__dict__", {}).items()):
            is_list = type(held) in (list, tuple) and (name == "datasets" or len(held) <= _FIRST_ITEMS)
            for each in held if is_list else [held]:
                if name in _PARTS or issubclass(type(each), Dataset):
                    yield from _parts(each, (*above, id(part)))


def _may_be_filled(value: Any) -> bool:
    return isinstance(value, (dict, set)) or (type(value) is list and (not value or _gaps(value) > 0))


def _entries(table: Any) -> Iterator[tuple[str, Any]]:
    """A key may be a secret."""
    items = list(dict.items(table)) if isinstance(table, dict) else enumerate(table if type(table) is list else ())
    return ((str(zlib.crc32(repr(key).encode())), each) for key, each in items if each is not None)


def _entry(value: Any) -> Any:
    leaves = itertools.islice(tree_leaves(dict(value) if isinstance(value, UserDict) else value), _ITEMS_SPREAD)
    arrays = (
        each.flat[:: each.size // _ITEMS_SPREAD + 1].tolist() if places.is_an_array(each) else each for each in leaves
    )
    return digest(list(map(_outline, arrays)))


def _gaps(items: Collection[Any]) -> int:
    return sum(map(operator.is_, items, itertools.repeat(None)))


def _outline(value: Any) -> Any:
    if type(value) is places.Encoded:
        return digest(value.code)
    if isinstance(value, (dict, list, set, tuple)):
        items = list(dict.values(value) if isinstance(value, dict) else value)
        plain = [_text(each) for each in spread(items, _ITEMS_SPREAD)] if not isinstance(value, set) else []
        first = (each for each in items[:_FIRST_ITEMS] if tier.is_plain(each) or callable(each))
        return digest([len(items), _gaps(items), plain, *map(_outline, () if isinstance(value, set) else first)])
    if tier.is_plain(value) and not (value.is_nested or value.is_quantized):
        return rng.digest(value) if value.is_cpu and value.is_contiguous() else glance(value)
    if callable(value):  # such as a transform
        return digest(re.sub("0x[0-9a-f]+", "", repr(value)))
    if (rows := samples.rows_of(value, _ITEMS_SPREAD)) is not None:
        return _outline(rows)
    return outline(value) if isinstance(value, places.SCALARS) else None


def _text(sample: Any, depth: int = 2) -> list[Any]:
    """Of a sample such as a path with its label, or a query with a list of negatives."""
    inner = sample.values() if type(sample) is dict else sample if type(sample) in (list, tuple) else [sample]
    first = list(itertools.islice(inner, _FIRST_ITEMS))
    deeper = (_text(each, depth - 1) for each in first if depth > 1 and type(each) in (dict, list, tuple))
    return [*(each for each in first if type(each) in places.SCALARS), *deeper]
