"""Short scripts on DDP, FSDP or DeepSpeed that fail once, and whose replay has to get one thing right."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

rare = pytest.mark.variation

ENGINE = """
import deepspeed
torch.manual_seed(0)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
model = torch.nn.Linear(4, 4)
half = {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 3, "hysteresis": 1}
config = {"train_batch_size": 2, "fp16": half, "zero_optimization": {"stage": 1, "reduce_bucket_size": 100}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
applied, norms = 0, []
for step in range(16):
    if step == 10:
        fail()
    engine.optimizer.param_groups[0]["lr"] = 1 / (9 + applied + engine.global_samples)
    engine.backward(engine(torch.ones(2, 4).half()).float().square().mean())
    engine.step()
    applied += engine.was_step_applied()
    norms += [float(engine.get_global_grad_norm())] if engine.was_step_applied() else []
assert 0 < engine.skipped_steps == 16 - applied
Path("result").write_text(repr((model.weight.tolist(), applied, norms)))
"""


PORTED = """
import deepspeed
torch.manual_seed(0)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
zero = {"stage": 3, "reduce_bucket_size": 100, "sub_group_size": 100}
config = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
average, losses = torch.zeros(4, 4), []
for step in torch.utils.data.DataLoader(range(8)):
    if step == 5:
        fail()
    for _ in range(2):
        losses.append(engine.backward(engine(torch.ones(2, 4).bfloat16()).float().square().mean()).item())
        engine.step()
    scheduler.step()
    average.lerp_(deepspeed.utils.safe_get_full_fp32_param(model.weight), 0.1)
Path("result").write_text(repr((average.tolist(), scheduler.last_epoch, losses)))
"""


@rare
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("script", "step"),
    [pytest.param(ENGINE, 10, id="skipped_steps"), pytest.param(PORTED, 5, id="own_schedule_and_average")],
)
def test_a_deepspeed_engine_is_replayed_as_it_ran(jobs, script, step):
    run, roomy = pair(jobs, script, ranks=1)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", step), run.output
    assert result(run) == result(roomy)


COLLECTING = """
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model, rows, scores = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2)), torch.randn(64, 4), []
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for step in range(6):
    if (step, rank) == (4, 1):
        fail()
    torch.nn.functional.cross_entropy(model(rows), (rows[:, 0] > 0).long()).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        labels, parts = model(rows).argmax(1), [torch.empty(64, dtype=torch.long) for _ in range(2)]
    labels[0] = 0
    if sys.argv[1] == "gather":
        torch.distributed.gather(labels, None if rank else parts)
    else:
        torch.distributed.send(labels, 0) if rank else torch.distributed.recv(parts[1], 1)
    scores += [] if rank else [parts[1].numpy().sum()]
if not rank:
    Path("result").write_text(repr(scores))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@rare
@pytest.mark.cpu
@pytest.mark.parametrize("way", ["gather", "send"])
def test_another_ranks_predictions_are_never_those_of_a_replay(jobs, way):
    run, roomy = pair(jobs, COLLECTING, way, ranks=2)
    assert (run.status, result(run)) == (0, result(roomy)), run.output


RANKS = """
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
    if (step, rank) == (5, 1):
        if "lost" in habit and is_to_fail():  # as with its machine
            next(Path("run").glob("**/readings-1.v1")).unlink()
        fail()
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
    run, roomy = pair(jobs, RANKS, habit, ranks=2, fault="hog" if habit.startswith("norms") else "kill")
    assert (run.status, run.records(Training)[-1].step) == (0, 5), run.output
    is_same = result(run) == result(roomy)
    assert run.report["exact"] == is_same == ("lost" not in habit), run.said


GATHERING = """
import deepspeed
torch.manual_seed(0)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(4, 4)
zero = {"stage": 3, "reduce_bucket_size": 100, "stage3_gather_16bit_weights_on_model_save": True}
config = {"train_batch_size": 2, "zero_optimization": zero}
engine, optimizer, *_ = deepspeed.initialize(None, model, torch.optim.AdamW(model.parameters()), config=config)
for step in range(8):
    loss = engine(torch.ones(2, 4) * step).square().mean()
    if step == 5:
        fail()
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
    run, roomy = pair(jobs, GATHERING, habit, ranks=1)
    assert (run.status, run.report["exact"], run.records(Training)[-1].step) == (0, True, resumed_at), run.output
    mine, theirs = ([path.read_bytes() for path in sorted(each.folder.glob("step-*/*"))] for each in (run, roomy))
    assert mine == theirs and len(mine) == 4


