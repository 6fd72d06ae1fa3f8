"""A relaunch finds the first attempt's files. It ends as a single run does, or is not called exact."""

import pytest

from safelaunch.core.records import Training
from tests.recovery.short_scripts import pair, result

pytestmark = pytest.mark.cpu
rare = pytest.mark.variation

BY_HAND = """
import glob, json, random
habit, best = sys.argv[1], 9.0
torch.manual_seed(0)
if habit != "unseeded":
    random.seed(0)
rows = torch.randn(16, 4)
if habit.endswith("cache") and not Path("cache").exists():
    Path("cache").write_text(str(0 if habit == "plain_cache" else random.random()))
if habit == "best_score" and Path("best.json").exists():
    best = json.load(open("best.json"))
model, own = torch.nn.Linear(4, 4), random.Random()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if step == 5:
        fail()
    noise = own.random() * (habit == "own_noise")
    picked = range(4) if habit == "late_cache" and not step else random.sample(range(16), 4)
    loss = model(rows[list(picked)] + noise).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    with open("log", "a") as log:
        print(loss.item(), file=log)
    if habit == "numbered":
        torch.save(model.state_dict(), f"{len(glob.glob('*.pt'))}.pt")
    elif habit == "history":
        Path("history").write_text((Path("history").read_text() if Path("history").exists() else "") + f"{step}\\n")
    elif habit == "listed_data":
        os.listdir(Path(torch.__file__).parent)
    Path("best.json").write_text(json.dumps(best := min(best, loss.item())))
Path("result").write_text(repr((model.weight.tolist(), habit == "log" and Path("log").read_text())))
"""


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("cache", "began again with other samples"),
        pytest.param("best_score", "has read the best.json of the last attempt", marks=rare),
        pytest.param("history", "has read the history that later steps had written", marks=rare),
        pytest.param("log", "has read log, which may hold some lines twice", marks=rare),
    ],
)
def test_a_hand_written_loop_that_is_led_another_way_is_not_called_exact(jobs, habit, why):
    run, _ = pair(jobs, BY_HAND, habit)
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and why in run.said, run.said


@rare
def test_a_restart_that_counts_the_first_attempts_checkpoints_is_not_called_exact(jobs):
    run, _ = pair(jobs, BY_HAND, "numbered", fault="kill")
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and "has listed a folder" in run.said, run.said


@pytest.mark.parametrize(
    "habit", ["unseeded", *(pytest.param(h, marks=rare) for h in ("plain_cache", "own_noise", "listed_data"))]
)
def test_chance_and_harmless_files_raise_no_doubt_about_a_restart(jobs, habit):
    run, _ = pair(jobs, BY_HAND, habit, fault="kill")
    assert (run.status, len(run.report["attempts"]), run.report["fidelity"]) == (0, 2, "identical"), run.said


def test_draws_that_a_cache_has_spared_are_made_up_for_if_the_first_batch_is_the_same(jobs):
    run, roomy = pair(jobs, BY_HAND, "late_cache", fault="kill")
    assert (run.status, run.report["fidelity"], result(run)) == (0, "identical", result(roomy)), run.said


