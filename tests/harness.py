"""Runs the scripts in tests/jobs, bare or under safelaunch, and compares what they trained."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from safelaunch.agent.runtime import identity
from safelaunch.core import codec, journal
from safelaunch.core.folder import RunFolder
from safelaunch.core.policy import Policy
from safelaunch.core.records import Plan, Training, Treated
from safelaunch.supervise.environment import job_environment
from safelaunch.watch.nvml import Gpus

ROOT = Path(__file__).resolve().parents[1]
JOBS = ROOT / "tests" / "jobs"
SAFELAUNCH = (sys.executable, "-m", "safelaunch")
PYTHON = os.environ.get("SAFELAUNCH_TEST_PYTHON", sys.executable)  # that the jobs run on
ON_GPU = "SAFELAUNCH_TEST_GPU"  # gpu or sim
OLDEST = Path(os.environ.get("SAFELAUNCH_TEST_OLDEST", Path(sys.prefix, "oldest")))  # from requirements/oldest.txt

WITHOUT_SPILL = f"ladder=[{','.join(rung for rung in Policy().ladder if rung != 'spill')}]"


@cache
def visible_cards():
    return [gpu.uuid for gpu in Gpus(os.environ).sample()]


def up_to_two_ranks():
    """A lone GPU can still run NCCL and the sharding libraries, with one rank."""
    return min(2, len(visible_cards())) if ON_GPU in os.environ else 2


@contextlib.contextmanager
def own_cards():
    """The variables that give a command simulated cards which nothing else uses."""
    if os.environ.get(ON_GPU) != "sim":
        yield {}
        return
    with tempfile.TemporaryDirectory(dir=os.environ["CUDASIM_DIR"], ignore_cleanup_errors=True) as cards:
        yield {"CUDASIM_DIR": cards}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch_words(launcher, ranks):
    python = PYTHON
    port, on_cpu = free_port(), not os.environ.get(ON_GPU)
    several = ("--multi_gpu",) if ranks > 1 else ("--cpu",) * on_cpu
    return {
        "python": [python],
        "torchrun": [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"],
        "deepspeed": [python, "-m", "deepspeed.launcher.runner", f"--num_gpus={ranks}", f"--master_port={port}"],
        "accelerate": [
            *(python, "-m", "accelerate.commands.launch", *several),
            *(f"--num_processes={ranks}", f"--main_process_port={port}"),
        ],
    }[launcher]


def environment(**extra):
    base = {
        "PYTHONPATH": str(ROOT),
        "PATH": f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        **({} if os.environ.get(ON_GPU) else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}),
    }
    return {**os.environ, **base, **extra}


@dataclass
class Run:
    folder: Path
    status: int
    output: str

    def events(self, kind, rank=0):
        lines = (self.folder / "out" / f"events-{rank}.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    @property
    def starts(self):
        return len(self.events("start"))

    @property
    def steps(self):
        """In the order in which they ended, with those that ran twice."""
        return [event["step"] for event in self.events("step")]

    @property
    def said(self):
        """A line may come between the job's text and its newline, which an unbuffered `print` writes apart."""
        return "\n".join(re.findall(r"(?<! )safelaunch: [^\r\n]*", self.output))

    @cached_property
    def report(self):
        words = [*SAFELAUNCH, "report", str(self.folder / "run"), "--json"]
        return json.loads(subprocess.run(words, env=environment(), capture_output=True, check=True).stdout)

    def entries(self, kind):
        folders = (self.folder / "run").glob("**/journal")
        return [entry for folder in folders for entry in journal.select(journal.read(folder), kind)]

    def records(self, kind):
        return [entry.record for entry in self.entries(kind)]

    @property
    def rungs(self):
        """Those that took effect, by the workers' own word."""
        treated = {rung for record in self.records(Treated) for rung in record.treatment.rungs}
        return treated | {key for record in self.records(Training) for key in record.settings}

    def weights(self, name):
        import torch

        return torch.load(self.folder / "out" / f"{name}.pt", map_location="cpu")

    def drift(self, roomy):
        """The distance between the two runs' weights, over the distance that the roomy run travelled."""
        start, there, here = roomy.weights("initial"), roomy.weights("final"), self.weights("final")
        assert here.keys() == there.keys()

        def distance(first, second):
            return sum(float((first[name].double() - second[name].double()).square().sum()) for name in first) ** 0.5

        return distance(there, here) / distance(there, start)

    def assert_same_as(self, roomy, *, starts=None, no_step_twice=True):
        assert self.status == 0, self.output[-6000:]
        assert "a fault in our" not in self.said, self.said
        assert self.drift(roomy) < 1e-3, self.said
        assert starts is None or self.starts == starts, self.said
        assert not no_step_twice or self.steps == roomy.steps, self.said
        assert self.report["exact"], self.said


