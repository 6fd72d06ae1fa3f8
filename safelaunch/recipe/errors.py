"""How a bad recipe is refused."""

from __future__ import annotations

from collections.abc import Iterable


class RecipeError(Exception):
    """This error refuses a recipe, in one line that names where the fault is and what would be right."""


def nearest(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """The known name that `name` most likely stands for. A dotted name also answers to its last part."""
    import difflib

    names = list(known)
    spellings = {**{full.rpartition(".")[2].lower(): full for full in names}, **{full.lower(): full for full in names}}
    for typed in (name, name.rpartition(".")[2]):
        if close := difflib.get_close_matches(typed[:100].lower(), spellings, 1, cutoff):
            return spellings[close[0]]
    return None


def unknown(what: str, name: str, known: Iterable[str], *, otherwise: str | None = None) -> str:
    names = list(known)
    guess = nearest(name, names)
    hint = f"did you mean {guess!r}?" if guess else otherwise or f"choose from {', '.join(names)}"
    return f"unknown {what} {name[:100]!r}; {hint}"
