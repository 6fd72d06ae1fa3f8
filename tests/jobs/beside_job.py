"""Jobs whose memory goes elsewhere than into the model's own pass. `case` names one of the functions."""

import copy
from pathlib import Path

import common
import torch
from torch import nn
from torch.nn import functional

chosen = common.options(case=None, habit=None, rows=48, sample=False)
DEVICE = common.DEVICE


def images(rows, side, seed):
    return torch.randn(rows, 4, side, side, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def convolutions(depth=3):
    pair = (nn.Conv2d(4, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 4, 3, padding=1))
    return nn.Sequential(*(copy.deepcopy(nn.Sequential(*pair)) for _ in range(depth))).to(DEVICE)


def train(model, loss_of, batches, after=lambda step: None):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    common.keep(chosen, "initial", model)
    common.cap(chosen.room)
    for step, batch in enumerate(batches, 1):
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        common.note(chosen, "step", step=step)
        after(step)
    return model


class Decoder(nn.Module):
    """As in diffusers, the script calls a method and not the module."""

    def __init__(self):
        super().__init__()
        layers = nn.Upsample(scale_factor=8), nn.Conv2d(4, 64, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 3, 1)
        first = {"in_place": [nn.ReLU(inplace=True)]}
        last = {"coupled": [nn.BatchNorm2d(3, track_running_stats=False)], "counting": [nn.BatchNorm2d(3)]}
        self.layers = nn.Sequential(*first.get(chosen.habit, ()), *layers, *last.get(chosen.habit, ()))
        if chosen.habit == "hooked":
            self.layers[-1].register_forward_hook(lambda *_: None)

    def decode(self, latents):
        return self.layers(latents)


def decoding():
    model, decoder = convolutions(), Decoder().to(DEVICE).requires_grad_(False)

    def look(step):
        if step % 3 == 0:
            with torch.no_grad():
                common.note(chosen, "metric", value=float(decoder.decode(model(images(8, 32, 0))).std()))

    return train(model, lambda seed: model(images(2, 32, seed)).square().mean(), range(chosen.steps), look)


def teaching():
    """A frozen copy that is much wider labels each batch, and one batch is large."""
    model = convolutions(1)
    teacher = copy.deepcopy(nn.Sequential(nn.Conv2d(4, 512, 1), nn.Tanh(), nn.Conv2d(512, 4, 1))).to(DEVICE).eval()

    def loss_of(step):
        batch = images(64 if step == 4 else 4, 32, step)
        with torch.no_grad():
            target = teacher(batch)
        return functional.mse_loss(model(batch), target)

    return train(model, loss_of, range(chosen.steps))


def detecting():
    """The loss is a plain function, which matches each anchor with a box. One image has a crowd."""
    model, anchors = convolutions(), torch.rand(64 * 64, 4).to(DEVICE)
    data = [(images(1, 64, i)[0].cpu(), torch.rand(3000 if i == 9 else 3 + i % 2, 4)) for i in range(2 * chosen.steps)]

    def overlaps(boxes):
        corners = torch.minimum(anchors[:, None, 2:] + 1, boxes[:, 2:] + 1)
        return (corners - torch.maximum(anchors[:, None, :2], boxes[:, :2])).clamp(min=0).prod(2)

    def loss_of(batch):
        predicted = model(torch.stack([image for image, _ in batch]).to(DEVICE)).flatten(2).mT
        targets = [boxes.to(DEVICE)[overlaps(boxes.to(DEVICE)).argmax(1)] for _, boxes in batch]
        return functional.smooth_l1_loss(predicted, torch.stack(targets))

    return train(model, loss_of, torch.utils.data.DataLoader(data, 2, collate_fn=list))


def with_trainer(kind, model, metric, **arguments):
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *args, **options):
            common.cap(chosen.room)

        def on_step_end(self, args, state, control, **options):
            common.note(chosen, "step", step=state.global_step)

        def on_evaluate(self, *args, metrics, **options):
            common.note(chosen, "metric", value=metrics["eval_value"])
            common.note(chosen, "metric", value=metrics["eval_loss"])

    usual = {"max_steps": chosen.steps, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": []}
    args = getattr(transformers, f"{kind}TrainingArguments")(
        str(Path(chosen.out, "model")), use_cpu=not common.GPU, disable_tqdm=True, **usual, **arguments
    )
    data = common.samples(chosen)
    parts = common.collate, data, data[: chosen.rows]
    common.keep(chosen, "initial", model)
    trainer = getattr(transformers, f"{kind}Trainer")(model, args, *parts, compute_metrics=metric, callbacks=[Watch()])
    trainer.train()
    return trainer.model


def generating():
    model, length = common.llama(chosen), chosen.lengths[1] + 4
    model.generation_config.update(do_sample=chosen.sample, use_cache=True, pad_token_id=0)
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": chosen.rows}
    generation = {"predict_with_generate": True, "generation_max_length": length, "generation_num_beams": 3}
    return with_trainer("Seq2Seq", model, lambda p: {"value": int(p.predictions.sum())}, **evaluation, **generation)


def budgeted():
    class Budget:
        count = 0

        def __call__(self, ids, scores):
            self.count += 1
            return scores.roll(self.count, 1)

    model = with_trainer("", common.llama(chosen), None).eval()
    prompts = common.collate(common.samples(chosen)[: chosen.rows])["input_ids"].to(DEVICE)
    options = {"max_new_tokens": 4, "num_beams": 3, "pad_token_id": 0, "logits_processor": [Budget()]}
    common.note(chosen, "metric", value=int(model.generate(prompts, **options).sum()))
    return model


def piling():
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
    return with_trainer("", common.llama(chosen), lambda p: {"value": float(p.predictions[:, 1].sum())}, **evaluation)


def merging():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, target_modules=["q_proj", "lm_head"])
    merged = with_trainer("", get_peft_model(common.llama(chosen), config), None).merge_and_unload(safe_merge=True)
    common.keep(chosen, "initial", common.llama(chosen))
    return merged


if common.GPU:
    torch.cuda.set_device(DEVICE)
torch.manual_seed(0)
common.keep(chosen, "final", globals()[chosen.case]())
