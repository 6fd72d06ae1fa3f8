import enum
import json
import math
import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from safelaunch.agent.checkpoint.adjustments import Adjustments, Replacements
from safelaunch.agent.runtime.traces import Variables


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.weights, self.token = nn.Dropout(0.1), {"kl": 0.0}, "none"
        self.history, self.never_read, self.centres, self.source = [], [], None, random.Random(0)
        self.register_buffer("heat", torch.ones(()), persistent=False)
        self.has_term, self.classes, self.began, self.count = False, torch.ones(3), 0.0, 0

    def forward(self, x):
        self.never_read.append(self.history)
        return self.drop(x) * self.weights["kl"] * self.has_term * self.classes, self.token

    def on_batch_start(self):
        self.began, self.count = self.began + 0.5, self.count + 1


def resumed(change):
    first, second = Model(), Model()
    before, after = (Adjustments(partial(Variables, each), each, None, []) for each in (first, second))
    change(first)
    after.take(json.loads(text := json.dumps(before.to_save((), {}))))
    return second, after, text


def test_numbers_come_back():
    def change(model):
        model.drop.p, model.weights["kl"] = 0.3, 2
        model.eval()

    model, adjustments, _ = resumed(change)
    assert (model.drop.p, model.weights, adjustments.first_in_doubt(saved_in_step=True)) == (0.3, {"kl": 2}, None)


@pytest.mark.parametrize(("name", "value"), [("has_term", True), ("token", "hunter2"), ("classes", torch.zeros(2**19))])
@pytest.mark.parametrize("is_set_again", [False, True])
def test_any_other_value_is_in_doubt_unless_the_script_sets_it_again(name, value, is_set_again):
    model, adjustments, text = resumed(lambda model: setattr(model, name, value))
    if is_set_again:
        setattr(model, name, value)
    assert adjustments.first_in_doubt(saved_in_step=False) == (None if is_set_again else name)
    assert "hunter2" not in text


@pytest.mark.parametrize(("in_step", "doubt"), [(False, None), (True, "count")])
def test_a_hooks_own_values_are_in_doubt_only_if_they_have_counted_a_step_twice(in_step, doubt):
    model, adjustments, _ = resumed(Model.on_batch_start)
    model.on_batch_start()
    assert adjustments.first_in_doubt(saved_in_step=in_step) == doubt


class Decay:
    def __init__(self):
        self._done = False

    def on_epoch_start(self, epoch):
        if epoch >= 2 and not self._done:
            self._done = True


@pytest.mark.parametrize(("saved_in", "is_in_doubt"), [(1, False), (2, True)])
def test_work_that_a_hook_does_once_is_in_doubt_if_it_is_done_again(saved_in, is_in_doubt):
    hooks, model = (Decay(), Decay()), Model()
    before, after = (Adjustments(partial(Variables, model, each), model, None, [each]) for each in hooks)
    hooks[0].on_epoch_start(saved_in)
    after.take(before.to_save((), {}))
    hooks[1].on_epoch_start(saved_in)
    assert bool(after.first_in_doubt(saved_in_step=False)) == is_in_doubt


def test_a_module_that_a_hook_has_replaced_gets_its_numbers_back_or_is_in_doubt():
    model, adjustments, _ = resumed(lambda model: setattr(model, "drop", nn.Dropout(0.4)))
    assert (model.drop.p, adjustments.first_in_doubt(saved_in_step=False)) == (0.4, None)
    _, adjustments, _ = resumed(lambda model: setattr(model, "drop", nn.Identity()))
    assert adjustments.first_in_doubt(saved_in_step=False) == "drop.__class__"


