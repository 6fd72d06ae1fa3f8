import pytest
import torch

from safelaunch.agent.runtime import failures


@pytest.mark.parametrize(("free_mib", "kind"), [(19, "device_oom"), (5000, "error")])
def test_cublas_failing_on_a_full_card_is_a_lack_of_memory(worker_with, monkeypatch, free_mib, kind):
    worker = worker_with()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_mib * 2**20, 2**37))
    error = RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`")
    assert failures.diagnose(worker, error)[0].kind == kind
