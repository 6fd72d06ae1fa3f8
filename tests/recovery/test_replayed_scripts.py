"""Short scripts that fail once, and whose replay has to get one thing right."""

import pytest

from safelaunch.core.records import Training
from tests.harness import PYTHON, guarded_words, launch_words, run_command

rare = pytest.mark.variation

SWEEP = """
import os, torch
from pathlib import Path
for rate in (0.1, 0.01):
    if Path(f"{rate}.pt").exists():
        continue
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(6):
        model(torch.ones(2, 4) * step).square().mean().backward()
        if (rate, step) == (0.01, 3) and os.environ.get("FAULT") and not Path("failed").exists():
            Path("failed").touch()
            os.kill(os.getpid(), 9) if os.environ["FAULT"] == "kill" else torch.empty(2**46, dtype=torch.uint8)
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.weight.data, f"{rate}.pt")
"""


@pytest.mark.parametrize(("fault", "fidelity"), [("kill", "unverified"), ("hog", "identical")])
def test_a_sweep_that_passes_over_its_finished_trainings_does_not_get_their_weights(jobs, fault, fidelity):
    script = jobs.folder / "sweep.py"
    script.write_text(SWEEP)
    run = run_command(jobs.fresh(), [*guarded_words(), PYTHON, str(script)], FAULT=fault)
    roomy = run_command(jobs.fresh(), [PYTHON, str(script)])
    assert (run.status, len(run.report["attempts"]), run.report["fidelity"]) == (0, 2, fidelity), run.said
    assert (run.folder / "0.01.pt").read_bytes() == (roomy.folder / "0.01.pt").read_bytes()