def test_lists_small_tensors_and_passing_buffers_come_back():
    def change(model):
        model.history += [0.5, {"loss": torch.ones(2)}]
        model.centres = torch.arange(3.0)
        model.heat.mul_(0.5)

    model, adjustments, _ = resumed(change)
    assert (model.history[0], model.history[1]["loss"].tolist()) == (0.5, [1, 1])
    assert (model.centres.tolist(), float(model.heat)) == ([0, 1, 2], 0.5)
    assert adjustments.first_in_doubt(saved_in_step=False) is None


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        (lambda model: model.drop.eval(), "drop.eval()"),
        (lambda model: model.drop.register_forward_hook(lambda *_: None), "drop.hooks()"),
        (lambda model: model.history.append(torch.ones(2**19)), "history"),
        (lambda model: model.never_read.append(torch.ones(2**19)), None),
    ],
)
def test_what_cannot_come_back_is_in_doubt_unless_it_is_only_added_to(change, doubt):
    assert resumed(change)[1].first_in_doubt(saved_in_step=False) == doubt


def test_what_each_pass_changes_comes_back_as_the_step_began():
    first, second = Model(), Model()
    before, after = (Adjustments(partial(Variables, each), each, None, []) for each in (first, second))
    names = {"source", "history", "count"}
    first.history.append(first.source.random())
    first.count = 1
    moving = before.values(names)
    first.history.append(drawn := first.source.random())
    after.take(json.loads(json.dumps(before.to_save(names, moving))))
    assert (second.history, second.count, second.source.random()) == (first.history[:1], 1, drawn)
    assert after.first_in_doubt(saved_in_step=True) is None


def test_a_number_under_a_new_key_comes_back():
    model, adjustments, _ = resumed(lambda model: model.weights.update({"mean": 0.5, 3: torch.ones(2), (1, 2): 7}))
    assert (model.weights.keys(), model.weights["mean"]) == ({"kl", "mean", 3}, 0.5)
    assert adjustments.first_in_doubt(saved_in_step=False) is None


@pytest.mark.parametrize(("is_the_frameworks", "epoch"), [(False, 1), (True, 0)])
def test_a_scheduler_comes_back_unless_the_framework_sees_to_it(is_the_frameworks, epoch):
    def made():
        model = nn.Linear(1, 1)
        model.schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 2)
        return model, Adjustments(
            partial(Variables, model), model, None, [], lambda: [model.schedule] * is_the_frameworks
        )

    (first, before), (second, after) = made(), made()
    first.schedule.optimizer.step()
    first.schedule.step()
    after.take(before.to_save((), {}))
    assert second.schedule.last_epoch == epoch


@pytest.mark.parametrize(("size", "doubt"), [(5000, None), (2**18, "counts")])
def test_an_array_comes_back_or_is_in_doubt(size, doubt):
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    first.counts, second.counts = numpy.zeros(size), numpy.zeros(size)
    before, after = (Adjustments(partial(Variables, each), each, None, []) for each in (first, second))
    first.counts[7] = 1
    after.take(before.to_save((), {}))
    assert (after.first_in_doubt(saved_in_step=False), second.counts[7]) == (doubt, doubt is None)


def test_a_tuple_comes_back():
    model, adjustments, _ = resumed(lambda model: setattr(model, "centres", (torch.ones(2), 0.5)))
    assert (model.centres[0].tolist(), model.centres[1]) == ([1, 1], 0.5)
    assert adjustments.first_in_doubt(saved_in_step=False) is None


class Phases:
    def __init__(self):
        self._phase, self.paths, self.is_active, self.losses, self._prior = "warm", [], False, {}, torch.ones(2)

    def on_step(self):
        return self._phase, self.paths, self.is_active, self.losses, self._prior


def resumed_callback(**changes):
    hooks, model = (Phases(), Phases()), Model()
    before, after = (Adjustments(partial(Variables, model, each), model, None, [each]) for each in hooks)
    vars(hooks[0]).update(changes)
    after.take(json.loads(json.dumps(before.to_save((), {}))))
    return hooks[1], after.first_in_doubt(saved_in_step=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("_phase", "decay"), ("paths", ["out/checkpoint-4"]), ("losses", {"train": [0.5]}), ("_prior", torch.zeros(2))],
)
def test_a_callbacks_texts_new_lists_and_private_values_come_back(name, value):
    hook, doubt = resumed_callback(**{name: value})
    assert (repr(getattr(hook, name)), doubt) == (repr(value), None)


