"""A small hand-written loop with more than one part that trains, or with helpers around its optimizer and its files."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import common
import torch
from torch import nn

chosen = common.options(habits=[])
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(24, 8), torch.randint(4, (24,)))
steps, results = itertools.count(), {}
threads = "pool" in chosen.habits and ThreadPool(1)


def has(habit):
    return habit in chosen.habits


class Endless(torch.utils.data.Sampler):
    def __iter__(self):
        order = torch.randperm(len(data))
        while True:
            order, now = torch.randperm(len(data)), order  # as a loader's workers are ahead
            yield from now.tolist()


def save(model, path):
    if has("late_import"):
        from safetensors.torch import save_file

        return save_file(model.state_dict(), path)
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)
        os.fsync(file.fileno())
    return os.link(path, f"{path}.link")


def train(fold):
    body = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2 * has("endless")), nn.Linear(8, 4)).to(common.DEVICE)
    head = nn.Sequential(*[nn.BatchNorm1d(4)] * has("norm"), *[nn.Linear(4, 4)] * has("head")).to(common.DEVICE)
    weights = [*body.parameters(), *head.parameters()]
    shares = [weights[::2], weights[1::2]] if has("two_optimizers") or has("turns") else [weights]
    optimizers = [torch.optim.SGD(each, 0.1, momentum=0.9) for each in shares]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    schedulers = [common.Warm(optimizers[0], schedulers[0])] if has("inner_scheduler") else schedulers
    average, groups = torch.optim.swa_utils.AveragedModel(body), optimizers[0].param_groups
    if has("average_in_a_hook"):
        optimizers[0].register_step_post_hook(lambda *_: average.update_parameters(body))
    results[str(fold)] = nn.ModuleList([body, head, average])
    if not (fold or Path(chosen.out, "initial.pt").exists()):
        common.keep(chosen, "initial", nn.ModuleDict(results))
    total = torch.zeros((), device=common.DEVICE)
    centre = torch.zeros(4, device=common.DEVICE)
    endless = iter(torch.utils.data.DataLoader(data, 8, sampler=Endless()))
    for epoch in range(3):
        for state in optimizers[0].state.values() if has("momentum") else ():
            state["momentum_buffer"] *= 0.5
        log = open(Path(chosen.out, f"log-{epoch}.kept"), "wb") if has("open_file") else None  # noqa: SIM115
        for values, labels in itertools.islice(endless, 3) if has("endless") else torch.utils.data.DataLoader(data, 8):
            step = next(steps)
            common.fault(chosen, "start", step)
            with torch.set_grad_enabled(not (has("frozen_later") and epoch)):
                hidden = body(values.to(common.DEVICE))
            if hidden.requires_grad:
                hidden.register_hook(lambda _, step=step: common.fault(chosen, "backward", step))
            loss = nn.functional.cross_entropy(head(hidden) - centre, labels.to(common.DEVICE))
            if has("centre"):
                centre = centre / 2 + hidden.detach().mean(0)
            common.fault(chosen, "loss", step)
            loss.backward()
            if has("by_the_graph") and hidden.grad_fn.name() == "AddmmBackward0":  # which a replay does not build
                common.note(chosen, "score", step=step, value=hidden.norm().item())
            if has("total"):
                total += loss.detach()
            if has("held_groups"):
                groups[0]["lr"] = 1 / (5 + step)
            for index, (optimizer, scheduler) in enumerate(zip(optimizers, schedulers)):
                if not (has("turns") and index and step % 2):
                    optimizer.step()
                    scheduler.step()
                    (body if has("uncleared") else optimizer).zero_grad()
                common.fault(chosen, "between", step)
            if has("thread"):
                with ThreadPoolExecutor(1) as pool:
                    common.note(
                        chosen, "score", step=step, value=pool.submit(lambda x: x.sum().item(), hidden).result()
                    )
            if has("pool"):
                common.note(chosen, "score", step=step, value=threads.map(lambda x: x.sum().item(), [hidden])[0])
            if log:
                log.write(bytes([step]))
        with torch.no_grad():
            for values, _ in torch.utils.data.DataLoader(data, 12) if has("validated") else ():
                head(body(values.to(common.DEVICE)))
            common.fault(chosen, "validated", step + 1)
        if has("late_import") or has("link"):
            save(body, Path(chosen.out, f"epoch-{epoch}.kept"))
        if has("skips"):
            torch.save(body.state_dict(), "best.pt")
    if has("total"):
        head.register_buffer("total", total)
    for weight in weights if has("shrunk") else ():
        weight.data = weight.data / 2


common.cap(chosen.room)
if has("skips") and Path("best.pt").exists():
    torch.load("best.pt")
else:
    for fold in range(3 if has("folds") else 1):
        train(fold)
common.keep(chosen, "final", nn.ModuleDict(results))
