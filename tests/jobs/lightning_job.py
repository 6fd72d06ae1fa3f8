"""A Lightning script in several shapes, chosen by a JSON argument."""

import importlib
from pathlib import Path

import common
import tiny
import torch
import torchmetrics

chosen = common.options(
    package="lightning.pytorch",
    dropout=0.0,
    shuffle=False,
    workers=0,
    manual=False,
    evaluate=None,
    arguments={},
    strategy=None,
    anneals=None,
    averages=False,
    scores=False,
    buffered=False,
    predicts=None,
)

lightning = importlib.import_module(chosen.package)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rows = tiny.Tiny(chosen), torchmetrics.SumMetric(sync_on_compute=False)
        self.automatic_optimization = not chosen.manual
        self.held_out, self.epochs_ended, self.heat = [], 0, 1.0
        self.of_batches, self.mean = [], torchmetrics.MeanMetric(sync_on_compute=False)

    def training_step(self, batch, index):
        self.rows.update(len(batch["labels"]))
        loss = tiny.loss_of(self.net(batch["input_ids"]), batch["labels"]) * self.heat
        self.log("loss", loss, sync_dist=True)
        if chosen.manual:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return {"loss": loss, "last": batch["input_ids"][:, 0]}

    def validation_step(self, batch, index):
        common.fault(chosen, "eval", self.global_step)
        loss, rows = tiny.loss_of(self.net(batch["input_ids"]), batch["labels"]), len(batch["labels"])
        self.log("held_out", loss, batch_size=rows)
        self.log("rows", float(rows), reduce_fx="sum", batch_size=rows)
        self.log("in_bits", loss / 0.693, batch_size=rows)
        if chosen.scores:
            self.log("spread", batch["input_ids"][:, 0].float().std(correction=0), batch_size=rows)
        self.held_out.extend(batch["input_ids"][:, 0].tolist())
        self.of_batches.append({"loss": loss, "rows": rows})
        self.mean(loss)
        self.log("by_tokens", loss, batch_size=int((batch["labels"] != -100).sum()))
        first = batch["input_ids"][:, 0]
        return {"first": first.cpu().numpy(), "texts": list(map(str, first.tolist())), "rows": rows, "index": index + 7}

    def predict_step(self, batch, index):
        scores = self.net(batch["input_ids"])[:, 0, :3].clone()
        texts = tuple(map(str, batch["input_ids"][:, 0].tolist()))
        return scores - scores.mean(0) * (chosen.predicts == "centred"), texts

    def on_validation_batch_end(self, outputs, batch, index):
        assert outputs["texts"] == list(map(str, outputs["first"])) == list(map(str, batch["input_ids"][:, 0].tolist()))
        assert (outputs["rows"], outputs["index"]) == (len(batch["labels"]), index + 7)
        tokens = self.trainer._results["validation_step.by_tokens"].cumulated_batch_size
        assert index or tokens == (batch["labels"] != -100).sum()

    def on_validation_end(self):
        loss = float(self.trainer.callback_metrics["held_out"])
        common.note(chosen, "eval", step=self.global_step, loss=loss, seen=self.held_out)
        tallies = [float(value) for each in self.of_batches for value in each.values()]
        common.note(chosen, "tallies", values=[*tallies, float(self.mean.mean_value), float(self.mean.weight)])
        self.held_out, self.of_batches = [], []

    def on_fit_start(self):
        self.began_at = None
        common.cap(chosen.room)

    def on_train_batch_start(self, batch, index):
        self.began_at = self.global_step
        self.heat *= 0.9 if chosen.anneals == "batch" else 1

    def on_train_epoch_start(self):
        self.heat *= 0.5 if chosen.anneals == "epoch" else 1

    def on_train_batch_end(self, outputs, batch, index):
        assert torch.equal(outputs["last"], batch["input_ids"][:, 0])
        if self.global_step > self.began_at:
            details = {"loss": float(self.trainer.callback_metrics["loss"]), "rows": float(self.rows.sum_value)}
            common.note(chosen, "step", step=self.global_step, epoch=self.current_epoch, **details)

    def on_train_epoch_end(self):
        self.epochs_ended += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_ended"] = self.epochs_ended

    def on_load_checkpoint(self, checkpoint):
        self.epochs_ended = checkpoint["epochs_ended"]

    def configure_model(self):
        if chosen.strategy == "fsdp2":
            for each in (*self.net.layers, self.net):
                torch.distributed.fsdp.fully_shard(each, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        if chosen.strategy:
            whole = common.weights(self.trainer.model if chosen.strategy == "fsdp1" else self)
            if not common.RANK:
                torch.save(
                    {name.partition("net.")[2]: each for name, each in whole.items()}, Path(chosen.out, "final.pt")
                )

    def configure_optimizers(self):
        optimizer = tiny.optimizer(chosen, self)
        each = [(0.9, "step"), (0.5, "epoch")][: 0 if chosen.manual else 1 if chosen.strategy else 2]
        schedules = [(torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma), unit) for gamma, unit in each]
        return [optimizer], [{"scheduler": scheduler, "interval": unit} for scheduler, unit in schedules]


def loader(data, size, **options):
    return torch.utils.data.DataLoader(data, size, collate_fn=common.collate, **options)


module = Module()
if chosen.buffered:
    module.register_buffer("table", torch.ones(4))
if not Path(chosen.out, "initial.pt").exists():
    common.keep(chosen, "initial", module.net)
held_out = chosen.evaluate and common.samples(type(chosen)(**{**vars(chosen), "samples": 16, **chosen.evaluate}))
settings = {
    "default_root_dir": chosen.out,
    "accelerator": common.DEVICE.type,
    "devices": common.WORLD,
    "max_steps": chosen.steps,
    "accumulate_grad_batches": chosen.accumulation,
    "limit_val_batches": None if held_out else 0,
    "logger": False,
    **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
}
if chosen.averages:
    settings["callbacks"] = [lightning.callbacks.WeightAveraging()]
if chosen.strategy == "fsdp1":
    settings["strategy"] = lightning.strategies.FSDPStrategy(auto_wrap_policy={tiny.Block})
elif chosen.strategy == "fsdp2":
    settings["strategy"] = lightning.strategies.ModelParallelStrategy(common.WORLD, 1)
elif chosen.strategy:
    zero = {
        "zero_optimization": {"reduce_bucket_size": 100_000, **chosen.strategy},
        "zero_allow_untested_optimizer": True,
    }
    settings["strategy"] = lightning.strategies.DeepSpeedStrategy(config=zero)
trainer = lightning.Trainer(**{**settings, **chosen.arguments})
common.watch_passes(chosen, module.net.layers[chosen.layers // 2], lambda: trainer.global_step)
training = loader(common.samples(chosen), chosen.batch, shuffle=chosen.shuffle, num_workers=chosen.workers)
trainer.fit(module, training, held_out and loader(held_out, 16))
if chosen.predicts:
    long_ones = common.samples(type(chosen)(**{**vars(chosen), "samples": 16, "lengths": (900, 1024)}))
    [(scores, texts)] = trainer.predict(module, loader(long_ones, 16))
    common.note(chosen, "predicted", scores=scores.flatten().tolist(), texts=texts)
common.note(chosen, "end", epochs_ended=module.epochs_ended)
if not chosen.strategy:
    common.keep(chosen, "final", module.net)
