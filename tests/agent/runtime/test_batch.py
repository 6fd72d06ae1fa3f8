import random

import pytest
import torch

from safelaunch.agent.runtime.batch import IGNORED, Batch
from safelaunch.core import words


def text(lengths, prompts=None, *, left=False):
    width, rows = max(lengths), []
    for length, prompt in zip(lengths, prompts or [0] * len(lengths)):
        ids, padding = list(range(1, length + 1)), [0] * (width - length)
        labels = [IGNORED] * prompt + ids[prompt:]
        ignored = [IGNORED] * len(padding)
        rows.append((padding + ids, ignored + labels) if left else (ids + padding, labels + ignored))
    ids, labels = (torch.tensor(column) for column in zip(*rows))
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def test_every_row_lands_in_one_part_that_fits():
    source = random.Random(0)
    for _ in range(100):
        batch, tokens = (
            Batch(text([source.randint(2, 50) for _ in range(source.randint(1, 12))])),
            source.randint(1, 200),
        )
        parts = batch.split(range(batch.rows), tokens, 1, trim=True)
        assert sorted(row for part in parts for row in part) == list(range(batch.rows))
        assert all(len(part) == 1 or len(part) * max(batch.ends[row] for row in part) <= tokens for part in parts)


def test_padding_on_the_right_is_trimmed_but_not_where_it_has_labels_or_lies_on_the_left():
    inputs = text([9, 3])
    assert Batch(inputs).ends == [9, 3]
    assert Batch({**inputs, "labels": inputs["input_ids"]}).ends == [9, 9]
    assert Batch(text([9, 3], left=True)).ends == [9, 9]


def test_a_second_text_of_the_same_width_is_not_taken_for_padding():
    inputs, pad = text([9, 3, 4]), 1
    targets = torch.tensor([[5, 6, pad, *[pad] * 6], [5, 6, 7, 8, 9, pad, *[pad] * 3], list(range(2, 11))])
    assert Batch({**inputs, "target_ids": targets}).ends == [9, 6, 9]
    assert Batch({**inputs, "position_ids": torch.arange(9).expand(3, 9)}).ends == [9, 3, 4]


def test_a_cut_keeps_ids_masks_and_labels_together_and_leaves_each_row_a_label():
    source = random.Random(1)
    for _ in range(100):
        lengths = [source.randint(4, 80) for _ in range(4)]
        inputs = text(lengths, [source.randrange(length) for length in lengths], left=source.random() < 0.5)
        cut = Batch(inputs).cut(16).inputs
        labelled = cut["labels"] != IGNORED
        assert cut["input_ids"].shape[1] <= 16
        assert labelled[:, 1:].any(1).all()
        assert cut["labels"][labelled].equal(cut["input_ids"][labelled])
        assert cut["attention_mask"].sum(1).tolist() == [min(length, 16) for length in lengths]


def test_a_pair_stays_together():
    batch = Batch(text([2, 3, 4, 5, 6, 7]), group=2)
    assert batch.take([1])["attention_mask"].sum(1).tolist() == [3, 6]
    assert batch.ends == [5, 6, 7]


def test_inputs_that_are_not_made_of_rows_are_not_split():
    assert Batch({**text([3, 4]), "names": ["a", "b"], "position_ids": torch.arange(4)[None]}).is_splittable
    assert not Batch({**text([3, 4]), "pixel_values": torch.zeros(7, 12)}).is_splittable
    assert not Batch({**text([3, 4]), "graph": object()}).is_splittable


@pytest.mark.parametrize(
    ("inputs", "group", "text"),
    [
        ({"input_ids": torch.zeros(8, 2048, dtype=torch.long)}, 1, "8 samples of 2,048 tokens"),
        ({"input_ids": torch.zeros(8, 30, dtype=torch.long)}, 2, "4 pairs of samples of 30 tokens"),
        ({0: torch.zeros(64, 3, 8, 8), 1: torch.zeros(64)}, 1, "64 images (3x8x8)"),
        ({0: torch.zeros(2, 4, 8, 8)}, 1, "2 samples of shape 4x8x8"),
        ({0: torch.zeros(1, 784)}, 1, "1 sample of 784 values"),
        ({"nodes": torch.zeros(500, 16), "edges": torch.zeros(2, 900)}, 1, "8,000 input values"),
    ],
)
def test_a_batch_is_described_by_what_it_is(inputs, group, text):
    batch = Batch(inputs, group)
    assert words.batch(batch.described(batch.shape)).replace("\N{MULTIPLICATION SIGN}", "x") == text
