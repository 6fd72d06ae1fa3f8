"""The hooks on a model's modules, as they were at one moment.

A forward may register hooks when it first needs them, and set a flag. To take back only the flag would double them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from safelaunch.agent.runtime import places

_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")  # by the keys of the tables
Tables = list[dict[int, Any]]


class HookTables:
    """Those of a library that wraps, shards or moves the model are left alone, as its own flags are."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules, self._attributes = modules, [each.__dict__ for each in modules]
        hooked = (each for each in modules if any(map(vars(each).get, _TABLES)))
        self._then = {id(each): list(map(dict, _tables(each))) for each in hooked}

    def _changed(self) -> Iterator[tuple[Tables, Tables]]:
        for module in self.modules:
            if id(module) in self._then or any(map(vars(module).get, _TABLES)):
                then, now = self._then.get(id(module), [{}] * len(_TABLES + _OPTIONS)), _tables(module)
                if _followed(then) != _followed(now):
                    yield then, now

    def of_the_script(self) -> Iterator[tuple[nn.Module, Any]]:
        """As they are now, each with its module."""
        for name in (*_TABLES, "_backward_hooks"):
            for module in itertools.compress(self.modules, map(dict.get, self._attributes, itertools.repeat(name))):
                yield from ((module, hook) for hook in vars(module)[name].values() if places.is_the_scripts(hook))

    def have_changed(self) -> bool:
        return any(self._changed())

    def restore(self) -> None:
        """In place, since a hook's handle holds its table."""
        for then, now in self._changed():
            gone, wanted = set(_followed(now)), set(_followed(then))
            for old, table in zip(then, now):
                kept = {key: value for key, value in old.items() if key in wanted or key in table}
                kept.update({key: value for key, value in table.items() if key not in gone})
                table.clear()
                table.update(kept)


def _tables(module: nn.Module) -> Tables:
    return [vars(module).get(name, {}) for name in _TABLES + _OPTIONS]


def _followed(tables: Tables) -> list[int]:
    hooks = (each for table in tables[: len(_TABLES)] for each in table.items())
    return [key for key, hook in hooks if places.is_the_scripts(hook) or places.package_of(hook) == "transformers"]
