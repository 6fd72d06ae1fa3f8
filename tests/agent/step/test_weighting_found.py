"""How the check finds out what each row counts for in the loss."""

import tracemalloc

import pytest
import torch

from safelaunch.agent.remedies import weighting
from safelaunch.agent.runtime.batch import Batch
from safelaunch.core.records import Checked, Unverified
from tests.agent.step.bench import batch, counted, mean


@pytest.mark.parametrize(
    ("loss", "pad"),
    [
        (mean, -100),
        (lambda model, inputs: model(inputs).sum() / 77, -100),
        (lambda model, inputs: model(inputs).mean(), -100),
        (lambda model, inputs: (model(inputs).sum(1) / counted(inputs).sum(1)).mean(), -100),
        (lambda model, inputs: model(inputs).sum() / inputs["c"].sum(), -100),
        (lambda model, inputs: model(inputs, 1).sum() / counted(inputs, 1).sum(), 1),
    ],
)
def test_the_weighting_is_found_whatever_the_inputs_are_called(bench_of, loss, pad):
    bench, other = bench_of(loss), batch((5, 40, 17, 33), pad)
    assert bench.treat(batch(pad=pad))
    parts = sum(bench.planner.weighting.of(other, rows) * bench.loss(other.take(rows)) for rows in ([0], [1, 2], [3]))
    assert parts.item() == pytest.approx(bench.loss(other.inputs).item(), rel=1e-5)
    assert all(parameter.grad is None for parameter in bench.model.parameters())


def test_the_first_padding_brings_a_check_that_tells_the_rules_apart(bench_of):
    bench = bench_of(mean)
    assert all(bench.treat(batch([40] * 6)) for _ in range(5))
    assert bench.treat() and bench.treat()
    assert [check.step for check in bench.records(Checked)] == [0, 1, 3, 5]
    assert bench.planner.weighting.of(batch(), [3]) == 6 / 114


def test_missing_labels_bring_a_check(bench_of):
    bench = bench_of(lambda model, inputs: model(inputs)[inputs["c"][:, 1:].isfinite()].mean())
    assert all(bench.treat(batch([40] * 6)) for _ in range(5))
    holey = batch([40] * 6)
    holey.inputs["c"][0, 5:] = float("nan")
    assert bench.treat(holey) and bench.planner.weighting.of(holey, [0]) == 4 / 199


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("has_background", [True, False])
def test_a_row_in_which_nothing_counts_is_checked_for_a_loss_of_its_own(bench_of, has_background, is_first):
    def loss(model, inputs):
        background = model.embed(inputs["a"]).square().sum() / 100
        total, count = model(inputs).sum(), counted(inputs).sum()
        return (total + background) / count.clamp(min=1) if has_background else total / count

    bench, given = bench_of(loss), batch((40, 12, 1, 7, 22, 9))
    assert all(bench.treat() for _ in range(0 if is_first else 4)) and bench.treat(given)
    weights = [bench.planner.weighting.of(given, [row]) for row in range(given.rows)]
    parts = sum(weight * bench.loss(given.take([row])) for row, weight in enumerate(weights) if weight)
    assert parts.item() == pytest.approx(bench.loss(given.inputs).item(), rel=1e-5)


def test_the_first_holes_in_a_map_of_targets_bring_a_check(bench_of):
    def loss(model, inputs):
        is_known = inputs["y"].isfinite()
        return (model.head(model.embed(inputs["input_ids"]))[..., :2] - inputs["y"])[is_known].square().mean()

    bench, ids, targets = bench_of(loss), batch().inputs["a"], torch.rand(6, 40, 2)
    assert all(bench.treat(Batch({"input_ids": ids, "y": targets})) for _ in range(4))
    targets[0, 10:] = torch.nan
    assert bench.treat(holed := Batch({"input_ids": ids, "y": targets}))
    assert bench.planner.weighting.of(holed, [0]) == 10 / 210


def test_an_input_that_happens_to_be_as_long_as_the_text_is_not_trimmed_with_it(bench_of):
    def loss(model, inputs):
        words = model.embed(inputs["input_ids"]).sum(-1) * inputs["attention_mask"]
        return (words.sum(1) + model.embed(inputs["title"]).mean((1, 2))).square().mean()

    def given(length):
        text = batch((length, 12, 20, 7, 22, 9)).inputs
        title = text["a"] * (torch.arange(40) < 5)  # its mean is also over the padding
        return Batch({"input_ids": text["a"][:, :length], "attention_mask": text["c"][:, :length], "title": title})

    bench = bench_of(loss)
    assert all(bench.treat(given(30)) for _ in range(4)) and bench.planner.weighting.trims
    assert bench.treat(given(40)) and not bench.planner.weighting.trims


def test_a_split_that_fails_its_check_keeps_the_scale_of_the_loss(bench_of):
    def loss(model, inputs):
        pull = model.embed.weight.sum() * (1 if len(inputs["a"]) == 6 else -1)
        return model(inputs).sum() / 77 + pull - pull.detach()

    bench = bench_of(loss)
    assert not bench.treat()
    assert bench.planner.weighting.of(batch(), [0, 1]) == 1


@pytest.mark.parametrize(("rare_weight", "is_split"), [(1, True), (10, False)])
def test_class_weights_rule_out_a_split_before_the_rare_class_has_come(bench_of, rare_weight, is_split):
    def loss(model, inputs):
        logits, weights = model.head(model.embed(inputs["a"])).mean(1), torch.tensor([rare_weight] + [1.0] * 63)
        return torch.nn.functional.cross_entropy(logits, inputs["a"][:, 0], weights)

    assert bench_of(loss).treat() == is_split


def test_the_counts_of_very_many_rows_that_are_alike_take_no_room():
    rows = Batch({"rays": torch.ones(50_000, 3), "labels": torch.arange(50_000) % 4})
    tracemalloc.start()
    shares = {rule.of(rows, range(5_000)) for rule in weighting.rules(rows, ()) if rule.is_mean}
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert shares == {0.1} and held < 2**21


@pytest.mark.parametrize("odd_row", [6, 9])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_check_with_room_for_two_rows_takes_those_that_tell_the_rules_apart(bench_of, odd_row, is_ignored):
    def loss(model, inputs):
        if len(inputs["a"]) > 2:
            torch.empty(2**46, dtype=torch.uint8)
        logits = model.head(model.embed(inputs["a"])).transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, inputs["b"], ignore_index=0 if is_ignored else -100)

    ids = batch([40] * 24).inputs["a"]
    bench, given = bench_of(loss), Batch({"a": ids, "b": ids.clone()})
    given.inputs["b"][odd_row, 10:] = 0
    assert bench.treat(given) and not bench.records(Unverified)
    assert bench.planner.weighting.of(given, [odd_row]) == (10 / 930 if is_ignored else 1 / 24)
