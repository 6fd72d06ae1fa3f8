"""The values that the job's own code changes as it trains, such as a temperature. No framework saves them."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from safelaunch.agent.checkpoint import plain_values
from safelaunch.agent.checkpoint.plain_values import as_now, is_a_constant, is_a_number, outline
from safelaunch.agent.runtime import own_code, places
from safelaunch.agent.runtime.places import Place
from safelaunch.agent.runtime.traces import Variables

_MOST_NEW_VALUES = 4096  # of a tensor under a new key; a larger one is taken for a cache
_DEFAULTS = "generation_config"  # Seq2SeqTrainer fills it in at its first evaluation
_SETTINGS = (*places.SCALARS, FunctionType, functools.partial)


class Settings(Place):
    """These are the plain values and functions of a library's object that the job may assign, as in a `config`."""

    def __init__(self, owner: Any, assigned: frozenset[str]) -> None:
        super().__init__(
            type(owner).__name__, vars(owner), lambda key, held: key in assigned and isinstance(held, _SETTINGS)
        )


class Replacements(Place):
    """This place says whether the job has put another object into such an attribute, as a dataset or a loss."""

    def __init__(self, owner: Any, assigned: frozenset[str]) -> None:
        super().__init__(type(owner).__name__, vars(owner))
        public = (key for key in vars(owner) if key in assigned and not key.startswith("_"))
        self._first: dict[str, int | None] = {key: id(self.holder[key]) for key in public}

    def read(self) -> dict[Any, Any]:
        """The first object is forgotten once it has been replaced, since a later one may get its `id`."""
        self._first = {key: then if id(self.holder.get(key)) == then else None for key, then in self._first.items()}
        found = ((key, self.holder.get(key), then) for key, then in self._first.items())
        return {f"{key}()": then is None and not isinstance(now, _SETTINGS) for key, now, then in found}

    def put(self, key: Any, value: Any) -> None:
        """The job has to do that again itself."""


