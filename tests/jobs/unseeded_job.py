"""A script that sets no seed. It notes what chance gave it, so that a run with room can be given the same."""

import os
import pickle
import random
from pathlib import Path

import common
import numpy
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

chosen = common.options(trainer=False, like=None, named_folder=False, resumes=False, own_order=False)
noted, own = Path(chosen.out, "chance.pkl"), Path(chosen.out, "own.pt")
generators = [(random, ""), (numpy.random, ""), (torch, "rng_"), *[(torch.cuda, "rng_")] * common.GPU]
if chosen.like:
    for (module, kind), state in zip(generators, pickle.loads(Path(chosen.like).read_bytes())):
        getattr(module, "setstate" if module is random else f"set_{kind}state")(state)
if not noted.exists():
    states = [getattr(each, "getstate" if each is random else f"get_{kind}state")() for each, kind in generators]
    noted.write_bytes(pickle.dumps(states))
    common.note(chosen, "hash", seed=common.HASH_SEED)
if chosen.named_folder:
    Path(chosen.out, f"run-{random.getrandbits(64)}").mkdir()

words = list("abcdefgh") * 5
random.shuffle(words)
classes = sorted(set(words), key=lambda _: os.urandom(4)) if chosen.own_order else list(set(words))
common.note(chosen, "generator", drawn=numpy.random.default_rng().random())
inputs = torch.tensor(numpy.random.randn(len(words), 8), dtype=torch.float32)
inputs += torch.randn(8, device=common.DEVICE).cpu()
data, _ = random_split(TensorDataset(inputs, torch.tensor([classes.index(word) for word in words])), [32, 8])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = torch.nn.Linear(8, 8).requires_grad_(False), torch.nn.Linear(8, 8)

    def forward(self, x, labels=None):
        common.fault(chosen, "forward", step())
        logits = self.head(self.frozen(x))
        return logits if labels is None else {"loss": cross_entropy(logits, labels)}


model = Net().to(common.DEVICE)
if not Path(chosen.out, "initial.pt").exists():
    common.keep(chosen, "initial", model)
if chosen.trainer:
    from transformers import Trainer, TrainingArguments

    def collate(rows):
        return dict(zip(("x", "labels"), map(torch.stack, zip(*rows))))

    options = {"save_strategy": "epoch", "report_to": [], "disable_tqdm": True, "use_cpu": not common.GPU}
    arguments = TrainingArguments("out/model", num_train_epochs=2, learning_rate=0.1, **options)
    trainer = Trainer(model, arguments, collate, data)

    def step():
        return trainer.state.global_step

    trainer.train()
else:
    optimizer, done = torch.optim.SGD(model.head.parameters(), 0.1), 0
    common.cap(chosen.room)
    if chosen.resumes and own.exists():
        model.load_state_dict(torch.load(own))

    def step():
        return done

    for _ in range(2):
        for x, labels in DataLoader(data, 8, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(model(x.to(common.DEVICE)), labels.to(common.DEVICE)).backward()
            optimizer.step()
            done += 1
            common.note(chosen, "step", step=done, drawn=[random.random(), numpy.random.rand(), torch.rand(()).item()])
            if chosen.resumes:
                torch.save(model.state_dict(), own)
common.keep(chosen, "final", model)
