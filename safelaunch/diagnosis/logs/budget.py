"""What the settings that a job printed say about its memory: whether the samples take it, or the model's own state."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

IS = r"[\"',]{0,2}[ :=.]{1,60}[\"']?"  # also between two items of a command that a launcher prints as a list

FILLING_SHARE = 0.8  # of the card; the rest hardly holds the context and one sample
LONG_TOKENS = 8192
MOST_ADAPTER_PARAMETERS = 10**9
USUAL_RANKS = 8  # where the log shows several, and not how many
# Bytes for each parameter. The least that is usual, so that the state is blamed only where it cannot have fitted.
WEIGHT_BYTES = 2
ADAM_BYTES, SMALL_ADAM_BYTES = 8, 6  # with the weight and its gradient, all in 16 bits
ZERO_BYTES = 16  # ZeRO and FSDP keep a copy of the weight, and both moments, in fp32

_NUMBER = rf"{IS}(\d{{1,6}})\b"
# The first of these that a log has is the micro-batch. A plain "batch size" may be that of all ranks, or of anything.
_BATCH_SIZES = (
    r"(?:batch size per device(?: / \w+)?|per.(?:device|gpu).train.batch.size|micro.?(?:train_)?batch.size"
    rf"(?:_per_gpu)?){_NUMBER}",
    rf"(?<![a-z_-])(?:--)?(?:train[_ -])?(?:batch[_ -]?size(?:_training|_per_gpu)?|(?:samples|images)_per_gpu"
    rf"|ims_per_batch|(?<=--)batch|(?<=per.gpu.)batch){_NUMBER}",
)
# A model's config gives its limit under some of these names, so only options and a few keys count.
_LENGTH = rf"(?:--(?:\w+[._])?max_(?:seq_)?len(?:gth)?|--block_size|cutoff_len|sequence_len){_NUMBER}"
_RANKS = rf"(?:nproc.per.node|num.gpus(?: used)?|num_processes|world.size){_NUMBER}"
_RANK = r"(?:\[rank ?|local_rank[:=] ?|\bgpu )(\d{1,4})\b"
_TRAINED = rf"(?<!non-)trainable param(?:eter)?s{IS}(\d[\d,]{{0,16}})(?![\d.])"
_ALL = r"(?:all params: |trainable parameters = [\d,]{1,17} of )(\d[\d,]{0,16})"
_MAY_SHARD = r"--deepspeed|deepspeed/runtime|--(?:use_|enable_)?fsdp|fully_shard"
_FAMILIES = "llama|qwen|mistral|vicuna|gemma|glm|baichuan|falcon|llava|internlm|internvl|deepseek|bloom|pythia|opt|yi"
_NAMED = rf"(?:{_FAMILIES})[\w.-]{{0,24}}?[-_](\d{{1,3}}(?:\.\d)?)b(?![a-z0-9])"


def trained_parameters(log: str) -> int:
    """0 if the log does not say. Here and below, `log` is in lower case."""
    return _last(_TRAINED, log)


def ranks_in(log: str) -> int:
    """0 if the log does not say."""
    return max(map(int, re.findall(_RANKS, log)), default=0)


def sample_signs(log: str) -> Iterator[str]:
    if size := next(filter(None, (_last(pattern, log) for pattern in _BATCH_SIZES)), 0):
        yield "one_sample" if size == 1 else "several_samples"
    if _last(_LENGTH, log) >= LONG_TOKENS:
        yield "long_samples"


def state_signs(log: str, shown: Collection[str], capacity: int | None) -> Iterator[str]:
    """Whether the weights, or they with their gradients and the optimizer's state, leave no room for any batch."""
    if not capacity or any(name in shown for name in ("quantized", "spread", "late")):
        return
    sharded, whole, offloaded = (name in shown for name in ("sharded", "whole_model", "offloaded"))
    has_zero = sharded or "zero_optimizer" in shown
    if (sharded and offloaded) or (not has_zero and re.search(_MAY_SHARD, log)):
        return
    trained = trained_parameters(log)
    named = min(map(float, re.findall(_NAMED, log)), default=0) * 1e9
    parameters = _last(_ALL, log) or trained * whole or named
    seen = 1 + max(map(int, re.findall(_RANK, log)), default=0)
    ranks = max(seen, ranks_in(log) or (USUAL_RANKS if "ranks" in shown else 1))
    weights = WEIGHT_BYTES * parameters / (ranks if sharded else 1)
    if weights > capacity:
        return  # they would not have loaded, so they are shrunk or spread in a way that the log does not show
    if weights >= FILLING_SHARE * capacity:
        yield "weights_fill"
    if has_zero:
        extra = (ZERO_BYTES - WEIGHT_BYTES) / ranks
    else:
        extra = (SMALL_ADAM_BYTES if "small_state" in shown else ADAM_BYTES) - WEIGHT_BYTES
    if whole and not offloaded and weights + extra * (trained or parameters) >= FILLING_SHARE * capacity:
        yield "state_fills"


def _last(pattern: str, log: str) -> int:
    found = re.findall(pattern, log)
    return int(found[-1].replace(",", "")) if found else 0
