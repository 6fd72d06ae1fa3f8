"""Losses that weight their samples alike in every batch that is checked, and otherwise in a later one."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.step.split import Split
from safelaunch.agent.step.training import Accumulation, TrainingPass
from safelaunch.core.memory import Appetite, Budget
from safelaunch.core.records import Checked, Lossy, Remedies, Unverified
from tests.agent.step.bench import SPLIT, batch, mean


def given(*, is_odd, rows=8, ends=None):
    inputs = batch(ends or (40,) * rows).inputs
    depth, intent = torch.linspace(1, 9, rows), torch.full((rows,), -100)
    if is_odd:
        depth[5], intent[5] = 20.0, 3 if ends else -100
    return Batch({**inputs, "depth": depth, "intent": intent})


def errors(model, inputs):
    return (model(inputs).mean(1) - inputs["depth"]).abs()


def in_range(inputs):
    return inputs["depth"] < 10


def shares(weights):
    return weights / weights.sum(0)


def cleared(losses):
    losses[losses != losses] = 0
    return losses


def by_task(inputs):
    return in_range(inputs)[:, None] | (torch.arange(39) > 0)


def valid_rows(model, inputs):
    return [row for row, is_valid in zip(model(inputs), in_range(inputs)) if is_valid]


def intent(model, inputs):
    return cross_entropy(model.head(model.embed(inputs["a"][:, 0])), inputs["intent"])


UNEVEN = (40, 12, 30, 7, 22, 9, 33, 5)
CHANGING = {
    "a count": (lambda m, i: (errors(m, i) * in_range(i)).sum() / in_range(i).sum(), None),
    "a count in Python": (lambda m, i: (errors(m, i) * in_range(i)).sum() * (1 / max(1, int(in_range(i).sum()))), None),
    "a selection": (lambda m, i: errors(m, i)[in_range(i)].mean(), None),
    "a mask that is divided first": (lambda m, i: (errors(m, i) * shares(in_range(i))).sum(), None),
    "one that then clears what is no number": (lambda m, i: cleared(errors(m, i) * shares(in_range(i))).sum(), None),
    "weights that are divided first": (lambda m, i: (errors(m, i) * shares(5 - 4.0 * in_range(i))).sum(), None),
    "a count for each task": (lambda m, i: (m(i) * shares(by_task(i))).sum(0).mean(), None),
    "a loop that skips": (lambda m, i: torch.stack([each.abs().mean() for each in valid_rows(m, i)]).mean(), None),
    "many terms": (lambda m, i: sum(errors(m, i)[in_range(i)].mean() for _ in range(20)), None),
    "a rare label": (lambda m, i: mean(m, i) + intent(m, i).nan_to_num(), UNEVEN),
    "a rare term": (lambda m, i: mean(m, i) + (intent(m, i) if (i["intent"] >= 0).any() else 0), UNEVEN),
}
STEADY = {
    "a mean": lambda m, i: errors(m, i).mean(),
    "a sum": lambda m, i: errors(m, i).sum(),
    "a sum of means over the samples": lambda m, i: m(i).mean(0).sum(),
    "a penalty": lambda m, i: errors(m, i).mean() + m.head.weight.square().mean() + m.head.bias.abs().sum(),
    "a mask without a count": lambda m, i: (errors(m, i) * in_range(i)).mean(),
    "weights without a sum": lambda m, i: (errors(m, i) * (5 - 4.0 * in_range(i))).mean(),
    "a sum over labels that may be missing": lambda m, i: cross_entropy(
        m.head(m.embed(i["a"][:, 0])), i["a"][:, 1].masked_fill(~in_range(i), -100), reduction="sum"
    ),
    "labels": lambda m, i: cross_entropy(m.head(m.embed(i["a"][:, 0])), i["a"][:, 1]),
}


def train(bench, each, *, room_for=None, budget=120):
    """Returns how far its gradient is from the true one."""

    def run(inputs):
        (loss := bench.loss(inputs)).backward()
        return loss.detach()

    def gradient():
        found = torch.cat([weight.grad.flatten() for weight in bench.model.parameters() if weight.grad is not None])
        bench.model.zero_grad()
        return found

    bench.worker.remedies = Remedies(budget=Budget(budget, 1000, Appetite(activations=1), "cpu"))
    if room_for:
        bench.checker._judge._tokens_that_fit = lambda _: room_for * 40
    TrainingPass(bench.executor, each, each.inputs, run, None).train(Accumulation())
    bench.executor.status.step += 1
    split = gradient()
    run(each.inputs)
    return float((split - (true := gradient())).norm() / true.norm())


@pytest.mark.parametrize("room_for", [None, 3])
@pytest.mark.parametrize("name", CHANGING)
def test_a_batch_that_was_weighted_wrongly_runs_again_and_gives_the_true_gradient(bench_of, name, room_for):
    loss, ends = CHANGING[name]
    bench = bench_of(loss)
    apart = [train(bench, given(is_odd=step == 5, ends=ends), room_for=room_for) for step in range(6)]
    assert bench.executor.status.treated >= 5 and bench.planner.weighting.inexact
    assert sum(apart) < 1e-5 and not bench.records(Unverified) and not bench.records(Lossy)


def test_so_does_one_with_a_part_that_divides_by_nought(bench_of):
    bench = bench_of(CHANGING["a count"][0])
    assert all(train(bench, given(is_odd=step == 5), budget=60) < 1e-5 for step in range(6))


@pytest.mark.parametrize("budget", [60, 120])
@pytest.mark.parametrize("name", STEADY)
def test_one_that_is_weighted_rightly_brings_no_check_though_its_parts_are_of_other_sizes(bench_of, name, budget):
    bench = bench_of(STEADY[name])
    apart = [train(bench, given(is_odd=step == 5, rows=8 + (step >= 3)), budget=budget) for step in range(7)]
    assert sum(apart) < 1e-5 and not bench.planner.weighting.inexact and not bench.records(Unverified)
    assert max(each.step for each in bench.records(Checked)) == 3


def test_a_row_may_divide_by_a_count_of_its_own(bench_of):
    def loss(model, inputs):
        return ((model(inputs) * by_task(inputs)).sum(1) / by_task(inputs).sum(1)).mean()

    bench = bench_of(loss)
    assert bench.treat(given(is_odd=False))
    Split(bench.executor, given(is_odd=True), SPLIT, has_loss=True).output(bench.loss).backward()
    assert not bench.records(Unverified)


@pytest.mark.parametrize("is_odd", [False, True])
def test_where_the_script_has_its_loss_already_the_run_is_in_doubt(bench_of, is_odd):
    bench = bench_of(CHANGING["a selection"][0])
    assert bench.treat(given(is_odd=False))
    Split(bench.executor, given(is_odd=is_odd), SPLIT, has_loss=True).output(bench.loss).backward()
    assert bool(bench.records(Unverified)) == is_odd


@pytest.mark.parametrize("strength", [0, 1e-7])
def test_the_padding_stays_where_a_pass_draws_noise_that_may_depend_on_it(bench_of, strength):
    def loss(model, inputs):
        return mean(model, inputs) + (strength and strength * torch.empty(()).uniform_())

    bench = bench_of(loss)
    bench.executor.status.shuffles_apart = True
    inputs = batch().inputs
    assert bench.treat(Batch({**inputs, "attention_mask": inputs["c"]}))
    assert bench.planner.weighting.trims == (not strength)
