"""Seeded runs with random faults. None may end in wrong weights, a hang, a stray process or a damaged checkpoint."""

from __future__ import annotations

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from tests.harness import ON_GPU, Jobs, Run, guarded_words, job_words, on_a_small_disk, run_command

ON_CARDS = ON_GPU in os.environ
SEEDS = range(*map(int, os.environ.get("BENCHMARK_SEEDS", "0 50" if ON_CARDS else "0 100").split()))
BASE = {"layers": 2, "steps": 8, "samples": 24, "accumulation": 2, "shuffle": True, "optimizer": "adam", "room": 120}
LOOP, TWO = {**BASE, "epochs": 8, "api": True}, {"launcher": "torchrun", "ranks": 2}
SAVING = {"arguments": {"save_strategy": "steps", "save_steps": 3}}
# The script, its options, and its share of the runs.
JOBS = (
    ("loop_job", LOOP, 9),
    ("loop_job", {**LOOP, **TWO, "on": "ddp"}, 3),
    ("loop_job", {**LOOP, **TWO, "on": "fsdp"}, 3),
    ("loop_job", {**LOOP, **TWO, "on": "deepspeed", "zero": {"stage": 3}}, 1),
    ("trainer_job", {**BASE, **SAVING}, 3),
    ("trainer_job", {**BASE, **SAVING, **TWO}, 1),
)
# Most of these have two ranks, and some never wait for the card, so that a peer is far ahead when the fault comes.
AHEAD = {**LOOP, **TWO, "waits": False}
JOBS_ON_CARDS = (
    ("loop_job", LOOP, 2),
    ("loop_job", {**AHEAD, "on": "ddp"}, 4),
    ("loop_job", {**AHEAD, "on": "fsdp"}, 3),
    ("loop_job", {**AHEAD, "on": "fsdp1"}, 2),
    ("loop_job", {**AHEAD, "on": "deepspeed", "zero": {"stage": 2}}, 2),
    ("loop_job", {**LOOP, **TWO, "on": "deepspeed", "zero": {"stage": 3}}, 1),
    ("trainer_job", {**BASE, **SAVING}, 1),
    ("trainer_job", {**BASE, **SAVING, **TWO}, 2),
)


def random_fault(source: random.Random, ranks: int) -> dict[str, object]:
    place = source.choice(("forward", "backward", "optimizer", "save"))
    fault = {"at": place, "step": None if place == "save" else source.randrange(8), "rank": source.randrange(ranks)}
    action = source.choice(("hog", "hog", "kill", "late_kill"))
    return {
        **fault,
        "do": action,
        "skip": source.randrange(1 if place == "optimizer" else 2),
        "seconds": source.random() / 20,
        "after": source.choice((0, 1.5)) if ON_CARDS else 0,
    }


def damaged(run: Run, roomy: Run) -> bool:
    for theirs in roomy.folder.glob("out/model/checkpoint-*"):
        mine = run.folder / theirs.relative_to(roomy.folder)
        if {path.name for path in theirs.iterdir()} - {path.name for path in mine.glob("*")}:
            return True
        json.loads((mine / "trainer_state.json").read_text())
        torch.load(mine / "optimizer.pt")
    return False


def strays(folder: Path) -> bool:
    return any(process.info["cwd"] == str(folder) for process in psutil.process_iter(["cwd"]))


def random_job(source: random.Random) -> tuple[str, dict[str, object]]:
    jobs = JOBS_ON_CARDS if ON_CARDS else JOBS
    return source.choices(jobs, [share for *_, share in jobs])[0][:2]


def outcome(seed: int, folder: Path, roomy: Run) -> str:
    source = random.Random(seed)
    script, options = random_job(source)
    faults = [random_fault(source, options.get("ranks", 1)) for _ in range(source.choice((1, 1, 2)))]
    sets = source.choice(((), ("timed_min_interval=0s", "timed_share=100%")))
    words = [*guarded_words(*sets, "checkpoint_dir=out/ours"), *job_words(script, faults=faults, **options)]
    if source.random() < 0.2:
        needed = sum(path.stat().st_size + 4096 for path in (roomy.folder / "out").rglob("*"))
        words = on_a_small_disk(words, needed + source.randrange(50_000, 3_000_000))
    try:
        run = run_command(folder, words, seconds=300)
    except subprocess.TimeoutExpired:
        return "a hang"
    if strays(folder):
        return "a stray process"
    if run.status:
        return f"status {run.status}"
    if run.drift(roomy) > 1e-3:
        return "wrong weights"
    if damaged(run, roomy):
        return "a damaged checkpoint"
    shutil.rmtree(folder)
    return "finished with the same weights"


def measure() -> Iterator[tuple[str, str, str]]:
    folder, found = Path(tempfile.mkdtemp(prefix="campaign-")), Counter[str]()
    jobs = Jobs(folder, {})
    places = [folder / f"seed-{seed}" for seed in SEEDS]
    references = [jobs.roomy(script, **options) for script, options in map(random_job, map(random.Random, SEEDS))]
    with ThreadPoolExecutor(2) as pool:
        for place, result in zip(places, pool.map(outcome, SEEDS, places, references), strict=True):
            found[result] += 1
            print(f"{place}: {result}", file=sys.stderr, flush=True)
    if len(found) == 1 and "finished" in next(iter(found)):
        shutil.rmtree(folder)
    for result, count in found.most_common():
        yield (
            f"Runs with random faults: {result}",
            f"{count} of {len(SEEDS)}",
            "all" if "finished" in result else "none",
        )
