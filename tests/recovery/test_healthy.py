import pytest

from safelaunch.core.records import Saved
from tests.recovery.short_scripts import pair, result


@pytest.mark.old_stack
def test_unusual_scripts_compute_what_they_do_alone(jobs):
    guarded, bare = jobs.guarded("odd_job"), jobs.bare("odd_job")
    results = [[line for line in run.output.splitlines() if line.startswith("result")] for run in (guarded, bare)]
    assert (guarded.status, len(results[0])) == (0, 15), guarded.output
    assert results[0] == results[1]
    assert "watching a" in guarded.said
    assert "a fault in our" not in guarded.said


MASKING = """
import transformers
transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
class Masking(transformers.Trainer):
    def prediction_step(self, model, inputs, *args, **options):
        inputs["labels"] = inputs["labels"].index_fill(1, torch.arange(8), -100)
        return super().prediction_step(model, inputs, *args, **options)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (4, 12))]
loss = Masking(model, transformers.TrainingArguments("out", report_to=[]), eval_dataset=rows).evaluate()["eval_loss"]
depth, function = 0, type(model).generate
while function := getattr(function, "__wrapped__", None):
    depth += 1
Path("result").write_text(repr((loss, depth)))
"""


@pytest.mark.cpu
def test_an_evaluation_that_masks_its_labels_has_the_same_loss_and_generate_has_no_further_wrapper(jobs):
    run, roomy = pair(jobs, MASKING)
    assert (run.status, result(run)) == (0, result(roomy)), run.output


THREADS = """
import threading
from concurrent.futures import ThreadPoolExecutor
torch.manual_seed(0)
models, together = [torch.nn.Linear(4, 4) for _ in range(3)], threading.Barrier(3)
def train(model, optimizer):
    for step in range(20):
        model(torch.ones(2, 4)).square().mean().backward()
        together.wait()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.tolist()
with ThreadPoolExecutor(3) as pool:
    found = list(pool.map(train, models, [torch.optim.SGD(each.parameters(), 0.1) for each in models]))
Path("result").write_text(repr(found))
"""


@pytest.mark.cpu
def test_of_trainings_in_several_threads_one_is_followed_and_never_reads_the_others_gradients(jobs):
    run, roomy = pair(jobs, THREADS)
    assert (run.status, result(run)) == (0, result(roomy)), run.output
    assert run.report["step"] == 20 and "a fault in our" not in run.said, run.said
    assert "in turns" not in run.said


EXPORTING = """
import lightning
torch.manual_seed(0)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.best_step, self.notes = torch.nn.Linear(4, 4), None, open("notes.txt", "w", buffering=1)
    def training_step(self, batch):
        self.log("score", abs(self.current_epoch - 1.0))
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def on_save_checkpoint(self, checkpoint):
        self.best_step = self.global_step
        torch.save(self.layer.bias, "best.pt")
        Path("best.txt").write_text(str(self.global_step))
        Path("exports", str(self.global_step)).mkdir(parents=True, exist_ok=True)
        print(torch.rand(()).item(), file=self.notes)
if sys.argv[1] == "loads":
    Model.on_load_checkpoint = lambda self, checkpoint: None
best = lightning.pytorch.callbacks.ModelCheckpoint("out", monitor="score")
trainer = lightning.Trainer(max_epochs=4, logger=False, callbacks=[best], accelerator="cpu")
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(4, 4), 2))
texts = [Path(name).read_text() for name in ("best.txt", "notes.txt")] + sorted(map(str, Path("exports").iterdir()))
Path("result").write_text(repr((model.best_step, torch.load("best.pt").tolist(), texts, torch.rand(()).item())))
"""


@pytest.mark.cpu
@pytest.mark.parametrize("habit", ["loads", pytest.param("exports", marks=pytest.mark.variation)])
def test_our_checkpoints_leave_what_a_hook_has_exported_with_the_best_one(jobs, habit):
    run, roomy = pair(jobs, EXPORTING, habit, sets=("timed_min_interval=0s", "timed_share=100%"))
    assert (run.status, result(run)) == (0, result(roomy)), run.output
    assert run.records(Saved), run.said
