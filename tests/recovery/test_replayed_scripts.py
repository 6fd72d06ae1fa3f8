"""Short scripts that fail once, and whose replay has to get one thing right."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

rare = pytest.mark.variation

SWEEP = """
for rate in (0.1, 0.01):
    if Path(f"{rate}.pt").exists():
        continue
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(6):
        model(torch.ones(2, 4) * step).square().mean().backward()
        if (rate, step) == (0.01, 3):
            fail()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.weight.data, f"{rate}.pt")
"""


@pytest.mark.parametrize(("fault", "fidelity"), [("kill", "unverified"), ("hog", "identical")])
def test_a_sweep_that_passes_over_its_finished_trainings_does_not_get_their_weights(jobs, fault, fidelity):
    run, roomy = pair(jobs, SWEEP, fault=fault)
    assert (run.status, len(run.report["attempts"]), run.report["fidelity"]) == (0, 2, fidelity), run.said
    assert (run.folder / "0.01.pt").read_bytes() == (roomy.folder / "0.01.pt").read_bytes()


SCALED = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=sys.argv[1] == "fused")
scaler, calls = torch.amp.GradScaler("cpu", growth_interval=3), []
optimizer.register_step_post_hook(lambda *_: calls.append(1))
for step in range(24):
    if step == int(sys.argv[2]):
        fail()
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + len(calls))
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(2, 4)).float().add(step).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
Path("result").write_text(repr((model.weight.tolist(), scaler.state_dict(), len(calls))))
"""


@pytest.mark.parametrize(("kind", "step"), [("plain", 14), *(pytest.param("fused", n, marks=rare) for n in (2, 14))])
def test_a_loss_scaler_skips_the_same_steps_in_and_after_a_replay(jobs, kind, step):
    run, roomy = pair(jobs, SCALED, kind, str(step))
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step > 0) == (0, "identical", True), run.said
    assert result(run) == result(roomy)


FIRST_BEST = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step in (0, 2):
        torch.save(model.state_dict(), "best.pt")
    loss = model(torch.ones(2, 4) * step).square().mean()
    if step == 5:
        fail()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_best_model_that_is_first_saved_before_any_batch_outlasts_a_resume(jobs):
    run, roomy = pair(jobs, FIRST_BEST)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 5), run.said
    assert [each.read_bytes() for each in run.folder.glob("*best*")] == [(roomy.folder / "best.pt").read_bytes()]


NUMBERED = """
from accelerate import Accelerator, utils
torch.manual_seed(0)
accelerator = Accelerator(cpu=True, project_config=utils.ProjectConfiguration(".", None, True, total_limit=2))
model = torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
for step in range(8):
    if step == 7:
        fail()
    accelerator.backward(model(torch.ones(2, 4) * step).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 2:
        accelerator.save_state()
"""


@rare
@pytest.mark.parametrize(("sets", "resumed_at"), [((), 7), (("resume_loops=false",), 0)])
def test_accelerates_numbered_checkpoints_do_not_stop_a_relaunch(jobs, sets, resumed_at):
    run, roomy = pair(jobs, NUMBERED, sets=sets)
    assert (run.status, run.records(Training)[-1].step) == (0, resumed_at), run.output
    found = (
        {path.parent.name: path.read_bytes() for path in each.folder.glob("checkpoints/*/model.*")}
        for each in (run, roomy)
    )
    assert next(found) == (wanted := next(found)) and wanted.keys() == {"checkpoint_2", "checkpoint_3"}


DRESSED = """
class Image(torch.Tensor):
    pass
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer, smooth = torch.optim.SGD(model.parameters(), 0.01), 0.0
for step in range(8):
    if step == 5:
        fail()
    loss = (model(torch.ones(2, 4)) - torch.full((2, 4), step).as_subclass(Image)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    smooth = smooth + (loss.item() if sys.argv[1] == "number" else loss.detach())
    optimizer.param_groups[0]["lr"] = 1 / (9 + float(smooth))
Path("result").write_text(repr(model.weight.tolist()))
"""


@pytest.mark.parametrize(("kept", "resumed_at"), [("number", 5), pytest.param("tensor", 0, marks=rare)])
def test_a_loss_in_a_librarys_tensor_class_is_followed_like_any_other(jobs, kept, resumed_at):
    run, roomy = pair(jobs, DRESSED, kept)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", resumed_at), (
        run.said
    )
    assert result(run) == result(roomy)


CACHING = """
class Detector(torch.nn.Linear):
    levels = None
    def forward(self, x):
        self.levels = self.levels or torch.finfo(x.dtype)
        self.anchors = [torch.ones(4)]
        return super().forward(x + self.anchors[0] + self.levels.eps)
torch.manual_seed(0)
model = Detector(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step == 5:
        fail()
    model(torch.ones(2, 4) * step).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
Path("result").write_text(repr(model.weight.tolist()))
"""


def test_an_object_that_only_the_first_forward_makes_need_not_be_saved(jobs):
    """As in torchvision's detectors, which also set another attribute in each forward."""
    run, roomy = pair(jobs, CACHING)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 5), run.said
    assert result(run) == result(roomy)


FOLDS = """
results = []
for fold in range(2):
    torch.manual_seed(fold)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        loss = model(torch.ones(2, 4) * step).square().mean()
        if (fold, step) == (1, 5):
            fail()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            torch.save(model.state_dict(), "best.pt")
    results.append(torch.load("best.pt")["weight"].tolist())
Path("result").write_text(repr(results))
"""


