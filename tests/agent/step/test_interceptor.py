"""A backward that fails once, where the script makes the loss from the model's output."""

import copy
import queue

import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.step import backward
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.core.memory import Footprint
from safelaunch.core.records import Treated


@pytest.fixture
def step_with(worker_with, monkeypatch):
    """Gives the record of the step's redo, having compared its gradient with that of a plain one."""
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)  # so that it is put back

    def step(dropout, *, script_draws=False, listens=False):
        def train(call):
            torch.manual_seed(1)
            output = call(torch.randn(16, 64, 8))
            return (output - (torch.randn_like(output) if script_draws else 1)).square().mean()

        def fail_once(module, args, output):
            if output.requires_grad:
                output.register_hook(lambda _: raise_the_next())

        def raise_the_next():
            if not errors.empty():
                raise errors.get()

        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4)))
        train(roomy := copy.deepcopy(model)).backward()
        errors = queue.SimpleQueue()  # a redo would fill a list again
        errors.put(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 MiB"))
        backward.install(worker := worker_with(ladder=("micro_batch", "checkpointing")))
        monkeypatch.setattr(worker, "write", (written := []).append)
        loop = Loop(worker, model, [])
        loop.footprint = lambda card=None: Footprint("cuda", 2**18, appetite=loop.site.meter.appetite)
        interceptor = Interceptor(loop.training, model._call_impl)
        inner = queue.SimpleQueue()
        with model[1].register_forward_hook(fail_once), model[0].register_forward_hook(lambda *a: inner.put(a[2])):
            loss = train(lambda given: interceptor.forward((given,), {}))
        if listens:
            inner.get().register_hook(lambda gradient: gradient / 2)
        interceptor.backward(loss.backward, loss, simple=True)
        assert errors.empty()
        torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (model, roomy)))
        return next(record for record in written if isinstance(record, Treated))

    return step


@pytest.mark.parametrize("script_draws", [False, True])
def test_without_dropout_it_is_split_in_place_whatever_the_script_draws(step_with, script_draws):
    assert "micro_batch" in step_with(0, script_draws=script_draws).treatment.rungs


def test_with_dropout_it_is_redone_whole_and_with_the_same_masks(step_with):
    redo = step_with(0.3)
    assert redo.treatment.rungs == ("checkpointing",) and redo.peak_bytes


def test_a_split_gives_no_peak_since_its_parts_hold_nothing_when_forward_ends(step_with):
    assert step_with(0).peak_bytes is None


def test_it_is_not_redone_if_the_script_has_hooked_a_tensor_inside_the_model_since(step_with):
    with pytest.raises(torch.OutOfMemoryError):
        step_with(0.0, listens=True)
