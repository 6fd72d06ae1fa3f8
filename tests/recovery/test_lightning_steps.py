"""Lightning steps that rely on the order of its own closure. They do under safelaunch what they do without it."""

import ast

import pytest
import torch

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

pytestmark = pytest.mark.cpu
rare = pytest.mark.variation

MODULE = """
import pickle, lightning
torch.manual_seed(0)
class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(8)]
        self.layers, self.seen = torch.nn.Sequential(*blocks), []
    def loss(self, rows):
        return self.layers(rows).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
def fit(model, rows, size=8):
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(rows, size))
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    Path("result").write_text(repr((model.layers[0][0].weight.tolist(), logged, model.seen)))
"""

ATTACKING = """
class Model(Base):
    def training_step(self, rows):
        push = torch.zeros_like(rows, requires_grad=True)
        self.loss(rows + push).backward()
        loss = self.loss(attacked := (rows + 0.1 * push.grad.sign()).requires_grad_())
        self.log("loss", loss, on_epoch=True)
        self.log("loss", 2 * loss, on_epoch=True)
        self.seen.append(float(self.trainer.callback_metrics["loss"]))
        if self.global_step == 1 and sys.argv[1] == "forward":
            fail()
        if self.global_step == 1 and sys.argv[1] == "backward":
            attacked.register_hook(lambda _: fail())
        return loss
class Curious(Model):
    def training_step(self, rows):
        for row in rows:
            self.log("each", row.mean(), on_epoch=True, batch_size=1)
        self.seen.append(float(self.trainer.callback_metrics["each"]))
        return super().training_step(rows)
    def on_before_zero_grad(self, optimizer):
        self.seen.append(float(self.layers[0][0].weight.grad.norm()))
    def on_train_start(self):
        self.trainer.optimizers[0].register_step_pre_hook(lambda *_: self.seen.append(len(self.seen)))
    def on_train_epoch_end(self):
        pickle.loads(pickle.dumps(self.trainer.fit_loop.epoch_loop.val_loop))
fit(Curious() if sys.argv[1] == "curious" else Model(), torch.randn(24, 32))
"""


def test_a_job_with_room_has_the_same_gradients_and_logs_and_can_pickle_its_trainer(jobs):
    run, roomy = pair(jobs, MODULE + ATTACKING, "curious")
    assert (run.status, roomy.status, result(run)) == (0, 0, result(roomy)), run.output


@pytest.mark.parametrize("fault", ["backward", pytest.param("forward", marks=rare)])
def test_the_gradients_of_an_attack_inside_the_step_are_dropped_after_a_failure_too(jobs, fault):
    run, roomy = pair(jobs, MODULE + ATTACKING, fault, sets=["ladder=[allocator]"])
    assert (run.status, len(run.report["attempts"]), result(run)) == (0, 1, result(roomy)), run.output
    assert "redoing the step" in run.said


HOOKED = """
import resource
class Model(Base):
    def on_train_start(self):
        if "FAULT" in os.environ:
            mapped = 1024 * int(open("/proc/self/status").read().partition("VmData:")[2].split()[0])
            resource.setrlimit(resource.RLIMIT_DATA, (mapped + 70 * 2**20,) * 2)
    def training_step(self, rows):
        return self.loss(rows)
    def on_before_zero_grad(self, optimizer):
        for weight in self.parameters():
            weight.data.mul_(0.9) if sys.argv[1] == "shrinks" else setattr(weight, "grad", None)
fit(Model(), torch.randn(128, 1024, 32), 64)
"""


@pytest.mark.parametrize(
    ("habit", "fidelity"), [("clears", "verified"), pytest.param("shrinks", "unverified", marks=rare)]
)
def test_the_hook_before_the_clearing_spoils_no_split_batch_unnoticed(jobs, habit, fidelity):
    run, roomy = pair(jobs, MODULE + HOOKED, habit, sets=["ladder=[allocator,micro_batch]"])
    assert (run.status, run.report["fidelity"], "micro_batch" in run.rungs) == (0, fidelity, True), run.output
    mine, theirs = (torch.tensor(ast.literal_eval(result(each))[0]) for each in (run, roomy))
    assert fidelity != "verified" or mine.allclose(theirs, atol=1e-6)


@rare
def test_a_number_that_is_logged_now_and_then_is_that_of_the_whole_batch(jobs):
    logs = """
        if self.global_step == 6:
            self.log("count", (rows[:, 0] > 0).sum().float())
        return self.loss(rows)"""
    script = HOOKED.replace("\n        return self.loss(rows)", logs).replace("randn(128,", "randn(256,")
    run, roomy = pair(jobs, MODULE + script, "clears", sets=["ladder=[allocator,micro_batch]"])
    assert (run.status, run.report["fidelity"], "micro_batch" in run.rungs) == (0, "verified", True), run.output
    assert ast.literal_eval(result(run))[1] == ast.literal_eval(result(roomy))[1]


RELABELLING = """
import functools
scale = functools.cache(lambda index: torch.rand(()))
class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.scales = torch.randn(24, 32), {}
    def __len__(self):
        return 24
    def __getitem__(self, index):
        if sys.argv[1] == "memoises":
            return self.rows[index] * scale(index)
        if index not in self.scales:
            self.scales[index] = torch.rand(()) if sys.argv[1] == "draws" else index / 24
        return self.rows[index] * self.scales[index]
class Model(Base):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Parameter(torch.ones(()), requires_grad=False)
    def training_step(self, rows):
        if sys.argv[1] == "writes" and self.current_epoch:
            self.teacher.data.mul_(0.5)
        if self.global_step == 3:
            fail()
        return self.teacher * self.loss(rows)
fit(Model(), Data())
"""


@pytest.mark.parametrize(
    "habit", ["draws", *(pytest.param(each, marks=rare) for each in ("memoises", "writes", "caches"))]
)
def test_a_resume_owns_up_to_a_cache_of_random_values_and_to_a_write_that_began_late(jobs, habit):
    run, roomy = pair(jobs, MODULE + RELABELLING, habit)
    assert (run.status, len(run.report["attempts"])) == (0, 2), run.output
    assert run.report["exact"] == (result(run) == result(roomy)) == (habit == "caches"), run.said


FETCHING = """
class Model(Base):
    def training_step(self, dataloader_iter):
        if self.global_step == 4:
            fail()
        return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])
fit(Model(), torch.randn(48, 32))
"""


@rare
def test_a_step_that_fetches_its_own_batches_is_resumed_after_them(jobs):
    run, roomy = pair(jobs, MODULE + FETCHING)
    assert (run.status, run.records(Training)[-1].step, result(run)) == (0, 4, result(roomy)), run.output
