"""Spill on cards: one long sample under each kind of parallelism, and what only managed memory can hold."""

import pytest

from safelaunch.core.records import Failure, Spilled, Training
from tests.gpu.test_table import JOB, LOOPS, TWO, ZERO_3, with_a_long_sample
from tests.recovery.test_spill import GENERATION, assert_identical, metrics

pytestmark = pytest.mark.gpu

rare = pytest.mark.variation
ALL = {
    **{name: each for name, each in LOOPS.items() if name not in ("handwritten_accelerate", "composer_ddp")},
    "trainer_dp": ("trainer_job", {"cards": 2, "batch": 2}, "single"),
    "handwritten_dp": ("loop_job", {"cards": 2, "on": "dp"}, "single"),
    "handwritten_zero1": ("loop_job", {**TWO, "on": "deepspeed", "zero": {"stage": 1}}, "zero1"),
    "lightning_fsdp1": ("lightning_job", {**TWO, "strategy": "fsdp1"}, "fsdp"),
    "lightning_fsdp2": ("lightning_job", {**TWO, "strategy": "fsdp2"}, "fsdp"),
    "lightning_zero1": ("lightning_job", {**TWO, "strategy": {"stage": 1}}, "zero1"),
    "lightning_zero2": ("lightning_job", {**TWO, "strategy": {"stage": 2}}, "zero2"),
    "lightning_zero3": ("lightning_job", {**TWO, "strategy": ZERO_3}, "zero3"),
}


@pytest.mark.parametrize(("script", "options", "parallelism"), [pytest.param(*ALL[n], id=n, marks=rare) for n in ALL])
def test_one_long_sample(jobs, script, options, parallelism):
    """Its logits alone are larger than the card's room, so both tiers are needed."""
    run, roomy = jobs.pair(script, **with_a_long_sample(options))
    assert_identical(run, roomy)
    assert run.records(Training)[0].parallelism == parallelism
    ((step, moved, managed),) = [(each.step, each.moved_bytes, each.managed_bytes) for each in run.records(Spilled)]
    assert step == 2 and moved and managed and not run.records(Failure)
    pinned = run.events("pinned")[0]
    assert pinned["allocated_bytes.current"] < pinned["allocated_bytes.peak"] or "ranks" in options


@rare
@pytest.mark.parametrize("setting", ["expandable_segments", "memory_limit"])
def test_managed_memory_beside_the_allocators_settings(jobs, setting):
    is_capped = setting == "memory_limit"
    variables = {} if is_capped else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    job = {**with_a_long_sample({}), "steps": 6, "room": None if is_capped else JOB["room"] + 40}
    run, roomy = jobs.pair("loop_job", flags=("--memory-limit", "120MiB") * is_capped, variables=variables, **job)
    assert_identical(run, roomy)
    assert [record.managed_bytes > 0 for record in run.records(Spilled)] == [True]


@rare
def test_without_managed_memory_the_next_remedies_take_the_logits(jobs):
    run, roomy = jobs.pair("trainer_job", "ladder.spill.managed=false", **with_a_long_sample({}))
    run.assert_same_as(roomy, starts=1)
    assert run.rungs & {"chunked_loss", "micro_batch"}, run.said
    assert not any(record.managed_bytes for record in run.records(Spilled))


def test_a_detector_with_one_crowded_image(jobs):
    run, roomy = jobs.pair("beside_job", case="detecting", room=100)
    assert_identical(run, roomy)
    assert [record.step for record in run.records(Spilled)] == [4]


@rare
def test_generation_that_samples_draws_the_same(jobs):
    run, roomy = jobs.pair("beside_job", sample=True, **{**GENERATION, "room": 100})
    assert_identical(run, roomy)
    assert metrics(run) == metrics(roomy)
    assert "generation" in {record.work for record in run.records(Spilled)}


@rare
def test_grpo_whose_generation_does_not_fit(jobs):
    job = {"kind": "GRPO", "layers": 8, "width": 128, "lengths": (200, 200), "batch": 2, "accumulation": 16, "steps": 2}
    run, roomy = jobs.pair("trl_job", room=70, **job)
    assert_identical(run, roomy)
    assert "generation" in {record.work for record in run.records(Spilled)}, run.said


@rare
def test_a_merge_after_the_training(jobs):
    job = {"case": "merging", "layers": 1, "width": 512, "vocabulary": 30000, "lengths": (8, 8), "steps": 2}
    run, roomy = jobs.pair("beside_job", room=50, **job)
    assert_identical(run, roomy)
    assert [record.work for record in run.records(Spilled)] == ["the code after the training"], run.said


@rare
def test_a_failure_while_it_is_not_armed_is_rescued_once(jobs):
    hog = [{"at": "forward", "step": step, "rank": 1, "do": "hog"} for step in (4, 6)]
    job = {**TWO, "on": "fsdp", "api": True, "layers": 2, "lengths": (16, 16), "steps": 8, "samples": 64, "room": 100}
    run, roomy = jobs.pair("loop_job", faults=hog, **job)
    run.assert_same_as(roomy, starts=2)
    assert [record.step for record in run.records(Spilled)] == [6]


@rare
def test_state_that_lands_in_managed_memory_is_offloaded(jobs):
    job = {"layers": 6, "width": 384, "steps": 8, "optimizer": "adam", "room": 90}
    run, roomy = jobs.pair("loop_job", "forecast=false", **job)
    run.assert_same_as(roomy, starts=1)
    assert "offload_optimizer" in run.rungs and "memory keeps running short" in run.said, run.said
