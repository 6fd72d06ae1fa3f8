"""The phase of training that a traceback shows.

The innermost frame misleads: an optimizer steps inside `deepspeed.initialize`, forward runs inside evaluation and
backward, and Lightning runs both inside `optimizer.step`. So the first row that matches any frame wins.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from safelaunch.core.records import Phase


class PhaseFrames(NamedTuple):
    """These are the patterns by which a traceback's frames show one phase of training."""

    phase: Phase
    functions: str = ""  # whole names
    places: str = ""  # anywhere in "path:function"
    calls: str = ""  # anywhere in a source line


PHASE_FRAMES = (
    PhaseFrames(
        "resume",
        r"\w*resume\w*|_load_from_checkpoint|_load_optimizer\w*|_load_rng_state|deepspeed_load_checkpoint"
        r"|_load_zero_checkpoint|load_accelerator_state|load_fsdp_optimizer|restore_(?:training_state|optimizers\w*)"
        r"|_restore_modules_and_callbacks|load_opt\w*",
        r"optim\w*\.py:load_state_dict|runtime/engine\.py:_?load_checkpoint|accelerator\.py:load_state"
        r"|(?:checkpointing|utils/checkpoint)\.py:load_checkpoint",
        r"optim\w*\.load_state_dict\(|\.load_state\(|load\w{0,20}\([\w.]{0,40}resume",
    ),
    PhaseFrames(
        "save",
        r"_?save(?:_\w*(?:checkpoint|model|pretrained|state|file|ckpt|weights)\w*)?|_?(?:full_|get_)?state_dict"
        r"|_zero3_consolidated_16bit_state_dict|(?:full_)?optim_state_dict"
        r"|_?(?:write|dump)_checkpoint",
        calls=r"torch\.save\(|\.save_(?:pretrained|checkpoint|model|state)\(",
    ),
    PhaseFrames("data", r"_worker_loop|_next_data|_try_get_data|__getitem__s?|\w*collate\w*", r"torch/utils/data/"),
    PhaseFrames(
        "init",
        r"deepspeed_init|_prepare_deepspeed|_configure_(?:\w+_)?(?:optimizer|distributed_model)|init_process_group"
        r"|_wrap_model|prepare_model|_prepare_one|fully_shard|_auto_wrap|_init_param_handle\w*|init_distributed"
        r"|_verify_param_shape_across_processes|_sync_module_states|_ddp_init_helper|initialize_megatron|_setup_model"
        r"|init_deepspeed|configure_ddp|_create_c10d_store",
        r"deepspeed/__init__\.py:init|accelerator\.py:prepare$|strategies/\w+\.py:setup"
        r"|(?:runtime/engine|zero/stage\w+|parallel/distributed|fully_sharded_data_parallel)\.py:(?:\w+\.)?__init__",
        r"deepspeed\.initialize\(|accelerator\.prepare\(|\b(?:DDP|FSDP|DistributedDataParallel)\(|init_process_group\(",
    ),
    PhaseFrames(
        "load",
        r"from_pretrained|_load_pretrained_model|_load_state_dict_into\w+|load_checkpoint_(?:and_dispatch|in_model)"
        r"|dispatch_model|_?load_(?:\w+_)?(?:model|weights|pretrained)\w*|prepare_model_for_\w+_training"
        r"|_move_model_to_device",
        calls=r"\.from_pretrained\(",
    ),
    PhaseFrames(
        "eval",
        r"_{0,2}(?:run_|do_)?(?:evaluat(?:e|ion)|eval|validation|val|valid)"
        r"(?:_(?:loop|(?:one_)?(?:step|epoch)|model|fn))?"
        r"|validate|prediction_(?:step|loop)|test_(?:step|epoch|loop)|_run_sanity_check|nested_concat"
        r"|torch_pad_and_concatenate|test|(?:single|multi)_gpu_test|inference_on_dataset"
        r"|(?:evaluate|eval|validate|validation|val|test)_(?:one_epoch|epoch|batch|on_\w+|during_\w+|and_\w+)"
        r"|(?:do|run)_(?:test|validate)|compute_(?:(?:val|valid|eval|test)_\w+|metrics)|log_validation|nondist_validation"
        r"|[a-z]+(?:Val|Valid|Validation|Eval|Test)|(?:val|valid|validate|eval|evaluate|test)(?:Epoch|Model|Net)"
        r"|sample_images?(?:_\w+)?|log_images|_?on_validation_\w+|(?:val|eval|validation|test)_(?:model|net|run)",
        r"evaluation_loop\.py|/evaluator\.py",
        r"\b(?:evaluate|validate)\(|\b(?:val|valid|eval|test)_(?:loss|acc)\w* \+?= ",
    ),
    # Accelerate has DeepSpeed take its step inside `accelerator.backward`.
    PhaseFrames("optimizer", r"_take_model_step", r"(?:runtime/engine|zero/stage\w+)\.py:(?:\w+\.)?step$"),
    PhaseFrames("backward", r"backward(?:_step)?|\w+_run_backward", r"autograd/__init__\.py:grad"),
    PhaseFrames("forward", r"_call_impl"),  # `model(batch).mean().backward()` is one line
    PhaseFrames("backward", calls=r"\.(?:run_)?backward\("),
    PhaseFrames(
        "forward",
        r"(?:\w*_)?forward|_forward_impl|forward_step|_call_impl|_wrapped_call_impl|(?!scale_)\w+_loss|cross_entropy",
        r"torch/nn/functional\.py",
        r"\b(?:model|net|network|unet|criterion|loss_f\w{1,7})\((?!\))|forward_call\(|\bF\.\w+\(|\.forward\("
        r"|(?<!scale)_loss\(",
    ),
    PhaseFrames(
        "optimizer",
        r"_?optim\w{0,20}_step|_init_group|_(?:multi|single)_tensor_\w+|_?clip_grad\w*"
        r"|unscale_|zero_grad|_?(?:update_ema|ema_update)\w*",
        r"(?:optim\w*|adam\w*|grad_scaler)(?:/\w+)?\.py:(?:\w+\.)?(?:step|init_state)|torch/optim/.*:wrapper",
        r"(?:opt\w*|scaler|engine)\.step\(|clip_grad\w{0,9}\(|ema\.(?:update|step)\(|exp_avg",
    ),
    PhaseFrames(
        "init",
        r"_?(?:build|create|configure|get|init|setup)_(?:optimizers?|trainer)|new_group|init_device_mesh|set_device"
        r"|_?(?:init|setup)_(?:dist|ddp)\w*|ddp_setup",
        r"torch/optim/\w+\.py:__init__|deepspeed/ops/|torch/distributed/(?:elastic/)?rendezvous",
        r"cuda\.set_device\(|create_trainer\(",
    ),
    PhaseFrames(
        "load",
        r"load_state_dict|load_file|set_module_tensor_to_device|load_checkpoint|resize_token_embeddings"
        r"|_?(?:build|create|get|init|make|setup)_(?:\w+_)?(?:model|network|backbone|detector)s?"
        r"|_?load_\w*(?:encoder|transformer|backbone|unet|vae|state_dict)s?",
        r"modules/module\.py:(?:Module\.)?(?:_apply|to|cuda|convert)\b|torch/serialization\.py|torch/nn/modules/\w+\.py:__init__",
        r"(?:model|net)\w*\.(?:to|cuda|half|bfloat16)\(|torch\.load\(|return t\.to\(|\(lambda t: t\.cuda\(",
    ),
    PhaseFrames(
        "data",
        r"_?(?:load|read|get|build|prepare|create|make)_(?:\w+_)?(?:data(?:_?sets?|_?loaders?)?|images)"
        r"|_map_single|pin_memory|_pin_memory_loop|_?(?:pre_?process|tokenize)\w*",
        r"/datasets/(?:arrow_\w+|builder|load)\.py|(?:^|/)datasets?\.py:|data_?load(?:er|ing)\w?[/.]"
        r"|torch/multiprocessing/reductions",
        r"\bin (?:enumerate\(|tqdm\(){0,2}[\w.]{0,40}loader\b|(?:Data|[dD]ataset|DataLoader)\(",
    ),
    PhaseFrames("eval", places=r"(?:^|/)eval(?!_frame)\w{0,40}\.py:|/(?:evaluation|metrics)/"),
    PhaseFrames("save", r"_?save_\w+|merge_and_unload"),
    PhaseFrames(
        "forward",
        r"loss(?:es|_\w+)?",
        r"/(?:assigners|losses|criterions)/",
        r"softmax\(|attention\(|torch\.(?:matmul|bmm|baddbmm|einsum)\(|logits\.float\(|\._rebuild_buckets\(",
    ),
)