class Adjustments:
    """Plain values are saved and put back. Others are only compared, and so is a flag that a hook has set, since that
    may stand for work which the script has to do again."""

    def __init__(
        self,
        variables: Callable[[], Variables],
        model: nn.Module,
        owner: Any,
        callbacks: list[Any],
        elsewhere: Callable[[], list[Any]] = list,
    ) -> None:
        """`elsewhere` gives the schedulers and the generators that are restored by other means."""
        self._variables, self._model, self._elsewhere = variables, model, elsewhere
        self._unread: dict[int, Collection[str] | None] = {id(vars(each)): None for each in callbacks}  # by a pass
        self._unread.update({id(vars(each)): _named_by_hooks_alone(type(each)) for each in model.modules()})
        self._latches = {id(vars(each)): _tested_and_set(each.__class__) for each in (*callbacks, *model.modules())}
        self._owner: Any = None if isinstance(owner, nn.Module) else owner
        self._saved: dict[str, Any] = {}  # the notes
        self._restored: set[str] = set()
        self._doubt: str | None = None  # as the values were put back
        self.held: dict[str, Any] | None = None  # the values before the hooks that a resume would run again
        self._at_start: dict[str, Any] = {}
        self._at_start = {name: outline(value) for name, value in self.values(everything=True).items()}

    def _items(self) -> Iterator[tuple[Place, Any, Any]]:
        """They are searched for anew, since a hook may put another module or object in the place of one."""
        variables, elsewhere = self._variables(), self._elsewhere()
        saved = {id(getattr(each, "__dict__", None)) for each in elsewhere if hasattr(each, "optimizer")}
        names = tuple(f"{place.name}." for place in variables.places() if id(place.holder) in saved)
        named = variables.named()
        items = (each for each in variables.unsaved(self._model) if self._is_the_scripts(*each, named))
        yield from (each for each in items if not f"{each[0].name}.".startswith(names))
        for name, module in self._model.named_modules():
            make = Place(name, _make(module, self._model))
            yield from ((make, key, value) for key, value in make.read().items())

    def values(self, names: Collection[str] | None = None, *, everything: bool = False) -> dict[str, Any]:
        """As they are now."""
        found = ((place.path(key), place, key, value) for place, key, value in self._items())
        return {
            name: as_now(place, value)
            for name, place, key, value in found
            if (names is None or name in names)
            and (everything or name in self._at_start or place.is_attribute or _is_new_state(key, value))
        }

    def _is_the_scripts(self, place: Place, key: Any, value: Any, named: set[str]) -> bool:
        is_the_owners = self._owner is not None and place.holder is vars(self._owner)
        if is_the_owners and type(place) not in (Settings, Replacements):
            return key in own_code.attributes_named_by(self._owner.__class__)
        is_a_librarys = isinstance(key, str) and (key.startswith("_") or key == _DEFAULTS) and key not in named
        return key != "training" and (not is_a_librarys or is_a_number(value))

    def _is_latch(self, place: Place, key: Any, value: Any) -> bool:
        """As in `if not self.done: ...; self.done = True`. Nothing shows whether that work may be done twice."""
        return type(value) is bool and key in self._latches.get(id(place.holder), ())

    def to_save(self, but: Collection[str], moving: dict[str, Any]) -> dict[str, Any]:
        """`but` are those that passes have changed. Of them, `moving` has those that count, as the step began."""
        now = {name: value for name, value in (self.held or self.values()).items() if name not in but}
        adjusted, moved = self._changed(now), self._changed(moving)
        shared, items = set(map(id, self._elsewhere())), list(self._items())
        of_loaders = {place.path(key) for place, key, _ in items if id(place.holder) in shared}
        kept = {name: now[name] for name in adjusted if type(now[name]) is not bool and name not in of_loaders}
        values = {**{name: moving[name] for name in moved}, **kept}
        made = {place.path(key): (place.name, key) for place, key, _ in items if type(key) in (str, int) and key != ""}
        made = {name: made[name] for name in values if name in made and name not in self._at_start}
        return {"adjusted": adjusted, "moved": moved, "values": plain_values.pack(values), "made": made}

    def hold(self) -> None:
        self.held = self.values()

    def release(self) -> None:
        self._excuse()
        self.held = None

    def _excuse(self) -> None:
        """After a resume, what has changed since the values were held is no longer to be as it was saved."""
        if (held := self.held) and (saved := self._saved.get("adjusted")):
            now = self.values(self._restored)
            moved = {name for name in now.keys() & held.keys() if outline(now[name]) != outline(held[name])}
            self._saved = {**self._saved, "adjusted": {name: saved[name] for name in saved if name not in moved}}

    def _changed(self, values: dict[str, Any]) -> dict[str, Any]:
        outlines = ((name, outline(value)) for name, value in values.items())
        return {name: now for name, now in outlines if now is not None and now != self._at_start.get(name)}

    def changed(self, but: Collection[str] = ()) -> dict[str, Any]:
        """The outlines of those that are not as the loop began."""
        return self._changed({name: value for name, value in self.values().items() if name not in but})

    def take(self, saved: dict[str, Any], but: Collection[str] = ()) -> None:
        """`but` are those that hold for another rank only."""
        tables = saved.get("adjusted", {}), saved.get("moved", {})
        adjusted, moved = ({name: each for name, each in table.items() if name not in but} for table in tables)
        self._saved = {**saved, "adjusted": adjusted, "moved": moved}
        if not (adjusted or moved):
            return
        values, items = plain_values.unpack(self._saved.get("values", "")), list(self._items())
        values = {name: value for name, value in values.items() if name not in but}
        missing = set(values).difference(place.path(key) for place, key, _ in items)
        for place, key, now in items:
            if (name := place.path(key)) in values and (type(now) is not bool or name in moved):
                place.put(key, values[name]) if type(now) is bool else plain_values.put(place, key, now, values[name])
        self._make_again({name: values[name] for name in missing})
        latches = [place.path(key) for place, key, now in items if self._is_latch(place, key, now)]
        arrays = (place.path(key) for place, key, _ in items if places.is_an_array(place.holder))
        due = {**moved, **{name: adjusted[name] for name in arrays if name in adjusted}}
        then = {**adjusted, **moved}
        self._restored = {name for name, value in self.values(then).items() if outline(value) == then[name]}
        lost = [name for name in due if name not in self._restored and self._is_read(name)]
        self._doubt = next((name for name in (*latches, *lost) if name in lost or name in adjusted), None)

    def _make_again(self, values: dict[str, Any]) -> None:
        """Those that the first pass or a hook had made."""
        holders = {each.name: each for each in reversed(self._variables().places()) if type(each) in (Place, Settings)}
        holders.update({name: Place(name, vars(module)) for name, module in self._model.named_modules()})
        for name, (holder, key) in self._saved.get("made", {}).items():
            if name in values and holder in holders:
                holders[holder].put(key, values[name])

    def _is_read(self, name: str) -> bool:
        """A list that is only added to, such as a log or a leak, cannot change the training."""
        return name.rpartition(".")[2] not in self._variables().only_added_to()

    def first_in_doubt(self, *, saved_in_step: bool) -> str | None:
        """Once, as the first step after a resume updates the weights. Its hooks have run by then.

        If they had run before the save too, their counters have now counted that step twice."""
        self._excuse()
        saved, self._saved = self._saved.get("adjusted", {}), {}
        holders: dict[str, tuple[Place, Any]] = {}
        for place, key, _ in self._items() if saved else ():
            holders.setdefault(place.path(key), (place, key))
        found = self.values(saved) if saved else {}
        for name, value in saved.items():
            if name not in found:  # a hook makes it later
                if any(name.rpartition(".")[2] in (each or ()) for each in self._unread.values()):
                    continue
                return name
            place, key = holders[name]
            unread = self._unread.get(id(place.holder), ())
            counts = type(value) is int or plain_values.is_a_generator(found[name])
            is_unread = unread is None or key in unread
            is_lost = name not in self._restored and not plain_values.is_a_generator(found[name])
            matters = not is_unread or is_lost or (saved_in_step and counts)
            if outline(found[name]) != value and matters and self._is_read(name):
                return name
        return self._doubt


