"""Each "yes" in docs/frameworks.md, after a card has really run out."""

import pytest

from safelaunch.core.records import Failure, Lossy, Training
from tests.harness import up_to_two_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.without_spill]

TWO = {"ranks": 2, "launcher": "torchrun"}
SHARDED = {**TWO, "ranks": up_to_two_ranks()}
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 100}
# The script, its options, and the parallelism that it must turn out to have.
LOOPS = {
    "trainer": ("trainer_job", {}, "single"),
    "trainer_ddp": ("trainer_job", TWO, "ddp"),
    "trainer_zero1": ("trainer_job", {**SHARDED, "zero": {"stage": 1}}, "zero1"),
    "trainer_zero2": ("trainer_job", {**SHARDED, "zero": {"stage": 2}}, "zero2"),
    "trainer_zero3": ("trainer_job", {**SHARDED, "zero": ZERO_3}, "zero3"),
    "trainer_fsdp1": ("trainer_job", {**SHARDED, "fsdp": 1}, "fsdp"),
    "trainer_fsdp2": ("trainer_job", {**SHARDED, "fsdp": 2}, "fsdp"),
    "handwritten": ("loop_job", {}, "single"),
    "handwritten_ddp": ("loop_job", {**TWO, "on": "ddp"}, "ddp"),
    "handwritten_accelerate": ("loop_job", {**TWO, "on": "accelerate"}, "ddp"),
    "handwritten_zero2": ("loop_job", {**SHARDED, "on": "deepspeed", "zero": {"stage": 2}}, "zero2"),
    "handwritten_zero3": ("loop_job", {**SHARDED, "on": "deepspeed", "zero": ZERO_3}, "zero3"),
    "handwritten_fsdp1": ("loop_job", {**SHARDED, "on": "accelerate", "fsdp": 1}, "fsdp"),
    "handwritten_fsdp2": ("loop_job", {**SHARDED, "on": "accelerate", "fsdp": 2}, "fsdp"),
    "lightning": ("lightning_job", {}, "single"),
    "lightning_ddp": ("lightning_job", {**TWO, "arguments": {"strategy": "ddp"}}, "ddp"),
    "composer": ("composer_job", {}, "single"),
    "composer_ddp": ("composer_job", TWO, "ddp"),
}
USUAL = ("trainer", "trainer_zero3", "trainer_fsdp2", "handwritten_ddp", "handwritten_fsdp1")
JOB = {"layers": 12, "vocabulary": 4000, "batch": 4, "steps": 3, "optimizer": "adam", "api": True, "room": 84}


def loops(usual=(), only=""):
    rare = {name: [pytest.mark.variation] * (name not in usual) for name in LOOPS if only in name}
    return pytest.mark.parametrize(
        ("script", "options", "parallelism"), [pytest.param(*LOOPS[n], id=n, marks=rare[n]) for n in rare]
    )


def with_a_long_sample(options):
    """In the third step, and on the last rank."""
    # By Lightning's sampler for several ranks, with seed 0.
    is_shuffled = "strategy" in (*options, *options.get("arguments", ()))
    return {**JOB, **options, "long": {"27" if is_shuffled else str(12 * options.get("ranks", 1) - 1): 1536}}


def assert_ran_out(run, parallelism):
    assert run.records(Training)[0].parallelism == parallelism
    assert {record.device for record in run.records(Training)} == {"cuda"}
    assert run.records(Failure)[0].diagnosis.kind == "device_oom"


@loops(USUAL)
def test_split_checkpointing_and_chunked_loss(jobs, script, options, parallelism):
    rungs = ["micro_batch", "checkpointing", "chunked_loss"]
    less = {"room": 62} if script == "loop_job" else {}  # its model makes no mask, and could do without the split
    less = {"room": 74} if less and options.get("ranks") == 1 else less  # a lone rank holds all shards
    run, roomy = jobs.pair(script, f"ladder=[{','.join(rungs)}]", **with_a_long_sample({**options, **less}))
    run.assert_same_as(roomy)
    assert (run.starts == 1) == (parallelism in ("single", "ddp")), run.said
    assert_ran_out(run, parallelism)
    assert run.rungs >= set(rungs), run.said


@loops()
def test_offload_after_a_rescue(jobs, script, options, parallelism):
    split = "" if script == "loop_job" and "zero" in options else "micro_batch,"  # on an engine, it would be enough
    sets = f"ladder=[{split}chunked_loss,offload]", "redo=false"
    run, roomy = jobs.pair(script, *sets, **with_a_long_sample(options))
    run.assert_same_as(roomy)
    assert_ran_out(run, parallelism)
    assert "offload" in run.rungs, run.said
    assert run.records(Training)[-1].step == 2


@loops()
def test_max_length(jobs, script, options, parallelism):
    sets = "ladder=[max_length]", "ladder.max_length.min=64", "ladder.max_length.max_dropped=100%"
    run = jobs.guarded(script, *sets, **with_a_long_sample(options))
    assert (run.status, run.steps, run.report["exact"]) == (0, [1, 2, 3], False), run.output[-6000:]
    assert_ran_out(run, parallelism)
    assert 0 < sum(record.dropped_tokens for record in run.records(Lossy)) <= 1536 - 64, run.said
    assert all(weight.isfinite().all() for weight in run.weights("final").values())


@loops(only="zero")
@pytest.mark.parametrize("rung", ["shard", "offload"])
def test_zero_makes_room_for_the_optimizer(jobs, script, options, parallelism, rung):
    """Adam's state does not fit. Under ZeRO 3 there is no higher stage, and `shard` has only smaller buffers left."""
    if options["ranks"] < 2 and rung == "shard":
        pytest.skip("needs 2 GPUs")
    zero = {**options["zero"], "reduce_bucket_size": 20_000_000, "allgather_bucket_size": 20_000_000}
    job = {**options, "zero": zero, "layers": 6, "width": 384, "steps": 2, "optimizer": "adam", "api": True}
    room = 100 if (script, parallelism) == ("loop_job", "zero3") else 130
    run, roomy = jobs.pair(script, f"ladder=[{rung}]", room=room, **job)
    run.assert_same_as(roomy)
    assert_ran_out(run, parallelism)
    assert run.rungs, run.said


@pytest.mark.variation
@pytest.mark.two_ranks
@pytest.mark.parametrize("jobs", ["oldest"], indirect=True)
def test_fsdp1_as_trainer_4_applies_it(jobs):
    """Its head is a flat shard, and it looks for files of its own in a checkpoint."""
    run, roomy = jobs.pair("trainer_job", **with_a_long_sample({**TWO, "fsdp": 1}))
    run.assert_same_as(roomy)
    assert_ran_out(run, "fsdp")
    assert run.records(Training)[-1].step == 2
    assert run.records(Failure)[0].footprint.appetite.logits < 20 * JOB["vocabulary"]
