"""A job that did not fit finishes once it is given the memory that it asked for."""

import re

import pytest

from safelaunch.core.records import Failure, Treated
from tests.harness import JOBS, PYTHON, guarded_words, run_command
from tests.recovery.short_scripts import pair

pytestmark = [pytest.mark.cpu, pytest.mark.variation]
SHAPES = ("attention", "logits", "image", "late_sample", "evaluation", "second_model", "own_code")
WITH_NO_REMEDY = ("deep", "optimizer")


def run(jobs, shape, *limit):
    sets = ["ladder=[allocator]"] * (shape not in SHAPES)
    return run_command(jobs.fresh(), [*guarded_words(*sets), PYTHON, str(JOBS / "need_job.py"), shape, *limit])


@pytest.mark.parametrize("shape", [*SHAPES, *WITH_NO_REMEDY])
def test_the_estimate_is_enough(jobs, shape):
    first = run(jobs, shape)
    asked = re.search(r"needs about ([\d.]+) ([MG])iB a worker \(an estimate\)", first.said)
    assert first.status == 78 and asked, first.said
    second = run(jobs, shape, str(int(float(asked[1]) * 2 ** (20 if asked[2] == "M" else 30))))
    assert second.status == 0, (first.said, second.said)


def test_a_model_that_was_never_whole_gets_a_lower_bound(jobs):
    first = run(jobs, "weights")
    assert first.status == 78 and re.search("needs (at least|more than) .* before its first step", first.said), (
        first.said
    )


WIDE_ROWS = """
import resource
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
class Block(torch.nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)
class Last(torch.nn.Linear):
    def forward(self, inputs):
        if len(inputs) > 12 and "FAULT" in os.environ:
            torch.empty(2**46, dtype=torch.uint8)
        return super().forward(inputs)
blocks = (Block(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(4))
model = torch.nn.Sequential(torch.nn.Sequential(*blocks), Last(256, 1))
optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), torch.randn(3, 16, 128, 256)
if "FAULT" in os.environ:
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**27, -1))
for step, rows in enumerate(batches):
    if step == 2:
        fail()
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_rows_of_vectors_are_weighed_truly_in_blocks_that_recompute_and_after_a_relaunch(jobs):
    """The layers' sizes alone make these rows look 256 times as heavy, so that only one at a time would run."""
    run, _ = pair(jobs, WIDE_ROWS, sets=("ladder=[micro_batch]", "redo=false"))
    first, second = (each.footprint.appetite for each in run.records(Failure))
    assert (run.status, first.measured, first) == (0, True, second), run.said
    assert 4 <= first.block <= 32 and run.records(Treated)[0].rows > 1, run.said
