"""For a GPU: a model of 1.1 billion parameters with random weights, under a cap and on a card that is really full."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safelaunch.core.records import Sample
from tests.harness import ON_GPU, Jobs, Run

MODEL = {"width": 2048, "layers": 16, "vocabulary": 8000, "lengths": (64, 128), "steps": 4}
LONG = {"long": {"9": 2048}}
# Takes all of the card but so many MiB, and holds that until its input closes.
NEIGHBOUR = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]) * 2**20, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def neighbour(leaving: int) -> Iterator[None]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(leaving)], **pipes) as process:
        process.stdout.readline()
        yield


def row(name: str, run: Run, roomy: Run, target: str = "drift under 1e-3") -> tuple[str, str, str]:
    seen = (
        f"drift {run.drift(roomy):.0e}, starts {run.starts}, {', '.join(sorted(run.rungs))}"
        if not run.status
        else run.said
    )
    return name, seen, target


def measure() -> Iterator[tuple[str, str, str]]:
    if not os.environ.get(ON_GPU):
        raise SystemExit("large_model needs --gpu")
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), {})
        run, roomy = jobs.pair("trainer_job", room=14_000, **MODEL, **LONG)
        yield row("One long sample under a cap", run, roomy)
        yield "NVML readings", str(sum(bool(sample.gpus) for sample in run.records(Sample))), "some"
        with neighbour(leaving=20_000):
            yield row(
                "The same on a card that another process fills", jobs.guarded("trainer_job", **MODEL, **LONG), roomy
            )
        yield row("Adam's state does not fit", *jobs.pair("trainer_job", room=8_000, optimizer="adam", **MODEL))
        for precision in ("bf16", "fp16"):
            pair = jobs.pair("trainer_job", room=12_000, arguments={precision: True}, **MODEL, **LONG)
            yield row(f"One long sample in {precision}", *pair, "within the precision's own noise")
