"""Batches that a framework hands over whole, for training or for an evaluation."""

import contextlib
import copy
import queue

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safelaunch.agent.loop import Loop
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.step.evaluation import EvaluationPass
from safelaunch.agent.step.training import Accumulation, TrainingPass
from safelaunch.core.memory import Footprint
from safelaunch.core.records import Notice, Remedies
from tests.agent.step.bench import SPLIT, Model, batch, counted, mean


@pytest.mark.parametrize("named", [{"use_cache": True}, {"past_key_values": None}])
def test_a_call_that_asks_for_its_cache_is_neither_split_nor_recomputed(bench_of, named):
    planner, rungs = bench_of(mean).planner, {"micro_batch", "checkpointing"}
    assert rungs <= planner.able(batch())
    assert not rungs & planner.able(Batch({**batch().inputs, **named}))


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
    assert any("the images do not match" in each.text for each in bench.records(Notice))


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


def failing_once(model):
    """In the next backward, when the head has its gradient."""

    def raise_the_next(_):
        if not errors.empty():
            raise errors.get()

    errors = queue.SimpleQueue()  # a redo would fill a list again
    errors.put(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 MiB"))
    model.embed.register_forward_hook(lambda _, args, y: y.requires_grad and y.register_hook(raise_the_next) and None)
    return errors


def train(bench, loss, earlier):
    def run(inputs):
        (value := loss(bench.model, inputs)).backward()
        return value.detach()

    bench.planner.control.footprint = lambda card=None: Footprint(
        "cuda", 2**18, appetite=bench.planner.site.meter.appetite
    )
    bench.worker.remedies = Remedies()
    return TrainingPass(bench.executor, given := batch(), given.inputs, run, None).train(earlier)


def toggled(model, inputs):
    model.head.requires_grad_(False)
    frozen = mean(model, inputs)
    model.head.requires_grad_(True)
    return frozen + mean(model, inputs)


def decayed(model, inputs):
    return mean(model, inputs) + sum(each.square().sum() for each in model.parameters() if each.requires_grad)


def balanced(model, inputs):
    loss = mean(model, inputs)
    return loss * torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0].norm()


@pytest.mark.parametrize("loss", [toggled, decayed, balanced])
def test_a_redo_finds_the_finished_weights_trainable_and_adds_nothing_to_them(bench_of, loss):
    bench = bench_of(loss)
    (true := loss(roomy := copy.deepcopy(bench.model), batch().inputs)).backward()
    errors = failing_once(bench.model)
    torch.testing.assert_close(train(bench, loss, Accumulation()), true.detach())
    assert errors.empty()
    torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (bench.model, roomy)))


@pytest.mark.parametrize("counts", [False, True])
def test_earlier_batches_run_again_only_if_they_have_left_no_trace(bench_of, counts):
    def loss(model, inputs):
        model.seen += counts
        return model.head(checkpoint(model.blocks, model.embed(inputs["a"]), use_reentrant=True)).square().mean()

    bench, earlier = bench_of(loss), Accumulation()
    train(bench, loss, earlier)
    once = bench.model.head.weight.grad.clone()
    failing_once(bench.model)
    with pytest.raises(torch.OutOfMemoryError) if counts else contextlib.nullcontext():
        train(bench, loss, earlier)
        torch.testing.assert_close(bench.model.head.weight.grad, 2 * once)
