"""What a healthy job pays.

Two processes differ by more than the 1% that is to be measured, and so do two copies of a model. So the steps of one
model are compared, with the agent's hooks and without them. The agent's threads slow both alike, so their processor
time is added. Timed checkpoints are off, since `timed_share` says what they may cost.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.harness import Jobs, environment, guarded_words, job_words, run_command, up_to_two_ranks

STEPS = str(Path(__file__).with_name("healthy_steps"))
CHILD = """
import os, statistics, subprocess, sys, time
def start(environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment)
    return time.perf_counter() - began
plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
print(statistics.median(start(None) - start(plain) for _ in range(100)))
"""
FIRST_STEP = """
import sys, time, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(1, 2)).sum().backward()
optimizer.step()
print(time.time())
"""


def steps(jobs: Jobs, name: str, **options: object) -> tuple[str, str, str]:
    run = run_command(jobs.fresh(), [*guarded_words("timed_share=0%"), *job_words(STEPS, **options)])
    found = run.events("timed")[0]
    assert "watching a" in run.said, run.output
    added, ratio = 1000 * found["added"], 1 + found["added"] / found["bare"]
    figure = f"{added:.2f} ms more, or {ratio:.3f} times; {1000 * found['usual']:.2f} ms in the median step"
    return f"Healthy step of {1000 * found['bare']:.0f} ms, {name}", figure, "0.15 ms, and 1.01 or less"


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), {})
        yield steps(jobs, "Trainer", trainer=True)
        yield steps(jobs, "Trainer", trainer=True, lengths=(256, 256), layers=4, steps=400)
        yield steps(jobs, "hand-written loop")
        if up_to_two_ranks() == 2:
            yield steps(jobs, "hand-written loop under DDP", launcher="torchrun", ranks=2)

        def output(front: list[str], script: str) -> float:
            words = [*front, sys.executable, "-c", script]
            options = {"cwd": folder, "env": environment(), "capture_output": True}
            return float(json.loads(subprocess.run(words, check=True, **options).stdout))

        def until_first_step(front: list[str]) -> float:
            began = time.time()
            return output(front, FIRST_STEP) - began

        pairs = [(until_first_step(guarded_words()), until_first_step([])) for _ in range(9)]
        added = statistics.median(wrapped - bare for wrapped, bare in pairs)
        yield "Added until the end of the first step", f"{added:.2f} s", "0.25 s or less"
        yield "Added to an unrelated Python child", f"{1000 * output(guarded_words(), CHILD):.1f} ms", "5 ms or less"
