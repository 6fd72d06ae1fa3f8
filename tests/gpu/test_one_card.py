"""What a job on a card has and one on a CPU has not."""

import sys

import pytest

from safelaunch.core.records import AttemptEnded, Decision, Failure, Training, Treated
from tests.harness import guarded_words, run_command

pytestmark = [pytest.mark.gpu, pytest.mark.without_spill]

rare = pytest.mark.variation
LONG = {"long": {"9": 1024}, "room": 100, "steps": 4}
WIDE = {"vocabulary": 20000, "layers": 2, "batch": 1, "long": {"2": 1024}, "room": 130, "steps": 4}
# Under a cap of 1 GiB, the holes between the blocks that stay can hold no larger one until segments can expand.
FRAGMENTS = """
import torch
def blocks(mib, count):
    return [torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda") for _ in range(count)]
blocks(200, 4)
kept = blocks(100, 8)[::2]
blocks(500, 1)
"""


@rare
def test_a_relaunch_gets_the_seed_that_the_card_had_by_chance(jobs):
    faults = [{"at": "forward", "step": 5, "do": "hog"}]
    run = jobs.guarded("unseeded_job", "redo=false", "ladder=[allocator]", faults=faults, room=90)
    assert (run.status, [each.step for each in run.records(Training)]) == (0, [0, 5]), run.said


def test_expandable_segments_cure_fragmentation(jobs):
    words = [*guarded_words(flags=("--memory-limit", "1GiB")), sys.executable, "-c", FRAGMENTS]
    run = run_command(jobs.fresh(), words)
    assert (run.status, len(run.report["attempts"])) == (0, 2), run.output
    assert [decision.rungs for decision in run.records(Decision) if decision.rungs] == [("allocator",)]


def test_adam_steps_one_tensor_at_a_time_before_anything_is_offloaded(jobs):
    """The weights take 68 MiB. There is room for gradients and two states, and none for a fifth copy."""
    run, roomy = jobs.pair("loop_job", optimizer="adam", width=512, layers=6, room=256, steps=3, lengths=(8, 8))
    run.assert_same_as(roomy, starts=1)
    assert (run.rungs, run.records(Failure)) == ({"single_tensor"}, [])


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=rare)])
def test_every_weight_is_trained_after_a_redo_inside_autocast(jobs, precision):
    job = {**LONG, "room": 70, "autocast": precision, "scaler": precision == "float16", "layers": 6}
    run, roomy = jobs.pair("loop_job", "ladder=[micro_batch]", **job)
    assert (run.status, run.starts, run.rungs) == (0, 1, {"micro_batch"}), run.said
    assert run.drift(roomy) < 2e-2


@rare
@pytest.mark.parametrize("script", ["loop_job", "lightning_job"])
def test_a_redo_and_its_recomputation_draw_the_same_dropout(jobs, script):
    run, roomy = jobs.pair(script, "ladder=[checkpointing]", dropout=0.3, layers=12, **LONG)
    run.assert_same_as(roomy, starts=1)
    assert run.rungs == {"checkpointing"}


@rare
def test_the_newer_switch_for_tf32(jobs):
    run, roomy = jobs.pair("trainer_job", "ladder=[micro_batch]", arguments={"tf32": True}, **LONG)
    assert (run.status, run.starts, run.report["exact"], run.rungs) == (0, 1, True, {"micro_batch"}), run.said
    assert run.drift(roomy) < 2e-2


def test_a_cross_entropy_that_is_an_autograd_function_keeps_its_gradient(jobs):
    """Chunks cannot stand in for its logits, so the batch is split instead."""
    job = {**WIDE, "batch": 4, "long": {"9": 384}, "room": 170, "loss": "function"}
    run, roomy = jobs.pair("loop_job", "ladder=[chunked_loss,micro_batch]", **job)
    run.assert_same_as(roomy)
    assert run.records(Treated)


@rare
def test_so_does_one_that_the_script_calls_itself(jobs):
    job = {**LONG, "layers": 12, "vocabulary": 2000, "room": 170, "loss": "function", "own_loss": True}
    run, roomy = jobs.pair("loop_job", "ladder=[chunked_loss,checkpointing]", api=True, **job)
    run.assert_same_as(roomy)
    assert "chunking the loss caused an error" in run.said


@rare
def test_a_fused_loss_is_not_charged_for_logits(jobs):
    run, roomy = jobs.pair("loop_job", **{**LONG, "vocabulary": 20000, "loss": "fused"})
    run.assert_same_as(roomy, starts=1)
    assert run.records(Failure)[0].footprint.appetite.logits == 0
    assert "chunked_loss" not in run.rungs


@rare
def test_the_jobs_own_refusal_of_expandable_segments_stands(jobs):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
    run, roomy = jobs.pair("trainer_job", "redo=false", variables=variables, **LONG)
    run.assert_same_as(roomy, starts=2)
    assert run.events("end")[0]["allocator"] == "expandable_segments:False"
    assert "allocator" not in run.rungs


@rare
def test_too_many_dropped_tokens_are_not_blamed_on_the_host(jobs):
    run = jobs.guarded("loop_job", "ladder=[micro_batch,max_length]", long={"9": 4096}, room=60, steps=4)
    assert (run.status, "max_dropped" in run.said) == (78, True), run.said
    assert {ended.diagnosis.kind for ended in run.records(AttemptEnded)} == {"device_oom"}
    assert "pinned" not in run.said


@pytest.mark.sim
@pytest.mark.parametrize("host_pids", ["1", pytest.param("", marks=rare)])
def test_the_jobs_own_context_is_no_other_process(jobs, host_pids):
    """It is more than a quarter of this card."""
    variables = {"CUDASIM_MIB": "160", **({"CUDASIM_HOST_PIDS": "1"} if host_pids else {})}
    run, roomy = jobs.pair("loop_job", "redo=false", variables=variables, api=True, long={"9": 1024}, steps=4)
    run.assert_same_as(roomy, starts=2)
    (failure,) = run.records(Failure)
    assert (failure.diagnosis.cause, failure.footprint.foreign) in ((None, 0), ("fragmentation", 0))
    assert not any("wait" in decision.rungs for decision in run.records(Decision))


@rare
def test_a_memory_error_that_the_script_catches_is_found_in_the_allocators_count(jobs):
    run = jobs.guarded("skipping_job", room=100)
    assert (run.status, run.starts, run.report["fidelity"]) == (0, 1, "unverified"), run.said


@rare
def test_logits_that_are_read_after_the_optimizers_step_come_from_a_copy_on_the_host(jobs):
    options = {"habits": ["late_logits"], "rows": 192, "steps": 3, "room": 140}
    run, roomy = jobs.pair("habits_job", "ladder=[micro_batch]", **options)
    run.assert_same_as(roomy, starts=1)
    assert "micro_batch" in run.rungs


@rare
@pytest.mark.parametrize(("place", "resumed_at"), [("perturbed", 0), ("forward", 2)])
def test_perturbed_weights_are_seen_on_the_card(jobs, place, resumed_at):
    options = {"twice": "perturbed", "faults": [{"at": place, "step": 2, "do": "hog"}], "steps": 3, "layers": 2}
    run, roomy = jobs.pair("trainer_job", "redo=false", "timed_share=0%", room=150, **options)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == resumed_at
