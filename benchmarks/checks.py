"""What the checks cost in a run of 10,000 steps in which every batch is split.

Its plan has it split each batch in three. The script adds up the processor time that it spends in the
checker, also on deciding that no check is due. The count of a batch's labels is given apart: the checker looks at it
first, but a split without any check would need it too.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from safelaunch.core.memory import Appetite, Budget
from safelaunch.core.policy import Policy
from safelaunch.core.records import Checked, Progress, Remedies
from tests.harness import Jobs

ONLY_SPLIT = Policy(ladder=("micro_batch",))


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        plan = Remedies(budget=Budget(600, 700, Appetite(activations=1), "cpu"))
        run = Jobs(Path(folder), {}).planned(str(Path(__file__).with_name("checked_steps")), plan, ONLY_SPLIT)
        assert run.status == 0, run.output
        (found,), last, checks = run.events("checked"), run.records(Progress)[-1], run.records(Checked)
        assert last.treated >= last.step and all(check.passed for check in checks)
        name = f"{len(checks)} checks in {found['steps']:,} split steps of {1000 * found['step']:.0f} ms"
        yield name, f"{found['share'] - found['counting']:.2%} of the run", "under 1%"
        yield "with the count of each batch's labels", f"{found['share']:.2%} of the run", "none"
