import subprocess
import sys

import pytest

from safelaunch.diagnosis.logs import diagnose_text
from tests.diagnosis.logs.samples import (
    BACKWARD,
    CPU_OOM,
    FORWARD,
    WATCHDOG,
    cuda_oom,
    on_rank,
    raised,
    torchrun_summary,
)

GIB = 2**30
STEP = "torch/optim/adamw.py:step"
KILLED = "[ERROR] [launch.py:321:sigkill_handler] ['python', 'train.py'] exits with return code = -9\n"
LAUNCHER_SAW_KILL = raised("CalledProcessError: Command 'x' died with <Signals.SIGKILL: 9>.", *["launch.py:run"] * 9)


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        (("transformers/modeling_utils.py:from_pretrained",), "load"),
        (("torch/nn/modules/module.py:to", "torch/nn/modules/module.py:convert"), "load"),
        (("deepspeed/__init__.py:initialize", "torch/nn/modules/module.py:to"), "init"),
        (("deepspeed/__init__.py:initialize", STEP), "init"),
        (("torch/utils/data/dataloader.py:_next_data",), "data"),
        (("project/dataset.py:__init__",), "data"),
        (("torch/distributed/elastic/rendezvous/api.py:next_rendezvous",), "init"),
        (FORWARD, "forward"),
        ((STEP, "lightning/pytorch/loops/automatic.py:closure", *FORWARD), "forward"),
        ((*BACKWARD, "torch/utils/checkpoint.py:recompute_fn", *FORWARD), "backward"),
        ((STEP, "torch/optim/adamw.py:_init_group"), "optimizer"),
        (("transformers/trainer.py:_maybe_log_save_evaluate", "transformers/trainer.py:evaluate", *FORWARD), "eval"),
        (("transformers/trainer.py:_maybe_log_save_evaluate", "transformers/trainer.py:_save_checkpoint"), "save"),
        (("transformers/trainer.py:_load_optimizer_and_scheduler", "torch/serialization.py:load"), "resume"),
        (("tools/eval_masks.py:main",), "eval"),
        (("train.py:train_and_evaluate", *FORWARD), "forward"),
        (("train.py:val_one_epoch", *FORWARD), "eval"),
        (("train.py:__val", *FORWARD), "eval"),
        (("train.py:evaluate_one_step", *FORWARD), "eval"),
        (("losses.py:contrastive_loss",), "forward"),
        (("project/losses/iou.py:overlaps",), "forward"),
        (("project/models.py:build_model",), "load"),
        (("project/setup.py:load_teacher_model",), "load"),
        (("project/setup.py:load_image_encoder",), "load"),
        (("project/utils.py:preprocess_graphs",), "data"),
        (("project/utils.py:make_train_loader", "project/utils.py:build_dataloader"), "data"),
        (("project/hooks.py:clip_grads",), "optimizer"),
        (("project/hooks.py:update_ema",), "optimizer"),
        (("project/setup.py:build_optimizer",), "init"),
        (("project/setup.py:create_teacher_model",), "load"),
        (("train.py:sample_images", *FORWARD), "eval"),
        (("train.py:save_adapter",), "save"),
        (("torch/_dynamo/eval_frame.py:_fn",), None),
        (("train.py:main",), None),
    ],
)
def test_the_phase_comes_from_the_whole_traceback(frames, phase):
    assert diagnose_text(raised(cuda_oom(), *frames)).phase == phase


