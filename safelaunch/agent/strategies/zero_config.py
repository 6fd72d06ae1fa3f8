"""What a DeepSpeed configuration says of memory, and which settings it leaves to be taken."""

from __future__ import annotations

import base64
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent.runtime import anatomy, identity, measure
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.base import Offers
from safelaunch.core.savings import SMALL_BUCKET

# With DeepSpeed's defaults. They are only ever lowered, and none of them changes a checkpoint's layout.
BUCKETS = {"reduce_bucket_size": 5e8, "allgather_bucket_size": 5e8}
STAGE_3_BUCKETS = {
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
}


def of_call(arguments: dict[str, Any]) -> dict[str, Any]:
    given: Any = arguments.get("config") or arguments.get("config_params")
    given = given or getattr(arguments.get("args"), "deepspeed_config", None)
    if isinstance(given, dict):
        return given
    import hjson  # type: ignore[import-untyped,import-not-found,unused-ignore]

    return (
        hjson.loads(Path(given).read_text()) if os.path.exists(given) else json.loads(base64.urlsafe_b64decode(given))
    )


def section(config: dict[str, Any]) -> dict[str, Any]:
    section = config.get("zero_optimization")
    return section if isinstance(section, dict) else {"stage": int(bool(section))}


def offloads(zero: dict[str, Any], what: str) -> bool:
    return (zero.get(what) or {}).get("device", "none") != "none" or (
        what == "offload_optimizer" and bool(zero.get("cpu_offload"))
    )


def bucket_size(zero: dict[str, Any], key: str) -> float:
    value = zero.get(key, "auto")
    return {**BUCKETS, **STAGE_3_BUCKETS}[key] if value == "auto" else float(value)


def offers(worker: Worker, config: dict[str, Any], optimizer: Any, *, unsaved: bool) -> Offers:
    """`unsaved`: no step is done, so a change of layout strands no checkpoint."""
    zero, alone = section(config), identity.place()[1] == 1
    stage, on_gpu = zero.get("stage", 0), torch.cuda.is_initialized()
    strands = None if unsaved else "the run's checkpoint would not load"
    is_bound = on_gpu and type(optimizer).__module__.startswith(("bitsandbytes", "apex"))
    done = "it is on already"
    return {
        "small_buckets": None if stage else "there is no ZeRO",
        "zero_stage_2": done if stage > 1 else "there is one rank" if alone else None if stage else strands,
        "zero_stage_3": done if stage > 2 else "there is one rank" if alone else strands or _stage_3_obstacle(worker),
        "offload_optimizer": (
            done
            if on_gpu and offloads(zero, "offload_optimizer")
            else "the optimizer runs only on a GPU"
            if is_bound
            else None
            if stage
            else strands
        ),
        "offload_weights": done if offloads(zero, "offload_param") else None if stage > 2 else "it needs ZeRO stage 3",
    }


def _stage_3_obstacle(worker: Worker) -> str | None:
    return None if worker.adopted else "the script's own saving would find the weights in pieces"


def outlook(config: dict[str, Any], parameters: list[Any], optimizer: Any) -> dict[str, Any]:
    """The fields of a footprint that follow from the configuration."""
    zero, world = section(config), identity.place()[1]
    stage, width = zero.get("stage", 0), max((parameter.element_size() for parameter in parameters), default=4)
    count = sum(math.prod(anatomy.whole_shape(parameter)) for parameter in parameters if parameter.requires_grad)
    factor = measure.state_factor(optimizer) if hasattr(optimizer, "param_groups") else 2.0
    moved = torch.cuda.is_initialized() and offloads(zero, "offload_optimizer")
    state = 0 if moved else int(4 * count * (factor + bool(stage)) / (world if stage else 1))
    spare = max(0.0, bucket_size(zero, "reduce_bucket_size") - SMALL_BUCKET) * (1 + bool(zero.get("overlap_comm")))
    if stage == 3:
        spare += sum(max(0.0, min(bucket_size(zero, key), count) - SMALL_BUCKET) for key in STAGE_3_BUCKETS) / 2
    return {"zero_stage": stage, "optimizer": state, "buckets": int(width * spare) if stage else 0}
