import os
import subprocess
import sys
import types

import psutil
import pytest

from safelaunch.core.control import Heartbeat
from safelaunch.core.journal import Journal
from safelaunch.core.policy import Policy
from safelaunch.core.records import Hello, Training
from safelaunch.core.workers import Worker
from safelaunch.supervise.sampler import Sampler
from safelaunch.watch import host
from safelaunch.watch.cgroup import Usage
from safelaunch.watch.node import Node


@pytest.mark.parametrize(("total", "forecast", "stops"), [(1000, True, True), (1000, False, False), (85, True, False)])
def test_a_leak_that_would_fill_the_host_is_stopped_late_but_in_time(tmp_path, total, forecast, stops):
    node = Node({}, tmp_path)
    session = types.SimpleNamespace(node=node, journal=Journal(tmp_path, "node-0"), policy=Policy(forecast=forecast))
    sampler = Sampler(session, types.SimpleNamespace(processes=list))
    training = Training("fake", "single", "cpu", total_steps=total, can=("rescue", "resume"))
    worker, told, stopped_at = Worker(Hello(1, "host", "s", "t.py"), 0, 0, training), [], []
    for step in range(1, min(total, 90)):
        node.usage = lambda step=step: Usage(100 + 10 * step, 1000)
        worker.heartbeat = Heartbeat(step, step, step)
        told += filter(None, [sampler.look([worker])])
        stopped_at += [step] * sampler.acted
    assert [record.full_at_step for record in told] == [90] * (total > 90)
    assert 70 < stopped_at[0] < 88 if stops else not stopped_at


@pytest.mark.parametrize(("own_rate", "is_told"), [(0, False), (1, False), (9, True)])
def test_growth_is_the_jobs_only_if_its_own_processes_grow(tmp_path, monkeypatch, own_rate, is_told):
    node = Node({}, tmp_path)
    session = types.SimpleNamespace(node=node, journal=Journal(tmp_path, "node-0"), policy=Policy())
    sampler = Sampler(session, types.SimpleNamespace(processes=list))
    training = Training("fake", "single", "cpu", can=("rescue", "resume"))
    worker, told = Worker(Hello(1, "host", "s", "t.py"), 0, 0, training), []
    for step in range(1, 90):
        node.usage = lambda step=step: Usage(100 + 10 * step, 1000)
        monkeypatch.setattr(host, "held", lambda _, step=step: 50 + own_rate * step)
        worker.heartbeat = Heartbeat(step, step, step)
        told += filter(None, [sampler.look([worker])])
    assert (bool(told), sampler.acted) == (is_told, is_told)


def test_what_a_process_holds_follows_the_memory_that_it_fills():
    """In a new process, since this one may fill memory that it has freed and still holds."""
    script = "print(); input(); filled = b'x' * 2**25; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        sizes = []
        while child.stdout.readline():
            sizes.append(host.held([psutil.Process(child.pid)]))
            os.write(child.stdin.fileno(), b"\n")
    assert sizes[1] - sizes[0] == pytest.approx(2**25, rel=0.25)
