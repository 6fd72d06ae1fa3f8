"""A hand-written loop keeps its losses and predictions as tensors, and the checkpoint is from a later moment."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

pytestmark = pytest.mark.cpu
rare = pytest.mark.variation

SCRIPT = """
from torch import distributed
habit, place, ranks = sys.argv[1], sys.argv[2], "RANK" in os.environ
if ranks:
    distributed.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
trained = torch.nn.parallel.DistributedDataParallel(model) if ranks else model
optimizer = torch.optim.SGD(model.parameters(), 0.5)
rows = torch.randn(2, 16, 4)[rank]
loader = torch.utils.data.DataLoader(list(zip(rows, (rows[:, 0] > 0).long(), range(16))), 4)
history, table, total = [], torch.zeros(16), torch.zeros(())
def here(where, epoch, batch):
    if place == f"{where}-{epoch}-{batch}" and rank == ranks:
        fail()
def train(epoch):
    global total
    right, losses, sums = 0, [], torch.zeros(2)
    for batch, (inputs, labels, places) in enumerate(loader):
        here("before", epoch, batch)
        scores = trained(inputs)
        each = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
        loss = each.mean()
        loss.backward()
        here("within", epoch, batch)
        optimizer.step()
        optimizer.zero_grad()
        if habit == "reduced":
            distributed.all_reduce(loss := loss.detach())
        else:
            right += (scores.argmax(1) == labels).sum()
            table[places] = each.detach()
        total = total + loss.detach() if habit == "rebound" else total.add_(loss.detach())
        losses.append(total / (batch + 1))
        if habit == "vector":
            sums[0] += loss.detach()
    return right / 16 + sum(losses) + sums[0]
for epoch in range(4):
    score = train(epoch)
    history.append(total / 4)
    total = torch.zeros(())
    with torch.no_grad():
        for batch, (inputs, *_) in enumerate(loader):
            here("evaluation", epoch, batch)
            model(inputs)
    history.append(torch.tensor(float(score)))
if rank == ranks:
    Path("result").write_text(repr((torch.stack(history).tolist(), table.tolist(), model.weight.tolist())))
if ranks:
    distributed.barrier()
    distributed.destroy_process_group()
"""


def assert_identical(run, roomy, resumed_at):
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", resumed_at), (
        run.said
    )
    assert result(run) == result(roomy)


@pytest.mark.parametrize(
    ("habit", "place", "step"),
    [
        ("in_place", "before-2-0", 8),
        pytest.param("in_place", "before-2-2", 10, marks=rare),
        pytest.param("in_place", "within-2-0", 8, marks=rare),
        pytest.param("in_place", "evaluation-1-2", 8, marks=rare),
        pytest.param("rebound", "evaluation-1-2", 8, marks=rare),
        pytest.param("vector", "evaluation-1-2", 8, marks=rare),
    ],
)
def test_what_is_made_of_a_steps_results_gets_its_own_values(jobs, habit, place, step):
    assert_identical(*pair(jobs, SCRIPT, habit, place), resumed_at=step)


@rare
def test_a_rank_that_waits_in_the_next_step_does_not_count_that_ones_loss(jobs):
    script = SCRIPT.replace("if rank == ranks:", "if not rank:")
    assert_identical(*pair(jobs, script, "in_place", "before-2-1", ranks=2), resumed_at=9)


@rare
@pytest.mark.parametrize(("habit", "is_same"), [("in_place", False), ("reduced", True)])
def test_a_killed_rank_is_doubted_if_it_goes_on_with_anothers_results(jobs, habit, is_same):
    run, roomy = pair(jobs, SCRIPT, habit, "before-2-2", ranks=2, fault="kill")
    assert (run.status, run.records(Training)[-1].step) == (0, 10), run.said
    assert (run.report["exact"], result(run) == result(roomy)) == (is_same, is_same), run.said


CONFUSION = """
habit, place = sys.argv[1:]
torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 3), torch.randn(4, 8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
confusion, weights = torch.zeros(3, 3), torch.ones(3)
def count(inputs, scores):
    for label, guess in zip(inputs[:, :3].argmax(1), scores.argmax(1)):
        confusion[label, guess] += 1
for epoch in range(4):
    for batch, inputs in enumerate(rows):
        if place == f"step-{epoch}-{batch}":
            fail()
        scores = model(inputs)
        torch.nn.functional.cross_entropy(scores, inputs[:, :3].argmax(1), weights).backward()
        count(inputs, scores)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for batch, inputs in enumerate(rows if place.startswith("evaluation") else ()):
            if place == f"evaluation-{epoch}-{batch}":
                fail()
            count(inputs, model(inputs))
    if habit == "reweighted":
        weights = 2 - confusion.diag() / confusion.sum(1)
Path("result").write_text(repr((confusion.tolist(), model.weight.tolist())))
"""


@pytest.mark.parametrize(
    ("habit", "place", "step"),
    [
        ("reweighted", "step-2-1", 0),
        pytest.param("kept", "step-2-1", 9, marks=rare),
        pytest.param("kept", "evaluation-1-2", 0, marks=rare),
    ],
)
def test_a_table_that_is_indexed_by_predictions_counts_the_true_ones(jobs, habit, place, step):
    assert_identical(*pair(jobs, CONFUSION, habit, place), resumed_at=step)


CARRIED = """
from collections import deque
habit, place = sys.argv[1:]
torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 3), torch.randn(4, 8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
last, window, noted, total = torch.tensor(9.0), deque(maxlen=6), [], 0
def losses(inputs):
    return torch.nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1), reduction="none")
