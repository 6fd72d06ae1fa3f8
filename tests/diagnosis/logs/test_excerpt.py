import io
import random
import tracemalloc

import pytest

from safelaunch.diagnosis.logs import diagnose_log
from safelaunch.diagnosis.logs.excerpt import BLOCK, TAIL_BLOCKS, excerpt
from tests.diagnosis.logs.samples import BACKWARD, SLURM_OOM, WATCHDOG, cuda_oom, raised

FAILURE = raised(cuda_oom(), *BACKWARD).encode()
CHATTER = b"waiting for the other ranks " * 35 + b"\n"


def chatter(size):
    return (CHATTER * (size // len(CHATTER) + 1))[: size - 1] + b"\n"


def test_a_short_log_is_kept_whole():
    log = chatter(TAIL_BLOCKS * BLOCK)
    assert excerpt(io.BytesIO(log)) == log + b"\n"


@pytest.mark.parametrize("failure", [FAILURE, SLURM_OOM.encode(), b"MemoryError: x\n"])
def test_a_failure_in_the_middle_is_kept_wherever_a_block_ends(failure):
    for before in random.Random(0).sample(range(len(failure)), 12):
        log = chatter(9 * BLOCK - before) + failure + chatter((TAIL_BLOCKS + 9) * BLOCK)
        kept = excerpt(io.BytesIO(log))
        assert failure in kept
        assert len(kept) < len(log) - 9 * BLOCK


def test_a_flood_of_echoes_does_not_hide_their_cause():
    echoes = (WATCHDOG.encode() + CHATTER * 9) * 200
    found = diagnose_log(io.BytesIO(chatter(9 * BLOCK) + FAILURE + echoes))
    assert (found.kind, found.phase) == ("device_oom", "backward")


@pytest.mark.parametrize("piece", [CHATTER, b"one long line ", FAILURE], ids=["lines", "one line", "failures"])
def test_memory_does_not_grow_with_the_log(piece):
    stream = io.BytesIO(piece * (20_000_000 // len(piece)))
    tracemalloc.start()
    try:
        excerpt(stream)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000


def test_a_flood_of_very_short_lines_is_thinned_around_a_failure():
    kept = excerpt(io.BytesIO(b"ok\n" * 50_000 + FAILURE + b"ok\n" * 50_000 + b"Killed\n"))
    assert FAILURE in kept
    assert kept.rstrip().endswith(b"Killed")
    assert kept.count(b"\n") < 5000


def test_a_failure_at_the_end_of_one_long_line_is_quoted():
    found = diagnose_log(io.BytesIO(b"token " * 50_000 + cuda_oom().encode()))
    assert (found.kind, found.requested_bytes) == ("device_oom", 2 * 2**30)
    assert "CUDA out of memory" in found.evidence[0]
    assert len(found.evidence[0]) <= 600