# What a job says as it begins a phase, for a death without a traceback. None ends the search: that phase is over.
ANNOUNCEMENTS: tuple[tuple[Phase | None, str], ...] = (
    (None, r"shards: +100%|loaded checkpoint|after initializing zero|eval_loss|weights saved|running training"),
    ("load", r"loading (?:checkpoint shards|weights)|loading model from"),
    ("resume", r"attempting to resume|resuming from|restoring (?:states|checkpoint)|\[torch\] loading checkpoint"),
    ("init", r"initializing optimizer states|stage \d initialize beginning|creating \S+ zero stage|adam optimizer #"),
    ("init", r"building trainer"),
    ("eval", r"\* running (?:evaluation|prediction)|^(?:validation|validating|evaluating|sanity checking)\b"),
    ("eval", r"\b(?:val|valid|validation|eval)\b.{0,60} \d\d?%"),
    ("data", r" \d\d?%.{0,300} examples/s|^generating \w+ split|^(?:map|running tokenizer)\b.{0,40} \d\d?%"),
    ("data", r"(?:loading|caching|tokenizing) (?:\w+ ){0,2}(?:data|dataset|images|inputs|latents)\b(?!.*100%)"),
    ("save", r"saving (?:\w+ ){0,2}(?:checkpoint|model|state|weights)|writing model shards|from state_dict\(\)"),
    (None, r"loss|it/s|s/it"),
)


def phase_announced(lines: Sequence[str]) -> Phase | None:
    """`lines` are the last ones before the failure."""
    for line in reversed(lines):
        for phase, pattern in ANNOUNCEMENTS:
            if re.search(pattern, line.lower()):
                return phase
    return None


def phase_of(frames: Sequence[str]) -> Phase | None:
    """`frames` holds "path:function" for each frame, and source lines with their indentation."""
    places = "\n".join(frame for frame in frames if not frame.startswith(" "))
    source = "\n".join(frame for frame in frames if frame.startswith(" "))
    for row in PHASE_FRAMES if frames else ():
        searches = (
            (row.functions and rf":(?:\w+\.)?(?:{row.functions})$", places),
            (row.places, places),
            (row.calls, source),
        )
        if any(pattern and re.search(pattern, text, re.MULTILINE) for pattern, text in searches):
            return row.phase
    return None