def here(*where):
    if place == "-".join(map(str, where)):
        fail()
loader = torch.utils.data.DataLoader(rows, None)
for epoch in range(4):
    for batch, inputs in enumerate(loader):
        each = losses(inputs)
        if habit == "window":
            window.append(each.mean().detach())
            noted.append(float(sum(window)))
        elif habit == "hardest":
            noted.append(len(each.topk((each > 0.8).sum()).values))
        elif habit == "classes":
            noted.append(float(torch.nn.functional.one_hot(each.argmax(), 8)[:4].sum()))
        here("step", epoch, batch)
        each.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        total = total + float(each.mean()) if habit == "classes" else total + each.mean().detach()
    mean, total = total / 4, 0
    with torch.no_grad():
        for batch, inputs in enumerate(loader):
            score = losses(inputs).mean()
            total = total + score
            if habit == "gain":
                gain, last = last - score, score
                here("gain", epoch, batch)
                noted.append(float(gain))
            elif habit == "scores":
                window.append(score)
            here("evaluation", epoch, batch)
    noted += [float(mean), float(sum(window))]
    total = 0
    if habit == "best":
        noted.append(float(last - score))
        last = min(last, score)
        torch.save({"last": last, "mean": mean}, f"epoch-{epoch}.pt")
    here("end", epoch)
