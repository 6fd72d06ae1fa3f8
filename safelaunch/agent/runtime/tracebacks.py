"""Lets an error keep its traceback without the memory that the frames hold."""

from __future__ import annotations

import ast
import contextlib
import dis
import itertools
from types import CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple


class _Place(NamedTuple):
    """A place is what Python needs to print one entry of a traceback."""

    code: CodeType
    offset: int
    line: int
    module: dict[str, Any]


def detach(error: BaseException) -> None:
    """Even a cleared frame holds its closure, and with that a layer's inputs and all of the graph behind them.

    So empty frames take their place, which print the same. The job may yet end with this error."""
    taken = [(link, _take(link)) for link in _links(error)]  # first, since it frees the memory for what follows
    for link, places in taken:
        with contextlib.suppress(MemoryError):
            for place in reversed(places):
                link.__traceback__ = _entry(place, link.__traceback__)


def _links(error: BaseException) -> list[BaseException]:
    """A context that is not printed holds its frames too."""
    links = [error]
    for link in links:
        for other in (link.__cause__, link.__context__):
            if other is not None and not any(other is each for each in links):
                links.append(other)
    return links


def _take(error: BaseException) -> list[_Place]:
    trace, error.__traceback__, places = error.__traceback__, None, []
    while trace:
        places.append(_Place(trace.tb_frame.f_code, trace.tb_lasti, trace.tb_lineno or 0, trace.tb_frame.f_globals))
        with contextlib.suppress(RuntimeError):  # it is still running
            trace.tb_frame.clear()  # for whoever else holds the traceback
            len(trace.tb_frame.f_locals)  # before Python 3.13 this is a copy, which only a look brings up to date
        trace = trace.tb_next
    return places


def _entry(place: _Place, inner: TracebackType | None) -> TracebackType:
    """The frame is that of a generator which has not started, since any other would hold its callers."""
    tree, span = ast.parse("lambda: (yield)", mode="eval"), _span(place)
    for node in ast.walk(tree.body):
        vars(node).update(zip(("lineno", "end_lineno", "col_offset", "end_col_offset"), span))
    outer = compile(tree, place.code.co_filename, "eval")
    code = next(each for each in outer.co_consts if isinstance(each, CodeType)).replace(co_name=place.code.co_name)
    offset = next(each.offset for each in dis.get_instructions(code) if each.opname == "YIELD_VALUE")
    return TracebackType(inner, FunctionType(code, place.module)().gi_frame, offset, place.line)


def _span(place: _Place) -> tuple[int, ...]:
    """The lines and columns that Python underlines, from 3.11 on."""
    positions: Any = getattr(place.code, "co_positions", tuple)()
    span: Any = next(itertools.islice(positions, max(0, place.offset) // 2, None), (None,))
    return (place.line, place.line, -1, -1) if None in span else tuple(span)