SCALED = """
import os, sys, torch
from pathlib import Path
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=sys.argv[1] == "fused")
scaler, calls = torch.amp.GradScaler("cpu", growth_interval=3), []
optimizer.register_step_post_hook(lambda *_: calls.append(1))
for step in range(24):
    if step == int(sys.argv[2]) and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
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
    script = jobs.folder / "scaled.py"
    script.write_text(SCALED)
    words = [PYTHON, str(script), kind, str(step)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step > 0) == (0, "identical", True), run.said
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


ENGINE = """
import os, torch, deepspeed
from pathlib import Path
torch.manual_seed(0)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
model = torch.nn.Linear(4, 4)
half = {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 3, "hysteresis": 1}
config = {"train_batch_size": 2, "fp16": half, "zero_optimization": {"stage": 1, "reduce_bucket_size": 100}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
applied, norms = 0, []
for step in range(16):
    if step == 10 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
    engine.optimizer.param_groups[0]["lr"] = 1 / (9 + applied + engine.global_samples)
    engine.backward(engine(torch.ones(2, 4).half()).float().square().mean())
    engine.step()
    applied += engine.was_step_applied()
    norms += [float(engine.get_global_grad_norm())] if engine.was_step_applied() else []
assert 0 < engine.skipped_steps == 16 - applied
Path("result").write_text(repr((model.weight.tolist(), applied, norms)))
"""


@rare
@pytest.mark.cpu
def test_a_deepspeed_engine_counts_its_steps_in_a_replay_as_it_did(jobs):
    script = jobs.folder / "engine.py"
    script.write_text(ENGINE)
    run = run_command(jobs.fresh(), [*guarded_words(), *launch_words("torchrun", 1), str(script)], FAULT="1")
    roomy = run_command(jobs.fresh(), [*launch_words("torchrun", 1), str(script)])
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 10), run.output
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


FIRST_BEST = """
import os, torch
from pathlib import Path
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step in (0, 2):
        torch.save(model.state_dict(), "best.pt")
    loss = model(torch.ones(2, 4) * step).square().mean()
    if step == 5 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_best_model_that_is_first_saved_before_any_batch_outlasts_a_resume(jobs):
    script = jobs.folder / "best.py"
    script.write_text(FIRST_BEST)
    words = [PYTHON, str(script)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 5), run.said
    assert [each.read_bytes() for each in run.folder.glob("*best*")] == [(roomy.folder / "best.pt").read_bytes()]


NUMBERED = """
import os, torch
from pathlib import Path
from accelerate import Accelerator, utils
torch.manual_seed(0)
accelerator = Accelerator(cpu=True, project_config=utils.ProjectConfiguration(".", None, True, total_limit=2))
model = torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
for step in range(8):
    if step == 7 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
    accelerator.backward(model(torch.ones(2, 4) * step).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 2:
        accelerator.save_state()
"""


@rare
@pytest.mark.parametrize(("sets", "resumed_at"), [((), 7), (("resume_loops=false",), 0)])
def test_accelerates_numbered_checkpoints_do_not_stop_a_relaunch(jobs, sets, resumed_at):
    script = jobs.folder / "numbered.py"
    script.write_text(NUMBERED)
    words = [PYTHON, str(script)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(*sets), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.records(Training)[-1].step) == (0, resumed_at), run.output
    found = (
        {path.parent.name: path.read_bytes() for path in each.folder.glob("checkpoints/*/model.*")}
        for each in (run, roomy)
    )
    assert next(found) == (wanted := next(found)) and wanted.keys() == {"checkpoint_2", "checkpoint_3"}


RANKS = """
import os, signal, sys, time, torch
from pathlib import Path
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
habit, rank = sys.argv[1], torch.distributed.get_rank()
torch.manual_seed(0)
plain = torch.nn.Linear(4, 4)
if habit.startswith("norms"):
    model = fully_shard(plain, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(plain)
optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), [1.0]
for step in range(8):
    output = model(torch.ones(2, 4) * (step + rank))
    target = output.detach().round()
    loss = torch.nn.functional.mse_loss(output, target) + output.square().mean()
    if (step, rank) == (5, 1) and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        if "lost" in habit:  # as with its machine
            next(Path("run").glob("**/readings-1.v1")).unlink()
        torch.empty(2**46, dtype=torch.uint8) if habit.startswith("norms") else os.kill(os.getpid(), signal.SIGKILL)
    (loss / sum(seen) if "normalised" in habit else loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float(sum(seen)) / 10 if habit == "norms" else 9.0)
    optimizer.step()
    optimizer.zero_grad()
    whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    seen.append({"norms": norm.item(), "norms_as_tensors": whole}.get(habit, loss.item()))
weight = getattr(plain.weight, "full_tensor", plain.weight.detach)().tolist()
if not rank:
    Path("result").write_text(repr((weight, list(map(float, seen)))))
time.sleep(0.2)
"""


@rare
@pytest.mark.cpu
@pytest.mark.two_ranks
@pytest.mark.parametrize("habit", ["norms", "norms_as_tensors", "normalised", "normalised_and_lost"])
def test_a_rank_gets_the_numbers_that_it_had_read_or_the_run_is_not_called_exact(jobs, habit):
    script = jobs.folder / "ranks.py"
    script.write_text(RANKS)
    run = run_command(jobs.fresh(), [*guarded_words(), *launch_words("torchrun", 2), str(script), habit], FAULT="1")
    roomy = run_command(jobs.fresh(), [*launch_words("torchrun", 2), str(script), habit])
    assert (run.status, run.records(Training)[-1].step) == (0, 5), run.output
    is_same = (run.folder / "result").read_text() == (roomy.folder / "result").read_text()
    assert run.report["exact"] == is_same == ("lost" not in habit), run.said


DRESSED = """
import os, sys, torch
from pathlib import Path
class Image(torch.Tensor):
    pass
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer, smooth = torch.optim.SGD(model.parameters(), 0.01), 0.0
for step in range(8):
    if step == 5 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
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
    script = jobs.folder / "dressed.py"
    script.write_text(DRESSED)
    words = [PYTHON, str(script), kept]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", resumed_at), (
        run.said
    )
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


CACHING = """
import os, torch
from pathlib import Path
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
    if step == 5 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
    model(torch.ones(2, 4) * step).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
Path("result").write_text(repr(model.weight.tolist()))
"""


def test_an_object_that_only_the_first_forward_makes_need_not_be_saved(jobs):
    """As in torchvision's detectors, which also set another attribute in each forward."""
    script = jobs.folder / "caching.py"
    script.write_text(CACHING)
    words = [PYTHON, str(script)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 5), run.said
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


GATHERING = """
import os, sys, torch, deepspeed
from pathlib import Path
torch.manual_seed(0)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(4, 4)
zero = {"stage": 3, "reduce_bucket_size": 100, "stage3_gather_16bit_weights_on_model_save": True}
config = {"train_batch_size": 2, "zero_optimization": zero}
engine, optimizer, *_ = deepspeed.initialize(None, model, torch.optim.AdamW(model.parameters()), config=config)
for step in range(8):
    loss = engine(torch.ones(2, 4) * step).square().mean()
    if step == 5 and os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
    engine.backward(loss)
    engine.step()
    if sys.argv[1] == "shrinks" and step >= 4:
        with deepspeed.zero.GatheredParameters([model.weight], modifier_rank=0):
            model.weight.data.mul_(0.9)
    if step % 2 == 0:
        engine.save_16bit_model(f"step-{step}")
"""


@rare
@pytest.mark.cpu
@pytest.mark.parametrize(("habit", "resumed_at"), [("exports", 5), ("shrinks", 0)])
def test_an_export_under_zero_3_is_no_change_to_the_weights(jobs, habit, resumed_at):
    script = jobs.folder / "gathering.py"
    script.write_text(GATHERING)
    words = [*launch_words("torchrun", 1), str(script), habit]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["exact"], run.records(Training)[-1].step) == (0, True, resumed_at), run.output
    mine, theirs = ([path.read_bytes() for path in sorted(each.folder.glob("step-*/*"))] for each in (run, roomy))
    assert mine == theirs and len(mine) == 4