Path("result").write_text(repr((noted, model.weight.tolist(), list(map(torch.load, sorted(Path().glob("ep*.pt")))))))
"""


@pytest.mark.parametrize(
    ("habit", "place", "step"),
    [
        ("best", "evaluation-2-1", 12),
        pytest.param("best", "end-2", 12, marks=rare),
        pytest.param("gain", "evaluation-2-1", 12, marks=rare),
        pytest.param("gain", "gain-2-0", 0, marks=rare),
        pytest.param("scores", "evaluation-2-0", 0, marks=rare),
        pytest.param("window", "step-2-1", 0, marks=rare),
        pytest.param("hardest", "step-2-1", 0, marks=rare),
        pytest.param("classes", "step-2-1", 9, marks=rare),
    ],
)
def test_a_script_gets_no_result_from_a_later_moment_and_no_made_up_size(jobs, habit, place, step):
    assert_identical(*pair(jobs, CARRIED, habit, place), resumed_at=step)


COPIES = """
import copy
from collections import deque
habit, place = sys.argv[1:]
torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 3), torch.randn(4, 8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
def here(*where):
    if place == "-".join(map(str, where)):
        fail()
def train():
    kept, recent, noted, total, mean = copy.deepcopy(model.state_dict()), deque(maxlen=2), [], 0, 0
    loader = torch.utils.data.DataLoader(rows, None)
    for epoch in range(4):
        for batch, inputs in enumerate(loader):
            loss = torch.nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
            if habit == "meter":
                total += loss.detach()
                mean = total / (batch + 1)
            elif habit == "rebound":
                mean = mean + loss.detach()
            here("step", epoch, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for batch, inputs in enumerate(loader):
                here("evaluation", epoch, batch)
                noted.append(float(model(inputs).sum() + mean))
            if habit == "best" and epoch in (0, 2):
                kept = copy.deepcopy(model.state_dict())
            elif habit == "average":
                kept = {name: (kept[name] + each) / 2 for name, each in model.state_dict().items()}
            elif habit == "in_place":
                kept["weight"].data.lerp_(model.weight, 0.5)
            elif habit == "recent":
                recent.append(model.weight.clone())
        here("end", epoch)
        noted.append([each.tolist() for each in recent] if epoch == 2 else None)
    return noted, kept
noted, kept = train()
Path("result").write_text(repr((noted, model.weight.tolist(), (2 * kept["weight"]).tolist())))
"""


@pytest.mark.parametrize(
    ("habit", "place", "step"),
    [
        ("best", "evaluation-1-2", 8),
        pytest.param("best", "evaluation-2-2", 12, marks=rare),
        pytest.param("best", "end-2", 12, marks=rare),
        pytest.param("average", "evaluation-2-2", 12, marks=rare),
        pytest.param("average", "end-2", 0, marks=rare),
        pytest.param("average", "end-3", 0, marks=rare),
        pytest.param("in_place", "end-2", 0, marks=rare),
        pytest.param("recent", "end-2", 0, marks=rare),
        pytest.param("meter", "step-2-1", 9, marks=rare),
        pytest.param("rebound", "step-2-1", 0, marks=rare),
    ],
)
def test_a_copy_or_a_mean_that_is_only_replaced_does_not_cost_the_steps(jobs, habit, place, step):
    assert_identical(*pair(jobs, COPIES, habit, place), resumed_at=step)


LASTING = """
from torch import distributed
habit, ranks = sys.argv[1], "RANK" in os.environ
if ranks:
    distributed.init_process_group("gloo")
torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 3), torch.randn(2, 4, 8, 4)[int(os.environ.get("RANK", 0))]
trained = torch.nn.parallel.DistributedDataParallel(model) if ranks else model
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader, noted, lasting = rows if "list" in habit else torch.utils.data.DataLoader(rows, None), [], 0
for epoch in range(4):
    total = 0
    for inputs in loader:
        (loss := trained(inputs).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
    if (habit, epoch) == ("list_at_once", 2):
        fail()
    if ranks:
        distributed.all_reduce(total)
    with torch.inference_mode() if "inference" in habit else torch.no_grad():
        for batch, inputs in enumerate(loader):
            score = model(inputs).sum()
            if "inference" in habit:
                lasting += score
            if (epoch, batch, os.environ.get("RANK", "0")) == (2, 2, "0"):
                fail()
            if "inference" not in habit and not ranks:
                lasting += score
    noted += [float(total), float(lasting)]
if os.environ.get("RANK", "0") == "0":
    Path("result").write_text(repr((noted, model.weight.tolist())))
if ranks:
    distributed.barrier()
"""


@pytest.mark.parametrize(
    ("habit", "ranks", "step"),
    [
        ("loader", 0, 12),
        pytest.param("list", 0, 12, marks=rare),
        pytest.param("list_at_once", 0, 12, marks=rare),
        pytest.param("inference", 0, 0, marks=rare),
        pytest.param("loader", 2, 12, marks=rare),
        pytest.param("list", 2, 0, marks=rare),
    ],
)
def test_a_total_from_before_a_validation_is_not_added_to_or_reduced_twice(jobs, habit, ranks, step):
    assert_identical(*pair(jobs, LASTING, habit, ranks=ranks), resumed_at=step)


ROTATING = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(3):
    for inputs in torch.utils.data.DataLoader(torch.randn(2, 8, 4), None):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if epoch:
        os.replace("last.pt", "before.pt")
    torch.save(model.state_dict(), "last.pt")
    if epoch == 2:
        fail()
Path("result").write_text(repr([torch.load(name) for name in ("last.pt", "before.pt")]))
"""


def test_checkpoints_that_were_rotated_before_the_failure_are_not_rotated_again(jobs):
    assert_identical(*pair(jobs, ROTATING), resumed_at=6)