SAVING = """
import copy, glob, json, pickle, shutil, subprocess, safetensors.torch
from concurrent import futures
habit, stamp = sys.argv[1], sys.argv[2]
out = Path(f"runs/{time.time() if stamp == 'stamped' else 'one'}")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def save(state, name):
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, out / name)
for epoch in range(6):
    for inputs in torch.utils.data.DataLoader(torch.ones(2, 2, 4), None):
        loss = model(inputs).square().mean()
        if epoch == 4:
            fail()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    score = (5, 3, 4, 4, 4, 4)[epoch]
    if habit == "folders":
        save(model.state_dict(), f"{epoch}/model.bin")
        save({"weight": -model.weight.detach()}, f"{epoch}/negative/model.bin")
        save(model.state_dict(), "last/model.bin")
        shutil.rmtree(out / f"{epoch - 2}") if epoch in (2, 3) else None
    elif habit == "moved":
        save(model.state_dict(), "model.bin")
        (out / "model.bin").rename(out / f"{epoch}.bin") if epoch % 2 == 0 else None
    elif habit == "linked":
        save(model.state_dict(), "partial")
        (out / "last.bin").unlink(missing_ok=True)
        (out / "partial").rename(out / "last.bin")
        os.link(out / "last.bin", out / f"{epoch}.bin")
        (out / f"{epoch - 3}.bin").unlink() if epoch in (3, 4) else None
    elif habit == "command":
        save(model.state_dict(), "last.bin")
        os.system(f"cp {out}/last.bin {out}/best.bin") if epoch < 2 else None
    elif habit == "scorer":
        save(model.state_dict(), "last.bin")
        size = subprocess.run(["wc", "-c", "last.bin"], cwd=out, capture_output=True).stdout
        save(model.state_dict(), f"{epoch}.bin") if size else None
    elif habit == "unnamed":
        save(model.state_dict(), "last.bin")
        Path("score.sh").write_text(f"cp {out}/last.bin {out}/$1.bin")
        subprocess.run(["sh", "score.sh", str(epoch)])
    elif habit == "unrelated":
        save(model.state_dict(), "last.bin")
        subprocess.run(["uname"]), os.system("date")
    elif habit == "archived":
        save(model.state_dict(), "partial/model.bin")
        shutil.make_archive(f"archive{epoch}", "gztar", out / "partial")
        [shutil.unpack_archive(f"archive{each}.tar.gz", out / str(each)) for each in range(6) if epoch == 5]
    elif habit == "into_a_folder":
        (out / "backup").mkdir(parents=True, exist_ok=True)
        save(model.state_dict(), f"{epoch}.bin")
        shutil.move(out / f"{epoch}.bin", out / "backup")
    elif habit == "folder_into_a_folder":
        (out / "backup").mkdir(parents=True, exist_ok=True)
        save(model.state_dict(), f"{epoch}/model.bin")
        shutil.move(out / f"{epoch}", out / "backup")
    elif habit == "arrays":
        __import__("numpy").savez(f"{epoch}.npz", scores=[score] * 999)
        __import__("numpy").save(f"{epoch}.npy", [score] * 999)
        __import__("numpy").memmap(f"{epoch}.features", mode="w+", shape=9)[:] = score
    elif habit == "atomic":
        out.mkdir(parents=True, exist_ok=True)
        with __import__("tempfile").NamedTemporaryFile(dir=out, delete=False) as file:
            torch.save(model.state_dict(), file)
        os.replace(file.name, out / f"{epoch}.bin")
    elif habit == "opened":
        out.mkdir(parents=True, exist_ok=True)
        with open(out / f"{epoch}.bin", "wb") as file:
            torch.save(model.state_dict(), file)
    elif habit == "background":
        save(model.state_dict(), "last.bin")
        subprocess.Popen(["cksum", out / "last.bin"])
    elif habit == "pickled":
        Path("last").write_bytes(pickle.dumps(epoch))
        os.system("cp last best") if epoch == 1 else None
        save(model.state_dict(), f"{pickle.loads(Path('best').read_bytes())}.bin") if epoch == 5 else None
    elif habit == "listed":
        save(model.state_dict(), "last.bin")
        Path("sizes.txt").write_text("") if epoch == 0 else None
        os.system(f"wc -c {out}/last.bin >> sizes.txt")
        save(model.state_dict(), f"{len(Path('sizes.txt').read_text())}.bin") if epoch == 5 else None
    elif habit == "scored_aside":
        scored = futures.ThreadPoolExecutor().submit(lambda each: float(each(inputs).sum()), copy.deepcopy(model))
        save({"weight": torch.tensor(scored.result())}, f"{epoch}.bin")
    elif habit == "torn":
        out.mkdir(parents=True, exist_ok=True)
        write = (lambda _, path: path.touch()) if epoch == 3 and is_to_fail() else torch.save
        futures.ThreadPoolExecutor().submit(write, model.state_dict(), out / f"{epoch}.bin").result()
    elif habit == "killed_again":
        save(model.state_dict(), f"{epoch}.bin")
        (out / f"{epoch - 2}.bin").unlink() if epoch > 1 else None
        if epoch == 1 and Path("failed").exists() and is_to_fail("again"):
            Path("failedagain").touch()
            os.kill(os.getpid(), 9)
    elif habit == "whole_folders":
        save(model.state_dict(), "partial/model.bin")
        shutil.move(out / "partial", out / f"{epoch}")
        shutil.rmtree(out / "last", ignore_errors=True)
        shutil.copytree(out / f"{epoch}", out / "last")
    elif habit == "by_age":
        save(model.state_dict(), "last")
        shutil.copy2(out / "last", out / f"{9 - epoch}.bin")
        [each.unlink() for each in sorted(out.glob("*.bin"), key=os.path.getmtime)[:-4]]
    elif habit == "safetensors":
        (out / f"{epoch}").mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(model.state_dict(), out / f"{epoch}/model.safetensors")
    elif habit == "noted" and score < (json.load(open("best")) if os.path.exists("best") else 9):
        Path("best").write_text(str(score))
    elif habit == "named" and score < min((int(each[-5]) for each in glob.glob(f"{out}/*.bin")), default=9):
        [os.remove(each) for each in glob.glob(f"{out}/*.bin")]
        save(model.state_dict(), f"{score}.bin")
saved = {str(each.relative_to(out)): torch.load(each)["weight"].tolist() for each in sorted(out.rglob("*.bin"))}
others = [safetensors.torch.load_file(each)["weight"].tolist() for each in sorted(out.rglob("*.safetensors"))]
Path("result").write_text(repr((saved, others)))
"""


