"""A loss that changes between two checks."""

import pytest
import torch

from safelaunch.agent.step import form
from safelaunch.core.records import Lossy, Unverified
from safelaunch.core.rungs import Treatment
from tests.agent.step.bench import batch, coupled, mean


def test_a_weight_that_leaves_nought_is_noticed_before_it_is_trained_on(bench_of):
    bench = bench_of(lambda model, inputs: mean(model, inputs) + model.weight * coupled(model, inputs))
    assert all(bench.treat() for _ in range(5))
    bench.model.weight = 0.1
    assert not bench.treat() and not bench.records(Lossy)


def test_a_term_that_comes_by_an_unseen_way_shows_in_the_graph_and_is_owned_up_to(bench_of):
    weights = [0.0]
    bench = bench_of(lambda model, inputs: mean(model, inputs) + weights[0] * coupled(model, inputs))
    for step in range(6):
        weights[0] = 0.1 * (step == 5)
        assert bench.treat()
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=False)
    assert [record.until_checked for record in bench.records(Unverified)] == [True]
    assert not bench.treat() and bench.records(Lossy)


def test_where_the_pass_can_be_stopped_that_very_batch_is_checked(bench_of):
    weights = [0.0]
    bench = bench_of(lambda model, inputs: mean(model, inputs) + weights[0] * coupled(model, inputs))
    for _ in range(5):
        assert bench.treat()
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    weights[0] = 0.1
    with pytest.raises(form.Changed):
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    assert not (bench.treat() or bench.records(Lossy) or bench.records(Unverified))


@pytest.mark.parametrize(("tokens", "is_doubted"), [(240, False), (120, True)])
def test_a_term_that_one_part_has_may_have_been_outside_the_piece(bench_of, monkeypatch, tokens, is_doubted):
    bench = bench_of(lambda model, inputs: model(inputs).mean())
    monkeypatch.setattr(bench.checker._judge, "_tokens_that_fit", lambda _: tokens)
    given = batch([40] * 6)
    assert bench.treat(given)
    loss = bench.loss(given.inputs)
    for each in (loss, loss + coupled(bench.model, given.inputs)):
        bench.checker.note_results([each], may_stop=True)
    assert bool(bench.records(Unverified)) == is_doubted


@pytest.mark.parametrize(("tokens", "rows"), [(80, 5), (40, 6)], ids=["a short batch", "smaller parts"])
def test_the_first_part_of_a_single_row_is_checked(bench_of, tokens, rows):
    def pooled(model, inputs):
        hidden = model.blocks(model.embed(inputs["a"]))
        return hidden.squeeze(0).softmax(1).square().sum((0, 1)).sum() / len(hidden)

    bench = bench_of(pooled)
    assert all(bench.treat(batch([40] * 6)) for _ in range(5))
    assert not bench.treat(batch([40] * rows), Treatment(part_tokens=tokens)) and not bench.records(Lossy)


def test_a_part_of_one_row_has_the_graph_of_a_part_of_several():
    def loss(rows):
        logits = torch.ones(rows, 4, 3) @ torch.ones(3, 3, requires_grad=True)
        return logits[:, :-1].reshape(-1, 3).logsumexp(1).mean()

    assert form.of_graph([loss(1)]) == form.of_graph([loss(2)]) != form.of_graph([loss(2).square()])


def after_some_batches(bench_of, loss):
    bench = bench_of(loss)
    bench.executor.status.owner = loss
    for _ in range(5):
        assert bench.treat()
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    return bench


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_tensor_that_leaves_nought_is_noticed_like_a_number(bench_of, is_replaced):
    held = {"share": torch.zeros(())}
    bench = after_some_batches(
        bench_of, lambda model, inputs: mean(model, inputs) + held["share"] * coupled(model, inputs)
    )
    held["share"] = torch.tensor(0.1) if is_replaced else held["share"].fill_(0.1)
    assert not bench.treat() and not bench.records(Lossy)


