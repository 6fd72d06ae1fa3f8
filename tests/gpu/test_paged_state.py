import types

import pytest

pytestmark = pytest.mark.gpu


def test_paged_optimizer_state_stays_off_the_card_after_a_resume(monkeypatch):
    import bitsandbytes
    import torch

    from safelaunch.agent.remedies import paging
    from safelaunch.agent.runtime import tier

    def paged(*shape, dtype, device):
        """Managed memory looks like the host's to torch. The library's own kernels cannot run on a simulated card."""
        made = torch.empty(shape, dtype=dtype)
        made.is_paged = True
        return made

    module = bitsandbytes.optim.optimizer
    monkeypatch.setattr(module.F, "get_paged", paged)
    monkeypatch.setattr(module.F, "fill", torch.Tensor.fill_)
    monkeypatch.setattr(module.Optimizer8bit, "load_state_dict", module.Optimizer8bit.load_state_dict)  # to be undone
    weight = torch.nn.Parameter(torch.zeros(512, 512, device="cuda"))
    first, second = (bitsandbytes.optim.PagedAdamW32bit([weight]) for _ in range(2))
    first.init_state(first.param_groups[0], weight, 0, 0)
    first.state[weight]["state2"].fill_(3)

    paging.install(types.SimpleNamespace(attempt=2), module)
    before = torch.cuda.memory_allocated()
    second.load_state_dict(first.state_dict())
    assert torch.cuda.memory_allocated() == before
    assert tier.is_paged(second.state[weight]["state2"])
    assert second.state[weight]["state2"].eq(3).all()
