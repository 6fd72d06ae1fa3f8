"""The simulator itself. Each script runs on cards of its own, and checks what it sees with plain asserts."""

import sys
from textwrap import dedent

import pytest

from tests.harness import run_command

pytestmark = pytest.mark.sim

# The scripts fork before they touch a card, so that torch is imported only once.
PRELUDE = """
import ctypes, multiprocessing, os, time
import torch
import torch.distributed as dist

MIB = 1 << 20
simulator = ctypes.CDLL(None)
forking = multiprocessing.get_context("fork")

def start(function):
    process = forking.Process(target=function, daemon=True)
    process.start()
    return process

def join_group(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()

def lose_the_peer():
    peer = start(lambda: join_group(1))
    join_group(0)
    peer.join()
    assert peer.exitcode == 0

def async_error():
    communicator = dist.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr()
    error = ctypes.c_int()
    simulator.ncclCommGetAsyncError(ctypes.c_void_p(communicator), ctypes.byref(error))
    return error.value
"""


@pytest.fixture
def check(tmp_path):
    def run_script(script, **variables):
        (tmp_path / "script.py").write_text(PRELUDE + dedent(script))
        cards = {"CUDASIM_CARDS": "2", "CUDASIM_MIB": "256", "CUDA_VISIBLE_DEVICES": "0,1"}
        run = run_command(tmp_path, [sys.executable, "script.py"], seconds=180, **cards, **variables)
        assert run.status == 0, run.output[-6000:]

    return run_script


def test_a_full_card_raises_torchs_own_error(check):
    check("""
        held = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        try:
            torch.empty_like(held)
        except torch.OutOfMemoryError as error:
            assert "Tried to allocate 100.00 MiB. GPU 0 has a total capacity of 256.00 MiB" in str(error), error
        else:
            raise AssertionError("it fitted")
        assert torch.cuda.memory_stats()["num_ooms"] == 1

        simulator.cudasim_leave_room(0, ctypes.c_size_t(10 * MIB))
        assert torch.cuda.mem_get_info() == (10 * MIB, (64 + 100 + 10) * MIB)
    """)


def test_two_processes_share_a_card_and_nvml_sees_them(check):
    check("""
        import pynvml

        def holders():
            card = pynvml.nvmlDeviceGetHandleByIndex(0)
            return {each.pid: each.usedGpuMemory // MIB for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}

        def hold():
            held = torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
            holding.set()
            time.sleep(180)

        holding = forking.Event()
        other = start(hold)
        assert holding.wait(120)
        held = torch.empty(20 * MIB, dtype=torch.uint8, device="cuda")
        pynvml.nvmlInit()
        assert holders() == {os.getpid(): 64 + 20, other.pid: 64 + 40}, holders()
        assert torch.cuda.mem_get_info()[0] == (256 - 84 - 104) * MIB

        other.kill()
        other.join()
        assert holders() == {os.getpid(): 84}, holders()
    """)


def test_all_reduce_gives_each_rank_the_sum(check):
    check("""
        def add_up(rank):
            join_group(rank)
            for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
                values = torch.tensor([[1, 2, 3], [10, 20, 30]][rank], dtype=dtype, device="cuda")
                dist.all_reduce(values)
                assert values.tolist() == [11, 22, 33], values
            dist.destroy_process_group()

        peer = start(lambda: add_up(1))
        add_up(0)
        peer.join()
        assert peer.exitcode == 0
    """)


def test_the_host_runs_ahead_of_a_stuck_collective_until_an_abort_releases_it(check):
    script = """
        lose_the_peer()
        values = torch.ones(3, device="cuda")
        dist.all_reduce(values)
        doubled = values.add_(1) * 2
        event = torch.cuda.Event()
        event.record()
        assert not event.query()
        assert async_error() == 0

        dist.distributed_c10d._abort_process_group()
        event.synchronize()
        assert doubled.tolist() == [4, 4, 4], doubled  # both kernels ran, on values that were never reduced
    """
    check(script, CUDASIM_PEER_ERRORS="0")


def test_a_collective_reports_a_dead_peer_when_asked_to(check):
    script = """
        NCCL_REMOTE_ERROR = 6
        lose_the_peer()
        assert async_error() == 0  # nothing has needed the peer yet
        values = torch.ones(3, device="cuda")
        dist.all_reduce(values)
        while not async_error():
            time.sleep(0.01)
        assert async_error() == NCCL_REMOTE_ERROR
        assert not torch.cuda.current_stream().query()

        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
    """
    # Otherwise torch's watchdog would end the process on seeing the error.
    check(script, CUDASIM_PEER_ERRORS="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_DUMP_ON_TIMEOUT="0")


def test_only_calls_that_wait_for_the_card_count_as_syncs(check):
    check("""
        def syncs_in(call):
            before = simulator.cudasim_syncs()
            call()
            return simulator.cudasim_syncs() - before

        values = torch.ones(3, device="cuda")
        assert syncs_in(lambda: (values * 2).sum()) == 0
        assert syncs_in(lambda: values.sum().item()) == 1
        assert syncs_in(values.cpu) == 1
        assert syncs_in(values.nonzero) == 1
        assert syncs_in(torch.cuda.synchronize) == 1
    """)
