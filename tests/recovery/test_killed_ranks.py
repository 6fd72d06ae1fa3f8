"""The first of two ranks is killed, and the other saves the step. What only the first had is not taken from that."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

pytestmark = pytest.mark.cpu
rare = pytest.mark.variation

LIGHTNING = """
import lightning
from lightning.pytorch import callbacks
habit = sys.argv[1]
torch.manual_seed(0)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), *[torch.nn.BatchNorm1d(4)] * (habit == "norm"))
    def on_train_batch_start(self, *_):
        if (self.global_step, self.global_rank) == (7, 0) and not sys.argv[2:]:
            fail()
    def on_validation_start(self):
        if (self.global_step, self.global_rank) == (10, 0):
            fail()
    def training_step(self, batch):
        return self.layers(batch).square().mean()
    def validation_step(self, batch):
        self.log("score", self.current_epoch * (1.0 - 2 * self.global_rank))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
class Own(lightning.Callback):
    def __init__(self):
        self.history = []
    def on_train_start(self, trainer, model):
        self.rank = trainer.global_rank
    def on_validation_end(self, trainer, model):
        if trainer.is_global_zero and habit == "history":
            self.history.append(trainer.global_step)
own, stopping = Own(), callbacks.EarlyStopping("score", patience=4)
best = callbacks.ModelCheckpoint("out", "{epoch}", monitor="score")
quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
trainer = lightning.Trainer(max_epochs=8, devices=2, strategy="ddp", callbacks=[own, stopping, best], **quiet)
trainer.fit(model := Model(), *(torch.utils.data.DataLoader(torch.randn(8, 4), 2) for _ in range(2)))
if trainer.is_global_zero:
    found = trainer.global_step, own.rank, best.best_model_score, model.layers[0].weight.tolist()
    Path("result").write_text(repr(found))
trainer.strategy.barrier()
"""


def test_it_gets_its_own_scores_back_and_stops_as_early(jobs):
    run, roomy = pair(jobs, LIGHTNING, "scores", ranks=2, fault="kill")
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 7), run.said
    assert result(run) == result(roomy)


@rare
@pytest.mark.parametrize(("habit", "why"), [("norm", "such as BatchNorm's"), ("history", "`Own.history`")])
def test_what_is_lost_with_it_is_named(jobs, habit, why):
    run, _ = pair(jobs, LIGHTNING, habit, ranks=2, fault="kill")
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and why in run.said, run.said


@rare
def test_so_are_its_buffers_where_a_callback_has_loaded_the_model_first(jobs):
    script = LIGHTNING.replace("[own, stopping, best]", "[own, callbacks.WeightAveraging()]")
    run, _ = pair(jobs, script.replace("best.best_model_score", "0"), "norm", ranks=2, fault="kill")
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and "such as BatchNorm's" in run.said, run.said


@rare
@pytest.mark.parametrize(("use", "fidelity"), [("self.mean.compute()", "unverified"), ("self.mean", "identical")])
def test_its_share_of_a_metric_is_doubted_if_the_script_computes_that(jobs, use, fidelity):
    methods = f"""
    def setup(self, stage):
        self.mean = __import__("torchmetrics").MeanMetric()
    def on_train_epoch_end(self):
        self.log("mean", {use})
    def training_step(self, batch):
        self.mean(batch)
"""
    script = LIGHTNING.replace("\n    def training_step(self, batch):\n", methods)
    run, _ = pair(jobs, script, "scores", ranks=2, fault="kill")
    assert (run.status, run.records(Training)[-1].step, run.report["fidelity"]) == (0, 7, fidelity), run.said


@rare
def test_so_it_is_if_no_step_is_left(jobs):
    script = LIGHTNING.replace("max_epochs=8", "max_epochs=5").replace("[own, stopping, best]", "[own]")
    run, _ = pair(jobs, script, "history", "last", ranks=2, fault="kill")
    assert (run.records(Training)[-1].step, run.report["fidelity"]) == (10, "unverified"), run.said
    assert "`Own.history`" in run.said


BY_HAND = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, is_first = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)), not torch.distributed.get_rank()
optimizer, average = torch.optim.SGD(model.parameters(), 0.1), model.module.weight.detach().clone()
for step in torch.utils.data.DataLoader(range(8)):
    if step == 5 and is_first:
        fail()
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if is_first:
        average.lerp_(model.module.weight.detach(), 0.1)
if is_first:
    Path("result").write_text(repr(average.tolist()))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@rare
def test_an_average_that_only_it_kept_up_is_not_replaced_by_an_untouched_one(jobs):
    run, roomy = pair(jobs, BY_HAND, ranks=2, fault="kill")
    assert (run.status, result(run)) == (0, result(roomy)), run.said
