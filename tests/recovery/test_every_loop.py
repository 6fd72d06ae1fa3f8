"""The rows of the table in docs/frameworks.md. A plan with no room at all puts every rung on every batch at once."""

import importlib.util

import pytest

from safelaunch.core.memory import Appetite, Budget
from safelaunch.core.policy import Policy
from safelaunch.core.records import Checked, Lossy, Notice, Remedies

NO_ROOM = Budget(0, 0, Appetite(activations=16e3, block=2e3, boundaries=1e3, logits=4e3))
JOB = {"layers": 2, "steps": 2, "samples": 32, "lengths": (200, 300), "accumulation": 2}
TWO = {"ranks": 2, "launcher": "torchrun"}
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 100}
LOOPS = {
    "trainer_ddp": ("trainer_job", TWO),
    "trainer_zero2": ("trainer_job", {**TWO, "zero": {"stage": 2}}),
    "trainer_zero3": ("trainer_job", {**TWO, "zero": ZERO_3}),
    "trainer_fsdp": ("trainer_job", {**TWO, "fsdp": 2}),
    "handwritten_ddp": ("loop_job", {**TWO, "on": "ddp"}),
    "handwritten_fsdp": ("loop_job", {**TWO, "on": "fsdp"}),
    "handwritten_accelerate": ("loop_job", {"on": "accelerate"}),
    "handwritten_zero3": ("loop_job", {**TWO, "on": "deepspeed", "zero": ZERO_3}),
    "lightning": ("lightning_job", {}),
    "lightning_ddp": ("lightning_job", {**TWO, "arguments": {"strategy": "ddp"}}),
    "composer": ("composer_job", {}),
    "composer_ddp": ("composer_job", TWO),
}
pytestmark = [pytest.mark.variation, pytest.mark.without_spill]


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.two_ranks] * ("ranks" in LOOPS[n][1])) for n in LOOPS])
def loop(request):
    script, options = LOOPS[request.param]
    if script == "composer_job" and not importlib.util.find_spec("composer"):
        pytest.skip("needs Composer")
    return script, {**JOB, **options}


def test_all_exact_rungs_together_give_the_same_weights(jobs, loop):
    script, options = loop
    settings = {"small_buckets": True, "offload_optimizer": True} if "zero" in options else {}
    run = jobs.planned(script, Remedies(settings, NO_ROOM), **options)
    assert run.status == 0, run.output[-6000:]
    assert not run.records(Notice)
    assert run.rungs >= {"micro_batch", "checkpointing", "chunked_loss", "offload", *settings}
    assert run.drift(jobs.roomy(script, **options)) < 1e-3


def test_most_split_batches_are_not_checked(jobs, loop):
    script, options = loop
    options.update(steps=6, samples=96, lengths=(64, 64))
    run = jobs.planned(script, Remedies(budget=NO_ROOM), Policy(ladder=("micro_batch",)), **options)
    assert (run.status, run.report["fidelity"]) == (0, "verified"), run.output[-6000:]
    assert {check.step for check in run.records(Checked)} == {0, 1, 3}  # batches 1 and 2, 4, and 8


def test_max_length_cuts_and_is_counted(jobs, loop):
    script, options = loop
    policy = Policy(ladder=("micro_batch", "max_length"), min_length=64, max_dropped=1.0)
    run = jobs.planned(script, Remedies(budget=NO_ROOM, lossy=True), policy, **options)
    assert (run.status, run.steps) == (0, [1, 2]), run.output[-6000:]
    assert all(record.dropped_tokens >= 4 * (200 - 64) for record in run.records(Lossy))
    assert "max_length" in run.rungs
    assert all(weight.isfinite().all() for weight in run.weights("final").values())


@pytest.mark.two_ranks
@pytest.mark.parametrize("options", [{"on": "deepspeed", "zero": {"stage": 2}}, {"on": "fsdp"}, {"on": "fsdp1"}])
def test_a_wrapper_is_ready_for_backward_when_the_script_makes_its_loss_from_chunks(jobs, options):
    job = {**JOB, **TWO, **options, "own_loss": True}
    run = jobs.planned("loop_job", Remedies(budget=NO_ROOM), Policy(ladder=("chunked_loss",)), **job)
    assert (run.status, run.rungs) == (0, {"chunked_loss"}), run.output[-6000:]
    assert run.drift(jobs.roomy("loop_job", **job)) < 1e-3
