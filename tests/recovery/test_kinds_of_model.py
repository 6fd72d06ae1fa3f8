"""Text, vision and speech models of many builds, with the paddings and losses that go with them."""

import pytest

from safelaunch.core.records import Treated
from tests.harness import Run
from tests.recovery.short_scripts import pair

pytestmark = pytest.mark.without_spill

DECODERS = ["tied_weights", "capped_logits", "experts", "left_padding", "packed", "smoothed_and_clipped"]
OTHERS = ["classes", "tags", "masked", "spans", "relative_attention", "two_sided", "images", "speech"]


@pytest.mark.parametrize(
    "kinds", [DECODERS, pytest.param(OTHERS, marks=pytest.mark.variation)], ids=["decoders", "others"]
)
@pytest.mark.variation
def test_each_runs_out_and_ends_with_the_same_weights(jobs, kinds):
    run = jobs.guarded("zoo_job", kinds=kinds)
    assert (run.status, run.report["exact"]) == (0, True), run.output[-6000:]
    treated = {int(entry.writer.rpartition("-")[2]) for entry in run.entries(Treated)}
    for kind in kinds:
        capped, roomy = (Run(run.folder / kind / name, 0, "") for name in ("capped", "roomy"))
        assert capped.events("start")[0]["pid"] in treated, kind
        assert capped.drift(roomy) < 1e-3, kind


PLAIN_NET = """
import resource
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.hidden, self.last = nn.Linear(4096, 256), nn.Linear(256, 10)
    def forward(self, images):
        pooled = nn.functional.adaptive_avg_pool2d(self.second(self.first(images).relu()).relu(), 8)
        return self.last(self.hidden(pooled.flatten(1)).relu())
model, images, labels = Net(), torch.randn(128, 3, 64, 64), torch.randint(10, (128,))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if "FAULT" in os.environ:
    mapped = 1024 * int(open("/proc/self/status").read().partition("VmData:")[2].split()[0])
    resource.setrlimit(resource.RLIMIT_DATA, (mapped + 150 * 2**20,) * 2)
for step in range(2):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
"""


@pytest.mark.cpu
def test_a_small_convolutional_net_that_fails_at_once_is_not_split_into_single_images(jobs):
    run, _ = pair(jobs, PLAIN_NET)
    assert (run.status, run.report["fidelity"]) == (0, "verified"), run.said
    assert "at a time" in run.said and "run 1 at a time" not in run.said, run.said
