"""Under ZeRO-3 a transformers model is sharded as it is built, so its offload must be configured before that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker
from safelaunch.core import zero


def install(worker: Worker, module: Any) -> None:
    def configured(original: Callable[..., None], holder: Any) -> None:
        if zero.stage_of(holder.config) == 3:
            worker.able.add("offload_weights")
            worker.known["zero_stage"] = 3
            if "offload_weights" in worker.settings:
                zero.offload_weights(holder.config)
        original(holder)

    wrap(module.HfDeepSpeedConfig, "set_stage_and_offload", configured)
