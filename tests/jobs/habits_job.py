"""A small hand-written loop with habits that a split, a recomputation or a replay could get wrong. Any go together."""

import contextlib
import copy
import itertools
import logging
import pickle
import random
import shutil
import types
from pathlib import Path

import common
import torch
from torch import nn
from torch.nn import functional

chosen = common.options(habits=(), rows=32, tokens=24, epochs=1, workers=0, seed=0)
has, WIDTH, WORDS = set(chosen.habits).__contains__, 8, 40
collected, heard, schedule, calls = [], [], types.SimpleNamespace(weight=0.0, scale=1.0), 0
place, totals, latest, sizes = types.SimpleNamespace(epoch=0), [0.0], [], []
PAD = 1 if has("pad_token") else -100


def in_batch(rows):
    return functional.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(WIDTH, 512), nn.Linear(512, WIDTH), 1.0
        self.drop = nn.Dropout(0.2 * has("dropout"))
        self.norm = nn.BatchNorm1d(WIDTH) if has("batch_norm") else nn.Identity()
        self.register_buffer("centre", torch.zeros(WIDTH))
        if has("spectral_norm"):
            nn.utils.parametrizations.spectral_norm(self.down)

    def forward(self, x):
        if has("layer_drop") and self.training and random.random() < 0.15:
            return x
        inner = self.norm(x.flatten(0, 1)).view_as(x) - self.centre
        x = x + self.scale * schedule.scale * self.drop(self.down(self.up(inner).tanh().relu()))
        if has("attribute"):
            self.penalty = x.mean((0, 1)).square().mean()
        if has("global_list") and torch.is_grad_enabled():
            collected.append(x.mean((0, 1)).square().mean())
        if has("reassigned_buffer") and self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean((0, 1))
        if has("data_write") and self.training:
            self.centre.data.add_(x.detach().mean((0, 1)), alpha=0.05)
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers, self.carried, self.seen = nn.Sequential(*(Block() for _ in range(9))), torch.zeros(WIDTH), 0
        self.register_buffer("queue", torch.zeros(2**14, WIDTH) if has("queue") else None)
        self.register_buffer("shadow", torch.zeros(2**8, WORDS, WIDTH) if has("buffer_average") else None)
        self.twin = nn.Linear(WIDTH, WORDS).requires_grad_(False) if has("twin") or has("assigned_twin") else None
        self.idle = nn.Linear(2, 2) if has("idle_layer") else None
        self.trailing, self.late = nn.Parameter(torch.zeros(WIDTH), requires_grad=False), 0.0
        self.figures, self.stream = {"shift": 0.0}, itertools.count() if has("second_stream") else None
        self.loss_sum, self.scores = 0, []
        self.source = torch.Generator().manual_seed(3)
        self.classes = torch.linspace(0.2, 3, WORDS, device=common.DEVICE) if has("class_weights") else None

    def forward(self, ids, targets=None, weight=0.0):
        global calls
        if isinstance(ids, dict):
            if has("batch_write"):
                ids["seen"] = ids["words"] % 3
            ids, targets = ids["words"], ids["wanted"]
        ids, targets = (each.T if has("time_first") else each for each in (ids, targets))
        assert not has("checked_input") or ids.min() >= 0
        x = self.embed(ids) + self.carried.to(ids.device)
        if self.training:
            calls, self.seen = calls + has("global_counter"), self.seen + has("counter")
            if has("data_assignment"):
                self.trailing.data = 0.9 * self.trailing.data + 0.1 * self.head.weight.data[0]
            self.late += 0.1 * (has("late_attribute") and place.epoch > 1)
            if has("late_dict") and place.epoch > 1:
                self.figures["shift"] += 0.1
            x = x + self.figures["shift"] + totals[0] + (next(self.stream) / 20 if has("second_stream") else 0)
            x = (x + self.trailing + self.late) * (1 + 0.05 * (calls + self.seen))
            x = x + 0.1 * torch.randn_like(x) if has("noise") else x
            x = x + 0.1 * torch.randn(x.shape, generator=self.source).to(x.device) if has("own_generator") else x
        x = self.layers(x + 0.3 * x.roll(1, 0) if has("mixed_rows") else x)
        rows, logits = x.mean(1), self.head(x)
        logits = logits + 0.3 * self.twin(x) if self.twin else logits
        if has("carried_state") and self.training:
            self.carried = rows.detach().mean(0)
        if has("loss_outside"):
            return logits, rows
        loss = loss_of(logits, targets) + weight * in_batch(rows)
        loss = loss + schedule.weight * in_batch(rows) if schedule.weight else loss
        if has("queue") and self.training:
            loss = loss + 0.1 * (rows @ self.queue[:64].clone().T).tanh().mean()
            self.queue.copy_(torch.cat([rows.detach(), self.queue[: -len(rows)]]))
        if has("kept_number"):
            self.loss_sum += loss.item()
        if has("kept_scores") and not self.training:
            self.scores.append(loss.item())
        if has("found_items") and not self.training:
            rows = x[x > 0.5]
        rows = rows.repeat(1, 1 + int(ids[0, 0]) % 3) if has("counts_by_shape") else rows
        if has("late_logits"):
            return loss, logits
        if has("number_output") and not self.training:
            return float(loss), rows
        return {"loss": loss, "rows": rows} if has("dict_output") else (loss, rows)


