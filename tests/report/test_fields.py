"""The reference lists exactly the fields that the code has."""

import dataclasses
import re
from pathlib import Path

import pytest

from safelaunch.core import codec, memory, records
from safelaunch.core.rungs import Treatment
from safelaunch.report import fields

MANUAL = (Path(__file__).parents[2] / "docs/reference.md").read_text()


def table(heading):
    """For each row, the names in each of its cells."""
    section = MANUAL.partition(f"# {heading}\n")[2].partition("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`(\w+)`", cell) for cell in row] for row in rows]


def names(cls):
    return sorted(field.name for field in dataclasses.fields(cls))


def dataclasses_in(module):
    return [cls for cls in vars(module).values() if dataclasses.is_dataclass(cls) and cls.__module__ == module.__name__]


@pytest.mark.parametrize("cls", dataclasses_in(fields))
def test_report_fields(cls):
    assert sorted(name for row in table(cls.__name__) for name in row[0]) == names(cls)


def test_journal_records():
    listed = [row for heading in ("Records", "Parts of records") for row in table(heading)]
    documented = {row[0][0].replace("_", "").lower(): sorted(row[1]) for row in listed}
    assert documented.pop("treatment") == sorted(Treatment(1, max_length=1).as_json())
    assert documented == {cls.__name__.lower(): names(cls) for cls in dataclasses_in(records) + dataclasses_in(memory)}


def test_versions():
    assert f"`version` is {fields.VERSION}" in MANUAL and f"`v` is {codec.FORMAT}" in MANUAL