SWAPPING = """
import os, sys, torch
from pathlib import Path
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, habit = torch.nn.Linear(4, 4), sys.argv[1]
if "sharded" in habit:
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
optimizer, average = torch.optim.SGD(model.parameters(), 0.01, 0.9), model.weight.detach().clone()
def fail():
    if os.environ.get("FAULT") and not Path("failed").exists():
        Path("failed").touch()
        torch.empty(2**46, dtype=torch.uint8)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(16, 4), 2)):
    if step == 5 and "moments" in habit:
        fail()
    with torch.no_grad():
        if step == 5 and "swaps" in habit:
            trained = model.weight.clone()
            model.weight.copy_(average)
            fail()
            model.weight.copy_(trained)
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    average.lerp_(model.weight.detach(), 0.2)
    if "moments" in habit:
        for state in optimizer.state.values():
            state["momentum_buffer"].mul_(0.5)
Path("result").write_text(repr(getattr(model.weight, "full_tensor", model.weight.detach)().tolist()))
"""
TIMED = ("timed_min_interval=0s", "timed_share=100%")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("habit", "sets", "goes_back"),
    [
        ("sharded_swaps", TIMED, True),
        pytest.param("swaps", TIMED, True, marks=rare),
        pytest.param("sharded_swaps", (), False, marks=rare),
        pytest.param("sharded_moments", (), False, marks=rare),
    ],
)
def test_a_checkpoint_from_the_middle_of_the_scripts_own_change_is_passed_over(jobs, habit, sets, goes_back):
    script = jobs.folder / "swapping.py"
    script.write_text(SWAPPING)
    words = [*launch_words("torchrun", 1), str(script), habit]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(*sets), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["exact"], len(run.report["attempts"])) == (0, True, 3), run.output
    assert (run.records(Training)[-1].step > 0) == goes_back, run.said
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


FOLDS = """
import os, torch
from pathlib import Path
results = []
for fold in range(2):
    torch.manual_seed(fold)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        loss = model(torch.ones(2, 4) * step).square().mean()
        if (fold, step) == (1, 5) and os.environ.get("FAULT") and not Path("failed").exists():
            Path("failed").touch()
            torch.empty(2**46, dtype=torch.uint8)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            torch.save(model.state_dict(), "best.pt")
    results.append(torch.load("best.pt")["weight"].tolist())
Path("result").write_text(repr(results))
"""


def test_a_finished_fold_does_not_get_the_file_that_the_next_one_has_saved(jobs):
    script = jobs.folder / "folds.py"
    script.write_text(FOLDS)
    words = [PYTHON, str(script)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.status, run.report["exact"]) == (0, True) and "saved again" in run.said, run.said
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()


@rare
def test_a_finished_fold_that_saves_its_own_file_in_each_attempt_is_not_trained_again(jobs):
    text = FOLDS.replace("step == 2", "step == 7").replace('"best.pt"', 'f"{fold}.pt"')
    script = jobs.folder / "folds.py"
    script.write_text(text.replace("== (1, 5)", "in ((1, 3), (1, 6))").replace('"failed"', 'f"failed-{step}"'))
    words = [PYTHON, str(script)]
    run, roomy = run_command(jobs.fresh(), [*guarded_words(), *words], FAULT="1"), run_command(jobs.fresh(), words)
    assert (run.report["exact"], len(run.report["attempts"]), run.records(Training)[-1].step) == (True, 3, 6), run.said
    assert (run.folder / "result").read_text() == (roomy.folder / "result").read_text()
