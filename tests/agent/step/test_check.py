"""The check, on small real models with all the room that they need."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies import micro_batch
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.step import backward, form
from safelaunch.agent.step.evaluation import EvaluationPass
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.agent.step.training import Accumulation, TrainingPass
from safelaunch.core import journal
from safelaunch.core.memory import Appetite, Budget
from safelaunch.core.records import Checked, Lossy, Remedies, Unverified
from safelaunch.core.rungs import Treatment

SPLIT, RECOMPUTED = Treatment(part_tokens=80), Treatment(switches=frozenset({"checkpointing"}))
calls = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.weight = nn.Embedding(64, 16), nn.Linear(16, 64), 0.0
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs, ignored=-100):
        logits = self.head(self.blocks(self.embed(inputs["a"])))
        return cross_entropy(logits[:, :-1].transpose(1, 2), inputs["b"][:, 1:], reduction="none", ignore_index=ignored)


def batch(ends=(40, 12, 30, 7, 22, 9), pad=-100):
    """Nothing in it has a name that says what it is."""
    ids = torch.randint(2, 64, (len(ends), 40), generator=torch.Generator().manual_seed(0))
    is_real = torch.arange(40) < torch.tensor(ends)[:, None]
    return Batch({"a": ids, "b": ids.masked_fill(~is_real, pad), "c": is_real.float()})


def counted(inputs, pad=-100):
    return inputs["b"][:, 1:] != pad


def mean(model, inputs):
    return model(inputs).sum() / counted(inputs).sum()


def coupled(model, inputs):
    pooled = model.embed(inputs["a"]).mean(1)
    return cross_entropy(pooled @ pooled.T, torch.arange(len(pooled)))


class Bench:
    def __init__(self, worker, loss):
        torch.manual_seed(0)
        self.worker, self.model, self.loss = worker, Model(), lambda inputs: loss(self.model, inputs)
        self.executor = Loop(worker, self.model, []).training
        self.planner, self.checker = self.executor.planner, self.executor.checker
        worker.remedies = Remedies(budget=Budget(float("inf"), float("inf"), Appetite(), "cpu"))

    def treat(self, given=None, treatment=SPLIT):
        """Whether the treatment stands."""
        given = given or batch()
        self.planner.treatment, self.planner.shape = treatment, given.shape
        self.checker.before_treating(given, self.loss)
        self.executor.status.step += 1
        return self.planner.treatment == treatment

    def records(self, kind):
        return [entry.record for entry in journal.select(journal.read(self.worker.folder.journal), kind)]


@pytest.fixture
def bench_of(worker_with):
    with replaced(torch.autograd, "backward", torch.autograd.backward):
        backward.install(worker_with())
        yield lambda loss, **policy: Bench(worker_with(ladder=("micro_batch", "checkpointing"), **policy), loss)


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


def test_missing_labels_bring_a_check(bench_of):
    bench = bench_of(lambda model, inputs: model(inputs)[inputs["c"][:, 1:].isfinite()].mean())
    assert all(bench.treat(batch([40] * 6)) for _ in range(5))
    holey = batch([40] * 6)
    holey.inputs["c"][0, 5:] = float("nan")
    assert bench.treat(holey) and bench.planner.weighting.of(holey, [0]) == 4 / 199


@pytest.mark.parametrize("is_allowed", [True, False])
def test_what_cannot_be_checked_is_unverified_or_is_not_used(bench_of, monkeypatch, is_allowed):
    bench = bench_of(mean, lossy_split=is_allowed)
    monkeypatch.setattr(bench.checker, "_tokens_that_fit", lambda _: 4)
    assert (bench.treat(), bool(bench.records(Unverified))) == (is_allowed, is_allowed)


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


@pytest.mark.parametrize(("tokens", "is_doubted"), [(240, False), (120, True)])
def test_a_term_that_one_part_has_may_have_been_outside_the_piece(bench_of, monkeypatch, tokens, is_doubted):
    bench = bench_of(lambda model, inputs: model(inputs).mean())
    monkeypatch.setattr(bench.checker, "_tokens_that_fit", lambda _: tokens)
    given = batch([40] * 6)
    assert bench.treat(given)
    loss = bench.loss(given.inputs)
    for each in (loss, loss + coupled(bench.model, given.inputs)):
        bench.checker.note_results([each], may_stop=True)
    assert bool(bench.records(Unverified)) == is_doubted


class Beside(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.embed, self.mixes = nn.Embedding(64, 16), mixes

    def forward(self, input_ids):
        x = self.embed(input_ids)
        rare = x[input_ids == 1].tanh().sum() if (input_ids == 1).any() else 0
        return x.cumsum(0) if self.mixes else x, x.square().mean() + rare


def intercepted(worker, model):
    executor = Loop(worker, model, []).training
    worker.remedies = Remedies(budget=Budget(float("inf"), float("inf"), Appetite(), "cpu"))
    given, interceptor = Batch({"input_ids": batch().inputs["a"]}), Interceptor(executor, model)
    executor.planner.treatment, executor.planner.shape = SPLIT, given.shape
    executor.checker.before_treating(given, interceptor.loss_of)
    return interceptor, given


@pytest.mark.parametrize("mixes", [False, True])
def test_the_logits_beside_a_loss_are_compared_too(bench_of, worker_with, mixes):
    interceptor, _ = intercepted(worker_with(ladder=("micro_batch", "checkpointing")), Beside(mixes))
    assert (interceptor.planner.treatment != SPLIT) == mixes


def test_a_list_with_a_text_for_each_row_is_not_split(bench_of, worker_with):
    class Reader(Model):
        def forward(self, input_ids):
            return self.head(self.embed(input_ids)).mean(), [str(row) for row in input_ids]

    interceptor, _ = intercepted(worker_with(ladder=("micro_batch", "checkpointing")), Reader())
    assert "a list in the model's output" in interceptor.planner.weighting.inexact


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_small_number_beside_a_summed_loss_must_add_up_as_that_does(bench_of, worker_with, reduce):
    class Summed(Model):
        def forward(self, input_ids):
            each = super().forward({"a": input_ids, "b": input_ids})
            return 1000 * each.sum(), reduce(each.detach() / 100)

    interceptor, _ = intercepted(worker_with(ladder=("micro_batch", "checkpointing")), Summed())
    assert (interceptor.planner.treatment == SPLIT) == (reduce is torch.sum)


def test_the_large_outputs_of_a_split_come_from_the_same_draws(bench_of, worker_with):
    class Masking(Model):
        def forward(self, input_ids):
            mask = torch.empty(input_ids.shape).bernoulli_(0.5)
            return (self.embed(input_ids).sum(-1) * mask).mean(), mask[..., None].expand(-1, -1, 2), mask

    interceptor, given = intercepted(worker_with(ladder=("micro_batch",)), model := Masking())
    loss, twice, mask = interceptor.treated(given, SPLIT)
    assert twice[..., 0].equal(mask + 0)
    torch.testing.assert_close(loss, (model.embed(given.main).sum(-1) * mask).mean())


def test_a_new_term_in_the_last_part_is_noticed(bench_of, worker_with):
    interceptor, given = intercepted(worker_with(ladder=("micro_batch",)), Beside(False))
    interceptor.treated(given, SPLIT)
    interceptor.executor.checker._is_fresh, interceptor.executor.is_in_forward = False, True
    interceptor.treated(given, SPLIT)
    given.inputs["input_ids"][-1, 0] = 1
    with pytest.raises(form.Changed):
        interceptor.treated(given, SPLIT)


def test_a_loss_that_goes_on_with_a_cache_is_compared_with_one_that_has_it(bench_of):
    def loss(model, inputs):
        return mean(model, inputs) * (1 + model.config.use_cache)

    bench = bench_of(loss)
    bench.model.config = SimpleNamespace(use_cache=True)
    assert not bench.treat()


@pytest.mark.parametrize("named", [{"use_cache": True}, {"past_key_values": None}])
def test_a_call_that_asks_for_its_cache_is_neither_split_nor_recomputed(bench_of, named):
    planner, rungs = bench_of(mean).planner, {"micro_batch", "checkpointing"}
    assert rungs <= planner.able(batch())
    assert not rungs & planner.able(Batch({**batch().inputs, **named}))


def test_a_file_that_is_saved_from_a_part_is_in_doubt(bench_of, tmp_path):
    def loss(model, inputs):
        torch.save(inputs["a"], tmp_path / "samples.pt")
        return mean(model, inputs)

    (bench := bench_of(loss)).treat()
    assert ["samples.pt" in each.detail for each in bench.records(Unverified)] == [True]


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


def test_a_hook_that_the_first_forward_registers_is_there_once_after_a_check(bench_of):
    def loss(model, inputs):
        if not getattr(model, "is_hooked", False):
            model.is_hooked = bool(model.head.register_forward_hook(lambda *given: 2 * given[2]))
        return mean(model, inputs)

    bench = bench_of(loss)
    assert bench.treat()
    bench.loss(batch().inputs)
    assert len(bench.model.head._forward_hooks) == 1


def test_inputs_that_once_had_no_row_for_each_sample_are_never_split(bench_of):
    planner, rows = bench_of(mean).planner, batch()
    planner.status.can.offer("micro_batch")
    assert "micro_batch" in planner.able(rows)
    planner.able(Batch({**rows.inputs, "c": torch.ones(4, 40)}))
    assert "micro_batch" not in planner.able(rows)


@pytest.mark.parametrize("row", [0, 3])
def test_a_batch_that_raises_only_in_parts_is_trained_on_whole(bench_of, row):
    def run(inputs):
        if len(inputs["a"]) < 6 and (inputs["a"] == 0).any():
            raise ValueError("the images do not match the text")
        (loss := mean(bench.model, inputs)).backward()
        return loss.detach()

    bench, given = bench_of(mean), batch()
    given.inputs["a"][row, 0] = 0
    assert all(bench.treat() for _ in range(4))
    bench.planner.status.can.offer("redo")
    bench.planner.prove()
    work = TrainingPass(bench.executor, given, given.inputs, run, None)
    work.draws, work.first = Draws(()), lambda: work.treated(SPLIT)
    loss, found = work.train(Accumulation()), bench.model.head.weight.grad.clone()
    bench.model.zero_grad()
    torch.testing.assert_close((loss, found), (run(given.inputs), bench.model.head.weight.grad))


def test_the_first_holes_in_a_map_of_targets_bring_a_check(bench_of):
    def loss(model, inputs):
        is_known = inputs["y"].isfinite()
        return (model.head(model.embed(inputs["input_ids"]))[..., :2] - inputs["y"])[is_known].square().mean()

    bench, ids, targets = bench_of(loss), batch().inputs["a"], torch.rand(6, 40, 2)
    assert all(bench.treat(Batch({"input_ids": ids, "y": targets})) for _ in range(4))
    targets[0, 10:] = torch.nan
    assert bench.treat(holed := Batch({"input_ids": ids, "y": targets}))
    assert bench.planner.weighting.of(holed, [0]) == 10 / 210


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


def test_an_input_that_happens_to_be_as_long_as_the_text_is_not_trimmed_with_it(bench_of):
    def loss(model, inputs):
        words = model.embed(inputs["input_ids"]).sum(-1) * inputs["attention_mask"]
        return (words.sum(1) + model.embed(inputs["title"]).mean((1, 2))).square().mean()

    def given(length):
        text = batch((length, 12, 20, 7, 22, 9)).inputs
        return Batch({"input_ids": text["a"][:, :length], "attention_mask": text["c"][:, :length], "title": text["a"]})

    bench = bench_of(loss)
    assert all(bench.treat(given(30)) for _ in range(4)) and bench.planner.weighting.trims
    assert bench.treat(given(40)) and not bench.planner.weighting.trims


def test_the_counts_and_constants_of_an_evaluation_are_those_of_the_whole_batch(bench_of, worker_with):
    def run(inputs):
        scores = model.embed(inputs["a"]).mean((1, 2))[:, None].squeeze()
        return scores.mean(), (scores, counted(inputs).sum(), model.head.bias[:2].detach())

    worker, model, given = worker_with(ladder=("micro_batch",)), Model(), batch((40, 12, 30, 7, 22))
    executor = Loop(worker, model, []).evaluation
    executor.planner.treatment, executor.planner.shape = SPLIT, given.shape
    work = EvaluationPass(executor, given, given.inputs, run)
    with torch.no_grad():
        torch.testing.assert_close(work.again(), run(given.inputs))
    assert work.parts == [2, 2, 1]
