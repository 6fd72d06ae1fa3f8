"""A launcher and its workers, which keep the agent's side of the contract with the standard library alone.

A fault is `ATTEMPT:RANK:STEP:WHAT`, with `*` for every attempt and step None for the start.
Each finished step adds a line to `steps-NAME.RANK`. A fault waits until every rank has got to its step.
"""

import argparse
import ctypes
import faulthandler
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from safelaunch.core import codec, receipts, records
from safelaunch.core.control import ABORT, SAVE, STACKS, STOP, Heartbeat, Order, Orders
from safelaunch.core.folder import PLAN_VARIABLE, RunFolder
from safelaunch.core.journal import Journal, writer_name

parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--name", default="main")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--pace", type=float, default=0.01)
parser.add_argument("--ranks", type=int, help="act as the launcher of so many workers on each node")
parser.add_argument("--host", default=os.uname().nodename)
parser.add_argument("--data")
parser.add_argument("--alone", action="store_true", help="no rank waits for another")
options = parser.parse_args()
plan_path = Path(os.environ[PLAN_VARIABLE])
plan, folder = codec.load(records.Plan, plan_path), RunFolder.of_plan(plan_path)
journal = Journal(folder.journal, writer_name(options.host, os.getpid(), plan.attempt), attempt=plan.attempt)
orders = Orders(folder.orders(plan.attempt))


def wait(condition):
    while not condition():
        time.sleep(0.005)


def launch():
    first, world = int(os.getenv("NODE_RANK", 0)) * options.ranks, int(os.getenv("NNODES", 1)) * options.ranks
    places = [{"RANK": str(first + rank), "WORLD_SIZE": str(world)} for rank in range(options.ranks)]
    left = [subprocess.Popen(sys.orig_argv, env={**os.environ, **place}, start_new_session=True) for place in places]
    signal.signal(signal.SIGINT, lambda *_: [worker.send_signal(signal.SIGINT) for worker in left])
    while left:
        time.sleep(0.1)
        for worker in [worker for worker in left if worker.poll() is not None]:
            left.remove(worker)
            if worker.returncode:
                journal.write(records.Reaped(worker.pid, options.host, worker.returncode))
                time.sleep(60 if worker.returncode < -2 else 0.1)  # a long grace period
                for other in left:
                    other.terminate()
                    journal.write(records.Reaped(other.pid, options.host, other.wait()))
                sys.exit("launcher: a worker failed")


