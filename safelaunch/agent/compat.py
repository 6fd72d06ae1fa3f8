"""Every name of another library that the agent patches, or that is private, with the capabilities that need it.

Where a name is missing, those capabilities are withdrawn. Without "following", the job is only watched from outside.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from safelaunch.core import interruptions, words
from safelaunch.core.rungs import ON_BATCHES, ON_CHECKPOINTS, Capability


class Names(NamedTuple):
    """These names belong to one module, or to one class in it.

    One with a dot in front is set on instances, so it is looked for in the owner's code. A bar parts alternatives.
    """

    needed_for: tuple[Capability, ...]  # none, where the code does without them
    owner: str
    names: str
    if_imported: bool = False  # a job that has not imported the owner has no use for them


OLDEST = {"torch": "2.6", "transformers": "4.44", "deepspeed": "0.15"}  # the releases that the tests run on
ALL: tuple[Capability, ...] = ("following",)
STAND_INS: tuple[Capability, ...] = ("micro_batch", "chunked_loss")

_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_ENGINE, _ZERO = "deepspeed:DeepSpeedEngine", "deepspeed.runtime.zero.stage_1_and_2"
_TRAINER, _COMPOSER = "transformers.trainer:Trainer", "composer.trainer.trainer"


def _lightning(package: str, fabric: str) -> dict[str, tuple[Names, ...]]:
    loops, trainer = f"{package}.loops", f"{package}.trainer"
    calls = "_call_lightning_module_hook _call_callbacks_on_load_checkpoint _call_callbacks_load_state_dict"
    return {
        package: (
            Names(
                ALL, f"{trainer}.trainer:Trainer", "_run _run_stage _results ._checkpoint_connector ._logger_connector"
            ),
            Names((), f"{package}.core:LightningModule", "._compiler_ctx ._hparams ._param_requires_grad_state"),
            Names((), f"{package}.core:LightningModule", "._current_fx_name"),
            Names(ALL, f"{package}.core.optimizer:LightningOptimizer", "._optimizer"),
            Names(ALL, f"{package}.strategies:Strategy", "validation_step test_step predict_step"),
            Names(ALL, f"{package}.plugins:Precision", "convert_input"),
            Names(ALL, f"{package}.utilities:CombinedLoader", "__iter__"),
            Names(ALL, f"{loops}:_FitLoop", "run on_advance_start on_advance_end ._combined_loader ._data_fetcher"),
            Names(ALL, f"{loops}:_TrainingEpochLoop", "on_run_start advance on_advance_end"),
            Names(ALL, f"{loops}:_EvaluationLoop", "run"),
            Names(
                ALL, f"{trainer}.connectors.checkpoint_connector:_CheckpointConnector", "_restore_modules_and_callbacks"
            ),
            Names(ALL, f"{trainer}.connectors.logger_connector:_LoggerConnector", "on_batch_start ._callback_metrics"),
            Names(ON_CHECKPOINTS, f"{trainer}.connectors.logger_connector:_LoggerConnector", "._logged_metrics"),
            Names(ON_BATCHES, f"{loops}:_FitLoop", "_should_accumulate"),
            Names(ON_BATCHES, f"{loops}:_AutomaticOptimization", "_make_closure _training_step _on_before_zero_grad"),
            Names(ON_BATCHES, f"{loops}.optimization.automatic:Closure", "._zero_grad_fn ._backward_fn"),
            Names(ON_BATCHES, f"{trainer}.connectors.logger_connector.result:_ResultCollection", "log"),
            Names((*ON_BATCHES, *ON_CHECKPOINTS), "torchmetrics:Metric", "._defaults ._computed", if_imported=True),
            Names(ON_BATCHES, "torchmetrics:Metric", "._reductions ._forward_cache ._to_sync", if_imported=True),
            Names(ON_CHECKPOINTS, f"{package}.strategies:Strategy", "optimizer_state"),
            Names(ALL, f"{package}.callbacks:ModelCheckpoint", "_save_checkpoint file_exists"),
            Names((), f"{package}.callbacks:ModelCheckpoint", "._last_checkpoint_saved"),
            Names((), f"{package}.callbacks:StochasticWeightAveraging", "._swa_scheduler"),
            Names(ON_CHECKPOINTS, f"{loops}:_FitLoop", "on_iteration_done ._last_train_dl_reload_epoch"),
            Names(ON_CHECKPOINTS, f"{loops}:_FitLoop", "on_run_start on_run_end setup_data _should_reload_train_dl"),
            Names(ON_CHECKPOINTS, f"{trainer}.trainer:Trainer", "_run_sanity_check"),
            Names(ALL, f"{loops}:_TrainingEpochLoop", "._results"),
            Names(ON_CHECKPOINTS, f"{loops}:_TrainingEpochLoop", "._batches_that_stepped"),
            Names(ON_CHECKPOINTS, "torchmetrics:Metric", "._update_count compute", if_imported=True),
            Names(ON_CHECKPOINTS, f"{trainer}.call", f"{calls} _call_callbacks_state_dict"),
        ),
        fabric: (
            Names(("fabric",), f"{fabric}.wrappers:_FabricModule", "_register_backward_hook"),
            Names((), f"{fabric}.wrappers:_FabricModule", "._forward_module"),
            Names(("fabric",), f"{fabric}.plugins.io.torch_io", "_atomic_save"),
        ),
        f"{package}.loggers": (
            Names(("trackers",), f"{package}.loggers.tensorboard:TensorBoardLogger", "_get_next_version"),
        ),
        f"{fabric}.loggers": (Names(("trackers",), f"{fabric}.loggers.csv_logs:CSVLogger", "_get_next_version"),),
    }


# By scope. A scope is looked at when the job begins to use what it stands for, maybe while the package is importing.
TABLE: dict[str, tuple[Names, ...]] = {
    "python": (
        Names((), "importlib._bootstrap", "._initializing"),
        Names((), "builtins", "open"),
        Names((), "os.path", "exists"),
        Names((), "os", "mkdir stat listdir scandir"),
        Names((), "shutil", "move"),
        Names((), "pathlib", "_normal_accessor"),
        Names((), "numpy.random.bit_generator", "randbits", if_imported=True),
        Names((), "argparse:ArgumentParser", "parse_known_args ._actions"),
        Names((), "jsonargparse:ArgumentParser", "parse_args", if_imported=True),
        Names((), "datasets:Dataset", "._format_kwargs", if_imported=True),
        Names((), "omegaconf:OmegaConf", "from_dotlist", if_imported=True),
        Names(("exit_status",), "threading", "_register_atexit"),
        Names(("exit_status",), "subprocess:Popen", "_handle_exitstatus"),
        Names(("exit_status",), "sys", "exit"),
        Names(("exit_status",), "os", "_exit execv execve"),
        Names(("exit_status",), "signal", "signal getsignal"),
    ),
    "torch": (
        Names(ALL, "torch", "save load _foreach_copy_ _foreach_norm _C._are_functorch_transforms_active"),
        Names(ALL, "torch", "_C._current_graph_task_id"),
        Names(ALL, "torch:Tensor", "_version"),
        Names(("memory_limit",), "subprocess:Popen", "__init__"),
        Names(("memory_limit",), "os", "system posix_spawn posix_spawnp"),
        Names(ALL, "torch.autograd", "backward"),
        Names(ALL, "torch:Tensor", "register_hook retain_grad"),
        Names(ALL, "torch.nn:Module", "__call__ _call_impl _compiled_call_impl ._modules ._parameters ._buffers"),
        Names((), "torch.nn:Module", "_apply"),
        Names((), "torch._dynamo.eval_frame:DisableContext", "._torchdynamo_orig_callable ._torchdynamo_disable"),
        Names((), "torch._C", "_host_emptyCache"),
        Names(
            ALL, "torch.nn:Module", "._non_persistent_buffers_set ._forward_pre_hooks ._forward_hooks ._backward_hooks"
        ),
        Names(ALL, "torch.nn:Module", "._forward_pre_hooks_with_kwargs ._forward_hooks_with_kwargs"),
        Names(ALL, "torch", "jit._recursive.ignored_attributes"),
        Names(ALL, "torch.optim:Optimizer", "__init__ step zero_grad"),
        Names(ALL, "torch.utils._pytree", "tree_leaves"),
        Names(ALL, "torch.utils.data:DataLoader", "__iter__"),
        Names(ALL, "torch.utils.data.dataloader:_BaseDataLoaderIter", "__next__"),
        Names(("memory_limit",), "torch.cuda", "_lazy_call set_device"),
        Names(("other_models",), "torch.nn:Module", "__setstate__"),
        Names((), "torch.utils.data.dataloader:_BaseDataLoaderIter", "._dataset"),
        Names((), "torch.utils.data:DataLoader", "._iterator"),
        Names((), "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch _IterableDatasetFetcher.fetch"),
        Names(ALL, "torch.utils.data.dataloader:_SingleProcessDataLoaderIter", "._dataset_fetcher"),
        Names(ALL, "torch.utils.data._utils.fetch:_MapDatasetFetcher", "fetch"),
    ),
    "spill": (
        Names(("spill",), "torch._C", "_len_torch_dispatch_stack _pop_torch_dispatch_stack _DisableTorchDispatch"),
        Names(("spill",), "torch._C", "_push_on_torch_dispatch_stack _ForceDispatchKeyGuard"),
        Names(("spill",), "torch", "_C._dispatch_tls_set_dispatch_key_included inference_mode.__exit__"),
        Names(("spill",), "torch", "UntypedStorage.resize_ UntypedStorage._cdata nn.DataParallel.parallel_apply"),
        Names(("spill",), "torch._C:_functions.MulBackward0", "_sequence_nr _raw_saved_self"),
        Names(("spill",), "torch._dynamo.eval_frame", "_callback_from_stance skip_code"),
        Names(("spill",), "torch", "autograd._engine_run_backward"),
        Names(("spill",), "torch._C", "_dispatch_has_kernel_for_dispatch_key _SetExcludeDispatchKeyGuard"),
        Names(("spill",), "torch._ops:OpOverload", "._schema"),
        Names(("spill",), "torch.utils._python_dispatch", "TorchDispatchMode"),
        Names((), "torch._C", "_cuda_customAllocator"),
        Names((), "torch.utils.checkpoint:_CheckpointFrame", "save_inputs"),
    ),
    "builds": (Names(("build_locks",), "torch.utils.file_baton:FileBaton", "try_acquire release"),),
    "pytorch": (
        Names(ALL, "torch._dynamo.eval_frame:OptimizedModule", "._orig_mod", if_imported=True),
        Names((), "torch.utils.checkpoint:_CheckpointFrame", "__init__"),
        Names(ON_BATCHES, "torch:Tensor", "_post_accumulate_grad_hooks grad"),
        Names(ON_BATCHES, "torch._C:_functions.MulBackward0", "_raw_saved_self _sequence_nr"),
        Names((), "torch._C:_functions.MulBackward0", "_input_metadata"),
        Names((), "torch._C:_functions.NllLossBackward0", "_raw_saved_weight _saved_reduction"),
        Names(ON_BATCHES, "torch.nn:Module", "forward"),
        Names((), "torch.nn", "modules.batchnorm._BatchNorm"),
        Names(ON_BATCHES, "torch.nn", "modules.conv._ConvNd"),
        Names(STAND_INS, "torch", "Tensor._make_wrapper_subclass _C._is_fwd_grad_enabled"),
        Names(("checkpointing",), f"{_WRAPPER}:ActivationWrapper", "._checkpoint_wrapped_module", if_imported=True),
        Names(("allocator",), "torch", "_C._accelerator_setAllocatorSettings|cuda.memory._set_allocator_settings"),
        Names(("offload",), "torch:Tensor", "_base"),
        Names(("offload", "offload_weights"), "torch", "UntypedStorage._cdata"),
        Names((), "torch._C", "_storage_Use_Count"),
        Names((), "torch.utils.checkpoint:_CheckpointFrame", ".recomputed"),
        Names(("offload_idle", "offload_optimizer"), "torch.optim:Optimizer", "._optimizer_step_post_hooks"),
        Names(("offload_idle", "offload_optimizer"), "torch.optim:Optimizer", "._optimizer_step_pre_hooks"),
        Names(("offload_idle", "offload_optimizer"), "torch.optim:Optimizer", "register_step_pre_hook"),
        Names(("offload_optimizer",), "torch", "zeros_like"),
        Names(ALL, "torch.amp:GradScaler", "step"),
        Names(ON_CHECKPOINTS, "torch.amp:GradScaler", "unscale_ get_scale update _get_growth_tracker"),
        Names(ON_CHECKPOINTS, "torch.amp:GradScaler", "._scale ._growth_tracker ._per_optimizer_states"),
        Names(ON_BATCHES, "torch", "_C._DisableTorchDispatch autograd._get_sequence_nr"),
        Names(ON_CHECKPOINTS, "torch._C", "_pop_torch_dispatch_stack _push_on_torch_dispatch_stack"),
        Names(ON_CHECKPOINTS, "torch._C", "_is_torch_function_enabled"),
        Names(ON_CHECKPOINTS, "torch", "ops.aten._local_scalar_dense ops.aten.lift_fresh"),
        Names((), "torch", "_foreach_zero_"),
        Names(ON_CHECKPOINTS, "torch.jit", "RecursiveScriptModule.save ScriptModule.save"),
        Names(ON_CHECKPOINTS, "torch.jit", "RecursiveScriptModule._save_for_lite_interpreter"),
        Names(ON_CHECKPOINTS, "queue:Queue", "put"),
        Names(ON_CHECKPOINTS, "multiprocessing.queues", "Queue.put JoinableQueue.put"),
        Names(ON_CHECKPOINTS, "multiprocessing.process:BaseProcess", "__init__"),
        Names(ON_CHECKPOINTS, "torch.nn.functional", "one_hot"),
        Names(ON_CHECKPOINTS, "multiprocessing.pool:Pool", "apply_async _map_async imap imap_unordered"),
        Names(ON_CHECKPOINTS, "concurrent.futures", "ThreadPoolExecutor.submit ProcessPoolExecutor.submit"),
        Names(ON_CHECKPOINTS, "os", "replace rename link fsync"),
        Names(ON_CHECKPOINTS, "safetensors.torch", "serialize_file", if_imported=True),
        Names((), "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter", "_get_data ._workers"),
    ),
    "distributed": (
        Names(ON_BATCHES, "torch", "_C._dispatch_get_all_op_names library._scoped_library"),
        Names(ON_BATCHES, "torch._ops:OpOverload", "._schema"),
        Names(ON_CHECKPOINTS, "torch.distributed:ProcessGroup", "_device_types _get_backend"),
        Names((), "torch.distributed:ProcessGroup", "abort"),  # a job cannot call it before torch 2.7
        Names(ON_CHECKPOINTS, "torch.distributed.distributed_c10d", "_world"),
    ),
    "data_parallel": (
        Names(ON_BATCHES, "torch.nn:DataParallel", "parallel_apply gather"),
        Names(ON_BATCHES, "torch.nn.parallel.replicate", "._former_parameters"),
    ),
    "ddp": (
        Names(ON_BATCHES, "torch.nn.parallel:DistributedDataParallel", "_pre_forward _post_forward"),
        Names(ON_BATCHES, "torch.nn.parallel:DistributedDataParallel", ".require_backward_grad_sync"),
        Names(ON_BATCHES, "torch.nn.parallel:DistributedDataParallel", ".require_forward_param_sync"),
        Names((), "torch.nn.parallel:DistributedDataParallel", "._comm_hooks ._join_config"),
        Names(ON_BATCHES, "torch.distributed.utils", "_to_kwargs"),
    ),
    "fsdp": (
        Names(ALL, "torch.distributed.fsdp:FullyShardedDataParallel", "._fsdp_wrapped_module ._handle"),
        Names(
            ON_CHECKPOINTS, "torch.distributed.fsdp._flat_param:FlatParamHandle", "._local_shard ._full_param_padded"
        ),
        Names(ON_CHECKPOINTS, "torch.distributed.fsdp._common_utils", "_is_fsdp_flattened"),
    ),
    "dtensor": (Names(ALL, "torch.distributed.tensor:DTensor", "_local_tensor"),),
    "deepspeed": (
        Names(ALL, "deepspeed", "initialize comm.barrier DeepSpeedEngine.backward DeepSpeedEngine._take_model_step"),
        Names(ALL, "deepspeed.runtime.zero.partition_parameters:Init", ".ds_id .ds_shape .ds_tensor .partition"),
        Names(("chunked_loss",), "deepspeed.runtime.zero.partition_parameters:Init", ".ds_persist"),
        Names(ON_BATCHES, _ENGINE, "step set_gradient_accumulation_boundary ._is_gradient_accumulation_boundary"),
        Names(ON_BATCHES, f"{_ZERO}:DeepSpeedZeroOptimizer", ".gradient_accumulation_steps"),
        Names(ALL, _ENGINE, "load_checkpoint"),
        Names(("zero_stage_3",), "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3", ".parameter_offload"),
        Names(("zero_stage_3",), "deepspeed.runtime.zero.stage3:DeepSpeedZeRoOffload", "partition_all_parameters"),
        Names(ON_CHECKPOINTS, _ENGINE, "clip_fp32_gradients"),
        Names(("rescue", "timed"), _ENGINE, "module_state_dict _checkpoint_tag_validation"),
        Names(("rescue", "timed"), _ENGINE, "_optimizer_has_ckpt_event_prologue _optimizer_has_ckpt_event_epilogue"),
        Names((), "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3", ".fp32_partitioned_groups_flat"),
        Names((), "deepspeed.runtime.bf16_optimizer:BF16_Optimizer", ".fp32_groups_flat_partition"),
        Names((), f"{_ZERO}:DeepSpeedZeroOptimizer", ".single_partition_of_fp32_groups"),
        Names((), f"{_ZERO}:DeepSpeedZeroOptimizer", "._offload_accumulated_param_ids ._global_grad_norm"),
    ),
    "transformers": (
        Names(ALL, _TRAINER, "train training_step _maybe_log_save_evaluate _evaluate _save_checkpoint"),
        Names(ALL, _TRAINER, "evaluation_loop prediction_step .preprocess_logits_for_metrics"),
        Names(ALL, _TRAINER, "_load_optimizer_and_scheduler"),
        Names(ALL, "transformers.trainer:CallbackHandler", "on_train_begin on_epoch_begin on_step_end on_epoch_end"),
        Names(ALL, "transformers.trainer:TrainingArguments", "auto_find_batch_size eval_accumulation_steps"),
        Names(ALL, "transformers.trainer:CallbackHandler", "on_train_end"),
        Names(ALL, _TRAINER, "._globalstep_last_logged ._total_loss_scalar"),
        Names((), _TRAINER, "._initial_global_step"),
        Names(
            (),
            "trl.trainer.grpo_trainer:GRPOTrainer",
            "._buffered_inputs ._step ._total_train_tokens ._metrics",
            if_imported=True,
        ),
        Names(ON_BATCHES, _TRAINER, "_prepare_inputs"),
        Names(ON_BATCHES, "accelerate:Accelerator", "backward"),
        Names(ON_CHECKPOINTS, _TRAINER, "_get_output_dir _load_from_checkpoint _load_rng_state _inner_training_loop"),
        Names(ON_CHECKPOINTS, "transformers.trainer", "skip_first_batches TrainerState.load_from_json"),
        Names(ON_CHECKPOINTS, "transformers.trainer", "deepspeed_load_checkpoint"),
        Names(ON_CHECKPOINTS, "transformers.trainer:TrainingArguments", "ignore_data_skip"),
        Names(ON_CHECKPOINTS, _TRAINER, "get_eval_dataloader"),
        Names((), "accelerate.data_loader:DataLoaderShard", ".skip_batches"),
        Names(("spill",), "transformers.trainer_pt_utils", "torch_pad_and_concatenate"),
        Names((), _TRAINER, "_get_num_items_in_batch"),
    ),
    "generation": (
        Names(("generation",), "transformers.generation.utils:GenerationMixin", "generate"),
        Names((), "transformers.generation.utils:GenerationMixin", "_beam_search"),
    ),
    "pretrained": (Names(("load_in_turn",), "transformers.modeling_utils:PreTrainedModel", "from_pretrained"),),
    "accelerate": (
        Names(("offload_at_load",), "accelerate.utils.deepspeed:HfDeepSpeedConfig", "set_stage_and_offload"),
    ),
    "accelerate.memory": (Names(("own_batches",), "accelerate.utils.memory", "should_reduce_batch_size"),),
    "accelerate.saves": (Names(("numbered_saves",), "accelerate.accelerator:Accelerator", "save_state"),),
    **_lightning("lightning.pytorch", "lightning.fabric"),
    **_lightning("pytorch_lightning", "lightning_fabric"),
    "composer": (
        Names(ALL, f"{_COMPOSER}:Trainer", "_train_loop _train_batch _eval_loop _iter_dataloader ._checkpoint_saver"),
        Names(ALL, f"{_COMPOSER}:Trainer", "_run_evaluators"),
        Names(ALL, "composer.core:Engine", "run_event"),
        Names(ON_BATCHES, f"{_COMPOSER}:Trainer", "_train_microbatch ._train_data_spec ._ddp_sync_strategy"),
        Names(ON_BATCHES, _COMPOSER, "ddp_sync_context"),
        Names(ON_BATCHES, "composer.core:DataSpec", "get_num_tokens_in_batch .get_num_samples_in_batch"),
        Names(ON_CHECKPOINTS, f"{_COMPOSER}:Trainer", "._rng_state .spin_dataloaders _spin_dataloaders_to_cur_epoch"),
        Names(ON_CHECKPOINTS, "composer.core:State", "_dataset_state_dict _load_dataset_state"),
        Names(ON_CHECKPOINTS, "composer.callbacks:CheckpointSaver", ".overwrite"),
    ),
    "bitsandbytes": (Names(("paged_state",), "bitsandbytes.optim.optimizer:Optimizer8bit", "load_state_dict"),),
    "wandb": (Names(("trackers",), "wandb", "init"),),
    "mlflow": (Names(("trackers",), "mlflow.tracking.client:MlflowClient", "create_run log_param log_batch"),),
    "tensorboard": (Names(("trackers",), "torch.utils.tensorboard.writer:SummaryWriter", "__init__"),),
}


@functools.cache
def lost(scope: str) -> dict[Capability, str]:
    """With the reason."""
    library, version = _release(scope)
    if scope in OLDEST and _numbers(version) < _numbers(OLDEST[scope]):
        return {"following": f"{library} {version} is older than {OLDEST[scope]}"}
    found: dict[Capability, str] = {}
    for row in TABLE[scope]:
        module, _, inner = row.owner.partition(":")
        for name in row.names.split() if row.needed_for and (module in sys.modules or not row.if_imported) else ():
            if not any(_exists(module, inner, each) for each in name.split("|")):
                reason = f"{' '.join(_release(module))} has no {inner or module}.{name.lstrip('.')}"
                found = {**dict.fromkeys(row.needed_for, reason), **found}
    return found


def lines(scope: str) -> Iterator[str]:
    """What the user is told."""
    for reason in dict.fromkeys(lost(scope).values()):
        names = [name for name, why in lost(scope).items() if why == reason]
        is_all = "following" in names
        yield f"{reason}, so " + ("its steps are not followed" if is_all else f"these are off: {words.remedies(names)}")


def _release(module: str) -> tuple[str, str]:
    library = module.partition(".")[0]
    if library in sys.modules and hasattr(sys.modules[library], "__version__"):
        return library, str(sys.modules[library].__version__)
    return "Python", sys.version.split()[0]


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


def _exists(module: str, inner: str, name: str) -> bool:
    with interruptions.suppress(ImportError, AttributeError):
        path = f"{inner}.{name * (not name.startswith('.'))}".split(".")
        owner = functools.reduce(getattr, filter(None, path), importlib.import_module(module))
        return not name.startswith(".") or name[1:] in _mentioned(owner)
    return False


@functools.cache
def _mentioned(owner: Any) -> set[str]:
    """The attributes that the functions of a class or a module use."""
    values = [value for each in getattr(owner, "__mro__", [owner]) for value in vars(each).values()]
    waiting, names = [inspect.unwrap(value).__code__ for value in values if inspect.isfunction(value)], set[str]()
    while waiting:
        names.update((code := waiting.pop()).co_names)
        waiting += filter(inspect.iscode, code.co_consts)
    return names