@pytest.mark.parametrize(
    ("last_words", "phase"),
    [
        ("Loading checkpoint shards:  50%|##  | 1/2 [00:09<00:09,  9.00s/it]", "load"),
        ("Loading checkpoint shards: 100%|####| 2/2 [00:18<00:00,  9.00s/it]", None),
        ("Before initializing optimizer states", "init"),
        ("Map:  40%|####  | 4/10 [00:01<00:02, 3.00 examples/s]", "data"),
        ("Epoch 2 (valid):  40%|####  | 4/10 [00:01<00:02, 3.00it/s, loss=1]", "eval"),
        ("Caching training images:  40%|####  | 4/10 [00:01<00:02, 3.00it/s]", "data"),
        ("Caching training images: 100%|######| 10/10 [00:03<00:00, 3.00it/s]", None),
        ("Saving the final model to out", "save"),
        ("Attempting to resume from out/checkpoint-20", "resume"),
        ("Saving model checkpoint to out/checkpoint-20\nstep 21 loss 0.5", None),
    ],
)
@pytest.mark.parametrize("death", [KILLED, LAUNCHER_SAW_KILL, "Segmentation fault\n"], ids=["kill", "raised", "crash"])
def test_a_sudden_death_has_the_phase_that_the_job_last_announced(last_words, death, phase):
    assert diagnose_text(f"{last_words}\n{death}").phase == phase


@pytest.mark.parametrize(
    "log",
    [
        "╭─── Traceback (most recent call last) ───╮\n│ /work/train.py:9 in <module>  │\n"
        "│ ❱  9 loss.backward()  │\n╰───╯\n",
        "OutOfMemoryError   Traceback (most recent call last)\nCell In[3], line 9\n----> 9 loss.backward()\n",
        "[/lib/torch/_tensor.py](https://localhost:8080/#) in backward(self)\n",
    ],
    ids=["rich", "IPython", "pasted from a notebook"],
)
def test_other_styles_of_traceback_give_the_phase(log):
    assert diagnose_text(log + cuda_oom()).phase == "backward"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (cuda_oom(), None),
        (cuda_oom(allocated=60, slack=17), "fragmentation"),
        (cuda_oom(request=20, allocated=60, slack=17), None),
        (cuda_oom(allocated=30), "foreign_process"),
        (cuda_oom(request=60, free=47, allocated=30), None),
        (cuda_oom(request=9000), "oversized_request"),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; "
            "10.00 GiB already allocated; 512.00 MiB free; 15.00 GiB reserved in total by PyTorch)",
            "fragmentation",
        ),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; "
            "4.00 GiB already allocated; 0 bytes free; 5.00 GiB reserved in total by PyTorch)",
            "foreign_process",
        ),
    ],
)
def test_the_cause_follows_the_numbers_and_not_torchs_hint(message, cause):
    assert diagnose_text(message).cause == cause


