"""A resumed hand-written loop leaves in the logs that it appends to what a single run does."""

import re

import pytest

from safelaunch.agent.adapters.handwritten.appends import _lacking
from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair

SCRIPT = """
import csv, numpy
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
buffered, flushed = open("buffered", "a"), open("flushed", "a", buffering=1)
table = csv.writer(buffered)
table.writerow(["epoch", "loss"])
Path("emptied").write_text("epoch\\n")
Path("deleted").unlink(missing_ok=True)
for epoch in range(6):
    for inputs in torch.utils.data.DataLoader(torch.ones(2, 2, 4), None):
        loss = model(inputs).square().mean()
        if epoch == 4:
            fail()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        table.writerow([epoch, loss.item()])
        print(f"{loss.item()}\\n---", file=flushed)
        print(epoch, file=open("dropped", "a"))
    if (epoch, sys.argv[1]) == (3, "before"):
        fail()
    for name in ("each_epoch", "emptied", "deleted"):
        with Path(name).open("a") as log:
            log.write(f"{epoch} {loss.item()}\\n")
    for mode in ("a+", "ab"):
        with open(mode, mode) as log:
            numpy.savetxt(log, [epoch])
    with open("timed", "a") as log:
        log.write(f"{epoch} at {time.time() if epoch != 3 else 0}\\n")
"""


@pytest.mark.cpu
@pytest.mark.parametrize("place", [pytest.param("before", marks=pytest.mark.variation), "after"])
def test_a_log_has_each_line_once(jobs, place):
    run, roomy = pair(jobs, SCRIPT, place)
    assert (run.status, run.records(Training)[-1].step, run.report["exact"]) == (0, 8, True), run.said

    def logs(folder):
        names = "buffered", "flushed", "dropped", "each_epoch", "emptied", "deleted", "timed", "a+", "ab"
        return {name: re.sub(" at .*", "", (folder / name).read_text()) for name in names}

    assert logs(run.folder) == logs(roomy.folder)


@pytest.mark.parametrize(
    ("log", "lacking"),
    [
        (b"", b"epoch\n2\n"),
        (b"epoch\n1\n", b"epoch\n2\n"),
        (b"epoch\n1\nepoch\n", b"2\n"),
        (b"epoch\n1\nepo", b"ch\n2\n"),
        (b"epoch\n2\nepoch\n3\n", b""),
        (b"epoch\nof another rank\n2\nof another rank\n", b""),
    ],
)
def test_a_line_is_not_left_out_because_an_earlier_fold_has_the_same(log, lacking):
    assert _lacking(b"epoch\n2\n", log) == lacking
