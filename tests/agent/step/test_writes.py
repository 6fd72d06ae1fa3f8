"""Writes to a tensor in a split batch between two checks."""

import pytest
import torch

from safelaunch.agent.runtime.traces import Variables
from safelaunch.agent.step.writes import Tensors


def watched():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("centre", torch.zeros(8))
    model.average, model.cache, model.unknown = torch.zeros(8), torch.zeros(4), torch.full((8,), torch.nan)
    return model, Tensors(Variables(model), lambda _: True)


BESIDE = {
    "nothing": lambda model: None,
    "a cache grows": lambda model: setattr(model, "cache", torch.ones(6)),
    "a cache is made": lambda model: setattr(model, "table", torch.ones(6)),
    "a cache is dropped": lambda model: setattr(model, "cache", None),
}
WRITES = {
    "in place": lambda model: model.average[0].add_(1),
    "through data": lambda model: model.average.data.add_(1),
    "to a buffer through data": lambda model: model.centre.data.add_(1),
    "a new buffer": lambda model: setattr(model, "centre", model.centre + 1),
}


@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen_whatever_else_the_batch_does(write, beside):
    model, tensors = watched()
    BESIDE[beside](model)
    assert not tensors.have_changed()
    WRITES[write](model)
    assert tensors.have_changed()
    tensors.note()
    assert not tensors.have_changed()
