"""Models of which only a part is compiled. That part saves other tensors for backward when it runs uncompiled."""

import pytest
import torch

from safelaunch.core.records import Training, Treated
from tests.recovery.short_scripts import pair

pytestmark = pytest.mark.cpu

SCRIPT = """
import resource
nn, part = torch.nn, sys.argv[1]
torch.manual_seed(0)
def compiled(function, name):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if name == part else function
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = compiled(nn.Sequential(nn.GELU(), nn.Linear(128, 128), nn.Tanh()), "layer")
    def forward(self, x):
        return x + self.inner(x.sin())
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 128), nn.Sequential(*(Block() for _ in range(16)))
        self.through = compiled(lambda x: self.blocks(x), "function")
    def forward(self, x):
        return self.through(self.first(x)).square().mean()
model, batch = Model(), torch.randn(8, 512, 4)
model(batch[:, :2]).backward()
optimizer = torch.optim.SGD(model.parameters(), 0.001)
if "FAULT" in os.environ:
    held = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
    resource.setrlimit(resource.RLIMIT_DATA, (held + 110 * 2**20,) * 2)
for step in range(3):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()
torch.save(model.first.weight.grad, "result")
"""


@pytest.mark.parametrize("part", ["layer", pytest.param("function", marks=pytest.mark.variation)])
def test_its_blocks_are_recomputed_with_the_true_gradient(jobs, part):
    run, roomy = pair(jobs, SCRIPT, part, sets=("ladder=[allocator,checkpointing]",))
    assert (run.status, run.report["fidelity"]) == (0, "verified") and "an error" not in run.said, run.said
    assert "checkpointing" in run.records(Treated)[-1].treatment.rungs
    torch.testing.assert_close(*(torch.load(each.folder / "result") for each in (run, roomy)), rtol=1e-4, atol=1e-5)


COMPILED_UPDATE = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
update = torch.compile(lambda: optimizer.step(), backend="aot_eager")
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(24, 4), 4)):
    loss = model(batch).square().mean()
    if step == 3:
        fail()
    optimizer.zero_grad()
    loss.backward()
    update()
torch.save(model.weight.data, "result")
"""


def test_spill_can_end_within_a_compiled_step_of_the_optimizer(jobs):
    run, roomy = pair(jobs, COMPILED_UPDATE)
    assert (run.status, run.records(Training)[-1].step) == (0, 3), run.said
    assert "Dynamo does not know" not in run.output
    torch.testing.assert_close(*(torch.load(each.folder / "result") for each in (run, roomy)))