def test_a_finished_fold_does_not_get_the_file_that_the_next_one_has_saved(jobs):
    run, roomy = pair(jobs, FOLDS)
    assert (run.status, run.report["exact"]) == (0, True) and "saved again" in run.said, run.said
    assert result(run) == result(roomy)


@rare
def test_a_finished_fold_that_saves_its_own_file_in_each_attempt_is_not_trained_again(jobs):
    text = FOLDS.replace("step == 2", "step == 7").replace('"best.pt"', 'f"{fold}.pt"')
    run, roomy = pair(jobs, text.replace("== (1, 5)", "in ((1, 3), (1, 6))").replace("fail()", "fail(step)"))
    assert (run.report["exact"], len(run.report["attempts"]), run.records(Training)[-1].step) == (True, 3, 6), run.said
    assert result(run) == result(roomy)


GRAPH = """
torch.manual_seed(0)
class Convolution(torch.nn.Linear):
    def forward(self, features, edges):
        return edges @ super().forward(features)
model, features, edges = Convolution(4, 4), torch.randn(6, 4), torch.ones(6, 6).triu()
edges = edges.to_sparse() if sys.argv[1] == "sparse" else edges
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step == 5:
        fail()
    model(features, edges).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
Path("result").write_text(repr(model.weight.tolist()))
"""


@pytest.mark.parametrize("edges", ["sparse", "dense"])
def test_a_loop_on_a_whole_graph_is_resumed(jobs, edges):
    run, roomy = pair(jobs, GRAPH, edges)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 5), run.output
    assert result(run) == result(roomy) and "a fault in our" not in run.said


SHRINKING = """
from accelerate.utils import find_executable_batch_size
@find_executable_batch_size(starting_batch_size=8)
def train(size):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        if step == 2:
            fail()
        model(torch.ones(size, 4)).square().mean().backward()
        optimizer.step()
train()
"""


@rare
def test_a_script_that_lowers_its_batch_size_by_itself_is_not_called_exact(jobs):
    run, _ = pair(jobs, SHRINKING)
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and "a smaller batch" in run.said, run.said


SEALED = """
import copy
torch.manual_seed(0)
model, rows, kept = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4), []
seal = {"scripted": lambda: torch.jit.script(copy.deepcopy(model)), "traced": lambda: torch.jit.trace(model, rows)}
seal["quantized"] = lambda: torch.ao.quantization.quantize_dynamic(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    if step == 4:
        fail()
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    kept += [seal[sys.argv[1]]()] if step == 1 else []
Path("result").write_text(repr(kept[0](rows).tolist()))
"""


@pytest.mark.variation
@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "resumed_at"), [("scripted", 0), ("quantized", 0), ("traced", 4)])
def test_a_snapshot_that_hides_its_weights_is_not_left_untrained(jobs, kind, resumed_at):
    run, roomy = pair(jobs, SEALED, kind)
    assert (run.status, run.records(Training)[-1].step, result(run)) == (0, resumed_at, result(roomy)), run.output


TIDY = """
torch.manual_seed(0)
model, best = torch.nn.Linear(4, 4), None
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(8):
        if step == 2:
            best = {name: each.clone() for name, each in model.state_dict().items()}
        loss = model(torch.ones(2, 4) * step).square().mean()
        if (step, sys.argv[1]) == (5, "in_step"):
            fail()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step, sys.argv[1]) == (5, "after_step"):
            fail()
    Path("result").write_text(repr(model.weight.tolist()))
finally:
    model.load_state_dict(best)
"""


@pytest.mark.parametrize("where", ["in_step", pytest.param("after_step", marks=rare)])
def test_weights_that_a_script_loads_on_its_way_out_are_not_trained_on(jobs, where):
    run, roomy = pair(jobs, TIDY, where)
    assert (run.status, run.report["fidelity"], result(run)) == (0, "identical", result(roomy)), run.said


SENDING = """
import multiprocessing
def judge(inbox):
    Path("result").write_text(repr([each.sum().item() for each in iter(inbox.get, None)]))
inbox = multiprocessing.Queue()
other = multiprocessing.Process(target=judge, args=(inbox,), daemon=True)
other.start()
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step == 5:
        fail()
    model(torch.ones(2, 4) * step).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    inbox.put(model.weight.detach().clone())
inbox.put(None)
other.join()
"""


@rare
def test_another_process_is_never_left_with_the_weights_of_a_replay(jobs):
    run, roomy = pair(jobs, SENDING)
    assert (run.status, run.report["fidelity"], result(run)) == (0, "identical", result(roomy)), run.said


SPAWNING = """
def train(rank):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        if step == 5:
            fail()
        model(torch.ones(2, 4) * step).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.weight.data, "final.pt")
if __name__ == "__main__":
    torch.multiprocessing.spawn(train)
    Path("result").write_text(repr(torch.load("final.pt").tolist()))
"""


@rare
def test_a_parent_that_loads_what_its_ranks_have_trained_has_not_resumed_by_itself(jobs):
    run, roomy = pair(jobs, SPAWNING)
    assert (run.status, run.report["fidelity"], result(run)) == (0, "identical", result(roomy)), run.said
