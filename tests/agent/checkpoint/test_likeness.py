from types import SimpleNamespace

import pytest

from safelaunch.agent.checkpoint import likeness


@pytest.mark.parametrize(
    ("own", "others", "parted"),
    [
        ([{"a": 1}], [{"a": 1}, {"a": 2}], {}),
        ([{"a": 1}, {"a": 3}], [{"a": 2}, {"a": 3}], {"a": 3}),
        ([{}], [{"history": "x"}], {"history": None}),
        ([], [{}], None),
    ],
)
def test_only_occasions_that_two_ranks_have_noted_are_compared(worker_with, own, others, parted):
    worker = worker_with()
    for rank, noted in enumerate((own, others)):
        for step, changed in enumerate(noted):
            noted = likeness.Notes(worker, SimpleNamespace(name="loop", rank=rank, step=step))
            noted.add("step", changed, [])
            noted.write(may_wait=False)
    with worker.folder.likeness("loop", 0).open("a") as file:
        file.write('\n["cut sh')
    assert likeness.parted(worker, "loop", 0, 2) == parted
