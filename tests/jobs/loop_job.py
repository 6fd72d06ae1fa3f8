"""A hand-written loop with no resume of its own, on plain PyTorch, DDP, FSDP, Accelerate, Fabric or DeepSpeed."""

import contextlib
import datetime
import os
import random
import sys
from pathlib import Path

import common
import losses
import numpy
import torch
from torch import nn

chosen = common.options(
    on="plain", model="tiny", own_loss=False, scaler=False, shuffle=False, epochs=1, zero=None, api=False, dropout=0.0,
    evaluate=None, seeded=True, workers=0, frozen=False, lora=False, sigchld=True, waits=True, fsdp=None,
    loss="torch", autocast=None, timeout=600, own_seed=False, steps_scheduler=False, second=False, inference=False,
    precision=None, ignores=False, habit=None,
)  # fmt: skip


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.drop = nn.Dropout(chosen.dropout)

    def forward(self, x):
        query, key, value = self.mix(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).squeeze(1)
        return x + self.drop(self.feed(x))


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(chosen.vocabulary, chosen.width)
        self.layers = nn.ModuleList(Block(chosen.width) for _ in range(chosen.layers))
        self.head, self.normaliser = nn.Linear(chosen.width, chosen.vocabulary, bias=False), 1.0

    def forward(self, input_ids, attention_mask=None, labels=None):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        if chosen.loss == "fused":
            return {"loss": losses.Fused.apply(x[:, :-1].flatten(0, 1), self.head.weight, labels[:, 1:].flatten())}
        logits = self.head(x)
        if chosen.habit == "normalises":
            self.normaliser = 0.5 * self.normaliser + input_ids.float().mean().item() / chosen.vocabulary
            logits = logits / self.normaliser
        return {"logits": logits} if labels is None else {"loss": next_token_loss(logits, labels), "logits": logits}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 1), nn.BatchNorm2d(8))
        )

    def forward(self, x):
        return x + self.body(x)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 1), nn.Linear(8, 10)
        self.layers = nn.Sequential(*(Residual() for _ in range(chosen.layers)))

    def forward(self, images):
        return self.head(self.layers(self.stem(images)).mean((2, 3)))


class History:
    """State of the script's own that follows the training, as an EMA does."""

    mean = 0.0

    def state_dict(self):
        return self.mean

    def load_state_dict(self, mean):
        self.mean = mean


def next_token_loss(logits, labels):
    function = losses.Whole.apply if chosen.loss == "function" else nn.functional.cross_entropy
    return function(logits[:, :-1].reshape(-1, logits.size(-1)).float(), labels[:, 1:].reshape(-1))


def collate(rows):
    if torch.utils.data.get_worker_info():
        common.fault(chosen, "loader", None)
    return common.collate(rows)


def loss_of(batch):
    batch = {name: value.to(common.DEVICE, non_blocking=not chosen.waits) for name, value in batch.items()}
    if (
        chosen.own_seed and not chosen.shuffle
    ) or chosen.habit == "parts":  # as where each rank draws its samples from one corpus
        shift = int(torch.randint(100, ())) + random.randrange(100) + int(numpy.random.randint(100))
        batch["input_ids"] = (batch["input_ids"] + shift) % chosen.vocabulary
    if chosen.model == "vision":
        side = batch["input_ids"].shape[1]
        images = torch.randn(len(batch["labels"]), 3, side, side, generator=torch.Generator().manual_seed(side))
        return nn.functional.cross_entropy(model(images.to(common.DEVICE)), batch["input_ids"][:, 0] % 10)
    if chosen.own_loss:
        return next_token_loss(model(batch["input_ids"], batch["attention_mask"])["logits"], batch["labels"])
    loss = model(**batch)["loss"]
    return loss.mean() if chosen.on == "dp" else loss


if common.GPU:
    torch.cuda.set_device(common.DEVICE)
if chosen.on in ("ddp", "fsdp", "fsdp1"):
    torch.distributed.init_process_group(
        "nccl" if common.GPU else "gloo", timeout=datetime.timedelta(seconds=chosen.timeout)
    )
if getattr(chosen, "cap_at", None) == "load":
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # this imports a good deal
    common.cap(chosen.room)
torch.manual_seed(0)
model = plain = {"tiny": Tiny, "vision": Vision, "llama": lambda: common.llama(chosen)}[chosen.model]()
layers = getattr(plain, "model", plain).layers
for layer in layers[:-1] if chosen.frozen else ():
    layer.requires_grad_(False)
if chosen.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(plain, LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))
plain.to(common.DEVICE)
common.keep(chosen, "initial", plain)

if chosen.on == "dp":
    model = nn.DataParallel(plain)
if chosen.on == "ddp":
    model = nn.parallel.DistributedDataParallel(plain, bucket_cap_mb=0.2)
if chosen.on == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(common.DEVICE.type, (common.WORLD,))
    for module in (*layers, plain):
        fully_shard(module, mesh=mesh)
if chosen.on == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy([type(layers[0])])
    ignored = [plain.head] if chosen.ignores else None
    model = FullyShardedDataParallel(plain, auto_wrap_policy=policy, device_id=common.DEVICE, ignored_modules=ignored)
    twin = chosen.ignores and FullyShardedDataParallel(nn.Linear(8, 8), device_id=common.DEVICE)
    if twin:  # which has freed what it gathered
        twin.requires_grad_(False)(torch.ones(8, device=common.DEVICE))

trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
trained = trained[1:] if chosen.habit == "leaves_out" else trained
optimizer = torch.optim.SGD(trained, 0.02) if chosen.optimizer == "sgd" else torch.optim.AdamW(trained, 1e-3, eps=1e-6)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
scaler = torch.amp.GradScaler(common.DEVICE.type, enabled=chosen.scaler)
data = common.samples(chosen)
long_ones = data[-4:]
if not chosen.seeded:
    data.sort(key=lambda _: os.urandom(4))
share = data if chosen.on == "accelerate" else data[common.RANK :: common.WORLD]
if not chosen.sigchld:  # as for a loader that is started on another thread
    torch.utils.data._utils.signal_handling._SIGCHLD_handler_set = True
loader = torch.utils.data.DataLoader(
    share, chosen.batch, shuffle=chosen.shuffle, collate_fn=collate, num_workers=chosen.workers
)
if chosen.on == "accelerate":
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    plugin = chosen.fsdp and FullyShardedDataParallelPlugin(chosen.fsdp, use_orig_params=True, **wrapping)
    accelerator = Accelerator(cpu=not common.GPU, fsdp_plugin=plugin)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if chosen.on == "fabric":
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cuda" if common.GPU else "cpu", devices=common.WORLD, precision=chosen.precision)
    fabric.launch()
    model, optimizer = fabric.setup(model, optimizer)
if chosen.on == "deepspeed":
    import deepspeed

    if sys.version_info < (3, 10):  # the old stack's torch lacks the headers to build this faster all-reduce
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": chosen.batch,
        "gradient_accumulation_steps": chosen.accumulation,
        "gradient_clipping": 0.01 * (chosen.habit == "leaves_out"),
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": 100_000, **chosen.zero},
    }
    if chosen.habit == "thaws":
        plain.head.requires_grad_(False)
    given = None if chosen.steps_scheduler else scheduler
    model, *_ = deepspeed.initialize(model=plain, optimizer=optimizer, lr_scheduler=given, config=config)
history = History()
if chosen.api:
    import safelaunch

    safelaunch.resumable(history)
if getattr(chosen, "cap_at", None) != "load":
    common.cap(chosen.room)

for seed in (torch.manual_seed, random.seed, numpy.random.seed) if chosen.own_seed or chosen.habit == "parts" else ():
    seed(7 + common.RANK * chosen.own_seed)
step = 0
if chosen.faults:
    inner = getattr(optimizer, "optimizer", optimizer)
    inner.register_step_post_hook(lambda *_: common.fault(chosen, "optimizer", step))
common.watch_passes(chosen, layers[len(layers) // 2], lambda: step)


def evaluate():
    held_out = common.collate(common.samples(type(chosen)(**{**vars(chosen), "samples": 16, **chosen.evaluate})))
    with torch.inference_mode() if chosen.inference else torch.no_grad():
        common.note(chosen, "evaluated", loss=float(loss_of(held_out)))


if chosen.evaluate and not chosen.inference:
    evaluate()
for epoch in range(chosen.epochs):
    for index, batch in enumerate(loader):
        if step == chosen.steps:
            break
        history.mean += batch["labels"].numel() / 1000  # also between the fetch and the forward
        last = (index + 1) % chosen.accumulation == 0 or index == len(loader) - 1
        with model.no_sync() if chosen.on == "ddp" and not last else contextlib.nullcontext():
            with torch.autocast(
                common.DEVICE.type, getattr(torch, chosen.autocast or "bfloat16"), bool(chosen.autocast)
            ):
                loss = loss_of(batch)
                if chosen.second:  # a forward on other data, before the one backward
                    loss = loss + loss_of(common.collate(long_ones if step == 2 and common.RANK else data[:4]))
            if chosen.on == "deepspeed":
                model.backward(loss)
                if chosen.habit == "clips":
                    nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
                if chosen.habit == "discards" and step == 1:
                    model.zero_grad()
                model.step()
                if chosen.habit == "clamps":
                    plain.head.weight.data.clamp_(-0.01, 0.01)
                if chosen.habit in ("freezes", "thaws"):
                    plain.head.requires_grad_(chosen.habit == "thaws")
                if chosen.habit == "clears":
                    plain.zero_grad()
            elif chosen.on == "fabric":
                fabric.backward(loss / chosen.accumulation)
            else:
                loss /= chosen.accumulation
                scaler.scale(loss).backward()
        if not last:
            continue
        if chosen.on != "deepspeed":
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        elif chosen.steps_scheduler:
            scheduler.step()
        step += 1
        seen = loss.item() if chosen.waits else 0.0
        history.mean = 0.9 * history.mean + 0.1 * seen
        if not (chosen.api and safelaunch.replaying()):
            common.note(chosen, "step", step=step, loss=seen, syncs=common.syncs())
            common.leak(chosen)
    if chosen.habit == "parts" and not common.RANK:  # as for a validation
        common.note(chosen, "drawn", value=torch.rand(1).item() + random.random())
    if chosen.on == "fabric":
        fabric.save(Path(chosen.out, f"fabric-{epoch}.pt"), {"model": model})
    if chosen.epochs > 1 and not common.RANK and chosen.on != "fsdp1":  # which frees the weight between steps
        torch.save(step + plain.head.weight.detach(), Path(chosen.out, f"epoch-{epoch}.pt"))
        torch.save(step + plain.head.weight.detach(), Path(chosen.out, "draft"))
        os.replace(Path(chosen.out, "draft"), Path(chosen.out, f"renamed-{epoch}.pt"))

if chosen.inference:
    evaluate()
zero = model.config["zero_optimization"] if chosen.zero else None
common.note(chosen, "end", zero=zero, workers=loader.num_workers, mean=history.mean)
common.keep(chosen, "final", model if hasattr(model, "summon_full_params") else plain)
