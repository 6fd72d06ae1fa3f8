import signal
import weakref

import pytest
import torch

from safelaunch.agent.runtime import failures
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import codec, journal
from safelaunch.core.folder import PLAN_VARIABLE, RunFolder
from safelaunch.core.policy import Policy
from safelaunch.core.records import Plan


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.plan(1).parent.mkdir(parents=True)
    codec.store(folder.plan(1), Plan(1, Policy()))
    monkeypatch.setenv(PLAN_VARIABLE, str(folder.plan(1)))
    return folder


def test_a_fault_in_a_hook_is_recorded_without_its_secret(folder):
    with Worker().guard("tracker"):
        raise ConnectionError("no answer from https://me:hunter2hunter2@tracker.example/api")
    (entry,) = journal.read(folder.journal)
    assert "https://me:***@tracker.example" in entry.record.text


def test_a_hook_keeps_nothing_that_the_jobs_signal_handler_raises(folder):
    def handler(number, frame):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(RuntimeError, match="DataLoader"), Worker().guard("adopting"):
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert not journal.read(folder.journal)


def test_an_error_that_is_its_own_cause_is_recorded(folder):
    worker, error = Worker(), MemoryError("out of memory")
    error.__cause__ = error.__context__ = error
    with worker.guard("failure"):
        failures.fatal(worker, error)
    assert failures.recorded(error).diagnosis.kind == "host_oom"


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_fatal_lack_of_memory_lets_go_of_the_activations_before_it_is_read(folder, is_hooked):
    seen = []

    class Greedy(torch.nn.Module):
        def forward(self, given):
            seen.append(weakref.ref(given))
            return torch.empty(2**60, dtype=torch.uint8)

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), Greedy())
    if is_hooked:  # torch then calls the layer from a closure
        model[1].register_forward_hook(lambda *_: None)
    try:
        model(torch.ones(2)).sum().backward()
    except RuntimeError as error:
        failures.fatal(Worker(), error)
        assert (seen[0](), failures.recorded(error).diagnosis.phase) == (None, "forward")
    assert seen
