"""A model under a remedy is still the script's to copy and to save."""

import copy
import io

import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies import half_weights, offload_weights
from safelaunch.agent.runtime import tier


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"safelaunch.agent" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("remedy", ["offload_weights", "half_weights"])
def test_a_copy_runs_its_own_weights(worker_with, duplicate, remedy):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False), torch.randn(2, 64)
    loop = Loop(worker_with(), model, [])
    offload_weights.take(loop.site) if remedy == "offload_weights" else half_weights.apply(loop.worker, model)
    assert tier.holds(model[0].weight) or model[0].weight.dtype == torch.bfloat16
    before, twin = model(inputs), duplicate(model)
    model[0].weight.zero_()
    assert twin(inputs).equal(before) and not model(inputs).equal(before)


def test_taking_back_a_failed_pass_leaves_an_offload_in_force(worker_with):
    model = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False)
    site = Loop(worker_with(), model, []).site
    before = site.variables()
    offload_weights.take(site)
    before.restore()
    assert "safelaunch_home" in vars(model[0])


class Codebook(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data[3].lerp_(x.mean(0), 1e-3)
        return super().forward(x)


@pytest.mark.parametrize("layer", [Codebook(64, 64), nn.Embedding(64, 64, max_norm=1.0)], ids=["ema", "max_norm"])
def test_what_a_layer_writes_to_its_offloaded_weight_stays(worker_with, layer):
    model = nn.Sequential(layer).requires_grad_(False)
    roomy, inputs = copy.deepcopy(model), torch.ones(2, 64) if isinstance(layer, Codebook) else torch.arange(4)
    offload_weights.take(Loop(worker_with(), model, []).site)
    assert all(model(inputs).equal(roomy(inputs)) for _ in range(3))
    assert tier.holds(layer.weight) and layer.weight.equal(roomy[0].weight)