@pytest.mark.parametrize(
    ("message", "size"),
    [
        (cuda_oom(request=1.5), 3 * GIB // 2),
        (CPU_OOM, 4096000),
        ("RuntimeError: MPS backend out of memory (max allowed: 9 GB). Tried to allocate 256.00 MB on pool", 2**28),
        ("MemoryError: Unable to allocate 512. MiB for an array with shape (9,)", 2**29),
        ("n1:7:7 [0] NCCL WARN Failed to CUDA calloc 6291456 bytes", 6291456),
        ("RuntimeError: RESOURCE_EXHAUSTED: Attempting to allocate 64.00M. That was not possible.", 2**26),
        ("RuntimeError: CUDA error: out of memory", None),
    ],
)
def test_the_size_of_the_request(message, size):
    assert diagnose_text(message).requested_bytes == size


@pytest.mark.parametrize(
    ("source", "phase"),
    [
        ("state = torch.load(args.resume_path)", "resume"),
        ("for step, batch in enumerate(train_loader):", "data"),
        ("images = images.to(device)", None),
        ("model = model.half()", "load"),
    ],
)
def test_a_line_of_the_script_gives_the_phase(source, phase):
    assert diagnose_text(raised(cuda_oom()).replace("result = call(x)", source)).phase == phase


@pytest.mark.parametrize(
    ("heading", "frame"),
    [("Thread 7 (idle)", "    {1} ({0}:9)"), ("Thread 0x7f (most recent call first):", '  File "{0}", line 9 in {1}')],
    ids=["py-spy", "faulthandler"],
)
def test_a_dump_of_all_stacks_has_the_phase_of_the_main_thread(heading, frame):
    pinning = ("torch/utils/data/_utils/pin_memory.py:_pin_memory_loop", "lib/threading.py:_bootstrap")
    lines = ["Timeout (0:10:00)!"]
    for stack in (pinning, (*BACKWARD, "train.py:<module>"), pinning):
        lines += [heading, *(frame.format(*place.split(":")) for place in stack)]
    found = diagnose_text("\n".join(lines))
    assert (found.kind, found.phase) == ("hang", "backward")


def test_the_kernels_kill_of_a_loader_worker_is_in_the_data_phase():
    log = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.\nOut of memory: Killed process 7\n"
    found = diagnose_text(log)
    assert (found.cause, found.phase) == ("oom_killer", "data")


def test_a_timeout_has_the_phase_of_the_traceback_that_follows_it():
    assert diagnose_text(WATCHDOG + raised("RuntimeError: NCCL error in: Group.cpp:1", *BACKWARD)).phase == "backward"


@pytest.mark.parametrize(("function", "phase"), [("_call_impl", "forward"), ("_engine_run_backward", "backward")])
def test_the_frames_tell_which_half_of_a_line_has_failed(function, phase):
    log = raised(cuda_oom(), "train.py:main", f"torch/some.py:{function}")
    assert diagnose_text(log.replace("result = call(x)", "model(x).mean().backward()", 1)).phase == phase


def test_a_last_line_of_source_can_give_the_phase():
    assert diagnose_text(f"    weights = scores.softmax(-1)\n{cuda_oom()}").phase == "forward"


def test_where_it_happened():
    found = diagnose_text(on_rank(5, raised(cuda_oom())) + torchrun_summary(5, 1))
    assert (found.rank, found.host, found.device, found.capacity_bytes) == (5, "node3", "1", 80 * GIB)


def test_ranks_that_say_the_same_are_quoted_once():
    assert len(diagnose_text("".join(on_rank(rank, raised(cuda_oom(rank + 1))) for rank in range(8))).evidence) == 1


def test_evidence_is_masked():
    (quote,) = diagnose_text(KILLED.replace("'train.py'", "'--hub_token', 'letmein123'")).evidence
    assert "'--hub_token', '***'" in quote


def test_the_framework_is_the_one_whose_flags_the_user_types():
    frames = ("lmflow/pipeline.py:tune", "transformers/trainer.py:train", "deepspeed/runtime/engine.py:step", STEP)
    names = [diagnose_text(raised(cuda_oom(), *frames[start:])).framework for start in range(4)]
    assert names == ["lmflow", "transformers", "deepspeed", "torch"]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (raised("ValueError: optimizer got an empty parameter list"), "matched no layer"),
        (raised(cuda_oom(allocated=30)), "48.0 GiB of the GPU is held outside"),
        ("UserWarning: FSDP is not applicable for single-GPU training.\n" + raised(cuda_oom()), "was dropped"),
    ],
)
def test_a_mistake_in_the_settings_is_named(log, words):
    (advice,) = diagnose_text(log).advice
    assert words in advice


CAPPED = """
import mmap, re, resource, traceback
import numpy, torch
from safelaunch.diagnosis.logs import diagnose_text

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return torch.empty(2**28)

def load():
    next(iter(torch.utils.data.DataLoader(Rows(), num_workers=1)))

def convolve():
    torch.nn.Conv2d(1, 2**12, 1)(torch.empty(1, 1, 256, 256))

def pickle_a_tensor():
    __import__("pickle").dumps(large)

large = torch.empty(2**25)
held = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**26, resource.RLIM_INFINITY))
for fail in (
    load,
    convolve,
    pickle_a_tensor,
    lambda: numpy.ones(2**28),
    lambda: bytearray(2**28),
    lambda: mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE),
    lambda: large.split(1),
):
    try:
        fail()
    except Exception:
        found = diagnose_text(traceback.format_exc())
        print(found.kind, found.cause)
"""


@pytest.mark.slow
def test_real_failures_under_a_data_limit(pytestconfig):
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["host_oom loader_worker", *["host_oom None"] * 6], done.stderr
