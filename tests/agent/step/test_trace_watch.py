"""A forward that writes to a tensor of the model's, and runs a second time after a failure."""

import copy
import queue

import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.step import backward
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.core.memory import Footprint
from safelaunch.core.records import Unverified

STEPS = 5


class Student(nn.Module):
    def __init__(self, width, begins):
        super().__init__()
        self.layer, self.teacher = nn.Linear(8, 8), nn.Parameter(torch.ones(width))
        self.begins, self.forward_errors, self.backward_errors = begins, queue.SimpleQueue(), queue.SimpleQueue()

    def forward(self, rows, step):
        if step >= self.begins:
            self.teacher.data.mul_(0.5)
        output = self.layer(rows).tanh()
        raise_the_next(self.forward_errors)
        output.register_hook(lambda _: raise_the_next(self.backward_errors))
        return output + 0


def raise_the_next(errors):
    if not errors.empty():
        raise errors.get()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("width", "begins", "is_doubted"),
    [(8, 0, False), (8, STEPS, False), (8, 3, True), (2**17, 0, True), (2**17, STEPS, False)],
    ids=["always", "never", "after a warm-up", "too large to copy", "large and never"],
)
def test_the_write_is_taken_back_or_owned_up_to(worker_with, monkeypatch, phase, width, begins, is_doubted):
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)  # so that it is put back
    backward.install(worker := worker_with(ladder=("allocator",)))
    monkeypatch.setattr(worker, "write", (written := []).append)
    model = Student(width, begins)
    expected = copy.deepcopy(model.teacher.data) * 0.5 ** (STEPS - begins)
    loop = Loop(worker, model, [torch.optim.SGD(model.layer.parameters(), 0.1)])
    loop.footprint = lambda card=None: Footprint("cpu", 2**18, appetite=loop.site.meter.appetite)
    loop.training.planner.needs_no_care = lambda _: False
    interceptor = Interceptor(loop.training, model._call_impl)
    errors = getattr(model, f"{phase}_errors")
    for step in range(STEPS):
        if step == STEPS - 1:
            errors.put(MemoryError())
        loss = interceptor.forward((torch.ones(4, 8), step), {}).sum()
        interceptor.backward(loss.backward, loss, simple=True)
    assert errors.empty()
    doubts = [each for each in written if isinstance(each, Unverified) and "`teacher`" in each.detail]
    assert (bool(doubts), model.teacher.equal(expected)) == (is_doubted, not is_doubted)