def remove_deepspeed_buffers(words):
    """On a CPU it leaves 66 MiB of shared memory behind for each rank, named after the job's port."""
    for port in re.findall(r"[-_]port=(\d+)", " ".join(map(str, words))):
        for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_*_{port}_*"):
            path.unlink(missing_ok=True)


def run_command(folder, words, seconds=900, **variables):
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "log"
    with log.open("wb") as file, own_cards() as cards:
        variables = environment(**{**cards, **variables})
        child = subprocess.Popen(words, cwd=folder, env=variables, stdout=file, stderr=file)
        try:
            status = child.wait(seconds)
        finally:
            child.terminate()
            remove_deepspeed_buffers(words)
    return Run(folder, status, log.read_text(errors="replace"))


def job_words(script, launcher="python", ranks=1, words=(), **options):
    return [*launch_words(launcher, ranks), str(JOBS / f"{script}.py"), json.dumps(options), *words]


def guarded_words(*sets, flags=()):
    return [*SAFELAUNCH, "--run-dir", "run", *flags, *(word for item in sets for word in ("--set", item)), "--"]


def on_a_small_disk(words, size):
    """`out` is a disk in a mount namespace of its own, so that it really fills and nothing else is touched."""
    inside = f"mount -t tmpfs -o size={size} small out && {shlex.join(words)}; s=$?; cp -r out kept; exit $s"
    script = 'mkdir out; unshare --map-root-user --mount sh -c "$0"; s=$?; mv -T kept out; exit $s'
    return ["sh", "-c", script, inside]


class Jobs:
    """Each run gets a folder of its own. Runs with room are shared between the tests that ask for the same one."""

    def __init__(self, folder, shared):
        self.folder, self.shared, self.count = folder, shared, 0
        self.variables, self.sets = {}, ()  # the latter come before those of each run

    def use_oldest_transformers(self):
        self.variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{OLDEST}"}

    def fresh(self):
        self.count += 1
        return self.folder / str(self.count)

    def bare(self, script, variables=None, **options):
        return run_command(self.fresh(), job_words(script, **options), **{**self.variables, **(variables or {})})

    def guarded(self, script, *sets, flags=(), variables=None, **options):
        words = [*guarded_words(*self.sets, *sets, flags=flags), *job_words(script, **options)]
        return run_command(self.fresh(), words, **{**self.variables, **(variables or {})})

    def scripted(self, text, *sets):
        folder = self.fresh()
        folder.mkdir()
        (folder / "train.sh").write_text(text)
        return run_command(folder, [*guarded_words(*self.sets, *sets), "bash", "train.sh"], **self.variables)

    def planned(self, script, remedies, policy=None, **options):
        """With the agent alone, and a plan that holds these remedies from the start."""
        folder, words = self.fresh(), job_words(script, **options)
        plan = Plan(
            1, policy or Policy(), {identity.stage(words[-2], (words[-1],)): remedies}, gpu=ON_GPU in os.environ
        )
        run = RunFolder(folder / "run")
        codec.store(run.plan(1), plan)
        planned = job_environment({"PYTHONPATH": str(ROOT), **self.variables}, run, plan)
        return run_command(folder, words, **planned)

    def roomy(self, script, **options):
        options = {key: value for key, value in options.items() if key not in ("room", "faults", "leak", "cap_at")}
        # The launcher makes no difference to the weights, and these two start the fastest.
        distributed = options.get("ranks", 1) > 1 or options.get("zero")
        options["launcher"] = "torchrun" if distributed else "python"
        key = json.dumps([script, options, self.variables], sort_keys=True)
        if key not in self.shared:
            self.shared[key] = self.bare(script, **options)
        assert self.shared[key].status == 0, self.shared[key].output[-6000:]
        return self.shared[key]

    def pair(self, script, *sets, flags=(), variables=None, **options):
        return self.guarded(script, *sets, flags=flags, variables=variables, **options), self.roomy(script, **options)