@pytest.mark.parametrize(("name", "value"), [("is_active", True), ("_phase", "https://me:hunter2@example.com")])
def test_what_a_callback_has_lost_is_in_doubt(name, value):
    hook, doubt = resumed_callback(**{name: value})
    assert (getattr(hook, name) != value, doubt) == (True, f"Phases.{name}")


class Stage(enum.Enum):
    EARLY, LATE = 1, 2


class Best:
    def __init__(self, best):
        self.best = best

    def on_evaluate(self, score):
        if score != self.best:
            self.best = score


def following(callback):
    model = nn.Linear(1, 1)
    return Adjustments(partial(Variables, model, callback), model, None, [callback])


@pytest.mark.parametrize(
    ("start", "then", "is_restored"),
    [
        (math.inf, 0.5, True),
        (None, -math.inf, True),
        (-numpy.inf, numpy.float32(0.5), True),
        (numpy.int64(0), numpy.int64(3), True),
        (None, Path("best"), True),
        (Stage.EARLY, Stage.LATE, False),
        (None, object(), False),
    ],
)
def test_a_callbacks_value_of_any_type_comes_back_or_is_in_doubt(start, then, is_restored):
    first, second = Best(start), Best(start)
    before, after = following(first), following(second)
    first.on_evaluate(then)
    after.take(json.loads(json.dumps(before.to_save((), {}))))
    assert (second.best == then) == is_restored
    assert after.first_in_doubt(saved_in_step=False) == (None if is_restored else "Best.best")


def test_a_value_that_holds_only_for_another_rank_is_not_taken():
    first, second = Best(1.0), Best(1.0)
    before, after = following(first), following(second)
    first.on_evaluate(0.0)
    after.take(before.to_save((), {}), but=before.changed())
    assert (second.best, after.first_in_doubt(saved_in_step=False)) == (1.0, None)


@pytest.mark.parametrize("make", [lambda: dict.fromkeys(range(5000), 1.0), lambda: [1.0] * 5000], ids=["dict", "list"])
def test_a_weight_for_each_of_many_samples_comes_back(make):
    first, second = Model(), Model()
    first.weights, second.weights = make(), make()
    before, after = (Adjustments(partial(Variables, each), each, None, []) for each in (first, second))
    first.weights[1234] = 2.0
    after.take(json.loads(json.dumps(before.to_save((), {}))))
    assert (second.weights == first.weights, after.first_in_doubt(saved_in_step=False)) == (True, None)


@pytest.mark.parametrize(("again", "name"), [(False, "SimpleNamespace.eval_dataset()"), (True, None)])
@pytest.mark.parametrize("held", [range(4), None])
def test_an_object_that_a_hook_has_put_on_the_trainer_must_be_put_there_again(held, again, name):
    def watched(owner):
        place, model = Replacements(owner, frozenset({"eval_dataset"})), nn.Identity()
        return Adjustments(partial(Variables, model, place), model, owner, [])

    first, second = (SimpleNamespace(eval_dataset=held) for _ in range(2))
    before, after = watched(first), watched(second)
    first.eval_dataset = [1]
    after.take(before.to_save((), {}))
    second.eval_dataset = [1] if again else second.eval_dataset
    assert after.first_in_doubt(saved_in_step=False) == name


def test_a_third_object_is_not_taken_for_the_first_whose_id_it_has_got():
    owner = SimpleNamespace(rows=[0])
    place, first = Replacements(owner, frozenset({"rows"})), owner.rows
    owner.rows = [1]
    place.read()
    owner.rows = first
    assert place.read() == {"rows()": True}
