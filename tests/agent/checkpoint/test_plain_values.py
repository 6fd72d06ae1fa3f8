"""Telling whether a tensor of the job's has changed, without reading all of a large one."""

import pytest
import torch

from safelaunch.agent.checkpoint.plain_values import glance


@pytest.mark.parametrize(("rows", "changed"), [(8, 1), (960, 1), (50_000, 128)])
def test_a_glance_sees_a_batch_of_rows_that_keep_their_sums(rows, changed):
    labels = torch.eye(100)[torch.arange(rows) % 100]
    before = glance(labels)
    assert glance(labels.clone()) == before
    picked = torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:changed]
    labels.data[picked] = 0.5 * labels[picked] + 0.5 * labels[picked].roll(1, 1)
    assert glance(labels) != before


@pytest.mark.parametrize(
    "tensor",
    [torch.ones(()), torch.ones(0, 3), torch.ones(1).expand(2**20, 2**20), torch.ones(3, dtype=torch.cfloat)],
    ids=["a number", "empty", "expanded", "complex"],
)
def test_a_glance_takes_any_shape(tensor):
    assert glance(tensor) == glance(tensor.detach())
