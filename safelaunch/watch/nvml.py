"""The job's GPUs, as NVML reports them. No driver means no GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import pynvml

from safelaunch.core.records import GpuSample


class Gpus:
    """These are the GPUs that CUDA_VISIBLE_DEVICES leaves to the job."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.problem: str | None = None  # why NVML could not be asked
        self._devices: list[tuple[int, str, Any]] = []
        try:
            pynvml.nvmlInit()
            self._devices = _visible(environ.get("CUDA_VISIBLE_DEVICES"))
        except pynvml.NVMLError as error:
            self.problem = str(error)

    def __len__(self) -> int:
        return len(self._devices)

    def sample(self) -> tuple[GpuSample, ...]:
        """Leaves out a GPU that does not report its memory, such as one that shares the host's."""
        samples = []
        for index, uuid, handle in self._devices:
            with contextlib.suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                samples.append(GpuSample(uuid, index, memory.total - memory.free, memory.total))
        return tuple(samples)


def _visible(selection: str | None) -> list[tuple[int, str, Any]]:
    devices = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # a GPU that the scheduler gave to another job
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            devices.append((index, pynvml.nvmlDeviceGetUUID(handle), handle))
    if selection is None:
        return devices
    chosen: list[tuple[int, str, Any]] = []
    for name in map(str.strip, selection.split(",")):
        if name.startswith("MIG-"):  # its parent refuses to give its memory inside a container
            matches = [(len(chosen), name, pynvml.nvmlDeviceGetHandleByUUID(name))]
        elif name.isdigit():
            matches = devices[int(name) :][:1]
        else:
            matches = [device for device in devices if name.startswith("GPU-") and device[1].startswith(name)]
        if len(matches) != 1:
            break  # as CUDA does at the first bad entry
        chosen += matches
    return chosen
