"""Dataclasses to JSON and back. One that is inside another may have a form of its own: `as_json` and `from_json`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

FORMAT = 1
"""Version of the journal, plans, orders and receipts. A new field with a default does not change it."""


def encode(value: Any) -> dict[str, Any]:
    """The fields of a dataclass, less those that are None by default and still are."""
    return {
        field.name: _plain(getattr(value, field.name))
        for field in dataclasses.fields(value)
        if not (field.default is None and getattr(value, field.name) is None)
    }


def decode(cls: type[T], data: dict[str, Any]) -> T:
    """Build `cls`, ignoring fields that it does not know. Raises TypeError where a required one is missing."""
    readers = _readers(cls)  # type: ignore[arg-type]
    return cls(**{k: v if v is None else readers[k](v) for k, v in data.items() if k in readers})


def store(path: Path, value: Any) -> None:
    """Write a dataclass so that a reader, also over NFS, sees all of it or nothing."""
    draft = path.with_name(f".{path.name}.{os.uname().nodename}.{os.getpid()}.{threading.get_ident()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps({"v": FORMAT, **encode(value)}), encoding="utf-8")
    draft.replace(path)


def load(cls: type[T], path: Path) -> T:
    return decode(cls, json.loads(path.read_bytes()))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return value.as_json() if hasattr(value, "as_json") else encode(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value


@functools.cache
def _readers(cls: Any) -> dict[str, Any]:
    names = vars(sys.modules[cls.__module__])
    return {field.name: _reader(str(field.type), names) for field in dataclasses.fields(cls)}


def _reader(annotation: str, names: dict[str, Any]) -> Any:
    # Annotations are read as text because Python 3.9 cannot evaluate `X | None`.
    annotation = annotation.removesuffix(" | None")
    if annotation.startswith("tuple["):
        item = _reader(annotation[len("tuple[") : -len(", ...]")], names)
        return lambda values: tuple(map(item, values))
    if annotation.startswith("dict[str, "):
        item = _reader(annotation[len("dict[str, ") : -1], names)
        return lambda values: {key: item(value) for key, value in values.items()}
    if dataclasses.is_dataclass(names.get(annotation)):
        return getattr(names[annotation], "from_json", functools.partial(decode, names[annotation]))
    return lambda value: value
