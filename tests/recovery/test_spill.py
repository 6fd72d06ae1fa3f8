"""The default ladder: what does not fit spills, in one start and with the very same weights."""

import pytest

from safelaunch.core.records import Checked, Decision, Failure, Lossy, Spilled, Treated
from tests.harness import JOBS, PYTHON, ROOT, guarded_words, run_command

rare = pytest.mark.variation
TWO = {"ranks": 2, "launcher": "torchrun"}
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 100}
DEEP = {"layers": 12, "steps": 4, "room": 110}
# The script and its options. The long sample is in the third step, on the last rank.
LOOPS = {
    "trainer": ("trainer_job", {"long": {"11": 1024}}),
    "trainer_ddp": ("trainer_job", {**TWO, "long": {"23": 1024}}),
    "trainer_zero1": ("trainer_job", {**TWO, "zero": {"stage": 1}, "long": {"23": 1024}}),
    "trainer_zero2": ("trainer_job", {**TWO, "zero": {"stage": 2}, "long": {"23": 1024}}),
    "trainer_zero3": ("trainer_job", {**TWO, "zero": ZERO_3, "long": {"23": 1024}}),
    "trainer_fsdp2": ("trainer_job", {**TWO, "fsdp": 2, "long": {"23": 1024}}),
    "handwritten": ("loop_job", {"long": {"11": 1024}, "dropout": 0.1, "own_loss": True}),
    "handwritten_ddp": ("loop_job", {**TWO, "on": "ddp", "long": {"23": 1024}}),
    "handwritten_zero3": ("loop_job", {**TWO, "on": "deepspeed", "zero": ZERO_3, "long": {"23": 1024}}),
    "handwritten_fsdp2": ("loop_job", {**TWO, "on": "fsdp", "long": {"23": 1024}}),
    "batch_norm": ("loop_job", {"model": "vision", "long": {"11": 160}}),
    "lightning": ("lightning_job", {"long": {"11": 1024}}),
    "composer": ("composer_job", {"long": {"11": 1024}}),
}
USUAL = ("trainer", "handwritten")


def assert_identical(run, roomy):
    run.assert_same_as(roomy, starts=1)
    assert run.drift(roomy) == 0, run.said


def metrics(run):
    return [event["value"] for event in run.events("metric")]


@pytest.mark.parametrize(
    ("script", "options"),
    [pytest.param(*LOOPS[n], id=n, marks=[rare] * (n not in USUAL)) for n in LOOPS],
)
def test_one_long_sample(jobs, script, options):
    run, roomy = jobs.pair(script, **DEEP, **options)
    assert_identical(run, roomy)
    assert [(record.step, record.work) for record in run.records(Spilled)] == [(2, "a batch")], run.said
    assert not run.records(Failure) and run.report["rungs"] == ["spill"]
    assert "did not fit" in run.said and run.report["advice"]["text"]


@rare
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_the_scripts_own_checkpointing(jobs, reentrant):
    own = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    run, roomy = jobs.pair("trainer_job", layers=80, steps=3, room=100, long={"11": 640}, arguments=own)
    assert_identical(run, roomy)
    assert run.records(Spilled)


@rare
def test_a_compiled_model_fails_first_and_then_spills_uncompiled(jobs):
    compiled = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    run, roomy = jobs.pair("trainer_job", layers=4, steps=4, room=150, long={"11": 2560}, arguments=compiled)
    run.assert_same_as(roomy, starts=1)
    assert run.records(Decision)[0].rungs == ("spill",) and run.records(Spilled), run.said


@pytest.mark.parametrize(
    ("script", "options"),
    [
        pytest.param("trainer_job", {}, marks=rare),
        pytest.param("loop_job", {**TWO, "on": "fsdp"}, marks=rare),
        pytest.param("trainer_job", {**TWO, "zero": ZERO_3}, marks=rare),
    ],
)
def test_where_every_batch_spills_the_ranks_move_to_a_faster_remedy(jobs, script, options):
    job = {"layers": 12, "lengths": (200, 256), "batch": 12, "samples": 240, "steps": 7, "room": 100}
    run, roomy = jobs.pair(script, **job, **options)
    run.assert_same_as(roomy, starts=1)
    assert "memory keeps running short" in run.said and run.records(Treated), run.said
    assert {record.passed for record in run.records(Checked)} == {True}, run.said
    assert max(record.step for record in run.records(Spilled)) < 6, run.said


