import re

import pytest

from safelaunch.core.records import KINDS, PHASES
from safelaunch.diagnosis.logs import diagnose_text
from safelaunch.diagnosis.logs.signatures import SIGNATURES
from tests.diagnosis.logs.samples import CANCELLED, CPU_OOM, PEER_CLOSED, SLURM_OOM, WATCHDOG, cuda_oom, raised

EXCEPTIONS = {
    "device_oom": (
        cuda_oom(),
        "RuntimeError: CUDA error: out of memory",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB.",
        "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 20.00 MiB.",
        "RuntimeError: UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "RuntimeError: MPS backend out of memory (MPS allocated: 9.00 GB, max allowed: 9.07 GB).",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
        "torch.distributed.DistBackendError: NCCL error in: Utils.hpp:1\nLast error:\nCuda failure 2 'out of memory'",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: No executable batch size found, reached zero.",
        "RuntimeError: the kernel library could not allocate workspace memory for device 2",
        "RuntimeError: [Metal] Insufficient memory for this command",
        "RuntimeError: not enough free HBM memory",
        "RuntimeError: cannot allocate memory on GPU 0",
        "RuntimeError: RESOURCE_EXHAUSTED: Attempting to reserve 2.00G at the bottom of memory.",
        "MemoryError: std::bad_alloc: out_of_memory: pool is full",
        "ValueError: Some modules are dispatched on the CPU or the disk.",
    ),
    "host_oom": (
        CPU_OOM,
        "RuntimeError: [enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried",
        "MemoryError",
        "MemoryError: std::bad_alloc",
        "RuntimeError: std::bad_alloc",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 2.00 GiB for an array with shape (9,)",
        "OSError: [Errno 12] Cannot allocate memory",
        "RuntimeError: unable to mmap 1200 bytes from file <model.pt>: Cannot allocate memory (12)",
        "RuntimeError: could not create a primitive",
        "RuntimeError: can't start new thread",
        "RuntimeError: Could not allocate bytes object!",
        "ImportError: libscipy.so: failed to map segment from shared object",
        "pyarrow.lib.ArrowMemoryError: realloc of size 4096 failed",
        "safetensors_rust.SafetensorError: Error while deserializing: Cannot allocate memory (os error 12)",
        "OSError: [WinError 1455] The paging file is too small for this operation to complete.",
        "OSError: [WinError 1455] Die Auslagerungsdatei ist zu klein",
        "RuntimeError: Couldn't open shared file mapping: <torch_7_9>, error code: <1455>",
        "RuntimeError: the CUDA staging pool is out of host memory",
    ),
    "shm": (
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.",
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus\nerror. It is possible that",
        "RuntimeError: unable to write to file </torch_7_99_0>: No space left on device (28)",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_7_99_0>: No space left on device (28)",
        "OSError: [Errno 28] No space left on device: '/dev/shm/cache'",
    ),
    "transient": (
        PEER_CLOSED,
        "RuntimeError: [/src/gloo/transport/tcp/pair.cc:589] Read error [127.0.0.1]:1: Connection reset by peer",
        "RuntimeError: Gloo connectFullMesh failed with [/src/gloo/transport/tcp/pair.cc:144] no error",
        "RuntimeError: [/src/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation",
        "torch.distributed.DistNetworkError: The server socket has failed to listen. EADDRINUSE",
        "requests.exceptions.HTTPError: 503 Server Error: Service Unavailable",
        "RuntimeError: [/src/gloo/transport/tcp/pair.cc:611] Connect timeout [127.0.0.1]:1",
        "fsspec.exceptions.FSTimeoutError",
        "ssl.SSLError: EOF occurred in violation of protocol",
        "socket.gaierror: [Errno -2] Name or service not known",
        "ray.exceptions.NodeDiedError: the node is gone",
        "RuntimeError: the c10d store gave up: timeout waiting for key ranks/3",
        "RuntimeError: [gloo/transport/tcp/pair.cc:1] Application timeout caused pair closure",
        "socket.timeout: timed out",
        "OSError: [Errno 121] Remote I/O error: '/nfs/shard-3.tar'",
        "RuntimeError: HCCL error in: Group.cpp:1\nEI0006: Getting socket times out.",
    ),
    "hardware": (
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
        "RuntimeError: the XPU backend returned 20 (UR_RESULT_ERROR_DEVICE_LOST)",
    ),
    "preempted": ("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15",),
    "hang": ("RuntimeError: DataLoader timed out after 60 seconds",),
    "error": (
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "OSError: [Errno 28] No space left on device: '/data/model.pt'",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8.",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "ImportError: cuda runtime: cannot allocate memory in static TLS block",
        "RuntimeError: the solver timed out",
        "RuntimeError: CUDA error: the launch timed out and was terminated\nin ProcessGroupNCCL.cpp",
        "ValueError: the NCCL timeout must be positive",
        "RuntimeError : the colon stands apart",
        "RuntimeError: the solver failed with status -7",
        "ssl.SSLCertVerificationError: certificate verify failed",
        "requests.exceptions.HTTPError: 403 Client Error: Forbidden",
        "RuntimeError: could not create a primitive descriptor for a matmul primitive",
        "RuntimeError: unable to open shared memory object </torch_7_9> in read-write mode: Too many open files (24)",
        "RuntimeError: unable to open shared memory object </torch_7_9> in read-write mode",
        "RuntimeError: CUDA error: too many resources requested for launch",
        "ValueError: No space left on device is what the quota check returned",
    ),
}
BUGS_THAT_MENTION_MEMORY = (
    "KeyError: 'CUDA out of memory'",
    "ValueError: unknown policy for CUDA out of memory: 'skip'",
    "AssertionError: the DefaultCPUAllocator: can't allocate memory path was not taken",
    "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
    "NameError: name 'OutOfMemoryError' is not defined",
    "ImportError: cannot import name 'OutOfMemoryError' from 'torch'",
    "FileNotFoundError: [Errno 2] No such file or directory: 'logs/cuda out of memory.txt'",
    "RuntimeError: labels are missing. If you see CUDA out of memory instead, lower the batch size",
    "RuntimeError: the mask is wrong; this is not a CUDA out of memory error",
    "RuntimeError: index 9 is out of memory bank range on device 0",
    "RuntimeError: not enough memory tokens in /data/gpu/train.json",
    "RuntimeError: the kernel has insufficient shared memory on this GPU",
    "RuntimeError: Unknown option 'retry on CUDA out of memory'",
    "RuntimeError: batch size must be below 9 to avoid running out of memory",
    "TypeError: handle() got an unexpected keyword argument 'oom-kill event'",
    "ValueError: the batch is too large.\nHint: a batch like this gives CUDA out of memory errors.",
    "ValueError: bad row:\nRuntimeError: CUDA out of memory",
)
LINES = (
    (SLURM_OOM, "host_oom", "oom_killer"),
    ("srun: error: node3: task 0: Out Of Memory", "host_oom", "oom_killer"),
    ("kernel: Out of memory: Killed process 77 (python) total-vm:9kB", "host_oom", "oom_killer"),
    ("kernel: Memory cgroup out of memory: Killed process 77 (python)", "host_oom", "oom_killer"),
    ("    Reason:       OOMKilled\n    Exit Code:    137", "host_oom", "oom_killer"),
    ("ray.exceptions.OutOfMemoryError: Task was killed as the node is running low on memory", "host_oom", "oom_killer"),
    ("Worker unexpectedly exits with a connection error code 2. (1) killed by the OOM killer", "host_oom", "killed"),
    ("OutOfMemoryError      Traceback (most recent call last)\nCell In[2], line 1", "device_oom", None),
    ("Tried to allocate 20.00 MiB (GPU 0; 8.00 GiB total capacity)", "device_oom", None),
    ("Killed", "host_oom", "killed"),
    ("run.sh: line 3:  77 Killed                  python train.py", "host_oom", "killed"),
    ("[ERROR] [launch.py:321:sigkill_handler] ['python'] exits with return code = -9", "host_oom", "killed"),
    ("subprocess.CalledProcessError: Command 'x' died with <Signals.SIGKILL: 9>.", "host_oom", "killed"),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "host_oom", "loader_worker"),
    ("terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc", "host_oom", None),
    ("libgomp: Thread creation failed: Resource temporarily unavailable", "host_oom", None),
    ("OpenBLAS error: Memory allocation still failed after 10 retries, giving up.", "host_oom", None),
    ("memory allocation of 4096 bytes failed", "host_oom", None),
    ("n1:7:7 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 96)", "shm", None),
    ("NCCL WARN shm_open failed : Permission denied\nError while creating shared memory segment", "error", None),
    ("NCCL WARN Error while attaching to shared memory segment (size 0), error: No such file (2)", "error", None),
    ("libc++abi: terminating due to uncaught exception of type std::out_of_range", "error", None),
    ("E0101 00:00:00.000000 77 torch/distributed/elastic/multiprocessing/api.py:874] failed", "error", None),
    ("Bus error (core dumped)", "shm", None),
    (CANCELLED, "preempted", None),
    (CANCELLED.replace(" ***\n", " DUE TO TIME LIMIT ***"), "preempted", None),
    (CANCELLED.replace(" ***\n", " DUE TO NODE FAILURE ***"), "hardware", None),
    ("Handling auto-requeue signal: 10", "preempted", None),
    ("Terminated", "preempted", None),
    ("srun: error: node3: task 1: User defined signal 1", "preempted", None),
    ("run.sh: line 3:  77 User defined signal 2   python train.py", "preempted", None),
    ("Exited with exit code 140.", "preempted", None),
    ("trainer: got SIGUSR1, writing a last checkpoint", "preempted", None),
    ("srun: Job step aborted: Waiting up to 32 seconds for job step to finish.", "preempted", None),
    ("State: TIMEOUT (exit code 0)", "preempted", None),
    ("4711  train  gpu  PREEMPTED  0:0", "preempted", None),
    ("JobState=NODE_FAIL Reason=NodeDown", "hardware", None),
    ("message: 2 of 4 workers were evicted", "preempted", None),
    ("Pod team/trainer-0 has been preempted", "preempted", None),
    ('"reason": "DeadlineExceeded",', "preempted", None),
    ("Warning  Evicted  kubelet  The node was low on resource: ephemeral-storage.", "preempted", None),
    ("Reason: Evicted\nMessage: The node was low on resource: memory.", "host_oom", "oom_killer"),
    ("job 7 has reached its time limit", "preempted", None),
    ("Time limit reached. Signaling Trainer to stop.", "none", None),
    ("Saves a checkpoint if the job is preempted", "none", None),
    ("Sequence group 3 is preempted by PreemptionMode.RECOMPUTE", "none", None),
    ("<Future at 0x7f state=cancelled>", "none", None),
    ("Child process with PID 77 terminated with code -9.", "host_oom", "killed"),
    ("n1:7:7 [0] NCCL WARN NET/IB : mlx5_0:1 Got async event : local catastrophic error", "hardware", None),
    ("n1:7:7 [0] NCCL WARN NET/IB : mlx5_0:1 Got async event : port error", "transient", None),
    ("amdgpu 0000:01:00.0: ring comp_1.0.0 timeout, signaled seq=1, emitted seq=3", "hardware", None),
    ("NVRM: Xid (PCI:0000:3b:00): 109, pid=7, CTX SWITCH TIMEOUT", "hardware", None),
    ("[12.5] NVRM: GPU1 rpc: *** GSP Timeout ***", "hardware", None),
    ("RuntimeError: Caught RuntimeError in pin memory thread\nCUDA error: out of memory", "host_oom", "pinned_memory"),
    ("Unhandled actor failure in the trainer", "error", None),
    ("SignalException: Process 7 got signal: 3", "preempted", None),
    ("SignalException: Process 7 got signal: 2", "error", "interrupted"),
    ("Uncorrectable DRAM errors    : 0", "none", None),
    ("monitor: rank 3 appears to be stuck", "hang", None),
    ("#0  0x00007f01 in pthread_cond_wait () from /lib/libc.so.6", "hang", None),
    ("watchdog timeout: 600", "none", None),
    ("scheduler: job 7 exceeded its walltime", "preempted", None),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated. ", "preempted", None),
    ("NCCL WARN shm_open failed : Too many open files\nError while creating shared memory segment", "error", None),
    ("n1:7:7 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory", "error", None),
    ("slurmstepd: error: execve(): train.sh: Permission denied", "error", None),
    ("`OutOfMemoryError      Traceback (most recent call last)", "device_oom", None),
    (f"ERROR: failed (exitcode: -9){' ' * 90}Traceback (most recent call last):", "host_oom", "killed"),
    ("Map:  40%|####  | 4/10 [00:01<00:02, 3.00 examples/s]Killed", "host_oom", "killed"),
    ("[1]  77 killed python train.py", "host_oom", "killed"),
    ("the trainer ended with status 137", "host_oom", "killed"),
    ("sample 3: the dragon was killed", "none", None),
    ("zsh: bus error  python train.py", "error", None),
    ("free(): invalid size", "error", None),
    ("Trial 3 ended: ValueError: no rows", "error", None),
    ("step 3 MeanAbsoluteError: 0.25", "none", None),
    ("[INFO] [launch.py:1:sigkill_handler] Killing subprocess 77", "error", None),
    ("amdgpu 0000:01:00.0: amdgpu: GPU reset begin!", "hardware", None),
    ("(gdb) thread apply all bt", "hang", None),
    ("[Rank 1] Received a dump signal due to a collective timeout from rank 3", "transient", None),
    ("UserWarning: this mode tries to catch CUDA out of memory errors", "none", None),
    ("Allocator ran out of memory trying to allocate 1GiB. This is not a failure.", "none", None),
    (WATCHDOG, "transient", None),
    ("NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.", "hardware", None),
    ("NVRM: Xid (PCI:0000:3b:00): 31, pid=7, Ch 00000008, MMU Fault", "error", None),
    ("[Rank 0] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress", "hang", None),
    ("Segmentation fault (core dumped)", "error", None),
    ("triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 9", "error", None),
    ("KeyboardInterrupt", "error", "interrupted"),
    ('"OOMKilled": false,', "none", None),
    ("Uncorrectable ECC errors: 0", "none", None),
    ("|  CUDA OOMs: 0  |  cudaMalloc retries: 1  |", "none", None),
    ("Tip: if you get CUDA out of memory, lower the batch size", "none", None),
    ("", "none", None),
)