class Worker:
    def __init__(self):
        self.rank, self.world = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
        last = receipts.newest_whole(folder, options.name)
        self.first, self.phase, self.parked = last.step if last else 0, "forward", False
        self.step, self.moves = None, 0

    def train(self):
        journal.write(records.Hello(os.getpid(), options.host, options.name, __file__, self.rank, self.world))
        self.heartbeat(0)
        threading.Thread(target=self.beat, daemon=True).start()
        self.meet_faults()
        self.step = self.first
        can, sources = ("rescue", "resume"), tuple(map(str, Path().glob("module.py")))
        training = records.Training(
            *("fake", "single", "cpu", self.step, options.steps, None, can, {"shard": "no engine"}), sources=sources
        )
        journal.write(training)
        while self.step < options.steps:
            self.arrival(self.rank).touch()
            time.sleep(options.pace)
            self.meet_faults()
            self.collective()
            self.step, self.moves = self.step + 1, self.moves + 1
            with open(f"steps-{options.name}.{self.rank}", "a") as log:
                print(self.step, file=log)
            if self.step == self.first + 1:
                journal.write(records.Progress(self.step, 0, None, options.pace))
        journal.write(records.Trained(self.step))
        journal.write(records.Exited(0))

    def meet_faults(self):
        for attempt, rank, step, what in (fault.split(":") for fault in options.faults):
            if attempt in ("*", str(plan.attempt)) and (rank, step) == (str(self.rank), str(self.step)):
                if self.step is not None and not options.alone:
                    wait(lambda: all(self.arrival(rank).exists() for rank in range(self.world)))
                getattr(self, what)()

    def arrival(self, rank):
        return folder.attempt(plan.attempt) / f"{options.name}-{self.step}-{rank}-arrived"

    def collective(self):
        self.moves += 1
        if self.world == 1 or options.alone:
            votes = [STOP in orders.read()]
        else:
            paths = [folder.attempt(plan.attempt) / f"{options.name}-{self.step}-{rank}" for rank in range(self.world)]
            paths[self.rank].symlink_to(str(STOP in orders.read()))
            wait(lambda: all(map(os.path.islink, paths)))
            votes = [os.readlink(path) == "True" for path in paths]
        if any(votes):
            self.save("stop")
            self.stall()

    def beat(self):
        dumped = False
        for beat in itertools.count(1):
            posted = orders.read()
            if ABORT in posted:
                self.kill()
            if STACKS in posted and not dumped:
                dumped = journal.write(records.Stack(f"the stack of rank {self.rank}"))
            if SAVE in posted and not self.parked:
                if posted[SAVE].rank == self.rank:
                    self.save("rescue", alone=True)
                self.parked = True
            self.heartbeat(beat)
            time.sleep(0.25)

    def heartbeat(self, beat):
        path = folder.heartbeat(plan.attempt, journal.writer)
        path.parent.mkdir(exist_ok=True)
        Heartbeat(beat, self.moves, self.step, self.phase, options.pace, self.parked).write(path)

    def save(self, reason, alone=False):
        store = Path("out.safelaunch", folder.root.name).absolute()
        path = store / f"{options.name}-{plan.attempt}-{self.step}"
        path.mkdir(parents=True, exist_ok=True)
        (path / str(self.rank)).write_text("weights")
        receipts.register_store(folder, store)
        place = (0, 1) if alone else (self.rank, self.world)
        files = {name: mark for name, mark in receipts.listing(path).items() if name == str(self.rank)}
        receipt = receipts.Receipt(f"{options.name}.0", plan.attempt, self.step, str(path), True, *place, files=files)
        receipts.sign(folder, receipt)
        journal.write(records.Saved(self.step, str(path), reason))
        self.parked = reason != "timed"

    def die_of(self, kind, text, **fields):
        diagnosis = records.Diagnosis(kind, "forward", evidence=(text,), step=self.step, **fields)
        journal.write(records.Failure(diagnosis, can=("allocator",)))
        if kind != "error":
            orders.post(SAVE, Order("failure", self.step, self.rank))
            wait(lambda: self.parked)
        print(text, file=sys.stderr)
        journal.write(records.Exited(1, uncaught=True))
        sys.exit(1)

    def oom(self):
        self.die_of("host_oom", "DefaultCPUAllocator: can't allocate memory")

    def nccl(self):
        self.die_of("transient", "NCCL error: unhandled system error")

    def ecc(self):
        self.die_of("hardware", "uncorrectable ECC error encountered", device="3")

    def bug(self):
        print("hint: on CUDA out of memory, lower the batch size")
        self.die_of("error", "KeyError: 'labels'")

    def exit7(self):
        journal.write(records.Exited(7))
        sys.exit(7)

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def crash(self):
        path = folder.crash(plan.attempt, journal.writer)
        path.parent.mkdir(exist_ok=True)
        faulthandler.enable(os.open(path, os.O_WRONLY | os.O_CREAT))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def freeze(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def stall(self):
        time.sleep(600)

    def hold(self):
        """Keeps the job from finishing before a test has signalled it."""
        wait(lambda: STOP in orders.read() or Path("go").exists())

    def linger(self):
        time.sleep(3)

    def evaluate(self):
        self.phase, self.moves = "eval", self.moves + 1
        time.sleep(6)
        self.phase, self.moves = "forward", self.moves + 1

    def prepare(self):
        for _ in range(14):
            print("tokenising", flush=True)
            time.sleep(0.5)

    def timed(self):
        self.save("timed")

    def grow(self):
        orders.post(STOP, Order("growth"))

    def build(self):
        Path("lock").touch(exist_ok=False)
        journal.write(records.BuildLock(os.path.abspath("lock"), held=True))

    def redo(self):
        journal.write(records.Failure(records.Diagnosis("host_oom", "forward", step=self.step)))
        learned = records.Remedies({"no_pinning": True})
        journal.write(records.Decision("redo", "in halves", options.name, learned, ("micro_batch",), self.step))

    def truncate(self):
        journal.write(records.Lossy("max_length", "samples cut to 256 tokens", self.step))


if options.ranks and "RANK" not in os.environ:
    launch()
else:
    Worker().train()