def test_a_second_model_is_split_and_the_batch_is_left_alone(jobs):
    run, roomy = jobs.pair("beside_job", case="decoding", room=150)
    assert_identical(run, roomy)
    assert metrics(run) == pytest.approx(metrics(roomy), rel=1e-6)
    assert set(run.report["rungs"]) <= {"eval_batch", "spill"} and run.report["rungs"]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("coupled", "its samples depend on each other"),
        pytest.param("in_place", "it changes its input in place", marks=rare),
        pytest.param("counting", "it changes its `5.num_batches_tracked`", marks=rare),
        pytest.param("hooked", "a hook listens", marks=rare),
    ],
)
def test_one_that_would_come_out_differently_is_not(jobs, habit, why):
    run = jobs.guarded("beside_job", "max_attempts=1", case="decoding", habit=habit, room=150)
    assert run.status == 78 and why in run.said, run.said
    assert metrics(run) == []


@rare
def test_a_teacher_inside_the_step(jobs):
    run, roomy = jobs.pair("beside_job", case="teaching", room=120)
    run.assert_same_as(roomy, starts=1)
    assert set(run.report["rungs"]) <= {"eval_batch", "spill"} and run.report["rungs"]


GENERATION = {"case": "generating", "layers": 6, "width": 128, "lengths": (128, 128), "steps": 4, "room": 180}


def test_generation_in_an_evaluation(jobs):
    run, roomy = jobs.pair("beside_job", **GENERATION)
    assert_identical(run, roomy)
    assert metrics(run) == pytest.approx(metrics(roomy), rel=1e-6)
    assert "generation" in run.said
    assert run.report["fidelity"] == "identical" or run.report["checks"]


@rare
@pytest.mark.cpu
def test_a_split_of_generation_that_samples_is_not_called_exact(jobs):
    run = jobs.guarded("beside_job", sample=True, **GENERATION)
    assert run.status == 0 and "it draws random numbers" in run.records(Lossy)[0].detail, run.said


@rare
@pytest.mark.cpu
def test_each_part_of_a_generation_finds_the_scripts_processors_new_and_the_run_is_in_doubt(jobs):
    run, roomy = jobs.pair("beside_job", **{**GENERATION, "case": "budgeted"})
    assert (run.status, run.report["fidelity"], metrics(run)) == (0, "unverified", metrics(roomy)), run.said


@rare
def test_the_logits_for_compute_metrics_go_down_a_tier(jobs):
    run, roomy = jobs.pair("beside_job", case="piling", layers=1, vocabulary=20000, steps=2, room=130)
    assert_identical(run, roomy)
    assert metrics(run) == metrics(roomy) and "the predictions for compute_metrics are large" in run.said


UNFOLLOWED = """
import torch, common
chosen = common.options()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()) for _ in range(24)))
model.to(common.DEVICE)
common.keep(chosen, "initial", model)
common.cap(chosen.room)
for rows in (8, 8, 2**15, 8):
    model(torch.ones(rows, 32, device=common.DEVICE)).square().mean().backward()
    for weight in model.parameters():
        weight.data -= weight.grad
        weight.grad = None
common.keep(chosen, "final", model)
"""


def test_a_job_whose_loop_is_not_recognised_is_relaunched_to_spill(jobs):
    script, path = jobs.folder / "unfollowed.py", {"PYTHONPATH": f"{ROOT}:{JOBS}"}
    script.write_text(UNFOLLOWED)
    run = run_command(jobs.fresh(), [*guarded_words(), PYTHON, str(script), '{"room": 100}'], **path)
    roomy = run_command(jobs.fresh(), [PYTHON, str(script), "{}"], **path)
    assert (run.status, run.starts, run.drift(roomy), bool(run.records(Spilled))) == (0, 2, 0, True), run.said
    assert "loading the model" not in run.said
