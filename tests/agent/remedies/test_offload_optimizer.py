import copy
import types

import pytest
import torch
from torch import nn

from safelaunch.agent.remedies import offload_optimizer, single_tensor
from safelaunch.agent.remedies.offload_optimizer import StateOffload
from safelaunch.agent.remedies.zero import adam_on_the_host
from safelaunch.agent.runtime import tier
from safelaunch.core.policy import Policy

pytestmark = pytest.mark.slow  # the first optimizer imports torch's compiler


def train(model, optimizer, steps):
    for step in steps:
        for index, layer in enumerate(model):
            layer.requires_grad_(index != step % 3)
        model(torch.full((2, 48), 1.0 + step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def twins():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(3)))
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("AdamW", {}), ("AdamW", {"fused": True}), ("SGD", {"momentum": 0.9})])
def test_the_same_steps_also_across_a_save(tmp_path, kind, options, everything):
    worker = types.SimpleNamespace(policy=Policy(offload_dir=str(tmp_path)))
    plain, offloaded = twins()
    train(plain, getattr(torch.optim, kind)(plain.parameters(), 1e-2, **options), range(6))
    saved = None
    for steps in (range(3), range(3, 6)):
        optimizer, seen = getattr(torch.optim, kind)(offloaded.parameters(), 1e-2, **options), []
        StateOffload(worker, optimizer).everything = everything
        optimizer.register_step_post_hook(lambda *_, seen=seen: seen.append(True))
        if saved:
            optimizer.load_state_dict(saved)
        train(offloaded, optimizer, steps)
        saved = copy.deepcopy(optimizer.state_dict())
        assert len(seen) == 3
    torch.testing.assert_close(list(offloaded.parameters()), list(plain.parameters()), rtol=0, atol=0)
    below = [any(map(tier.holds, optimizer.state[layer.weight].values())) for layer in offloaded]
    assert below == [everything, everything, True]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("decoupled", [True, False])
def test_the_stand_in_for_fused_adam_is_adam(decoupled):
    plain, other = twins()
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    train(plain, kind(plain.parameters(), 1e-2, weight_decay=0.1), range(5))
    fused = kind(other.parameters(), 1e-2, weight_decay=0.1)
    fused.adam_w_mode, fused.param_groups[0]["bias_correction"] = decoupled, True
    fused.step = lambda: adam_on_the_host(fused)
    train(other, fused, range(5))
    torch.testing.assert_close(list(other.parameters()), list(plain.parameters()))


def test_a_hook_that_is_registered_later_still_comes_before_the_step(tmp_path):
    models = twins()
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2) for each in models]
    StateOffload(types.SimpleNamespace(policy=Policy(offload_dir=str(tmp_path))), optimizers[1]).everything = True
    for model, optimizer in zip(models, optimizers):
        optimizer.register_step_pre_hook(lambda *_, model=model: nn.utils.clip_grad_value_(model.parameters(), 1e-3))
        train(model, optimizer, range(4))
    torch.testing.assert_close(*(list(each.parameters()) for each in models), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("remedy", [offload_optimizer, single_tensor])
@pytest.mark.parametrize("times", [1, 2])
def test_a_weight_that_is_listed_twice_is_not_stepped_in_turn(remedy, times):
    optimizer = torch.optim.AdamW([nn.Parameter(torch.ones(2))] * times)
    strategy = types.SimpleNamespace(optimizers=[optimizer], memory=types.SimpleNamespace(name="cuda"))
    assert bool(remedy.obstacle(types.SimpleNamespace(strategy=strategy))) == (times == 2)
