"""Trainer under each launcher and each kind of parallelism, with one rank alone meeting the long sample."""

import shlex

import pytest

from safelaunch.core.records import Failure, Remedies, Training, Unverified
from tests.harness import job_words

pytestmark = [pytest.mark.two_ranks, pytest.mark.without_spill]

ON_EACH_RELEASE = True
LONG = {"long": {"21": 1024}, "room": 170, "steps": 4, "ranks": 2}


@pytest.mark.old_stack
def test_ddp_redoes_on_one_rank(jobs):
    shape = {"lora": True, "shuffle": True, "accumulation": 2, "samples": 32}
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", **LONG, **shape)
    run.assert_same_as(roomy, starts=1)
    assert run.records(Failure)


@pytest.mark.variation
def test_accelerate_launch_behind_a_shell_script_and_a_pipe(jobs):
    line = shlex.join(job_words("trainer_job", "accelerate", **LONG))
    run = jobs.scripted(f"{line} 2>&1 | tee train.log\n", "redo=false")
    run.assert_same_as(jobs.roomy("trainer_job", **LONG), starts=2)
    assert len(run.events("start", rank=1)) == 2


@pytest.mark.variation
def test_ddp_redoes_a_backward_after_buckets_have_gone_out(jobs):
    faults = [
        {"at": "backward", "step": 2, "rank": 1, "do": "hog", "skip": 1},
        {"at": "backward", "step": 0, "do": "hog"},
    ]
    options = {"accumulation": 2, "steps": 3, "room": 150, "arguments": {"ddp_bucket_cap_mb": 1}}
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", ranks=2, faults=faults, **options)
    run.assert_same_as(roomy, starts=1)
    assert len(run.records(Failure)) == 2


@pytest.mark.variation
def test_ddp_with_a_loss_that_gathers_splits_on_all_ranks_alike(jobs):
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", loss="gathers", **LONG)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.parametrize(
    "zero",
    [
        pytest.param({"stage": 1}, marks=pytest.mark.variation),
        pytest.param({"stage": 2}, marks=pytest.mark.variation),
        {"stage": 3, "stage3_param_persistence_threshold": 100},
    ],
    ids=["zero1", "zero2", "zero3"],
)
def test_zero_is_rescued_and_loses_no_step(jobs, zero):
    # With adapters, DeepSpeed drops an empty group that the scheduler of the oldest transformers still counts on.
    lora = zero["stage"] == 2 and not jobs.variables
    shape = {"lora": lora, "shuffle": zero["stage"] == 2, "accumulation": 2 if zero["stage"] == 2 else 1}
    run, roomy = jobs.pair(
        "trainer_job", launcher="deepspeed" if zero["stage"] == 2 else "torchrun", zero=zero, **LONG, **shape
    )
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
def test_zero3_recomputes_and_chunks_in_step(jobs):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 100}
    options = {**LONG, "batch": 1, "long": {"5": 2048}, "vocabulary": 8000, "room": 140, "optimizer": "adam"}
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", zero=zero, **options)
    run.assert_same_as(roomy, starts=2)
    assert {"checkpointing", "chunked_loss"} <= run.rungs


@pytest.mark.variation
def test_fsdp_is_rescued_and_loses_no_step(jobs):
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", fsdp=2, optimizer="adam", **LONG)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
@pytest.mark.old_stack
def test_the_peer_of_a_killed_rank_saves_for_both(jobs):
    faults = [{"at": "forward", "step": 2, "rank": 0, "do": "kill"}]
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", ranks=2, steps=4, optimizer="adam", faults=faults)
    run.assert_same_as(roomy, starts=2)


@pytest.mark.variation
def test_a_rank_that_runs_a_batch_apart_begins_with_the_buffers_of_the_first(jobs):
    """The first long sample fails and is redone, and the second is treated from the start."""
    options = {**LONG, "long": {"13": 1024, "29": 1024}, "steps": 5, "centres": True, "room": LONG["room"] + 40}
    run, roomy = jobs.pair("trainer_job", "ladder=[allocator,checkpointing]", launcher="torchrun", **options)
    run.assert_same_as(roomy, starts=1)
    assert (run.drift(roomy), [each.diagnosis.rank for each in run.records(Failure)]) == (0, [1])


@pytest.mark.variation
@pytest.mark.parametrize("reads_weights", [False, True])
def test_a_job_that_was_moved_to_stage_3_is_in_doubt_if_its_own_code_reads_the_weights(jobs, reads_weights):
    zero = {"stage": 2, "stage3_param_persistence_threshold": 100}
    options = {"zero": zero, "steps": 2, "layers": 2, "ranks": 2, "launcher": "torchrun", "rewinds": reads_weights}
    run = jobs.planned("trainer_job", Remedies({"zero_stage_3": True}), **options)
    assert (run.status, run.records(Training)[0].parallelism) == (0, "zero3"), run.output[-4000:]
    assert {each.rung for each in run.records(Unverified)} == ({"shard"} if reads_weights else set())


@pytest.mark.variation
def test_a_job_that_was_moved_to_stage_3_exports_its_model(jobs):
    from safetensors.torch import load_file

    options = {"zero": {"stage": 2}, "steps": 2, "layers": 2, "ranks": 2, "launcher": "torchrun", "exports": True}
    run = jobs.planned("trainer_job", Remedies({"zero_stage_3": True}), **options)
    assert (run.status, run.records(Training)[0].parallelism) == (0, "zero3"), run.output[-4000:]
    roomy = jobs.roomy("trainer_job", **options)
    mine, theirs = (load_file(each.folder / "out/export/model.safetensors") for each in (run, roomy))
    assert mine.keys() == theirs.keys() and all(mine[name].allclose(theirs[name], atol=1e-6) for name in mine)


@pytest.mark.variation
@pytest.mark.parametrize("sharding", [{"zero": {"stage": 2}}, {"fsdp": 2}], ids=["zero2", "fsdp"])
def test_a_sharded_batch_whose_parts_use_different_weights_is_not_split(jobs, sharding):
    options = {**LONG, "batch": 2, "long": {"9": 1024}, "room": 120, **sharding}
    run, roomy = jobs.pair("trainer_job", launcher="torchrun", routes=True, **options)
    run.assert_same_as(roomy)
    assert "use other weights" in run.said and "checkpointing" in run.rungs
