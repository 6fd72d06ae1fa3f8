import copy
import json
import random
from functools import partial

import numpy
import pandas
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from safelaunch.agent.checkpoint.omissions import Copies, Sources
from safelaunch.agent.runtime import own_code
from safelaunch.agent.runtime.traces import Variables


class Average:
    def __init__(self, model):
        self.shadow = [each.detach().clone() for each in model.parameters()]


class Owner:
    def __init__(self, model):
        self.teacher = copy.deepcopy(model).requires_grad_(False)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model, owner: model.weight.data.add_(1), None),
        (lambda model, owner: model.average.shadow[0].data.add_(1), "average.shadow.0"),
        (lambda model, owner: owner.teacher.weight.mul_(0.5), "Owner.teacher.weight"),
    ],
)
def test_a_copy_of_the_weights_is_missed_once_it_has_changed(change, name):
    model = nn.Linear(4, 4)
    owner, model.average = Owner(model), Average(model)
    copies = Copies(model, partial(Variables, model, owner), [])
    change(model, owner)
    assert copies.first_changed(but=()) == name


def test_a_copy_that_a_hook_has_now_taken_of_other_weights_is_named():
    def copies(model):
        return Copies(model, partial(Variables, model, Average(model)), [])

    model = nn.Linear(4, 4)
    saved = copies(model).to_save()
    assert copies(model).first_other(saved) is None
    model.weight.data.add_(1)
    assert copies(model).first_other(saved) == "Average.shadow.0"


class Windows(Dataset):
    augments = None

    def __init__(self):
        self.source, self.epoch, self.order = random.Random(0), 0, list(range(8))
        self.augments, self.labels, self.transform, self.cache = True, torch.zeros(8), None, [None] * 8
        self.paths = [(f"{index}.png", 0) for index in range(8)]
        self.by_name, self.mined, self.table, self.many = {}, {}, pandas.DataFrame({"text": ["a"]}), [0] * 5000

    def __getitem__(self, index):
        return torch.tensor(self.source.random())


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        (lambda data: data[0], lambda data: None, "Windows.source"),
        (lambda data: data[0], lambda data: data[0], None),
        (lambda data: setattr(data, "augments", False), lambda data: None, "Windows.augments"),
        (lambda data: data.labels[0].add_(1), lambda data: None, "Windows.labels"),
        (lambda data: setattr(data, "transform", round), lambda data: None, "Windows.transform"),
        (lambda data: data.paths.reverse(), lambda data: None, "Windows.paths"),
        (lambda data: data.cache.__setitem__(1, torch.ones(2)), lambda data: None, None),
        (lambda data: data.by_name.update(b=1), lambda data: None, None),
        (lambda data: data.mined.update({3: 5}), lambda data: None, "Windows.mined"),
        (lambda data: data.mined.update({3: 5}), lambda data: data.mined.update({3: 5}), None),
        (lambda data: data.table.insert(1, "label", 0), lambda data: None, "Windows.table"),
        (lambda data: data.many.__setitem__(slice(50, 60), [1] * 10), lambda data: None, "Windows.many"),
        (lambda data: data.order.reverse(), lambda data: None, "Windows.order"),
        (lambda data: setattr(data, "epoch", 2), lambda data: setattr(data, "epoch", 1), "Windows.epoch"),
        (lambda data: setattr(data, "epoch", 2), lambda data: setattr(data, "epoch", 3), None),
        (lambda data: setattr(data, "pseudo", torch.ones(8)), lambda data: None, "Windows.pseudo"),
        (lambda data: setattr(data, "pseudo", [1]), lambda data: setattr(data, "pseudo", [1]), None),
        (lambda data: setattr(data, "file", object()), lambda data: None, None),
    ],
)
def test_a_datasets_own_state_must_have_caught_up_after_a_resume(before, after, name):
    data = Windows(), Windows()
    first, second = (Sources([DataLoader(Subset(each, range(8)))]) for each in data)
    for each, sources in zip(data, (first, second)):  # what the first fetches have added
        each.cache[0], each.by_name["a"] = torch.ones(2), 1
        sources.note_caches()
    before(data[0]), after(data[1])
    assert second.first_behind(json.loads(json.dumps(first.to_save()))) == name


@pytest.mark.parametrize("table", ["cache", "by_name", "made_later"])
@pytest.mark.parametrize(
    "entry",
    [int, lambda n: {"ids": torch.tensor([n])}, lambda n: (numpy.full(3, n), "text")],
    ids=["int", "dict", "pair"],
)
@pytest.mark.parametrize("again", [1, 2])
def test_a_cache_must_fill_with_the_same_entries_after_a_resume(table, entry, again):
    def filled(key):
        sources = Sources([DataLoader(data := Windows(), sampler=[])])
        (held := vars(data).setdefault(table, {}))[key] = entry(1)
        sources.note_caches()
        return sources, held

    (first, _), (second, held) = filled(0), filled(1)
    saved = json.loads(json.dumps(first.entries()))
    assert not first.to_save() and second.first_refilled(saved) is None
    held[0] = entry(again)
    assert second.first_refilled(saved) == (None if again == 1 else f"Windows.{table}")


class Wrapper(Dataset):
    def __init__(self):
        self.base, self.queries = Subset(Windows(), [0]), [{"negatives": [1, 2]} for _ in range(5000)]
        self.base.dataset.outer = self


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda data: None, None),
        (lambda data: data.base[0], "Windows.source"),
        (lambda data: [each["negatives"].reverse() for each in data.queries], "Wrapper.queries"),
    ],
)
def test_state_is_missed_in_a_wrapped_dataset_and_in_the_rows_of_a_large_table(change, name):
    data = Wrapper()
    first, second = (Sources([DataLoader(each, sampler=[])]) for each in (data, Wrapper()))
    change(data)
    assert second.first_behind(first.to_save()) == name


@pytest.mark.parametrize(("place", "name"), [(0, "Windows.source"), (1, "Windows[1].source")])
def test_each_of_several_datasets_of_one_class_is_followed_once(place, name):
    def sources(data):
        return Sources([DataLoader(Subset(each, [0])) for each in (*data, data[0])])

    first = sources(data := [Windows(), Windows()])
    data[place][0]
    assert sources([Windows(), Windows()]).first_behind(first.to_save()) == name


def test_a_librarys_helper_that_follows_the_weights_is_missed_too():
    model = nn.Linear(4, 4)
    model.ranker = random.SystemRandom()
    model.ranker.scores = {}
    copies = Copies(model, partial(Variables, model), [])
    model.ranker.scores["weight"] = model.weight.detach().abs()
    assert copies.first_changed(but=()) == "ranker.scores.weight"


def shorten(loader):
    loader.sampler.num_samples = 2


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda loader: next(iter(loader)), None),
        (lambda loader: loader.sampler.weights.mul_(2), "WeightedRandomSampler.weights"),
        (lambda loader: setattr(loader.dataset, "indices", [3, 2, 1, 0]), "Subset.indices"),
        (shorten, "WeightedRandomSampler.num_samples"),
    ],
)
def test_a_librarys_sampler_or_dataset_that_a_hook_has_changed_is_missed(monkeypatch, change, name):
    monkeypatch.setattr(own_code, "codes", lambda: [shorten.__code__])

    def loader():
        return DataLoader(Subset(torch.arange(8), [0, 1, 2, 3]), sampler=WeightedRandomSampler(torch.ones(4), 4))

    sources = Sources([changed := loader()])
    change(changed)
    assert Sources([loader()]).first_behind(sources.to_save()) == name
