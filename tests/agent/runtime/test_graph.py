import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from safelaunch.agent.runtime import graph


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return operation(*args, **(kwargs or {}))


def test_a_graph_that_is_emptied_under_a_dispatch_mode_can_still_be_looked_at():
    root = (0.3 * torch.ones(3, requires_grad=True).tanh()).grad_fn
    with Passing():
        graph.empty(graph.behind([root]))
    kept = [saved.data for node in graph.behind([root]) for saved in graph.saved_by(node)]
    assert [each.item() for each in kept if each is not None] == [0.3]


def test_what_a_checkpoint_had_recomputed_for_a_failed_backward_is_freed_too():
    storages = []

    def block(given):
        inner = given.tanh()
        storages.append(StorageWeakRef(inner.untyped_storage()))
        inner.register_hook(lambda _: 1 / 0)
        return inner.exp().sum()

    loss = checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    torch.zeros((), requires_grad=True).exp().backward()  # the engine keeps the failed task until then
    assert not storages[1].expired()
    graph.empty(graph.behind([loss.grad_fn]))
    assert storages[1].expired()
