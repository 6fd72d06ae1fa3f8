"""A call without gradients that has run out of memory before, and so runs a few rows at a time."""

import collections

import pytest
import torch

from safelaunch.agent.step import outputs
from safelaunch.agent.step.inference import Inference

ROWS = torch.arange(12.0).view(4, 3)
Result = collections.namedtuple("Result", "values beam_indices cache", defaults=(None, None))


@pytest.fixture
def call(worker_with):
    inference = Inference(worker_with(ladder=()), "a call")
    inference._part_tokens = 6
    return lambda function: inference.run(torch.nn.Identity(), function, (ROWS,), {})


def test_beams_that_are_numbered_through_the_batch_are_not_split(call):
    assert call(lambda rows: Result(rows, torch.arange(len(rows)))).beam_indices.tolist() == [0, 1, 2, 3]


def test_the_cache_of_the_parts_is_marked_as_lost(call):
    result = call(lambda rows: Result(rows, cache=type("DynamicCache", (), {})()))
    assert result.values.equal(ROWS) and isinstance(result.cache, outputs.LostCache)


@pytest.mark.parametrize("part_tokens", [3, 6])
@pytest.mark.parametrize("item", [str, lambda row: {"boxes": row.expand(4, 3)}])
def test_a_list_with_an_item_for_each_row_comes_back_whole(worker_with, part_tokens, item):
    inference = Inference(worker_with(ladder=()), "a call")
    inference._part_tokens = part_tokens
    found = inference.run(torch.nn.Identity(), lambda rows: list(map(item, rows)), (ROWS,), {})
    assert repr(found) == repr(list(map(item, ROWS)))


def test_a_table_beside_the_rows_is_not_repeated_for_each_part(call):
    assert call(lambda rows: (rows, torch.ones(8, 3)))[1].shape == (8, 3)


@pytest.mark.parametrize("part_tokens", [6, 9])
@pytest.mark.parametrize("width", [1, 3])
def test_a_result_that_is_squeezed_is_split_all_the_same(worker_with, part_tokens, width):
    inference, sizes = Inference(worker_with(ladder=()), "a call"), []
    inference._part_tokens = part_tokens

    def score(rows):
        sizes.append(len(rows))
        return rows[:, :width].squeeze()

    assert inference.run(torch.nn.Identity(), score, (ROWS,), {}).equal(ROWS[:, :width].squeeze())
    assert max(sizes) < len(ROWS)


def test_a_call_that_raises_for_a_part_runs_whole(call):
    assert call(lambda rows: rows.view(4, 3)).equal(ROWS)
    with pytest.raises(ZeroDivisionError):
        call(lambda rows: 1 / 0)
