"""A Trainer script in many shapes, chosen by a JSON argument."""

import os
import random
from pathlib import Path

import common
import numpy
import safetensors.torch
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

chosen = common.options(
    lora=False, zero=None, fsdp=False, loss=None, lisa=0, evaluate=None, stream=False, shuffle=False, arguments={},
    pretrained=False, quantised=False, resumes=False, resume_from=None, shared=False, spread=False,
    anneals=False, redraws=False, mixes=False, twice=False, rewinds=False, centres=False, counts=False, renames=False,
    swaps=False, routes=False, steers=False, warms=False, holds_groups=False, exports=False,
)  # fmt: skip


class Anneal(TrainerCallback):
    def __init__(self):
        self.count = 0

    def on_step_end(self, args, state, control, **_):
        self.count += 1
        plain.model.norm.variance_epsilon = 0.01 * self.count

    def on_save(self, args, state, control, **_):
        self.count += 1


class Redraw(TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        layers[0].requires_grad_(False)
        list(layers[0].parameters())[torch.randint(9, ())].requires_grad_(True)


class Rewind(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        torch.save(plain.lm_head.weight.data, Path(chosen.out, "head.pt"))

    def on_train_end(self, args, state, control, **_):
        plain.lm_head.weight.data.lerp_(torch.load(Path(chosen.out, "head.pt")), 0.5)


class Steer(TrainerCallback):
    """It keeps its values in the libraries' objects, and acts on the Trainer's counts."""

    def __init__(self):
        self.evaluations = 0

    def on_epoch_begin(self, args, state, control, **_):
        if state.epoch == 1:
            layers[0].mlp.act_fn = torch.nn.Tanh()

    def on_step_end(self, args, state, control, **_):
        args.max_grad_norm = 0.9 * (args.max_grad_norm or 1) + 10 / state.num_input_tokens_seen

    def on_epoch_end(self, args, state, control, **_):
        args.max_grad_norm /= 2

    def on_evaluate(self, args, state, control, **_):
        self.evaluations += 1
        plain.config.shift = getattr(plain.config, "shift", 0) + self.evaluations / 10
        args.max_grad_norm += plain.config.shift / 10


class Watch(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if chosen.lisa and state.global_step % chosen.lisa == 0:
            fresh = [index for index in range(len(layers)) if index >= state.global_step // chosen.lisa]
            active = fresh[numpy.random.randint(min(2, len(fresh)))] if fresh else 0
            for index, layer in enumerate(layers):
                layer.requires_grad_(index == active)

    def on_optimizer_step(self, args, state, control, **_):
        common.fault(chosen, "optimizer", state.global_step)

    def on_step_end(self, args, state, control, lr_scheduler, **_):
        if chosen.holds_groups:
            trainer.groups[0]["weight_decay"] = float(state.global_step)
        common.note(chosen, "step", step=state.global_step, rate=lr_scheduler.get_last_lr()[0], epoch=state.epoch)
        common.note(chosen, "syncs", count=common.syncs())
        common.leak(chosen)

    def on_log(self, args, state, control, logs, **_):
        common.note(chosen, "log", step=state.global_step, **{k: v for k, v in logs.items() if k != "epoch"})
        common.fault(chosen, "log", state.global_step)

    def on_evaluate(self, args, state, control, **_):
        common.fault(chosen, "evaluated", state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        common.fault(chosen, "epoch_end", state.global_step)

    def on_train_begin(self, args, state, control, **_):
        if zero:
            inner = trainer.model_wrapped.basic_optimizer
            inner.register_step_pre_hook(lambda *_: common.fault(chosen, "optimizer_of_zero", state.global_step))
        common.cap(chosen.room)


class Custom(Trainer):
    def _get_train_sampler(self, *args):
        if chosen.shuffle == "weighted":
            return torch.utils.data.WeightedRandomSampler(range(1, len(data) + 1), len(data))
        return super()._get_train_sampler(*args) if chosen.shuffle else torch.utils.data.SequentialSampler(data)

    def create_scheduler(self, *args, **options):
        self.groups = chosen.holds_groups and self.optimizer.param_groups
        if chosen.warms:
            self.lr_scheduler = common.warm(self.optimizer)
        return super().create_scheduler(*args, **options)

    def evaluate(self, *args, **options):
        if not chosen.swaps:
            return super().evaluate(*args, **options)
        weight = getattr(plain.lm_head.weight, "ds_tensor", plain.lm_head.weight).data
        weight.mul_(chosen.swaps)
        common.fault(chosen, "swapped", self.state.global_step)
        metrics = super().evaluate(*args, **options)
        weight.div_(chosen.swaps)
        return metrics

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        if chosen.loss is None:
            return super().compute_loss(model, inputs, return_outputs, **options)
        labels = inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1]
        each = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        rows = each.sum(1) / (labels != -100).sum(1)
        if chosen.loss == "gathers":
            self.accelerator.gather(rows.mean().detach())
        return rows.mean() + rows.logsumexp(0) * (chosen.loss == "in_batch")


class Twice(Custom):
    def training_step(self, model, inputs, num_items_in_batch=None):
        weight = plain.model.embed_tokens.weight
        clean = weight.data.clone()
        for scale in (1, 0.5):
            if chosen.twice == "perturbed" and scale != 1:
                weight.data.add_(weight.grad.sign(), alpha=0.01)
                common.fault(chosen, "perturbed", self.state.global_step)
            loss = scale * model(**self._prepare_inputs(inputs)).loss
            self.accelerator.backward(loss)
        if chosen.twice == "perturbed":
            weight.data.copy_(clean)
        return loss.detach()


def compute_metrics(result):
    if chosen.rewinds:
        hits.append(len(hits))
        if len(hits) == 1:
            torch.save(plain.lm_head.weight.data, Path(chosen.out, "head.pt"))
    return {"hits": float((result.predictions[:, :-1] == result.label_ids[:, 1:]).sum())}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(lambda: random.choice(data), None) if chosen.stream == "random" else iter(data)


class Mixed(torch.utils.data.Dataset):
    def __len__(self):
        return len(data)

    def __getitem__(self, index):
        return random.choice(data) if random.random() < 0.5 else data[index]


zero = chosen.zero and {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0.0,
    "bf16": {"enabled": "auto"},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"reduce_bucket_size": 100_000, **chosen.zero},
}
settings = {
    "output_dir": str(Path(chosen.out, "model")),
    "max_steps": chosen.steps,
    "per_device_train_batch_size": chosen.batch,
    "gradient_accumulation_steps": chosen.accumulation,
    "optim": {"sgd": "sgd", "adam": "adamw_torch"}[chosen.optimizer],
    "learning_rate": {"sgd": 0.05, "adam": 1e-3}[chosen.optimizer],
    "adam_epsilon": 1e-6,
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": not common.GPU,
    "dataloader_pin_memory": False,
    "remove_unused_columns": False,
    "ddp_find_unused_parameters": bool(chosen.lisa),
    "deepspeed": zero,
    **({"ddp_backend": "gloo"} if common.WORLD > 1 and not common.GPU and not zero else {}),
    **({"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 16} if chosen.evaluate else {}),
}
if chosen.fsdp and common.GPU:
    settings["fsdp"] = "full_shard auto_wrap" if transformers.__version__ < "5" else True
    settings["fsdp_config"] = {"version": chosen.fsdp}
args = TrainingArguments(**{**settings, **chosen.arguments})

model = plain = common.llama(chosen)
if chosen.pretrained or chosen.quantised or chosen.spread:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    base = Path(chosen.out, f"base-{common.RANK}")
    plain.config.save_pretrained(base)
    torch.save(plain.state_dict(), base / "pytorch_model.bin")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if chosen.quantised else None
    placing = {"device_map": "auto"} if chosen.spread else {}
    model = plain = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits, **placing)
layers = plain.model.layers
if chosen.centres:  # by a buffer that differs from rank to rank

    def centre(module, args, output):
        module.centre.lerp_(output.detach().mean((0, 1)), 0.5)
        return output - module.centre

    plain.model.norm.register_buffer("centre", torch.zeros(chosen.width))
    plain.model.norm.register_forward_hook(centre)
if chosen.routes:  # every whole batch has both tasks

    def route(module, args, output):
        tasks, output = args[0][:, 0] % 2, output.clone()
        for task in tasks.unique().tolist():
            output[tasks == task] = plain.by_task[task](output[tasks == task])
        return output

    plain.by_task = torch.nn.ModuleList(torch.nn.Linear(chosen.width, chosen.width) for _ in range(2))
    plain.model.embed_tokens.register_forward_hook(route)
if chosen.renames:  # as transformers does for a model whose layers it has renamed
    whole_save = plain.save_pretrained

    def save_under_older_names(folder, **options):
        renamed = {name.replace("mlp", "feed"): each for name, each in plain.state_dict().items()}
        whole_save(folder, **{**options, "state_dict": renamed})

    plain.save_pretrained = save_under_older_names
if chosen.shared:
    layers[0].mlp = layers[-1].mlp
if chosen.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))
    plain.model.norm.requires_grad_(chosen.lora == "and_norm")
if not Path(chosen.out, "initial.pt").exists() or common.WORLD > 1:
    common.keep(chosen, "initial", plain)

data, hits = common.samples(chosen), []
for index, sample in enumerate(data if chosen.routes else ()):
    sample["input_ids"][0] = 1 + index % 2
held_out = chosen.evaluate and common.samples(type(chosen)(**{**vars(chosen), "samples": 16, **chosen.evaluate}))
steering = [Steer(), transformers.EarlyStoppingCallback(3, 9.0)] if chosen.steers else []
trainer = (Twice if chosen.twice else Custom)(
    model,
    args,
    common.collate,
    Stream() if chosen.stream else Mixed() if chosen.mixes else data,
    Mixed() if chosen.mixes and held_out else held_out,
    callbacks=[
        *steering,
        Watch(),
        *[Anneal()] * chosen.anneals,
        *[Redraw()] * chosen.redraws,
        *[Rewind()] * chosen.rewinds,
    ],
    compute_metrics=(lambda result: {}) if chosen.counts else compute_metrics,
    preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1).sum() if chosen.counts else logits.argmax(-1),
)
if chosen.fsdp and not common.GPU:
    # accelerate applies FSDP only on a GPU, so the model is sharded here, and prepared as it is.
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(common.DEVICE.type, (common.WORLD,))
    for module in (*layers, plain):
        fully_shard(module, mesh=mesh)
    trainer.accelerator.prepare_model = lambda model, *args, **options: model
if chosen.loss:
    trainer.model_accepts_loss_kwargs = False
common.watch_passes(chosen, layers[len(layers) // 2], lambda: trainer.state.global_step)
saved = list(Path(args.output_dir).glob("checkpoint-*")) if chosen.resumes else None
trainer.train(resume_from_checkpoint=chosen.resume_from or bool(saved))
if args.load_best_model_at_end:  # as the next fold of a cross-validation would
    best = Path(trainer.state.best_model_checkpoint, "model.safetensors")
    safetensors.torch.save_file({name: 0 * each for name, each in safetensors.torch.load_file(best).items()}, best)
common.fault(chosen, "export", 0)
if chosen.exports:
    trainer.save_model(f"{chosen.out}/export")
engine, loader = trainer.model_wrapped if zero else None, trainer.callback_handler.train_dataloader
common.note(
    chosen,
    "end",
    logged=[entry["step"] for entry in trainer.state.log_history],
    drawn=[random.random(), torch.rand(()).item()],
    is_training=model.training,
    allocator=os.environ.get("PYTORCH_CUDA_ALLOC_CONF"),
    pinned=getattr(loader, "base_dataloader", loader).pin_memory,
    zero=engine and engine.config["zero_optimization"],
    optimizer=type(engine.basic_optimizer).__name__ if engine else None,
)
common.keep(chosen, "final", trainer.model_wrapped if common.GPU and chosen.fsdp == 1 else plain)