@pytest.mark.parametrize("at_first", [None, [1.0] * 64])
def test_class_weights_that_begin_late_show_in_the_graph(bench_of, at_first):
    weights = [at_first]

    def loss(model, inputs):
        scores = model.head(model.embed(inputs["a"]).mean(1))
        return torch.nn.functional.cross_entropy(scores, inputs["a"][:, 0], weights[0] and torch.tensor(weights[0]))

    bench = after_some_batches(bench_of, loss)
    weights[0] = [1.0, 5.0] * 32
    assert bench.treat()
    with pytest.raises(form.Changed):
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    assert not (bench.treat() or bench.records(Lossy) or bench.records(Unverified))


RANKINGS = {
    "topk": lambda losses, kept: losses.topk(kept).values,
    "sort": lambda losses, kept: losses.sort().values[:kept],
    "argsort": lambda losses, kept: losses[losses.argsort()[:kept]],
    "index_select": lambda losses, kept: losses.index_select(0, losses.argsort()[:kept]),
}


@pytest.mark.parametrize("ranking", RANKINGS)
def test_a_ranking_that_begins_to_leave_values_out_shows_in_the_graph(bench_of, ranking):
    shares = [1.0]

    def loss(model, inputs):
        losses = model(inputs).flatten()
        return RANKINGS[ranking](losses, int(shares[0] * len(losses))).mean()

    bench = after_some_batches(bench_of, loss)
    shares[0] = 0.4
    assert bench.treat()
    with pytest.raises(form.Changed):
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    assert not (bench.treat() or bench.records(Lossy) or bench.records(Unverified))


def test_a_mask_that_leaves_values_out_is_no_new_form():
    losses = torch.arange(4.0, requires_grad=True).square()
    assert form.of_graph([losses[losses > 2].mean()]) == form.of_graph([losses[losses > -1].mean()])


@pytest.mark.parametrize("how", ["in place", "through data", "replaced", "cache"])
def test_an_occasional_write_to_the_scripts_tensor_ends_the_split(bench_of, how):
    held, is_due = {"average": torch.arange(8.0)}, []

    def loss(model, inputs):
        if is_due and how == "replaced":
            held["average"] = held["average"] * 2
        elif is_due and how == "cache":
            held["average"] = held["average"] if held["average"].all() else torch.ones(8)
        elif is_due:
            (held["average"] if how == "in place" else held["average"].data).mul_(2)
        return mean(model, inputs)

    bench = after_some_batches(bench_of, loss)
    is_due.append(True)
    assert bench.treat()
    with pytest.raises(form.Changed):
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    assert (bench.treat(), not bench.records(Unverified)) == (how == "cache",) * 2


def test_an_occasional_write_to_a_teacher_that_was_never_frozen_ends_the_split(bench_of, monkeypatch):
    teacher, is_due = torch.nn.Parameter(torch.ones(8)), []

    def loss(model, inputs):
        teacher.data.mul_(2) if is_due else None
        return mean(model, inputs)

    bench = bench_of(loss)
    bench.executor.status.owner = loss
    monkeypatch.setattr(bench.executor.strategy, "optimizers", [torch.optim.SGD(bench.model.parameters(), 0.1)])
    for _ in range(5):
        assert bench.treat()
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    is_due.append(True)
    assert bench.treat()
    with pytest.raises(form.Changed):
        bench.checker.note_results([bench.loss(batch().inputs)], may_stop=True)
    assert not bench.treat() and bench.records(Unverified)


def test_a_look_that_stays_out_of_the_layers_still_sees_each_term():
    layer = torch.nn.Linear(4, 4)
    features = form.of_graph([layer(layer(torch.ones(2, 4)).tanh()).abs().mean()], enters_layers=False)
    assert form.operations(features) == {"MeanBackward0", "AbsBackward0", "AddmmBackward0"}
