"""The schema written out: as a resolved recipe, and as JSON Schema for editors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import yaml

from safelaunch.core.policy import Policy
from safelaunch.core.rungs import RUNGS
from safelaunch.recipe.schema import KEYS, Key


def as_yaml(policy: Policy) -> str:
    """A recipe that resolves to `policy`."""
    tree = _tree(lambda key: key.written(policy))
    ladder = tree["ladder"]
    tree["ladder"] = [{rung: ladder[rung]} if rung in ladder else rung for rung in ladder["order"]]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=120)


def json_schema() -> dict[str, Any]:
    tree = _tree(lambda key: key)
    order = tree["ladder"].pop("order")
    options = _json(tree.pop("ladder"))
    rung = {"anyOf": [{"enum": list(RUNGS)}, {**options, "minProperties": 1, "maxProperties": 1}]}
    texts = {"type": "array", "items": {"type": "string"}}
    top = _json(tree)
    top["properties"] = {
        "description": {"description": "One line that says what the recipe is for.", "type": "string"},
        "extends": {"description": "A shipped recipe, or a file relative to this one.", "type": "string"},
        "matches": {"description": "Sets of text that identify a program.", "type": "array", "items": texts},
        "ladder": {"description": order.doc, "anyOf": [{"type": "array", "items": rung}, options]},
        **top["properties"],
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "safelaunch recipe", **top}


def _tree(leaf: Callable[[Key], Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, key in KEYS.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = leaf(key)
    return tree


def _json(branch: Key | dict[str, Any]) -> dict[str, Any]:
    if isinstance(branch, dict):
        properties = {name: _json(child) for name, child in branch.items()}
        return {"type": "object", "additionalProperties": False, "properties": properties}
    default = branch.written(Policy())
    allowed = {"anyOf": [branch.kind.json, {"type": "null"}]} if default is None else branch.kind.json
    return {"description": branch.doc, "default": default, **allowed}
