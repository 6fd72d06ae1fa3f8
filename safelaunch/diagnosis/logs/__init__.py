"""Diagnosis from a job's output alone.

excerpt (what is worth reading) -> lines (clean text, by rank) -> findings (each failure, with its traceback)
-> blame (the one that ended the job) -> details (from its figures, its phase and the setting).
"""

from __future__ import annotations

import io
from typing import BinaryIO

from safelaunch.core.records import Diagnosis
from safelaunch.diagnosis.logs.blame import blame
from safelaunch.diagnosis.logs.details import describe
from safelaunch.diagnosis.logs.excerpt import excerpt
from safelaunch.diagnosis.logs.findings import read_findings
from safelaunch.diagnosis.logs.lines import split_lines

__all__ = ["diagnose_log", "diagnose_text"]


def diagnose_log(stream: BinaryIO) -> Diagnosis:
    """Why the job that wrote this log ended. Reads to the end in bounded memory."""
    lines = split_lines(excerpt(stream).decode("utf-8-sig", "replace"))
    findings = read_findings(lines)
    return describe(blame(findings), findings, lines)


def diagnose_text(text: str) -> Diagnosis:
    """The same for a log or a formatted exception that is already in memory."""
    return diagnose_log(io.BytesIO(text.encode("utf-8", "replace")))
