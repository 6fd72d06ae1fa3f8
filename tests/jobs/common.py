"""What the test jobs share: options, data, a small model, real memory caps and faults. None of it knows safelaunch."""

import atexit
import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import types
from pathlib import Path

import kernel
import torch

DEFAULTS = {
    "out": "out",
    "room": None,  # MiB that the training may take beyond what the process holds when it is capped, or so many by card
    "cards": 1,  # that one process uses
    "steps": 6,
    "samples": 48,
    "batch": 4,
    "accumulation": 1,
    "lengths": (8, 24),
    "long": {},  # sample: its length
    "unlabelled": (),  # samples whose mean loss is not a number
    "layers": 8,
    "width": 64,
    "vocabulary": 256,
    "optimizer": "sgd",  # unclipped, so that a wrong gradient scale shows
    "faults": [],  # {"at": place, "step": n, "rank": r, "do": what `fault` knows}, each once in a run
    "leak": 0,  # MiB a step
}
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
HASH_SEED = os.environ.get("PYTHONHASHSEED")
GIVEN = json.loads(next(word for word in sys.argv[1:] if word.startswith("{")))
if "LOCAL_RANK" not in os.environ:  # Trainer would spread the job over all the cards that it sees
    _cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_cards[: GIVEN.get("cards", 1)])
if os.environ.get("SAFELAUNCH_TEST_GPU") == "gpu":  # or else two runs with room would differ
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"  # the usual 32 MiB for each thread would take most of a job's room
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if GPU else torch.device("cpu")
_leaked, _capped = [], []
_VISITS = [itertools.count() for _ in GIVEN.get("faults", ())]  # counters that no one can put back
if WORLD > 1:
    # Gloo's threads need the GIL to free the last collective's tensors, and abort the process if Python has begun to
    # shut down by then. destroy_process_group does not end them while a model or an engine still holds the group.
    atexit.register(time.sleep, 0.2)


def options(**defaults):
    chosen = types.SimpleNamespace(**{**DEFAULTS, **defaults, **GIVEN})
    Path(chosen.out).mkdir(parents=True, exist_ok=True)
    note(chosen, "start")
    if GPU:
        cards = range(torch.cuda.device_count())
        atexit.register(lambda: note(chosen, "pinned", **getattr(torch.cuda, "host_memory_stats", dict)()))
        atexit.register(lambda: note(chosen, "exit", cards=list(filter(torch._C._cuda_hasPrimaryContext, cards))))
    return chosen


def note(chosen, event, **details):
    with open(Path(chosen.out, f"events-{RANK}.jsonl"), "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **details}) + "\n")


def cap(room):
    """A limit that the process cannot lift again."""
    if room is None or _capped:
        return
    _capped.append(room)
    if "FAKE_CGROUP" in os.environ:
        kernel.confine(room * 2**20, *os.environ["FAKE_CGROUP"].split(":", 1))
        return
    if GPU:
        for card in range(torch.cuda.device_count()) if "cards" in GIVEN else [DEVICE.index]:
            cap_card(card, (room[str(card)] if isinstance(room, dict) else room) * 2**20)
        return
    held = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
    resource.setrlimit(resource.RLIMIT_DATA, (held + room * 2**20,) * 2)


def cap_card(card, room):
    """A simulated card shrinks, and keeps that size after a relaunch. On a real one, torch's allocator is capped."""
    if os.environ.get("SAFELAUNCH_TEST_GPU") == "sim":
        ctypes.CDLL(None).cudasim_leave_room(card, ctypes.c_size_t(room))
    else:
        total = torch.cuda.get_device_properties(card).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(card) + room) / total, card)


def time_is_up(number, frame):
    raise TimeoutError("the script's own time limit")


