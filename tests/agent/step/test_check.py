"""The check, on small real models with all the room that they need."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from safelaunch.agent.remedies import micro_batch
from safelaunch.agent.runtime.batch import Batch
from safelaunch.core.records import Checked, Lossy, Unverified
from tests.agent.step.bench import RECOMPUTED, batch, coupled, mean

calls = []


@pytest.mark.parametrize(("loss", "stands"), [(mean, True), (coupled, False)])
def test_a_gradient_that_overflows_under_a_loss_scale_is_checked_all_the_same(bench_of, loss, stands):
    bench = bench_of(lambda model, inputs: loss(model, inputs).half().float() * 2.0**20)
    assert bench.treat() == stands
    assert [check.passed for check in bench.records(Checked)] == [stands] and not bench.records(Unverified)


def appending(model, inputs):
    calls.append(len(inputs["a"]))
    return mean(model, inputs)


def writing(model, inputs):
    model.seen.data.add_(1)
    return mean(model, inputs)


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (coupled, "away from that of the whole batch"),
        (lambda model, inputs: (mean(model, inputs) - 0.1).abs(), "not a sum or a mean over the samples"),
        (appending, "each forward changes `calls`"),
        (writing, "each forward changes `seen`"),
        (lambda model, inputs: mean(model, inputs) + 0 * random.random(), "a random generator"),
        (lambda model, inputs: nn.functional.dropout(model(inputs)).mean(), "a random generator"),
    ],
)
def test_a_split_that_would_train_something_else_is_dropped_and_leaves_no_trace(bench_of, loss, why):
    bench = bench_of(loss)
    bench.executor.status.owner, states = loss, (random.getstate(), torch.get_rng_state().tolist())
    assert not bench.treat() and why in bench.planner.weighting.inexact
    assert (calls, bench.model.seen, (random.getstate(), torch.get_rng_state().tolist())) == ([], 0, states)
    assert bench.treat(treatment=RECOMPUTED) and not bench.records(Lossy)


def test_dropout_does_not_rule_out_a_split_where_the_samples_have_a_generator_of_their_own(bench_of):
    bench = bench_of(lambda model, inputs: nn.functional.dropout(model(inputs)).mean())
    bench.executor.status.shuffles_apart = True
    assert bench.treat()


@pytest.mark.parametrize("is_allowed", [True, False])
def test_what_cannot_be_checked_is_unverified_or_is_not_used(bench_of, monkeypatch, is_allowed):
    bench = bench_of(mean, lossy_split=is_allowed)
    monkeypatch.setattr(bench.checker._judge, "_tokens_that_fit", lambda _: 4)
    assert (bench.treat(), bool(bench.records(Unverified))) == (is_allowed, is_allowed)


def test_a_piece_that_leaves_the_weighting_open_is_followed_by_another(bench_of, monkeypatch):
    bench = bench_of(lambda model, inputs: (model(inputs).mean(1) * (1 + 0 * inputs["class"])).mean())
    monkeypatch.setattr(bench.checker._judge, "_tokens_that_fit", lambda _: 80)
    given = Batch({**batch((40,) * 6).inputs, "class": torch.tensor([1, 0, 2, 0, 3, 1])})
    assert bench.treat(given) and not bench.records(Unverified)
    assert bench.planner.weighting.of(given, [1, 3]) == pytest.approx(1 / 3)


def test_a_piece_keeps_its_rows_whole_while_two_fit():
    shapes = [micro_batch.piece(batch(), tokens, least=2).main.shape for tokens in (999, 130, 80, 30)]
    assert shapes == [(6, 40), (3, 40), (2, 40), (2, 15)]


def test_a_recomputation_finds_the_attributes_as_they_were_and_leaves_them_as_they_are(bench_of):
    bench = bench_of(mean)
    layer, heard = bench.model.blocks[0][0], []
    layer.factor = 1.0
    layer.register_forward_hook(lambda module, _, output: heard.append(1) or output * module.factor)
    expected = torch.autograd.grad(bench.loss(batch().inputs), layer.weight)[0]
    with bench.executor.applied(RECOMPUTED):
        loss = bench.loss(batch().inputs)
    layer.factor = 3.0
    layer.bias.requires_grad_(False)
    assert torch.autograd.grad(loss, layer.weight)[0].equal(expected)
    assert (layer.factor, heard) == (3.0, [1, 1])


def test_a_loss_that_goes_on_with_a_cache_is_compared_with_one_that_has_it(bench_of):
    def loss(model, inputs):
        return mean(model, inputs) * (1 + model.config.use_cache)

    bench = bench_of(loss)
    bench.model.config = SimpleNamespace(use_cache=True)
    assert not bench.treat()


def test_a_file_that_is_saved_from_a_part_is_in_doubt(bench_of, tmp_path):
    def loss(model, inputs):
        torch.save(inputs["a"], tmp_path / "samples.pt")
        return mean(model, inputs)

    (bench := bench_of(loss)).treat()
    assert ["samples.pt" in each.detail for each in bench.records(Unverified)] == [True]


def test_a_hook_that_the_first_forward_registers_is_there_once_after_a_check(bench_of):
    def loss(model, inputs):
        if not getattr(model, "is_hooked", False):
            model.is_hooked = bool(model.head.register_forward_hook(lambda *given: 2 * given[2]))
        return mean(model, inputs)

    bench = bench_of(loss)
    assert bench.treat()
    bench.loss(batch().inputs)
    assert len(bench.model.head._forward_hooks) == 1


def test_a_check_leaves_an_object_in_the_batch_as_it_was(bench_of):
    def loss(model, inputs):
        graph = inputs["graph"]._store
        graph._mapping["x"] = model.blocks(graph._mapping["x"])
        return graph._mapping["x"].mean()

    library = type("Data", (), {"__module__": "json"})
    graph, graph._store, nodes = library(), library(), torch.ones(5, 16)
    graph._store._mapping = {"x": nodes}
    assert bench_of(loss).treat(Batch({"graph": graph}), RECOMPUTED)
    assert graph._store._mapping["x"] is nodes
