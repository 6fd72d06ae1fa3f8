"""Under ZeRO-3 a transformers model is sharded as it is built, so its offload must be configured before that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.runtime.worker import Worker


def install(worker: Worker, module: Any) -> None:
    def configured(original: Callable[..., None], holder: Any) -> None:
        zero = holder.config.get("zero_optimization", {})
        if zero.get("stage") == 3:
            worker.able.add("offload_weights")
            worker.known["zero_stage"] = 3
            if "offload_weights" in worker.settings and zero.get("offload_param", {}).get("device", "none") == "none":
                zero["offload_param"] = {"device": "cpu", "pin_memory": False}
        original(holder)

    wrap(module.HfDeepSpeedConfig, "set_stage_and_offload", configured)
