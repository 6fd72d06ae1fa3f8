"""What a script gets back from a forward that ran in parts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.remedies.weighting import Weighting
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.step import form
from safelaunch.agent.step.interceptor import Interceptor
from safelaunch.agent.step.split import Split
from safelaunch.core import words
from safelaunch.core.memory import Appetite, Budget
from safelaunch.core.records import Remedies, Unverified
from safelaunch.core.rungs import Treatment
from tests.agent.step.bench import SPLIT, Model, batch, mean, records


class Beside(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.embed, self.mixes = nn.Embedding(64, 16), mixes

    def forward(self, input_ids):
        x = self.embed(input_ids)
        rare = x[input_ids == 1].tanh().sum() if (input_ids == 1).any() else 0
        return x.cumsum(0) if self.mixes else x, x.square().mean() + rare


def intercepted(worker, model, treatment=SPLIT):
    executor = Loop(worker, model, []).training
    worker.remedies = Remedies(budget=Budget(float("inf"), float("inf"), Appetite(), "cpu"))
    given, interceptor = Batch({"input_ids": batch().inputs["a"]}), Interceptor(executor, model)
    executor.planner.treatment, executor.planner.shape = treatment, given.shape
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


@pytest.mark.parametrize("tokens", [40, 200])
def test_an_output_that_is_squeezed_keeps_a_value_for_each_row(bench_of, worker_with, tokens):
    class Scorer(Model):
        def forward(self, input_ids):
            return self.head(self.embed(input_ids).mean(1))[:, :1].squeeze()

    treatment, model = Treatment(part_tokens=tokens), Scorer()
    interceptor, given = intercepted(worker_with(ladder=("micro_batch",)), model, treatment)
    assert not interceptor.planner.weighting.inexact
    torch.testing.assert_close(interceptor.treated(given, treatment), model(given.main))
    assert interceptor.parts[-1] == 1


def test_outputs_that_are_as_wide_as_the_longest_row_of_their_part_are_in_doubt(bench_of, worker_with):
    class Packing(Model):
        def forward(self, input_ids):
            return self.head(self.embed(input_ids))[:, : 2 + int(input_ids[:, 0].max()) // 2]

    interceptor, given = intercepted(worker := worker_with(ladder=("micro_batch",)), Packing())
    interceptor.treated(given, SPLIT)
    assert words.OTHER_WIDTHS in [each.detail for each in records(worker, Unverified)]


def test_a_key_value_cache_that_the_script_has_not_asked_for_does_not_keep_a_batch_whole(bench_of, worker_with):
    class Caching(Model):
        def forward(self, input_ids):
            cache = {"cache": type("DynamicCache", (), {})()} if self.config.use_cache else {}
            return {"loss": self.head(self.embed(input_ids)).square().mean(), **cache}

    model = Caching()
    model.config = SimpleNamespace(use_cache=True)
    interceptor, _ = intercepted(worker_with(ladder=("micro_batch", "checkpointing")), model)
    assert interceptor.planner.weighting.inexact is None


class TwoSided(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask=None, labels=None):
        features = self.embed(input_ids)
        if labels is None:
            return self.head(features).mean(1), features
        logits = self.head(self.embed(labels) + features[:, :1])
        return logits.square().mean(), logits


@pytest.mark.parametrize("listen", [None, torch.Tensor.retain_grad, lambda each: each.register_hook(lambda g: g / 2)])
def test_a_script_that_listens_to_an_outputs_gradient_is_relaunched_without_the_split(bench_of, worker_with, listen):
    interceptor, given = intercepted(worker_with(ladder=("micro_batch",)), TwoSided())
    decisions, interceptor.planner.control.carry_out = [], lambda decision, error: decisions.append(decision)
    interceptor._note_joined(output := interceptor._in_parts(lambda part: interceptor.root(**part), given, SPLIT))
    if listen:
        listen(output[1])
    interceptor.refuse_listeners()
    found = [(each.action, each.remedies.barred) for each in decisions]
    assert found == [("relaunch", ("micro_batch",))] * bool(listen)


def test_a_decoders_logits_keep_their_length_when_the_padding_of_the_input_is_dropped(bench_of, worker_with):
    executor, ids = Loop(worker_with(ladder=("micro_batch",)), model := TwoSided(), []).training, batch().inputs["a"]
    inputs = {"input_ids": ids, "attention_mask": torch.arange(40) < torch.full((6, 1), 30), "labels": ids[:, :7]}
    executor.planner.weighting = Weighting(trims=True)
    logits = Split(executor, Batch(inputs), SPLIT, has_loss=True).output(lambda part: model(**part))[1]
    assert logits.shape == (6, 7, 4) and logits.exp().allclose(model(**inputs)[1].exp())


def test_a_hook_that_comes_later_brings_a_check(bench_of):
    bench, seen = bench_of(mean), {}
    assert all(bench.treat() for _ in range(4))
    with bench.model.blocks.register_forward_hook(lambda _, args, output: seen.update(features=output.detach())):
        assert not bench.treat()


def test_a_number_that_is_logged_for_the_first_time_brings_a_check(bench_of):
    bench = bench_of(mean)
    bench.planner.status.can.offer("redo")
    assert all(bench.treat() for _ in range(4))
    bench.checker.note_names({"loss"}, may_stop=True)
    bench.treat()
    bench.checker.note_names({"loss"}, may_stop=True)
    with pytest.raises(form.Changed):
        bench.checker.note_names({"loss", "r2"}, may_stop=True)
