"""An NCCL collective returns at once, so the peer of a failed rank goes on while its card waits.

Each fault comes after a pause, in which the peer gets as far as it can.
"""

import shlex

import pytest

from safelaunch.core.records import Saved, Training
from tests.harness import guarded_words, job_words, run_command

pytestmark = [pytest.mark.without_spill, pytest.mark.gpu, pytest.mark.two_ranks]

JOB = {"launcher": "torchrun", "ranks": 2, "layers": 2, "steps": 6, "optimizer": "adam", "api": True, "waits": False}
KINDS = {
    "ddp": {"on": "ddp"},
    "fsdp1": {"on": "fsdp1"},
    "fsdp2": {"on": "fsdp"},
    "zero1": {"on": "deepspeed", "zero": {"stage": 1}},
    "zero2": {"on": "deepspeed", "zero": {"stage": 2}},
    "zero3": {"on": "deepspeed", "zero": {"stage": 3, "stage3_param_persistence_threshold": 100}},
}


def kinds(*usual):
    rare = {name: [pytest.mark.variation] * (name not in usual) for name in KINDS}
    return pytest.mark.parametrize("job", [pytest.param({**JOB, **KINDS[n]}, id=n, marks=rare[n]) for n in KINDS])


def late(action, at="backward", **more):
    return [{"at": at, "step": 3, "rank": 1, "do": action, "after": 2, **more}]


def assert_only_whole_checkpoints_are_announced(run):
    resumed = run.records(Training)[-1].step
    assert all(int(line.split("saved step ")[1].split()[0]) <= resumed for line in first_saves(run)), run.said


def first_saves(run):
    return [line for line in run.said.partition("attempt 2")[0].splitlines() if "saved step " in line]


@kinds("ddp", "fsdp2", "zero1")
def test_a_rescue_saves_the_step_that_the_cards_have_finished(jobs, job):
    run, roomy = jobs.pair("loop_job", "redo=false", faults=late("hog"), room=150, **job)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)  # the peer's host had counted steps that never ran
    assert {record.step for record in run.records(Training)} == {0, 3}
    assert {record.step for record in run.records(Saved) if record.reason == "rescue"} == {3}


@kinds("ddp")
def test_a_killed_rank(jobs, job):
    run, roomy = jobs.pair("loop_job", faults=late("kill"), **job)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == (3 if job["on"] == "ddp" else 0)  # a shard dies with its rank
    assert_only_whole_checkpoints_are_announced(run)
    assert "rescue_deadline" not in run.said


@pytest.mark.variation
def test_a_peer_whose_optimizer_would_fill_the_launch_queue_still_saves(jobs):
    job = {**JOB, "on": "fsdp", "layers": 24, "width": 16, "steps": 4}
    fault = {**late("hog")[0], "step": 2}
    run, roomy = jobs.pair("loop_job", "ladder=[allocator]", room=150, faults=[fault], **job)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == 2, run.said


@kinds()
def test_a_frozen_rank(jobs, job):
    run, roomy = jobs.pair("loop_job", "hang_timeout=15s", faults=late("freeze"), **job)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == (3 if job["on"] == "ddp" else 0)
    assert_only_whole_checkpoints_are_announced(run)


@kinds()
def test_sigterm_while_the_peer_is_ahead(jobs, job):
    words = [*guarded_words(), *job_words("loop_job", faults=late("preempt", seconds=2), **job)]
    folder, script = jobs.fresh(), ["sh", "-c", f"echo $$ > job.pid; exec {shlex.join(words)}"]
    stopped = run_command(folder, script)
    assert (stopped.status, len(first_saves(stopped))) == (75, 1), stopped.output[-6000:]
    run = run_command(folder, script)
    run.assert_same_as(jobs.roomy("loop_job", **job), starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step >= 3


@pytest.mark.parametrize(
    "job", [{**JOB, **KINDS["ddp"]}, pytest.param({**JOB, **KINDS["fsdp2"]}, marks=pytest.mark.variation)]
)
def test_weights_behind_an_aborted_collective_are_never_saved(jobs, job):
    """torch's watchdog gives up on the slow rank and lets the process live, whose queued steps then run."""
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    faults = late("kill", after=14)
    run, roomy = jobs.pair("loop_job", faults=faults, variables=variables, timeout=8, **job)
    assert "Watchdog caught collective operation timeout" in run.output
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step <= 3


@pytest.mark.sim
@pytest.mark.parametrize(
    ("script", "job"),
    [("loop_job", {**JOB, "on": "ddp"}), pytest.param("trainer_job", JOB, marks=pytest.mark.variation)],
)
def test_a_healthy_step_waits_for_the_card_no_more_often(jobs, script, job):
    def waits(run):
        counts = (
            [e["syncs"] for e in run.events("step")]
            if script == "loop_job"
            else [e["count"] for e in run.events("syncs")]
        )
        return counts[-1] - counts[1]

    run, roomy = jobs.pair(script, **job)
    run.assert_same_as(roomy, starts=1)
    assert waits(run) == waits(roomy)


@pytest.mark.variation
def test_a_killed_rank_with_a_seed_of_its_own_draws_what_it_would_have(jobs):
    job = {**JOB, "on": "ddp", "own_seed": True, "dropout": 0.1, "lengths": (16, 16)}
    run, roomy = jobs.pair("loop_job", faults=late("kill"), **job)
    run.assert_same_as(roomy, starts=2, no_step_twice=False)
    assert run.records(Training)[-1].step == 3