def _is_new_state(key: Any, value: Any) -> bool:
    """Under a key that was not there at first. A list counts by its first item."""
    if type(value) is places.Items:
        return bool(value.items) and _is_new_state(key, next(iter(value.items or ())))
    is_small = type(value) is torch.Tensor and not value.requires_grad and value.numel() <= _MOST_NEW_VALUES
    is_small |= plain_values.is_a_generator(value)
    return type(key) in (str, int) and ((value is not None and is_a_constant(value)) or is_small)


def _make(module: nn.Module, model: nn.Module) -> dict[str, str]:
    """What a hook may change of a module beside its values, as text."""
    weights = module.parameters(recurse=False)
    tables = [module._forward_pre_hooks, module._forward_hooks, *(each._backward_hooks or {} for each in weights)]
    hooks = sum(places.is_the_scripts(hook) for table in tables for hook in table.values())
    is_paused = model.training and not module.training
    return {"__class__": type(module).__qualname__, "hooks()": str(hooks), "eval()": str(is_paused)}


def _named_by_hooks_alone(kind: type) -> set[str]:
    methods = [each for base in own_code.own_bases(kind) for each in own_code.methods(base)]
    hooks, others = ([each for each in methods if each.__name__.startswith("on_") == side] for side in (True, False))
    return {name for each in hooks for name in each.__code__.co_names}.difference(
        *(each.__code__.co_names for each in others)
    )


@functools.cache
def _tested_and_set(kind: type) -> set[str]:
    """The attributes that one of the job's own methods both reads and assigns."""
    found: set[str] = set()
    for method in (each for base in own_code.own_bases(kind) for each in own_code.methods(base)):
        code = list(dis.get_instructions(method))
        read, stored = ({each.argval for each in code if each.opname == name} for name in ("LOAD_ATTR", "STORE_ATTR"))
        found |= read & stored
    return found
