"""Finds the places where Python values are kept that a model's code can reach."""

from __future__ import annotations

import argparse
import enum
import functools
import itertools
import pickle
import random
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from safelaunch.agent.runtime import own_code
from safelaunch.core import interruptions

ABSENT = object()
SCALARS = (bool, int, float, str, type(None))
BATCH = "the batch"

MOST_ITEMS = 4096  # of a longer container, only the length is noted
_ITEMS_ENTERED = 64
_COPIED_BYTES, _COMPARED_BYTES = 2**20, 2**24  # of an array; of a larger one, only some values are compared
_MOST_VALUES = 100_000  # in one search, beside those of the modules; a script may reach all of its data
_DEPTH = 6  # from a module
# The last is Lightning's note of the hook that it is calling.
_OF_EVERY_MODULE = {*vars(nn.Module()), "forward", "_compiled_call_impl", "_current_fx_name"} - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_WRAPPERS = ("deepspeed.runtime.", "torch.nn.parallel.", "torch.distributed.fsdp.fully_sharded_data_parallel")
_PLAIN = (types.SimpleNamespace, argparse.Namespace)
_OF_SHARDING = ("_", "ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")
# Other threads work on the first two, and a checkpoint holds the rest.
_LEFT_ALONE = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.optim.Optimizer, torch.amp.GradScaler)
_NO_DATA = (torch.Tensor, nn.Module, type, types.FunctionType, types.ModuleType, enum.Enum, *_LEFT_ALONE)
_OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults", "step")
# Their hooks move, gather or cast what a layer needs, and do so again whenever it is called. W&B's only log.
_PLUMBING = {"accelerate", "deepspeed", "peft", "safelaunch", "torch", "transformers", "wandb"}

tallied: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # metrics that an adapter sees to


class Place:
    """A place is the values that one object holds under their keys."""

    is_attribute = False  # of a module

    def __init__(self, name: str, holder: Any, is_wanted: Callable[[Any, Any], bool] | None = None) -> None:
        self.name, self.holder, self._is_wanted = name, holder, is_wanted
        self._passed_over: set[Any] = set()  # for good, or a key would seem new once its value is of another kind

    def read(self) -> dict[Any, Any]:
        wanted = self._is_wanted
        items = list(dict.items(self.holder))  # a subclass may compute its values
        if not wanted:
            return dict(items)
        found, passed_over = {}, self._passed_over
        for key, value in items:
            if key not in passed_over and wanted(key, value):
                found[key] = value
            elif value is None:
                passed_over.add(key)
        return found

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.holder[key]
        else:
            self.holder[key] = value

    def path(self, key: Any) -> str:
        if isinstance(key, (torch.Tensor, nn.Module)):  # its text would change with the training
            key = next((index for index, each in enumerate(self.holder) if each is key), "")
        return f"{self.name}.{key}".strip(".")


class _Attributes(Place):
    is_attribute = True


class Trainable(_Attributes):
    """This place says which of a module's weights are trained."""

    def read(self) -> dict[Any, Any]:
        return {f"{key}.requires_grad": each.requires_grad for key, each in self.holder.items() if each is not None}

    def put(self, key: Any, value: Any) -> None:
        weight = self.holder.get(key.rpartition(".")[0])
        if value is not ABSENT and weight is not None and weight.is_leaf:
            weight.requires_grad_(value)


class _Class(Place):
    def read(self) -> dict[Any, Any]:
        return {key: value for key, value in vars(self.holder).items() if not key.startswith("__")}

    def put(self, key: Any, value: Any) -> None:
        return delattr(self.holder, key) if value is ABSENT else setattr(self.holder, key, value)


class _Cell(Place):
    def read(self) -> dict[Any, Any]:
        return {} if self.holder == types.CellType() else {"": self.holder.cell_contents}

    def put(self, key: Any, value: Any) -> None:
        self.holder.cell_contents = None if value is ABSENT else value


class Items:
    """These are the items of a container at one moment. They count as the same if they are the same objects."""

    def __init__(self, container: Any) -> None:
        self.length = len(container)
        self.items = list(container) if self.length <= MOST_ITEMS else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Items) or self.length != other.length:
            return False
        return all(first is second for first, second in zip(self.items or (), other.items or ()))


