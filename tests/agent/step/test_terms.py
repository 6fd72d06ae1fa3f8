"""Terms of a loss that a check's gradient does not show."""

import pytest
import torch
from torch.nn.functional import dropout, mse_loss

from tests.agent.step.bench import batch, counted, mean

ALIKE = (40,) * 32


def summed(model, inputs):
    return model(inputs).sum() / 1000


def by_sample(model, inputs):
    return sum(row.sum() for row in model(inputs)) / 1000


def two_passes(model, inputs):
    return [dropout(model.embed(inputs["a"])) for _ in range(2)]


def penalty(model):
    return 1e-7 * sum(each.abs().sum() for each in model.parameters())


def weighted_by_rows(model, inputs):
    mask = counted(inputs)
    return (model(inputs) * (mask / mask.sum())).sum()


def masked(model, inputs, pick):
    losses = model(inputs)
    return pick(losses, torch.empty_like(losses).bernoulli_(0.3))


class Balanced(torch.autograd.Function):
    """As DeepSeek's experts add their balance loss."""

    @staticmethod
    def forward(context, values, balance):
        return values.clone()

    @staticmethod
    def backward(context, given):
        return given, torch.ones(())


def with_balance(model, inputs):
    return Balanced.apply(model(inputs), 1e-5 * model.embed(inputs["a"]).square().mean()).mean()


def without_some(inputs, name, value):
    dropped = torch.empty(inputs[name].shape).bernoulli_(0.9).logical_not()
    return {**inputs, name: inputs[name].masked_fill(dropped, value)}


def stacked(model, inputs, reduction):
    return (torch.stack([mean(model, inputs), mse_loss(*two_passes(model, inputs), reduction=reduction)]) * 2).sum()


WRONG = {
    "a sum in a stack": (lambda m, i: stacked(m, i, "sum"), "a sum over the samples"),
    "a loss that backward adds": (with_balance, "away from that of the whole batch"),
    "labels that a mask picks": (lambda m, i: mean(m, without_some(i, "b", -100)), "a random mask"),
    "R-Drop's sum": (lambda m, i: mean(m, i) + mse_loss(*two_passes(m, i), reduction="sum"), "a sum over the samples"),
    "a mean beside a sum": (lambda m, i: summed(m, i) + mse_loss(*two_passes(m, i)), "a sum over the samples"),
    "a small sum": (lambda m, i: mean(m, i) + 1e-9 * m.embed(i["a"]).square().sum(), "a sum over the samples"),
    "a penalty beside a sum": (lambda m, i: summed(m, i) + penalty(m), "once for each part"),
    "a penalty beside a sum for each sample": (lambda m, i: by_sample(m, i) + penalty(m), "once for each part"),
    "a counted mask": (lambda m, i: masked(m, i, lambda x, mask: (x * mask).sum() / mask.sum()), "a random mask"),
    "a mask that picks": (lambda m, i: masked(m, i, lambda x, mask: x[mask.bool()].mean()), "a random mask"),
}
RIGHT = {
    "a mean in a stack": lambda m, i: stacked(m, i, "mean"),
    "a stack of the samples' losses": lambda m, i: torch.stack([row.mean() for row in m(i)]).mean(),
    "an unused head": lambda m, i: mean(m, i) + (m.embed(i["a"]) * 0).sum(),
    "words that are dropped": lambda m, i: mean(m, without_some(i, "a", 1)),
    "R-Drop's mean": lambda m, i: mean(m, i) + mse_loss(*two_passes(m, i)),
    "two sums": lambda m, i: summed(m, i) + mse_loss(*two_passes(m, i), reduction="sum"),
    "a penalty beside a mean": lambda m, i: mean(m, i) + penalty(m),
    "a penalty beside a mean for each sample": lambda m, i: by_sample(m, i) / len(i["a"]) + penalty(m),
    "a term that is switched off": lambda m, i: mean(m, i) + 0 * m.embed(i["a"]).sum(),
    "a sum that is divided beforehand": weighted_by_rows,
    "dropout by hand": lambda m, i: masked(m, i, lambda x, mask: (x * (mask / 0.3).expand_as(x)).mean()),
    "dropout by filling": lambda m, i: masked(m, i, lambda x, mask: x.masked_fill((1 - mask).bool(), 0).mean()),
}


def bench_with_dropout(bench_of, loss):
    bench = bench_of(loss)
    bench.executor.status.shuffles_apart = True
    return bench


@pytest.mark.parametrize("name", WRONG)
def test_a_split_that_would_count_a_term_wrongly_is_dropped(bench_of, name):
    bench = bench_with_dropout(bench_of, WRONG[name][0])
    assert not bench.treat(batch(ALIKE)) and WRONG[name][1] in bench.planner.weighting.inexact


@pytest.mark.parametrize("name", RIGHT)
def test_one_that_counts_each_term_as_the_whole_batch_does_stands(bench_of, name):
    bench = bench_with_dropout(bench_of, RIGHT[name])
    assert bench.treat(batch(ALIKE)), bench.planner.weighting.inexact
