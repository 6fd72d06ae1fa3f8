"""A small hand-written loop with one habit that a split, a recomputation or a replay could get wrong."""

from pathlib import Path

import common
import torch
from torch import nn
from torch.nn import functional

chosen = common.options(habit=None, rows=48, tokens=96, epochs=1, workers=0)
habit, collected = chosen.habit, []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.feed, self.scale = nn.Sequential(nn.Linear(16, 384), nn.GELU(), nn.Linear(384, 16)), 1.0
        self.drop = nn.Dropout(0.2 * (habit == "dropout"))

    def forward(self, x):
        x = x + self.scale * self.drop(self.feed(x))
        if habit == "attribute":
            self.penalty = x.mean((0, 1)).square().mean() / 10
        if habit == "global_list" and torch.is_grad_enabled():
            collected.append(x.mean((0, 1)).square().mean() / 10)
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.carried = nn.Embedding(40, 16), nn.Linear(16, 40), torch.zeros(16)
        self.layers = nn.Sequential(*(Block() for _ in range(5)))

    def forward(self, ids, targets, weight):
        x = self.layers(self.embed(ids) + self.carried.to(ids.device))
        if habit == "carried_state":
            self.carried = x.detach().mean((0, 1))
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())
        rows = x.mean(1)
        return loss + weight * functional.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=ids.device))


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return chosen.rows * chosen.steps // chosen.epochs

    def __getitem__(self, index):
        ids = torch.randint(40, (chosen.tokens + 1,), generator=torch.Generator().manual_seed(index))
        is_padding = torch.arange(chosen.tokens) > (chosen.tokens // 3 + index % 60 if habit == "padding" else 999)
        return ids[:-1], ids[1:].masked_fill(is_padding, -100)


def loss_of(ids, targets):
    loss = model(ids, targets, float(habit == "late_term" and step >= 6))
    if habit == "two_tasks":
        for layer in model.layers:
            layer.scale = 0.5
        loss = loss + model(ids, targets, 0.0)
    for layer in model.layers:
        loss, layer.scale = loss + getattr(layer, "penalty", 0), 1.0
    return loss + sum(collected.pop() for _ in range(len(collected)))


torch.manual_seed(0)
model = Model().to(common.DEVICE)
common.keep(chosen, "initial", model)
if habit == "clipping_hook":
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
optimizer, first, step, best = torch.optim.SGD(model.parameters(), 0.05), 0, 0, float("inf")
workers = {"num_workers": chosen.workers, "persistent_workers": bool(chosen.workers)}
loader, own = torch.utils.data.DataLoader(Rows(), chosen.rows, shuffle=True, **workers), Path(chosen.out, "own.pt")
if habit == "own_resume" and own.exists():
    weights, random, first, step = torch.load(own)
    model.load_state_dict(weights)
    torch.set_rng_state(random)
common.cap(chosen.room)
for epoch in range(first, chosen.epochs):
    for batch in loader:
        loss = loss_of(*(each.to(common.DEVICE) for each in batch))
        common.fault(chosen, "loss", step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for parameter in model.parameters() if habit == "decay" else ():
            parameter.data.mul_(0.99)
        common.note(chosen, "step", step=(step := step + 1))
    if habit == "own_resume":
        torch.save((model.state_dict(), torch.get_rng_state(), epoch + 1, step), own)
    if habit == "early_stop":
        with torch.no_grad():
            score = float(model(*(each[None].to(common.DEVICE) for each in Rows()[0]), 0.0))
        if score == best:
            break
        best = score
common.keep(chosen, "final", model)
