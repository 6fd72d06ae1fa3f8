"""Each result is made of six rows and of their parts. What a check has learnt must then hold for another batch."""

import dataclasses

import numpy
import pytest
import torch

from safelaunch.agent.step.joining import Joiner, Piece, _is_same

FIRST, SECOND = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


def names(rows):
    return tuple(f"{each:.3f}.png" for each in rows[:, 0])


def table(rows):
    import pandas

    return pandas.DataFrame({"name": names(rows), "score": rows[:, 0].numpy()})


def pieces(result, rows, parts):
    return [Piece(part, len(part) / len(rows), result(rows[part])) for part in parts]


def learnt(result):
    doubts = []
    joiner = Joiner(doubts.append)
    return joiner, doubts, joiner.learn("it", result(FIRST), pieces(result, FIRST, [[0], [1, 2, 3, 4], [5]]), 2e-4)


@pytest.mark.parametrize("parts", [[[0, 1], [2, 3], [4, 5]], [[0], [1], [2], [3], [4], [5]]])
@pytest.mark.parametrize(
    "result",
    [
        lambda rows: (rows.argmax(1), names(rows)),
        lambda rows: dict(zip(names(rows), rows[:, 0].tolist())),
        lambda rows: {"sum": rows.sum().item(), "mean": rows.mean().item(), "index": 7, "split": "test", "none": None},
        lambda rows: [numpy.sum(rows.numpy() > 0), rows.numpy().mean(), rows.numpy()],
        lambda rows: [row[row > 0] for row in rows],
        lambda rows: rows[:, :1].squeeze(),
        lambda rows: rows.argmax(1).bincount(minlength=3),
        Scores,
        pytest.param(table, marks=pytest.mark.slow),
    ],
)
def test_the_parts_give_the_result_of_the_whole(result, parts):
    joiner, doubts, wrong = learnt(result)
    joined = joiner.join("it", pieces(result, SECOND, parts))
    assert (wrong, doubts, _is_same(joined, result(SECOND), 1e-5)) == (None, [], True)
    assert type(joined) is type(result(SECOND))


def test_rows_go_back_into_their_order():
    joiner, _, _ = learnt(lambda rows: (rows, names(rows)))
    rows, texts = joiner.join("it", pieces(lambda rows: (rows, names(rows)), SECOND, [[4, 1], [0, 5], [3, 2]]))
    assert rows.equal(SECOND) and texts == names(SECOND)


@pytest.mark.parametrize(
    "result", [lambda rows: rows - rows.mean(0), lambda rows: rows.std().item(), lambda _: object()]
)
def test_a_result_that_no_way_gives_is_named(result):
    assert learnt(lambda rows: {"fine": rows, "odd": result(rows)})[2] == "it.odd"


@pytest.mark.parametrize(
    "result",
    [
        lambda rows: float(sum(row in SECOND for row in rows[:, 0])),  # nought in the check: a sum or a mean?
        lambda rows: torch.ones(len(rows), 1 + (SECOND[5, 0] in rows[:, 0])),  # padded with what?
    ],
)
def test_what_the_check_could_not_show_is_doubted(result):
    joiner, doubts, wrong = learnt(result)
    joiner.join("it", pieces(result, SECOND, [[0, 1, 2], [3, 4, 5]]))
    assert (wrong, doubts) == (None, ["it"])