@pytest.mark.parametrize(
    ("habit", "stamp", "step"),
    [
        ("folders", "stamped", 8),
        pytest.param("folders", "fixed", 8, marks=rare),
        pytest.param("moved", "fixed", 8, marks=rare),
        pytest.param("moved", "stamped", 8, marks=rare),
        ("linked", "stamped", 8),
        pytest.param("linked", "fixed", 8, marks=rare),
        pytest.param("command", "fixed", 8, marks=rare),
        pytest.param("command", "stamped", 0, marks=rare),
        pytest.param("scorer", "fixed", 0, marks=rare),
        pytest.param("whole_folders", "fixed", 8, marks=rare),
        pytest.param("unnamed", "fixed", 0, marks=rare),
        pytest.param("unrelated", "fixed", 8, marks=rare),
        pytest.param("archived", "fixed", 0, marks=rare),
        pytest.param("into_a_folder", "fixed", 8, marks=rare),
        pytest.param("folder_into_a_folder", "fixed", 8, marks=rare),
        pytest.param("arrays", "fixed", 8, marks=rare),
        pytest.param("atomic", "fixed", 8, marks=rare),
        pytest.param("opened", "fixed", 8, marks=rare),
        pytest.param("pickled", "fixed", 8, marks=rare),
        pytest.param("listed", "fixed", 0, marks=rare),
        pytest.param("scored_aside", "fixed", 0, marks=rare),
        pytest.param("torn", "fixed", 0, marks=rare),
        pytest.param("killed_again", "fixed", 8, marks=rare),
        pytest.param("by_age", "fixed", 8, marks=rare),
        pytest.param("safetensors", "stamped", 8, marks=rare),
    ],
)
def test_each_saved_file_has_the_weights_that_a_single_run_gives_it(jobs, habit, stamp, step):
    run, roomy = pair(jobs, SAVING, habit, stamp)
    assert (run.status, run.report["exact"], run.records(Training)[-1].step) == (0, True, step), run.said
    assert result(run) == result(roomy)


@rare
def test_a_restart_may_link_its_checkpoints_to_where_the_first_attempt_did(jobs):
    run, roomy = pair(jobs, SAVING, "linked", "fixed", fault="kill")
    assert (run.status, run.records(Training)[-1].step, result(run)) == (0, 0, result(roomy)), run.output


@rare
@pytest.mark.parametrize(("habit", "why"), [("noted", "has read the best"), ("named", "has not saved 5.bin")])
def test_a_replay_that_finds_a_later_best_score_on_disk_is_not_called_exact(jobs, habit, why):
    run, _ = pair(jobs, SAVING, habit, "fixed")
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and why in run.said, run.said