@pytest.mark.parametrize(("kind", "message"), [(kind, text) for kind, texts in EXCEPTIONS.items() for text in texts])
def test_an_exception_has_its_kind_with_or_without_a_traceback(kind, message):
    assert diagnose_text(raised(message)).kind == kind
    assert diagnose_text(raised(message, caught=True)).kind == kind
    assert diagnose_text(message).kind == kind


@pytest.mark.parametrize("message", BUGS_THAT_MENTION_MEMORY)
@pytest.mark.parametrize("caught", [False, True])
def test_a_bug_that_mentions_memory_is_an_error(message, caught):
    assert diagnose_text(raised(message, caught=caught)).kind == "error"


@pytest.mark.parametrize(
    "source",
    ['if "CUDA out of memory" in str(error) and missing:', "except MemoryError: cleanup()", "x()  # oom-kill event"],
)
def test_quoted_source_is_no_evidence(source):
    assert diagnose_text(raised("RuntimeError: bad shape").replace("result = call(x)", source)).kind == "error"


@pytest.mark.parametrize(("line", "kind", "cause"), LINES)
def test_what_kernels_schedulers_and_launchers_print(line, kind, cause):
    found = diagnose_text(line)
    assert (found.kind, found.cause) == (kind, cause)


@pytest.mark.parametrize("frame", ["torch/utils/data/_utils/pin_memory.py:pin_memory", "zero/stage3.py:_pinned_buffer"])
def test_pinned_memory_is_the_hosts_although_the_message_names_cuda(frame):
    found = diagnose_text(raised("RuntimeError: CUDA error: out of memory", frame))
    assert (found.kind, found.cause) == ("host_oom", "pinned_memory")


def test_a_full_device_is_shm_where_the_traceback_says_so():
    full = "OSError: [Errno 28] No space left on device"
    assert diagnose_text(raised(full, "multiprocessing/shared_memory.py:__init__")).kind == "shm"
    assert diagnose_text(raised(full, "torch/serialization.py:save")).kind == "error"


@pytest.mark.parametrize("frame", ["torch/distributed/distributed_c10d.py:barrier", "lib/ssl.py:read"])
def test_any_timeout_on_the_network_is_transient(frame):
    assert diagnose_text(raised("RuntimeError: the wait timed out", frame)).kind == "transient"


def test_the_table_is_well_formed():
    assert {row.kind for row in SIGNATURES} == set(KINDS) - {"none"}
    assert {row.phase for row in SIGNATURES} <= {None, *PHASES}
    wordings = [wording for row in SIGNATURES for wording in row.wordings]
    assert [wording for wording in wordings if re.search(r"(?<!\\)[A-Z]|\.[*+]", wording.replace(r"\.", ""))] == []
