import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from safelaunch.agent.remedies.weighting import probe
from safelaunch.agent.runtime.batch import Batch
from tests.agent.runtime.test_batch import text

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Embedding(64, 16), nn.Dropout(0.5), nn.Linear(16, 64))
BATCH = Batch(text([40, 12, 30, 7], [3, 1, 20, 0]))


def tokens(inputs, shift=1, model=MODEL):
    logits, labels = model(inputs["input_ids"]), inputs["labels"]
    return cross_entropy(logits[:, : labels.shape[1] - shift].transpose(1, 2), labels[:, shift:], reduction="none")


def counted(inputs, shift=1):
    return inputs["labels"][:, shift:] != -100


def weighting(loss, model=MODEL, batch=BATCH):
    return probe(model, batch, loss, prior="predicted", agree=list)


LOSSES = {
    "sum": lambda inputs: tokens(inputs).sum() / 77,
    "predicted": lambda inputs: tokens(inputs).sum() / counted(inputs).sum(),
    "rows": lambda inputs: (tokens(inputs).sum(1) / counted(inputs).sum(1)).mean(),
    "tokens": lambda inputs: tokens(inputs).sum() / inputs["attention_mask"].sum(),
}


@pytest.mark.parametrize("rule", LOSSES)
def test_the_weighted_parts_add_up_to_the_whole(rule):
    found = weighting(LOSSES[rule])
    assert (found.rule, found.inexact, found.trims) == (rule, None, True)
    MODEL.eval()
    parts = sum(found.of(BATCH, rows) * LOSSES[rule](BATCH.take(rows)) for rows in ([0], [1, 2], [3]))
    whole = LOSSES[rule](BATCH.inputs)
    MODEL.train()
    assert parts.item() == pytest.approx(whole.item(), rel=1e-5)


def test_a_framework_that_sets_training_mode_in_each_step_brings_no_dropout_back():
    assert weighting(lambda inputs: MODEL.train() and LOSSES["rows"](inputs)).inexact is None


def test_a_buffer_that_forward_changes_makes_a_split_inexact_and_is_put_back():
    model = nn.Sequential(MODEL)
    model.register_buffer("seen", torch.zeros(()))
    assert "seen" in weighting(lambda inputs: LOSSES["rows"](inputs) + 0 * model.seen.add_(1), model).inexact
    assert model.seen == 0


def test_the_rules_are_told_apart_in_half_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert [weighting(LOSSES[rule]).rule for rule in ("predicted", "rows")] == ["predicted", "rows"]


def test_a_mean_over_the_padding_too_is_not_trimmed():
    found = weighting(lambda inputs: tokens(inputs).mean())
    assert (found.rule, found.trims) == ("rows", False)


def test_a_contrastive_loss_and_batch_norm_make_a_split_inexact():
    def contrastive(inputs):
        pooled = MODEL(inputs["input_ids"]).mean(1)
        return cross_entropy(pooled @ pooled.T, torch.arange(len(pooled)))

    assert weighting(contrastive).inexact
    assert "BatchNorm" in weighting(LOSSES["rows"], nn.Sequential(MODEL, nn.BatchNorm1d(3))).inexact


def test_class_weights_make_a_split_inexact():
    model, batch = nn.Linear(5, 3), Batch({"x": torch.randn(6, 5), "labels": torch.tensor([0, 0, 0, 0, 1, 2])})
    shares = torch.tensor([1.0, 4.0, 9.0])
    assert weighting(lambda inputs: cross_entropy(model(inputs["x"]), inputs["labels"], shares), model, batch).inexact


def test_a_trial_leaves_the_random_state_and_the_modes_as_they_were():
    before = torch.get_rng_state()
    weighting(lambda inputs: LOSSES["rows"](inputs) + 0 * torch.rand(()))
    assert torch.get_rng_state().equal(before)
    assert all(module.training for module in MODEL.modules())