class _Container(Place):
    def read(self) -> dict[Any, Any]:
        return {"": Items(self.holder)}

    def put(self, key: Any, value: Any) -> None:
        holder = self.holder
        if value.items is not None and not isinstance(holder, dict):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value.items)
        while len(holder) > value.length and not isinstance(holder, set):
            holder.popitem() if isinstance(holder, dict) else holder.pop()


class Encoded:
    """This is the state of an object that holds no Python values, such as a random generator or a small array."""

    def __init__(self, state: Any, code: object) -> None:
        self.state, self.code = state, code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoded) and self.code == other.code


class _Opaque(Place):
    def __init__(self, name: str, holder: Any, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.name, self.holder, self._get, self._put = name, holder, get, put

    def read(self) -> dict[Any, Any]:
        state = self._get()
        return {"": Encoded(state, state.tolist() if isinstance(state, torch.Tensor) else pickle.dumps(state))}

    def put(self, key: Any, value: Any) -> None:
        self._put(value.state)


class _Array(Place):
    def read(self) -> dict[Any, Any]:
        array = self.holder
        values = array if array.nbytes <= _COMPARED_BYTES else array.flat[:: array.size // MOST_ITEMS or 1]
        state = array.copy() if array.nbytes <= _COPIED_BYTES else array.flat[:0]
        return {"": Encoded(state, (array.shape, zlib.crc32(values.tobytes())))}

    def put(self, key: Any, value: Any) -> None:
        if value.state.shape == self.holder.shape:
            self.holder[...] = value.state


def is_an_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def of_groups(optimizers: Iterable[Any]) -> list[Place]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [Place(f"param_groups.{i}", group, lambda key, _: key != "params") for i, group in enumerate(groups)]


def of_batch(value: Any, name: str = BATCH, depth: int = 4) -> list[Place]:
    """The objects among a pass's inputs, whoever wrote their class. A layer may replace what a graph holds."""
    kind: Any = type(value)
    if not depth or issubclass(kind, _NO_DATA) or kind.__name__.endswith("Cache"):
        return []
    is_object = kind not in (dict, list, tuple)
    held = getattr(value, "__dict__", {}) if is_object else value
    items = itertools.islice(held.items() if type(held) is dict else enumerate(held), _ITEMS_ENTERED)
    inner = [place for key, each in items for place in of_batch(each, f"{name}.{key}", depth - 1)]
    return [Place(name, held), *inner] if is_object and held else inner


def of_optimizers(optimizers: Iterable[Any]) -> list[Place]:
    """What they keep outside their `state_dict`, as a wrapper does that takes another step every few times."""

    def place(optimizer: Any) -> Place:
        is_wanted = _without_a_librarys(optimizer.__class__)
        return Place(
            type(optimizer).__name__, vars(optimizer), lambda k, v: k not in _OF_EVERY_OPTIMIZER and is_wanted(k, v)
        )

    usual = {*_PLUMBING, "apex", "bitsandbytes"}
    return [place(each) for each in optimizers if each.__class__.__module__.partition(".")[0] not in usual]


def states_of(metric: Any) -> tuple[str, ...]:
    """The attributes in which one of torchmetrics' adds up. Wrappers such as `MinMaxMetric` do not declare theirs."""
    items = vars(metric).items()
    own = (key for key, value in items if type(value) is int or (torch.is_tensor(value) and not key.startswith("_")))
    return tuple(dict.fromkeys((*metric._defaults, *own, "_update_count")))


def is_the_scripts(hook: Any) -> bool:
    """Fabric's only sees to it that backward goes through Fabric."""
    package = package_of(hook)
    return package not in _PLUMBING and package not in ("lightning", "lightning_fabric", "pytorch_lightning")


def package_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]


class Search:
    """A search goes through modules, their hooks, the job's own objects, and the variables that their code names."""

    def __init__(self, *, is_sharded: bool = False, enters_stateful: bool = False) -> None:
        """A sharding library keeps its own counters on the modules, and sets their weights anew in each pass.

        `enters_stateful`: it also goes into a library's objects, if they have a `state_dict` or hold a model."""
        self._is_sharded, self._enters_stateful = is_sharded, enters_stateful
        self._seen: dict[int, Any] = {}
        self._room = _MOST_VALUES
        self.codes: list[types.CodeType] = []  # of the job's functions on the way
        self.modules: list[nn.Module] = []
        self.metrics: dict[str, nn.Module] = {}
        self.found: list[tuple[Place, dict[Any, Any]]] = []

    def leave_out(self, model: nn.Module) -> None:
        self._seen.update({id(module): module for module in model.modules()})

    def enter(self, name: str, value: Any, depth: int = _DEPTH, *, is_own: bool = False) -> None:
        kind: Any = type(value)
        if kind in SCALARS or not depth or id(value) in self._seen or issubclass(kind, (torch.Tensor, *_LEFT_ALONE)):
            return
        self._seen[id(value)] = value
        if issubclass(kind, nn.Module):
            self._module(name, value)
        elif self._room > 0:
            self._room -= 10 + (min(len(value), MOST_ITEMS) if kind in (dict, list, tuple, set) else 0)
            self._object(name, value, depth, is_own=is_own)

    def _object(self, name: str, value: Any, depth: int, *, is_own: bool) -> None:
        kind: Any = type(value)
        if issubclass(kind, Place):
            self.add(value, depth)
        elif issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
            self.add(Place(name, vars(value), lambda key, held: key != "optimizer" and not callable(held)), depth)
        elif issubclass(kind, dict) and dict.__len__(value) <= MOST_ITEMS:
            self.add(Place(name, value), depth)
        elif issubclass(kind, (list, tuple, deque, set, dict)):
            self.found += [] if issubclass(kind, tuple) else [(place := _Container(name, value), place.read())]
            items = list(value) if len(value) <= MOST_ITEMS else []
            self._all(((f"{name}.{index}", item) for index, item in enumerate(items[:_ITEMS_ENTERED])), depth)
        elif kind is types.FunctionType:
            self._function(value, depth, is_own=is_own)
        elif kind is types.MethodType:
            self.enter(name, value.__self__, depth, is_own=is_own)
            self.enter(name, value.__func__, depth)
        elif kind is functools.partial:
            self._all(((name, each) for each in (value.func, *value.args, *value.keywords.values())), depth)
        elif issubclass(kind, type):
            self._class(value, depth)
        elif is_an_array(value) and not value.dtype.hasobject:
            self.found.append((array := _Array(name, value), array.read()))
        elif means := _means(value):
            self.found.append((opaque := _Opaque(name, value, *means), opaque.read()))
        elif kind is types.ModuleType:
            if own_code.is_own_module(value):
                self.add(Place(name, vars(value), lambda key, held: not (key.startswith("__") or callable(held))), 2)
        elif (
            is_own or own_code.own_bases(kind) or kind in _PLAIN or (self._enters_stateful and self._is_stateful(value))
        ):
            self.add(Place(name, _attributes(value), _without_a_librarys(kind)), depth)
            self.enter(name, kind, depth)

    def _is_stateful(self, value: Any) -> bool:
        """DeepSpeed's optimizers are not torch's, but a checkpoint holds them likewise."""
        if type(value).__module__.startswith(_WRAPPERS):
            return False
        models = (each for each in _attributes(value).values() if issubclass(type(each), nn.Module))
        return hasattr(type(value), "state_dict") or any(id(each) not in self._seen for each in models)

    def add(self, place: Place, depth: int = _DEPTH) -> None:
        if (values := place.read()) or not place.is_attribute:
            self.found.append((place, values))
        self._all(((place.path(key), value) for key, value in values.items() if type(value) not in SCALARS), depth)

    def _all(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        for name, value in named:
            self.enter(name, value, depth - 1)

    def _module(self, name: str, module: nn.Module) -> None:
        kind: Any = type(module)
        attributes, is_wanted, is_sharded = vars(module), _without_a_librarys(kind), self._is_sharded
        is_plumbing = kind.__module__.startswith(("torch.", "deepspeed."))
        self.modules.append(module)
        if "_defaults" in attributes:
            self.metrics[name] = module
            if self._enters_stateful or id(module) not in tallied:
                states = *states_of(module), "_computed"
                self.add(_Attributes(name, attributes, lambda key, _: key in states))
        if "_defaults" in attributes or isinstance(module, torch.jit.ScriptModule):
            return

        def is_the_models(key: str, value: Any) -> bool:
            if key in _OF_EVERY_MODULE or key.startswith("safelaunch_"):
                return False
            if key.startswith("_") and not is_plumbing and _is_a_switch(value):  # such as the adapter that is active
                return True
            is_weight = isinstance(value, torch.Tensor) and (key in ("weight", "bias") or value._base is not None)
            return is_wanted(key, value) and not (is_sharded and (is_weight or key.startswith(_OF_SHARDING)))

        if not kind.__module__.startswith(_WRAPPERS):
            self.add(_Attributes(name, attributes, is_the_models))
        for table in ("_buffers", "_parameters")[: 2 - self._is_sharded]:
            self.add(_Attributes(name, attributes.get(table, {})))
        if not is_sharded:
            self.add(Trainable(name, attributes.get("_parameters", {})))
            for key, weight in attributes.get("_parameters", {}).items():
                if getattr(weight, "__dict__", None):
                    self.add(_Attributes(f"{name}.{key}", vars(weight), _is_kept_on_a_weight), 1)
        self.enter(name, type(module))
        for hook in _hooks(attributes):
            self.enter(f"a hook on {name or 'the model'}", hook, is_own=True)
        for key, child in attributes.get("_modules", {}).items():
            self.enter(f"{name}.{key}".lstrip("."), child)

    def _class(self, kind: type, depth: int) -> None:
        for base in own_code.own_bases(kind):
            if base is kind or id(base) not in self._seen:
                self._seen[id(base)] = base
                self.add(_Class(f"class {base.__name__}", base), 2)
                for method in own_code.methods(base):
                    self._function(method, depth)

    def _function(self, function: types.FunctionType, depth: int, *, is_own: bool = False) -> None:
        self.enter("", vars(function).get("__wrapped__"), depth)
        code = function.__code__
        if not (is_own or own_code.is_own(code.co_filename)):
            return
        self.codes.append(code)
        if names := own_code.globals_named_by(code):
            self.add(_Globals(function.__globals__, names), depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self.add(_Cell(name, cell), depth)
        self._all((("a default argument", each) for each in function.__defaults__ or ()), depth)


class _Globals(Place):
    def __init__(self, holder: dict[str, Any], names: frozenset[str]) -> None:
        self.name, self.holder, self._names = "", holder, names

    def read(self) -> dict[Any, Any]:
        return {name: self.holder[name] for name in self._names if name in self.holder}


def _attributes(value: Any) -> dict[str, Any]:
    """A proxy may have room for them and show none."""
    with interruptions.suppress(TypeError):
        return vars(value) if type(value).__dictoffset__ else {}
    return {}


def _is_kept_on_a_weight(key: str, value: Any) -> bool:
    return type(value) in (torch.Tensor, float) and not key.startswith("_")


def _is_a_switch(value: Any) -> bool:
    return type(value) in (bool, str) or (type(value) is list and bool(value) and type(value[0]) is str)


def _hooks(attributes: dict[str, Any]) -> Iterator[Any]:
    return filter(is_the_scripts, [hook for table in _HOOKS for hook in attributes.get(table, {}).values()])


@functools.lru_cache(4096)
def _without_a_librarys(kind: type) -> Callable[[Any, Any], bool]:
    """A private attribute that the job's own code never names is a library's, unless it is a tensor."""
    named = own_code.attributes_named_by(kind)
    named |= {"_hparams"} if "hparams" in named else set()
    return lambda key, value: not key.startswith("_") or key in named or issubclass(type(value), torch.Tensor)


def _means(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """To read and to set the state of an object that Python cannot look into."""
    kind = type(value)
    if kind is random.Random:
        return value.getstate, value.setstate
    if kind is torch.Generator or kind.__name__ == "RandomState":
        return value.get_state, value.set_state
    if kind.__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None
