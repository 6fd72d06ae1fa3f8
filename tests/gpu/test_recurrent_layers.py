"""cuDNN's recurrent layers have a dropout of their own."""

from types import SimpleNamespace

import pytest
import torch

from safelaunch.agent.remedies import checkpointing
from safelaunch.agent.remedies.sandbox import Sandbox
from safelaunch.agent.runtime import rng

pytestmark = [pytest.mark.gpu, pytest.mark.real]


@pytest.fixture
def used():
    layer, batch = torch.nn.LSTM(16, 16, 2, dropout=0.5).cuda(), torch.randn(8, 4, 16, device="cuda")
    layer(batch)
    return layer, batch


def test_a_recomputation_drops_what_the_first_run_did(used):
    (layer, batch), seen = used, []

    def run(given):
        seen.append(layer(given)[0])
        return seen[-1].square().sum()

    site = SimpleNamespace(strategy=SimpleNamespace(sharded=False))
    for _ in range(2):
        checkpointing.recomputed(run, batch, within=layer, site=site).backward()
    assert [first.equal(second) for first, second in zip(seen, seen[1:])] == [True, False, True]


def test_a_trial_drops_nothing(used):
    layer, batch = used
    torch.manual_seed(0)  # so that the state of its dropout is made anew
    with Sandbox(()):
        first, second = (torch.autograd.grad(layer(batch)[0].sum(), layer.weight_ih_l0)[0] for _ in range(2))
    assert torch.allclose(first, second, rtol=1e-4, atol=1e-6)


def test_an_operation_that_is_tried_again_leaves_the_dropout_alone(used):
    layer, batch = used
    found = []
    for is_rewound in (False, True):
        torch.manual_seed(0)
        layer(batch)
        if is_rewound:
            rng.rewinder(batch.device)()
        found.append(layer(batch)[0])
    assert torch.equal(*found)
