"""Activations that are offloaded give the gradient that they would have given in place."""

import copy

import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies import offload, offload_weights
from safelaunch.agent.runtime import tier

INPUTS = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))


class Banked(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bank):
        context.save_for_backward(x, bank)
        return x * bank

    @staticmethod
    def backward(context, gradient):
        x, bank = context.saved_tensors
        result = gradient * bank
        bank.lerp_(x, 0.5)
        return result, None


def correlated(model, hidden):
    spectrum = torch.fft.rfft(hidden, dim=0)
    return torch.fft.irfft(spectrum.roll(1, 1) * spectrum.conj(), dim=0)


def binarised(model, hidden):
    hidden = hidden.tanh()
    hidden.data.sign_()
    return hidden


def banked(model, hidden):
    return Banked.apply(hidden, model.bank)


@pytest.mark.parametrize("middle", [correlated, binarised, banked])
def test_the_same_gradients_and_buffers(worker_with, middle):
    def loss(net):
        return net[1](middle(net, net[0](INPUTS))).tanh().exp().sum()

    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model.register_buffer("bank", torch.ones_like(INPUTS))
    loss(roomy := copy.deepcopy(model)).backward()
    site, before = Loop(worker_with(), model, []).site, sum(tier.spilled.values())
    with offload.applied(site):
        result = loss(model)
    result.backward()
    assert sum(tier.spilled.values()) - before >= 2 * INPUTS.nbytes
    assert model[0].weight.grad.equal(roomy[0].weight.grad) and model.bank.equal(roomy.bank)


def test_weights_that_share_their_values_go_on_doing_so(worker_with):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    model[1].weight.data = model[0].weight.data
    offload_weights.take(Loop(worker_with(), model, []).site)
    model[0].weight.data.zero_()
    assert tier.holds(model[2].weight) and not model[1].weight.any()