TRAINER = """
import itertools, shutil, transformers
habit = sys.argv[1]
out = Path(f"runs/{time.time()}" if "stamped" in habit else "runs/one")
if "cleared" in habit:
    shutil.rmtree(out, ignore_errors=True)
(out / "saves").mkdir(parents=True, exist_ok=True)
shutil.copy2(__file__, out)
transformers.set_seed(0)
rows = [{"x": row} for row in torch.randn(20, 4)]
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.left = itertools.cycle(rows)
    def __len__(self):
        return 8
    def __iter__(self):
        return itertools.islice(self.left, 8)
class Saves(transformers.TrainerCallback):
    def __init__(self):
        self.turns = itertools.count() if "counter" in habit else None
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 6:
            fail()
    def on_epoch_end(self, args, state, control, **_):
        torch.save(model.state_dict(), out / f"saves/{state.global_step}.pt")
        with open(out / "log", "a") as log:
            print(next(self.turns) if self.turns else state.global_step, file=log)
model = Model(4, 4)
if "warm" in habit and (out / "saves/2.pt").exists():
    model.load_state_dict(torch.load(out / "saves/2.pt"))
if "emptied" in habit:
    (out / "log").write_text("")
options = {"save_strategy": "epoch" if "stream" in habit else "no", "disable_tqdm": True, "report_to": []}
args = transformers.TrainingArguments(str(out), per_device_train_batch_size=4, num_train_epochs=4, **options)
transformers.Trainer(model, args, None, Stream() if "stream" in habit else rows[:8], callbacks=[Saves()]).train()
saved = [torch.load(path)["weight"].tolist() for path in sorted(out.glob("saves/*.pt"))]
Path("result").write_text(repr((saved, (out / "log").read_text())))
"""


@pytest.mark.parametrize("habit", ["stamped", pytest.param("plain", marks=rare)])
def test_a_trainer_finds_what_its_skipped_steps_had_saved(jobs, habit):
    run, roomy = pair(jobs, TRAINER, habit)
    assert (run.status, run.report["fidelity"], run.records(Training)[-1].step) == (0, "identical", 6), run.said
    assert result(run) == result(roomy)


@rare
@pytest.mark.parametrize(
    ("habit", "fault", "why"),
    [
        ("cleared", "hog", "has deleted what the finished steps had saved"),
        ("emptied", "hog", "has read log, which lacks"),
        ("stamped_emptied", "hog", "has read log, which lacks"),
        ("warm", "kill", "resuming"),
        ("stream", "kill", "`Stream.left` has begun anew"),
        ("counter", "hog", "`Saves.turns`"),
    ],
)
def test_a_trainer_whose_result_would_differ_is_not_called_exact(jobs, habit, fault, why):
    run, roomy = pair(jobs, TRAINER, habit, fault=fault)
    assert (run.status, run.report["fidelity"]) == (0, "unverified") and why in run.said, run.said
    assert result(run) != result(roomy)


LIGHTNING = """
import shutil, lightning
torch.manual_seed(0)
rows = torch.randn(8, 4)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
    def training_step(self, batch):
        if self.global_step == 5:
            fail()
        self.log("epochs", float(self.current_epoch))
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
if sys.argv[1] == "cleared":
    shutil.rmtree("best", ignore_errors=True)
model, best = Model(), lightning.pytorch.callbacks.ModelCheckpoint("best", monitor="epochs")
trainer = lightning.Trainer(max_epochs=4, logger=False, callbacks=[best], enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(Stream(), 4))
Path("result").write_text(repr((model.layer.weight.tolist(), list(Path().glob("best/*")))))
"""


@pytest.mark.parametrize("habit", ["plain", pytest.param("cleared", marks=rare)])
def test_lightning_on_a_stream_without_a_length_keeps_its_best_checkpoint_or_says_so(jobs, habit):
    run, roomy = pair(jobs, LIGHTNING, habit)
    assert (run.status, run.records(Training)[-1].step) == (0, 5), run.output
    assert run.report["exact"] == (result(run) == result(roomy)) == (habit == "plain"), run.said


@rare
def test_so_is_one_that_leaves_out_a_command_which_may_have_been_cut_short(jobs):
    run, roomy = pair(jobs, SAVING, "background", "fixed")
    assert (run.report["fidelity"], run.records(Training)[-1].step, result(run)) == ("unverified", 8, result(roomy))
