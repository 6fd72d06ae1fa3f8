"""The driver needs memory of its own, for streams and for the kernels that it loads."""

import pytest
import torch

from safelaunch.agent.runtime import device

pytestmark = pytest.mark.gpu


@pytest.mark.sim
def test_a_margin_is_kept_free_for_a_while():
    card = torch.device("cuda", 0)
    free, total = torch.cuda.mem_get_info(card)
    with device.leaving_room(card), pytest.raises(torch.OutOfMemoryError):
        torch.empty(free - total // 100, dtype=torch.uint8, device=card)
    assert device.share_of(card) == 1
