"""Our checkpointing of blocks that lie inside a checkpoint of the job's own."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from safelaunch.agent.remedies import checkpointing
from safelaunch.agent.runtime.traces import Variables


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("lasts_through_backward", [False, True])
def test_the_gradient_is_the_same_and_nothing_stays_on_the_blocks(is_reentrant, lasts_through_backward):
    def loss(net):
        torch.manual_seed(1)
        return checkpoint(net, torch.randn(8, 8, requires_grad=True), use_reentrant=is_reentrant).square().mean()

    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2)) for _ in range(3)))
    loss(roomy := copy.deepcopy(model)).backward()
    with contextlib.ExitStack() as stack:
        site = SimpleNamespace(blocks=list(model), strategy=SimpleNamespace(sharded=False))
        stack.enter_context(checkpointing.applied(site))
        result = loss(model)
        if not lasts_through_backward:  # as where the script calls backward itself
            stack.close()
        result.backward()
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), roomy.parameters()))
    assert not any("forward" in vars(block) for block in model)


def test_a_librarys_private_attribute_that_was_none_is_not_deleted_by_a_restore():
    class Hooked(nn.Module):
        pass

    model = Hooked()
    model._current_hook = None
    variables = Variables(model)
    model._current_hook = "training_step"
    variables.restore()
    assert "_current_hook" in vars(model)


def test_a_block_is_recomputed_with_the_attention_that_the_script_chose_for_its_forward():
    class Attending(nn.Linear):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(*super().forward(x).chunk(3, -1))

    block, x = Attending(8, 24), torch.randn(2, 1, 16, 8)
    roomy, site = copy.deepcopy(block), SimpleNamespace(blocks=[block], strategy=SimpleNamespace(sharded=False))
    with sdpa_kernel(SDPBackend.MATH), checkpointing.applied(site):
        loss = block(x).square().sum() + roomy(x).square().sum()
    loss.backward()
    assert torch.equal(block.weight.grad, roomy.weight.grad) and torch.backends.cuda.flash_sdp_enabled()


class Conditioned(nn.Linear):
    def forward(self, x, conditions, *, mask):
        return (super().forward(x) + conditions["shift"] + mask).tanh()


@pytest.mark.parametrize("change", ["item", "tensor_in_it", "keyword", "large_keyword"])
def test_a_block_is_recomputed_with_the_arguments_that_it_had_or_is_in_doubt(change):
    def loss(net):
        conditions, mask = {"shift": torch.ones(8)}, torch.zeros(2**14 if change == "large_keyword" else 1, 8)
        result = net(x, conditions, mask=mask).square().sum()
        if change == "item":
            conditions["shift"] = 2
        else:
            (conditions["shift"] if change == "tensor_in_it" else mask).add_(1)
        return result

    block, x, doubts = Conditioned(8, 8), torch.randn(1, 8), []
    true = torch.autograd.grad(block(x, {"shift": 1}, mask=0).square().sum(), block.weight)[0]
    worker = SimpleNamespace(doubt=lambda *why: doubts.append(why))
    with checkpointing.applied(SimpleNamespace(blocks=[block], strategy=SimpleNamespace(sharded=False), worker=worker)):
        loss(block).backward()
    assert bool(doubts) == (change == "large_keyword")
    assert doubts or block.weight.grad.equal(true)


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_takes_the_same_step_in_both_runs(normed):
    def trained(is_recomputed):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(normed(nn.Linear(32, 32)), nn.Tanh()) for _ in range(3)))
        site = SimpleNamespace(blocks=list(model) * is_recomputed, strategy=SimpleNamespace(sharded=False))
        with checkpointing.applied(site):
            (model(torch.randn(8, 32)) - model(torch.randn(8, 32))).square().mean().backward()
        return [each.grad for each in model.parameters()], list(model.buffers())

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
