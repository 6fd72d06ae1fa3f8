import pytest

from safelaunch.core.control import Heartbeat
from safelaunch.core.journal import Entry
from safelaunch.core.records import (
    BuildLock,
    Diagnosis,
    Exited,
    Failure,
    Hello,
    Progress,
    Reaped,
    Saved,
    Trained,
    Training,
)
from safelaunch.core.workers import Roster


def roster_of(*events):
    roster = Roster()
    for time, (writer, record) in enumerate(events):
        roster.learn(Entry(record, time, 1, writer))
    return roster


def hello(pid, stage="s"):
    return Hello(pid, "host", stage, "train.py")


def test_a_launchers_word_may_come_before_the_workers_own():
    roster = roster_of(("launcher", Reaped(5, "host", -9)), ("launcher", Reaped(6, "host", 1)), ("a", hello(5)))
    assert ([(worker.status, worker.alive) for worker in roster.workers], roster.others) == ([(-9, False)], [1])


def test_a_stage_that_runs_again_replaces_its_earlier_launch():
    roster = roster_of(("a", hello(1)), ("a", Exited(1)), ("b", hello(2, "t")), ("c", hello(3)))
    assert [[worker.hello.pid for worker in group] for group in roster.stages()] == [[2], [3]]


@pytest.mark.parametrize(
    ("error", "status", "last"),
    [
        ("subprocess.CalledProcessError: torchrun", 1, 2),
        ("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", 1, 2),
        ("subprocess.CalledProcessError: cp", 0, 1),
        ("KeyError", 1, 1),
    ],
)
def test_a_program_that_only_passes_on_the_failure_of_its_ranks_is_not_the_last_stage(error, status, last):
    failure = Failure(Diagnosis("error", evidence=(error,)), error)
    roster = roster_of(("a", hello(1)), ("b", hello(2, "t")), ("b", Exited(status)), ("a", failure), ("a", Exited(1)))
    assert roster.stages()[-1][0].hello.pid == last


@pytest.mark.parametrize("end", [Exited(-15), Failure(Diagnosis("preempted"), "SignalException")])
def test_nor_is_one_that_is_stopped_with_its_ranks(end):
    roster = roster_of(("a", hello(1)), ("b", hello(2, "t")), ("b", Exited(-15)), ("a", end))
    assert roster.stages()[-1][0].hello.pid == 2


def test_a_process_lives_on_as_the_program_that_it_has_executed():
    (worker,) = roster_of(("a", hello(1)), ("a", Exited()), ("a", hello(1, "t"))).workers
    assert (worker.alive, worker.hello.stage) == (True, "t")


def test_a_released_lock_is_forgotten():
    locks = [("a", BuildLock(path, held)) for path, held in (("x", True), ("y", True), ("x", False))]
    assert roster_of(("a", hello(1)), *locks).workers[0].locks == {"y"}


BEGUN = Training("fake", "single", "cpu")


@pytest.mark.parametrize(
    ("records", "step", "seen", "phase"),
    [
        ((), None, "load", "load"),
        ((BEGUN, Progress(2, 0)), 5, "eval", "eval"),
        ((BEGUN, Trained(8)), None, "save", "save"),
        ((BEGUN, Progress(2, 0)), None, "init", None),
        ((BEGUN, Progress(2, 0)), 1, "save", None),
    ],
)
def test_a_heartbeat_gives_the_phase_unless_the_records_are_ahead_of_it(records, step, seen, phase):
    (worker,) = roster_of(("a", hello(1)), *(("a", record) for record in records)).workers
    worker.heartbeat = Heartbeat(1, 1, step, seen)
    assert worker.phase == phase


@pytest.mark.parametrize(("world", "step"), [(2, 13), (1, 10)])
def test_a_killed_rank_had_reached_the_step_that_another_has_saved(world, step):
    training = Training("trainer", "ddp", "cpu", step=10, world=world)
    begun = [event for name, pid in (("a", 1), ("b", 2)) for event in ((name, hello(pid)), (name, training))]
    assert roster_of(*begun, ("b", Saved(13, "path", "rescue"))).workers[0].step == step
