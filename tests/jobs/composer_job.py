"""A Composer script in several shapes, chosen by a JSON argument."""

import importlib
import random
import sys
from pathlib import Path
from unittest import mock

import common
import tiny
import torch
import torchmetrics

# Composer imports these for its image algorithms and its cloud, which this job has no use for.
vision = ("", ".transforms", ".transforms.functional", ".datasets", ".models", ".models.resnet", ".ops", ".utils")
sys.modules.update({name: mock.MagicMock() for name in ("mcli", *(f"torchvision{part}" for part in vision))})
sys.modules.update(dict.fromkeys(("peft", "wandb", "mlflow")))  # each takes seconds to import
composer = importlib.import_module("composer")

chosen = common.options(
    dropout=0.0, shuffle=False, auto=False, foundry=False, micro=None, duration=None, arguments={}, llama=False,
    evaluate=None, warms=False, noise=False,
)  # fmt: skip


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.net = common.llama(chosen) if chosen.llama else tiny.Tiny(chosen)

    def forward(self, batch):
        return self.net(batch["input_ids"]).logits if chosen.llama else self.net(batch["input_ids"])

    def loss(self, outputs, batch):
        return tiny.loss_of(outputs, batch["labels"])

    def eval_forward(self, batch, outputs=None):
        if outputs is None:
            common.fault(chosen, "eval", int(trainer.state.timestamp.batch))
        return self.loss(self(batch), batch) if outputs is None and chosen.evaluate else outputs

    def get_metrics(self, is_train):
        return {"rows": torchmetrics.SumMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(len(batch["labels"]))


class Watch(composer.Callback):
    def fit_start(self, state, logger):
        common.cap(chosen.room)

    def batch_end(self, state, logger):
        details = {"loss": state.total_loss_dict["loss/train/total"], "rows": float(state.train_metric_values["rows"])}
        details.update(last=state.loss.item(), outputs=len(state.outputs))
        common.note(
            chosen, "step", step=int(state.timestamp.batch), micro=state.device_train_microbatch_size, **details
        )
        common.leak(chosen)

    def eval_end(self, state, logger):
        common.note(chosen, "eval", step=int(state.timestamp.batch))


class Noting:
    def __init__(self):
        self.draws = random.Random(0)

    def __call__(self, samples):
        common.note(chosen, "drawn", step=int(trainer.state.timestamp.batch), value=self.draws.random())
        return common.collate(samples)


def tokens(batch):
    return {"total": int(batch["attention_mask"].sum()), "loss_generating": int((batch["labels"][:, 1:] != -100).sum())}


model, data = Model(), common.samples(chosen)
if not Path(chosen.out, "initial.pt").exists():
    common.keep(chosen, "initial", model.net)
if common.WORLD > 1:
    composer.utils.dist.initialize_dist("gpu" if common.GPU else "cpu")
order = {"sampler": composer.utils.dist.get_sampler(data)} if common.WORLD > 1 else {"shuffle": chosen.shuffle}
composer.trainer.trainer._validate_precision = mock.Mock()  # it refuses mixed precision on a CPU
optimizer = tiny.optimizer(chosen, model)
training = torch.utils.data.DataLoader(data, chosen.batch, collate_fn=common.collate, **order)
if chosen.arguments.get("accumulate_train_batch_on_tokens"):
    training = composer.DataSpec(training, get_num_tokens_in_batch=tokens)
held_out = (
    common.samples(type(chosen)(**{**vars(chosen), "samples": 16, **chosen.evaluate})) if chosen.evaluate else data[:4]
)
sampler = composer.utils.dist.get_sampler(held_out) if common.WORLD > 1 else None
collate = Noting() if chosen.noise else common.collate
evaluation = composer.Evaluator(
    label="eval",
    dataloader=torch.utils.data.DataLoader(held_out, len(held_out), sampler=sampler, collate_fn=collate),
    device_eval_microbatch_size="auto" if chosen.micro == "auto" else None,
)
trainer = composer.Trainer(
    model=model,
    train_dataloader=training,
    eval_dataloader=evaluation if "eval_interval" in chosen.arguments else None,
    optimizers=optimizer,
    schedulers=common.warm(optimizer) if chosen.warms else composer.optim.LinearScheduler(alpha_f=0.2),
    max_duration=chosen.duration or f"{chosen.steps}ba",
    device_train_microbatch_size=chosen.micro or chosen.batch,
    callbacks=[Watch()],
    progress_bar=False,
    precision="amp_bf16" if chosen.foundry else "fp32",
    run_name="job",
    seed=1,
    **chosen.arguments,
)
if chosen.auto:  # Composer offers it on a GPU alone, and knows only CUDA's words
    trainer.state.auto_microbatching = True
    composer.trainer.trainer._is_cuda_oom = lambda error: "memory" in str(error)
layers = getattr(model.net, "model", model.net).layers
common.watch_passes(chosen, layers[chosen.layers // 2], lambda: int(trainer.state.timestamp.batch))
if chosen.foundry:  # as its `train` stands when it has dropped the key on one device
    __name__ = "llmfoundry.command_utils.train"
    train_cfg = mock.Mock(fsdp_config={"activation_checkpointing": True})
trainer.fit()
common.keep(chosen, "final", model.net)