SWAPPING = """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, habit = torch.nn.Linear(4, 4), sys.argv[1]
if "sharded" in habit:
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
optimizer, average = torch.optim.SGD(model.parameters(), 0.01, 0.9), model.weight.detach().clone()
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
    run, roomy = pair(jobs, SWAPPING, habit, ranks=1, sets=sets)
    assert (run.status, run.report["exact"], len(run.report["attempts"])) == (0, True, 3), run.output
    assert (run.records(Training)[-1].step > 0) == goes_back, run.said
    assert result(run) == result(roomy)


SAVES_FROM_THE_START = """
from torch import distributed
distributed.init_process_group("gloo")
rank, saver = distributed.get_rank(), int(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
trained, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
for step, rows in enumerate(torch.randn(2, 7, 8, 4)[rank]):
    if step % 4 == 0 and rank == saver:
        torch.save(model.state_dict(), "best.pt")
    if step == 6 and rank == saver:
        fail()
    trained(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if rank == saver:
    Path("result").write_text(repr((torch.load("best.pt")["weight"].tolist(), model.weight.tolist())))
distributed.barrier()
distributed.destroy_process_group()
"""


@rare
@pytest.mark.parametrize(("saver", "fault"), [("1", "hog"), ("0", "kill")])
def test_a_save_before_the_first_step_does_not_replace_a_later_one_on_any_rank(jobs, saver, fault):
    run, roomy = pair(jobs, SAVES_FROM_THE_START, saver, ranks=2, fault=fault)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 6), run.said
    assert result(run) == result(roomy)


APART = """
from torch import distributed
distributed.init_process_group("gloo")
habit, rank = sys.argv[1], distributed.get_rank()
torch.manual_seed(rank)
plain = torch.nn.Linear(4, 4)
average = plain.weight.detach().clone()
model = torch.nn.parallel.DistributedDataParallel(plain)
optimizer, seen, total = torch.optim.SGD(model.parameters(), 0.01), [], torch.zeros(())
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=4)
loader = torch.utils.data.DataLoader(torch.ones(1, 2, 4) * (1 + rank), None)
for step in range(10):
    for inputs in loader:
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if habit == "to_one":
        distributed.reduce(loss := loss.detach(), 0)
        total += loss
    elif habit == "average":
        average.lerp_(plain.weight.detach(), 0.1)
    elif habit == "plateau":
        if not rank:
            plateau.step(loss.item())
        distributed.broadcast_object_list(rate := [optimizer.param_groups[0]["lr"]])
        optimizer.param_groups[0]["lr"] = rate[0]
    elif habit in ("mean", "share"):
        distributed.all_reduce(loss := plain(inputs).sum().detach())
    distributed.barrier()
    if (step, rank) == (3, 0):
        fail()
    if habit in ("mean", "share"):
        seen.append((loss / (2 if habit == "mean" else 1 + rank)).item())
    if habit == "own_score":
        with torch.no_grad():
            seen.append(plain(inputs).sum().item())
if not rank:
    Path("result").write_text(repr((plain.weight.tolist(), seen, float(total), average.tolist())))
distributed.barrier()
"""


@rare
@pytest.mark.cpu
@pytest.mark.two_ranks
@pytest.mark.parametrize(
    ("habit", "is_same"),
    {"plateau": True, "to_one": False, "average": False, "own_score": True, "mean": True, "share": False}.items(),
)
def test_a_killed_rank_takes_only_what_all_ranks_had_without_a_doubt(jobs, habit, is_same):
    run, roomy = pair(jobs, APART, habit, ranks=2, fault="kill")
    assert (run.status, run.records(Training)[-1].step) == (0, 4) and "at step 4 on rank 0" in run.said, run.said
    assert run.report["exact"] == (result(run) == result(roomy)) == is_same, run.said


EPOCHS = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
habit, rank = sys.argv[1], torch.distributed.get_rank()
plain = torch.nn.Sequential(torch.nn.Linear(4, 4), *[torch.nn.BatchNorm1d(4)] * (habit == "norm"))
model, noted = torch.nn.parallel.DistributedDataParallel(plain), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.randn(2, 2, 8, 4)[rank], None)
for epoch in range(4):
    for inputs in loader:
        (loss := (model.train()(inputs) - inputs).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    if (epoch, rank) == (2, 0):
        time.sleep(2 * is_to_fail())
        fail()
    with torch.no_grad():
        noted += [float(model.eval()(inputs).sum()) for inputs in loader] if habit == "norm" else []
    if epoch < 3 and not rank:
        torch.save([plain.state_dict(), *[loss.detach()] * (habit == "with_loss")], "best.pt")
torch.distributed.barrier()
if rank:
    Path("result").write_text(repr((noted, torch.load("best.pt"))))
torch.distributed.barrier()
"""


@rare
@pytest.mark.cpu
@pytest.mark.two_ranks
@pytest.mark.parametrize(
    ("habit", "fault", "step"), [("plain", "kill", 6), ("with_loss", "kill", 0), ("norm", "hog", 6)]
)
def test_the_end_of_an_epoch_saves_its_file_and_shares_the_buffers_after_a_resume(jobs, habit, fault, step):
    run, roomy = pair(jobs, EPOCHS, habit, ranks=2, fault=fault)
    assert (run.status, run.records(Training)[-1].step, run.report["exact"]) == (0, step, True), run.said
    assert result(run) == result(roomy)
