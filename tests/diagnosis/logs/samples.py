"""Pieces of logs, in the shapes that torch, its launchers and schedulers print."""

from __future__ import annotations

HINT = "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF to avoid fragmentation."
PEER_CLOSED = "RuntimeError: [/src/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242"
CPU_OOM = (
    "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: "
    "you tried to allocate 4096000 bytes. Error code 12 (Cannot allocate memory)"
)
WATCHDOG = (
    "[E1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=8, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600020 milliseconds before timing out.\n"
)
SLURM_OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON node3 CANCELLED AT 2025-01-01T00:00:00 ***\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"

FORWARD = ("torch/nn/modules/module.py:_call_impl", "model.py:forward")
BACKWARD = ("torch/_tensor.py:backward", "torch/autograd/graph.py:_engine_run_backward")


def cuda_oom(request: float = 2, free: float = 1, allocated: float = 76, slack: float = 1) -> str:
    """On a card of 80 GiB."""
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request:.2f} GiB. GPU 1 has a total capacity "
        f"of 80.00 GiB of which {free:.2f} GiB is free. Process 77 has {80 - free:.2f} GiB memory in use. Of the "
        f"allocated memory {allocated:.2f} GiB is allocated by PyTorch, and {slack:.2f} GiB is reserved by PyTorch but "
        f"unallocated. {HINT}"
    )


def raised(message: str, *frames: str, caught: bool = False) -> str:
    """A traceback through `frames`, each "path:function". One that was caught starts at its handler."""
    lines = ["Traceback (most recent call last):"]
    for frame in ("train.py:run" if caught else "train.py:<module>", *frames):
        path, _, function = frame.partition(":")
        lines += [f'  File "/work/{path}", line 12, in {function}', "    result = call(x)"]
    return "\n".join((*lines, message, ""))


def prefixed(prefix: str, text: str) -> str:
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def on_rank(rank: int, text: str) -> str:
    return prefixed(f"[rank{rank}]: ", text)


def steps(first: int, last: int) -> str:
    return "".join(f"step {step} loss {1 / (step + 1):.4f}\n" for step in range(first, last + 1))


def torchrun_summary(rank: int, status: int) -> str:
    return raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "torch/run.py:main") + (
        "train.py FAILED\nRoot Cause (first observed failure):\n[0]:\n  time      : 2025-01-01_00:00:00\n"
        f"  host      : node3\n  rank      : {rank} (local_rank: {rank})\n  exitcode  : {status} (pid: 77)\n"
    )