def fault(chosen, place, step):
    for index, planned in enumerate(chosen.faults):
        marker = Path(chosen.out, f"fault-{index}")
        if (planned["at"], planned["step"], planned.get("rank", 0)) != (place, step, RANK) or marker.exists():
            continue
        if next(_VISITS[index]) < planned.get("skip", 0):  # so many times, it is let pass
            continue
        if not planned.get("always"):
            marker.touch()
        time.sleep(planned.get("after", 0))  # for the other ranks to get as far as they can
        if planned["do"] == "tear":
            os.truncate(max(Path(chosen.out).glob("model/checkpoint-*/optimizer.pt")), 100)
        if planned["do"] in ("kill", "tear"):
            os.kill(os.getpid(), signal.SIGKILL)
        elif planned["do"] == "late_kill":  # at no particular place
            threading.Timer(planned["seconds"], os.kill, (os.getpid(), signal.SIGKILL)).start()
        elif planned["do"] == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif planned["do"] == "stall":
            time.sleep(planned["seconds"])
        elif planned["do"] == "kill_loader":
            multiprocessing.active_children()[0].kill()
            time.sleep(60)  # until torch's handler for SIGCHLD raises
        elif planned["do"] == "alarm":
            signal.signal(signal.SIGALRM, time_is_up)
            signal.raise_signal(signal.SIGALRM)
        elif planned["do"] == "preempt":
            os.kill(int(Path("job.pid").read_text()), signal.SIGTERM)
            time.sleep(planned.get("seconds", 0))
        elif planned["do"] == "fill":  # the disk, but for a little
            Path(chosen.out, "junk").write_bytes(bytes(shutil.disk_usage(chosen.out).free - 16384))
        elif planned["do"] == "bug":
            raise ValueError("a bug, though this says CUDA out of memory")
        elif planned["do"] == "hog":  # a real failed allocation, of a size that a cap refuses
            held = torch.cuda.memory_reserved(DEVICE) if GPU else 0
            torch.empty(held + (chosen.room + 64) * 2**20, dtype=torch.uint8, device=DEVICE)


def watch_passes(chosen, layer, step):
    """Faults in the middle of the model, where forward or backward is half done."""

    def forward(module, args, output):
        if torch.is_grad_enabled():
            fault(chosen, "forward", step())
            tensor = output[0] if isinstance(output, tuple) else output
            if tensor.requires_grad:
                tensor.register_hook(lambda _: fault(chosen, "backward", step()))

    def save(value, path, *args, **options):
        whole_save(value, path, *args, **options)
        fault(chosen, "save", None)

    if chosen.faults:
        layer.register_forward_hook(forward)
        whole_save, torch.save = torch.save, save


def leak(chosen):
    _leaked.append(torch.ones(chosen.leak * 2**20, dtype=torch.uint8, device=DEVICE))


def samples(chosen):
    source = random.Random(1)
    made = []
    for index in range(chosen.samples):
        length = chosen.long.get(str(index), source.randint(*chosen.lengths))
        ids = random.Random(index).choices(range(1, chosen.vocabulary), k=length)
        prompt = length if index in chosen.unlabelled else index % 5  # rows count for different numbers of labels
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def collate(rows):
    def padded(lists, filler):
        return torch.tensor([each + [filler] * (max(map(len, lists)) - len(each)) for each in lists])

    ids = padded([row["input_ids"] for row in rows], 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded([r["labels"] for r in rows], -100)}


def llama(chosen):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": chosen.width, "intermediate_size": 4 * chosen.width, "num_hidden_layers": chosen.layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=chosen.vocabulary, num_attention_heads=2, **sizes))


def weights(model):
    whole = {}
    with model.summon_full_params(model) if hasattr(model, "summon_full_params") else contextlib.nullcontext():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if hasattr(tensor, "ds_id"):
                tensor.all_gather()
            values = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            whole[name.replace("_fsdp_wrapped_module.", "")] = values.detach().to("cpu", copy=GPU or WORLD > 1)
    return whole


def syncs():
    """How often the host has waited for a simulated card."""
    return ctypes.CDLL(None).cudasim_syncs() if os.environ.get("SAFELAUNCH_TEST_GPU") == "sim" else None


def keep(chosen, name, model):
    whole = weights(model)
    if RANK == 0:
        torch.save(whole, Path(chosen.out, f"{name}.pt"))


class Warm(torch.optim.lr_scheduler.LRScheduler):
    """It holds the scheduler that takes over from it."""

    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        return super().step() if self.last_epoch < 2 else self.later.step()


def warm(optimizer):
    return Warm(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7))
