"""safelaunch against Composer's `auto` micro-batching, which needs cards. Both run the same Composer script.

`auto` gets its best settings: parts weighted by their labels, `auto` for evaluation too, a checkpoint every two steps,
`autoresume`, and a launcher that restarts it. safelaunch gets the same weighting and none of the rest.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.alternatives import FAULTS, HANG_SECONDS
from tests.harness import ON_GPU, Jobs, Run, guarded_words, job_words, run_command

BY_LABELS = {"accumulate_train_batch_on_tokens": True}
RESUMING = {"autoresume": True, "save_folder": "out/saved", "save_interval": "2ba", "save_num_checkpoints_to_keep": 1}
LEFT_OUT = ("Growing optimizer state", "Preemption")  # the script freezes no layers, and no scheduler is here
ROWS = {
    **{name: options for name, (options, _) in FAULTS.items() if name not in LEFT_OUT},
    "Adam's step": {"optimizer": "adam", "width": 384, "layers": 8, "lengths": (8, 8), "steps": 3, "room": 280},
    "One long sample, 2 ranks": {**FAULTS["One long sample"][0], "ranks": 2},
}


def verdict(jobs: Jobs, words: list[str], roomy: Run) -> str:
    try:
        run = run_command(jobs.fresh(), words, HANG_SECONDS, NODE_RANK="0")  # as Composer's own launcher sets it
    except subprocess.TimeoutExpired:
        return "hangs"
    if run.status:
        # Any other end would be a mistake in how the alternative was set up here.
        assert "out of memory" in run.output, run.output
        return "fails"
    last, whole = (each.events("step")[-1]["micro"] for each in (run, roomy))
    return f"{run.drift(roomy):.0e}, {len(run.steps) - len(roomy.steps)}, {last} of {whole}"


def measure() -> Iterator[tuple[str, ...]]:
    if ON_GPU not in os.environ:
        raise SystemExit("composer_auto needs --sim or --gpu")
    yield "Drift, steps lost, last micro-batch", "safelaunch", "Composer's `auto`"
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), {})
        for name, fault in ROWS.items():
            if os.environ.get("BENCHMARK_FAULT", "") not in name:
                continue
            arguments = {**BY_LABELS, **({"eval_interval": "2ba"} if "evaluate" in fault else {})}
            job = {**fault, "llama": True, "launcher": "torchrun", "arguments": arguments}
            roomy = jobs.roomy("composer_job", **job)
            theirs = job_words("composer_job", **{**job, "micro": "auto", "arguments": {**arguments, **RESUMING}})
            theirs.insert(3, "--max-restarts=2")
            ours = [*guarded_words(), *job_words("composer_job", **job)]
            yield name, verdict(jobs, ours, roomy), verdict(jobs, theirs, roomy)
