"""Under DDP the ranks usually hold the same weights and optimizer state. In these jobs they do not."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

pytestmark = [pytest.mark.cpu, pytest.mark.variation]

SCRIPT = """
import contextlib
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
distributed.init_process_group("gloo")
habit, rank = sys.argv[1], distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
optimizer, errors = torch.optim.Adam(model.parameters(), 0.01), {}
if habit == "shares":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
def rounded(state, bucket):
    wanted = bucket.buffer() + errors.get(bucket.index(), 0)
    errors[bucket.index()] = wanted - bucket.buffer().copy_(wanted.round())
    return allreduce_hook(None, bucket)
if habit == "feedback":
    model.register_comm_hook(None, rounded)
rows = torch.randn(2, 24, 4)[rank][: 24 - 16 * (habit == "join" and not rank)]
with Join([model]) if habit == "join" else contextlib.nullcontext():
    for step, batch in enumerate(torch.utils.data.DataLoader(rows, 2)):
        if (step, rank) == (7, 1):
            fail()
        if habit == "local":
            distributed.barrier()
        with model.no_sync() if habit == "local" else contextlib.nullcontext():
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
for weight in model.parameters():
    distributed.all_reduce(weight.data)
if not rank:
    Path("result").write_text(repr([each.tolist() for each in model.parameters()]))
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("habit", "resumed_at"), [("shares", 7), ("local", 7), ("feedback", 0), ("join", 0)])
def test_each_rank_goes_on_with_its_own_state_or_all_begin_again(jobs, habit, resumed_at):
    run, roomy = pair(jobs, SCRIPT, habit, ranks=2)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", resumed_at), (
        run.said
    )
    assert result(run) == result(roomy)


@pytest.mark.parametrize("habit", ["shares", "local"])
def test_a_killed_ranks_state_is_not_taken_for_anothers(jobs, habit):
    run, roomy = pair(jobs, SCRIPT, habit, ranks=2, fault="kill")
    assert (run.status, run.report["exact"]) == (0, result(run) == result(roomy)), run.said


LIGHTNING = """
import lightning
from torch.distributed.optim import ZeroRedundancyOptimizer
torch.manual_seed(0)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    def on_train_batch_start(self, *_):
        if (self.global_step, self.global_rank) == (7, 1):
            fail()
    def training_step(self, batch):
        return self.layers(batch).square().mean()
    def configure_optimizers(self):
        optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
trainer = lightning.Trainer(max_epochs=3, devices=2, strategy="ddp", **quiet)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(20, 4), 2))
if trainer.is_global_zero:
    Path("result").write_text(repr([each.tolist() for each in model.parameters()]))
trainer.strategy.barrier()
"""


def test_lightning_gets_each_share_of_the_optimizer_back(jobs):
    run, roomy = pair(jobs, LIGHTNING, ranks=2)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 7), run.said
    assert result(run) == result(roomy)