def loss_of(logits, targets):
    options = {"weight": model.classes, "ignore_index": PAD}
    if has("mean_of_rows"):
        each = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none", **options)
        return (each.sum(1) / (targets != PAD).sum(1)).mean()
    if has("summed"):
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum", **options) / 1000
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return chosen.rows * chosen.steps // chosen.epochs * (1 + has("accumulation"))

    def __getitem__(self, index):
        ids = torch.randint(
            2, WORDS, (chosen.tokens + 1,), generator=torch.Generator().manual_seed(index + chosen.seed)
        )
        is_padded = has("padding") or has("pad_token") or (has("late_padding") and place.epoch > 1)
        is_padding = torch.arange(chosen.tokens) > (chosen.tokens // 3 + index % 15 if is_padded else 999)
        return ids[:-1], ids[1:].masked_fill(is_padding, PAD)


def run(net, ids, targets, weight=0.0):
    given = [each.T if has("time_first") else each for each in (ids, targets)]
    named, is_named = {"words": given[0], "wanted": given[1]}, any(map(has, ("dict_input", "batch_write", "next_view")))
    output = net(named, weight=weight) if is_named else net(*given, weight)
    first, rows = output.values() if isinstance(output, dict) else output
    if has("next_view"):
        named["words"] = named["words"].flip(0)
    first = first * 1.5 if "seen" in named else first
    return loss_of(first, targets) if has("loss_outside") else first, rows


def steer(module, inputs, output):
    return output + 0.5


def catching(caught):
    return model.layers[2].register_forward_hook(lambda module, inputs, output: caught.append(output))


def whole_loss(ids, targets, step, teacher):
    schedule.weight = float(has("late_global") and step >= 4)
    with model.layers[1].up.register_forward_hook(steer) if has("passing_hook") else contextlib.nullcontext():
        loss, rows = run(model, ids, targets, float(has("late_term") and step >= 4))
    latest[:] = [rows] * has("late_logits")
    if has("memory_bank"):
        model.layers[3].centre.add_(0.3 * rows.detach().mean(0))
    if has("data_bank"):
        model.layers[3].centre.data.add_(0.3 * rows.detach().mean(0))
    if has("counts_by_shape"):
        sizes.append(rows.numel())
        loss = loss * (1 + sum(sizes) % 7 / 10)
    loss = loss + 0.1 * in_batch(rows) if has("coupled_outside") else loss
    if has("teacher"):
        with torch.no_grad():
            _, wanted = run(teacher, ids[:4], targets[:4])
        loss = loss + functional.mse_loss(rows[:4], wanted)
    if has("two_tasks") or has("two_global_tasks"):
        for layer in model.layers:
            layer.scale, schedule.scale = 1 - has("two_tasks") / 2, 1 - has("two_global_tasks") / 2
        loss = loss + run(model, ids, targets)[0]
    for layer in model.layers:
        loss, layer.scale, schedule.scale = loss + vars(layer).pop("penalty", 0) / 10, 1.0, 1.0
    return loss + sum(each.pop() for each in (collected, heard) for _ in range(len(each))) / 10


def train():
    optimizer = torch.optim.SGD((model.head if has("head_only") else model).parameters(), 0.05, momentum=0.5)
    optimizer.param_groups[0]["weight_decay"] = 0.1 * has("idle_layer") + has("found_items")
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.004)
    workers = {"num_workers": chosen.workers, "persistent_workers": bool(chosen.workers)}
    loader, out = torch.utils.data.DataLoader(Rows(), chosen.rows, shuffle=True, **workers), Path(chosen.out)
    first, step, best, baseline, kept = 0, 0, float("inf"), torch.zeros((), device=common.DEVICE), None
    if has("own_resume") and (out / "own.pt").exists():
        weights, state, generator, first, step = torch.load(out / "own.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.set_rng_state(generator)
    if has("presaved"):
        torch.save(model.head.bias.detach(), out / "best.pt")
    counts, best_sums = torch.zeros(3, device=common.DEVICE), []
    held = logging.Filter()  # an object of a library's, with no state_dict
    held.model = copy.deepcopy(model.head)
    if has("metric"):
        import torchmetrics

        metric = torchmetrics.MeanMetric("disable").to(common.DEVICE)
    common.cap(chosen.room)
    for epoch in range(first, chosen.epochs):
        place.epoch = epoch
        listed, summed, replaced = [], torch.zeros((), device=common.DEVICE), 0
        order = torch.randperm(100) if has("own_order") else None
        for index, batch in enumerate(loader):
            ids, targets = (each.to(common.DEVICE) for each in batch)
            loss = whole_loss(ids, targets, step, average)
            if has("baseline"):
                baseline = 0.7 * baseline + 0.3 * loss.detach()
                loss = loss * (1 + (loss.detach() - baseline).tanh())
            loss = loss * (1 + int(order[index]) / 100) if has("own_order") else loss
            if has("indexed"):
                counts[loss.detach().mul(50).long() % 3] += 1
            if has("compared") and torch.equal(loss.detach().mul(50).floor() % 2, torch.zeros_like(loss)):
                optimizer.param_groups[0]["momentum"] = 0.1 + 0.1 * len(history) % 0.7
            if is_perturbed := has("perturbed") and step >= 5:
                loss.backward()
                clean = model.head.weight.data.clone()
                model.head.weight.data.add_(model.head.weight.grad.sign(), alpha=0.01)
                loss = whole_loss(ids, targets, step, average)
            if has("totals"):
                summed, replaced = summed.add_(loss.detach()), replaced + loss.detach()
            common.fault(chosen, "loss", step)
            loss.backward()
            if is_perturbed:
                model.head.weight.data = clean
            if has("accumulation") and index % 2 == 0:
                continue
            if has("clipped"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            if not has("kept_gradients") or index:
                optimizer.zero_grad(set_to_none=not has("zeroed"))
            history.append(loss.item())
            listed += [loss.detach()] * has("listed_losses")
            if latest:
                optimizer.param_groups[0]["lr"] = 0.05 + loss_of(latest[0].detach(), targets).item() % 0.25
            if has("rate_from_loss"):
                optimizer.param_groups[0]["lr"] = 0.2 / (1 + abs(sum(history)) / len(history))
            for parameter, mean in zip(model.parameters(), average.parameters()):
                if has("decay"):
                    parameter.data.mul_(0.99)
                if has("average") or has("teacher"):
                    mean.data.lerp_(parameter.data, 0.3)
            if has("buffer_average"):
                model.shadow.lerp_(model.head.weight.data, 0.3)
                model.layers[0].centre.add_(0.1 * model.head.weight.data[0])
                model.layers[1].centre = model.layers[1].centre + 0.1
            if has("twin"):
                model.twin.weight.data.lerp_(model.head.weight.data, 0.3)
            if has("assigned_twin"):
                model.twin.bias.data = 0.9999 * model.twin.bias.data + 0.0001 * model.head.bias.data
            if has("metric"):
                metric.update(loss.detach())
            if has("held_average"):
                held.model.weight.data.lerp_(model.head.weight.data, 0.3)
            common.fault(chosen, "after", step)
            common.note(chosen, "step", step=(step := step + 1), loss=history[-1])
        if has("totals"):
            optimizer.param_groups[0]["lr"] = 0.4 / (1 + float(summed + replaced))
        if has("metric"):
            optimizer.param_groups[0]["lr"] = 0.2 / (1 + float(metric.compute()))
        if listed:
            optimizer.param_groups[0]["lr"] = 0.2 / (1 + torch.tensor(listed).square().mean().item())
        model.eval()
        trained = model.head.weight.data
        if has("assigned_for_validation") and epoch:
            model.head.weight.data = average.head.weight.data.clone()
        with torch.no_grad():
            if is_swapped := has("swapped_for_validation") and epoch:
                bias = model.head.bias.clone()
                model.head.bias.zero_()
            common.fault(chosen, "eval", epoch)
            if is_swapped:
                model.head.bias.copy_(bias)
            caught = []
            with catching(caught) if has("caught_features") else contextlib.nullcontext():
                score, items = run(model, *(each[None].to(common.DEVICE) for each in Rows()[0]))
            if has("soft_targets") and not epoch:
                soft = run(model, *(each[None].to(common.DEVICE) for each in Rows()[0]))[1].repeat(2000, 1)
        if has("assigned_for_validation"):
            model.head.weight.data = trained
        model.train()
        if has("found_items"):
            optimizer.param_groups[0]["momentum"] = len(items) % 5 / 10
        if has("caught_features"):
            optimizer.param_groups[0]["momentum"] = float(caught[0].relu().cpu().numpy().sum()) % 0.5
        if has("kept_number") or has("kept_scores"):
            best_sums.append(model.loss_sum + sum(model.scores))
            optimizer.param_groups[0]["lr"], model.loss_sum = 1 / (5 + sum(best_sums)), 0
            model.scores.clear()
        if has("presaved") and not epoch:
            torch.save(model.head.bias.detach(), out / "best.pt")
        if has("plateau"):
            plateau.step(score)
        if has("own_resume"):
            torch.save(
                (model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), epoch + 1, step), out / "own.pt"
            )
        if has("pickled"):
            with open(out / "last.pkl", "wb") as file:
                pickle.dump(model.head.state_dict(), file)
            if not epoch:
                shutil.copyfile(out / "last.pkl", out / "first.pkl")
        if has("best_weights") and not epoch:
            kept = copy.deepcopy(model.state_dict())
        if has("early_stop") and score == best:
            break
        best = score
    if has("presaved"):
        model.head.bias.data += torch.load(out / "best.pt")
    model.head.bias.data[:3] += counts
    if has("held_average"):
        model.head.weight.data += held.model.weight.data
    if has("soft_targets"):
        model.embed.weight.data += soft.mean(0)
    if kept:
        model.load_state_dict({name: (each + model.state_dict()[name]) / 2 for name, each in kept.items()})
    if has("pickled"):
        model.head.bias.data += pickle.loads((out / "first.pkl").read_bytes())["bias"]


torch.manual_seed(chosen.seed)
random.seed(chosen.seed)
history, model, average = [], Model().to(common.DEVICE), Model().to(common.DEVICE).eval().requires_grad_(False)
both = nn.ModuleList([model, average])
common.keep(chosen, "initial", both)
if has("totals"):
    common.watch_passes(chosen, model.layers[4], lambda: len(history))
if has("clipping_hook"):
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
if has("gradient_totals"):
    model.head.bias.register_hook(lambda gradient: totals.__setitem__(0, totals[0] + float(gradient.abs().sum())))
if has("collecting_hook"):
    model.layers[2].down.register_forward_hook(lambda m, _, y: heard.append(y.std()) if m.training else None)
train()
common.keep(chosen, "final", both)
