"""A diagnosis as `safelaunch diagnose` prints it, with advice in the flags of the job's own framework."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, NamedTuple

from safelaunch.core.memory import size_text
from safelaunch.core.records import Diagnosis

FORMAT_VERSION = 1

KIND_NAMES = {
    "device_oom": "The GPU ran out of memory",
    "host_oom": "The host ran out of memory",
    "shm": "Shared memory (/dev/shm) ran out",
    "transient": "A connection failed or timed out",
    "preempted": "The job was stopped from outside",
    "hardware": "The hardware failed",
    "hang": "The job hung",
    "error": "The job failed with an error that is not about memory",
    "none": "The log shows no failure that ended the job",
}
PHASE_NAMES = {
    "load": "while loading the model",
    "init": "during set-up",
    "data": "while loading data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer step",
    "eval": "during evaluation",
    "save": "while saving",
    "resume": "while resuming",
}


class Advice(NamedTuple):
    """This is one piece of advice, with the kind, phases and causes of failure that it is for."""

    kind: str
    text: str
    phases: tuple[str | None, ...] = ()  # empty for any
    causes: tuple[str | None, ...] = ()
    lever: str | None = None  # a key of FLAGS
    enough: bool = False  # the rows below it would mislead


_STEP = ("forward", "backward", None)
_STATE = ("load", "init", "optimizer")

# In the order in which to try them.
ADVICE = (
    Advice(
        "device_oom",
        "One request is many times the size of the GPU. Look for a wrong shape, index or broadcast at "
        "the last line of the traceback, or for an input that is far too long.",
        causes=("oversized_request",),
        enough=True,
    ),
    Advice(
        "device_oom",
        "See with nvidia-smi what else is on the GPU. Wait for it, or pick a free one with "
        "CUDA_VISIBLE_DEVICES. If it is the job's own ranks, give each its own device.",
        causes=("foreign_process",),
    ),
    Advice(
        "device_oom",
        "Enough memory is reserved, but in pieces. Let the allocator join them",
        causes=("fragmentation",),
        lever="allocator",
    ),
    Advice("device_oom", "Halve the micro-batch and double the accumulation", _STEP, lever="micro_batch"),
    Advice("device_oom", "Recompute activations", _STEP, lever="checkpointing"),
    Advice(
        "device_oom",
        "If it fails at the same step each time, one long sample is the likely cause. A length limit "
        "changes the training",
        ("forward",),
        lever="length",
    ),
    Advice(
        "device_oom",
        "The model's own state does not fit, so a smaller batch will not help. With several GPUs, shard it",
        _STATE,
        lever="shard",
    ),
    Advice("device_oom", "If the host has room, offload to it", ("init", "optimizer", "backward"), lever="offload"),
    Advice("device_oom", "Weights in fp32 can be held in 16 bits, which changes the numerics", _STATE, lever="dtype"),
    Advice(
        "device_oom",
        "The training batch plays no part. Evaluate in smaller batches, and keep no logits on the GPU",
        ("eval",),
        lever="eval_batch",
    ),
    Advice(
        "device_oom",
        'Read the checkpoint through the host, with torch.load(..., map_location="cpu"), and drop it '
        "once it is applied.",
        ("resume",),
    ),
    Advice("device_oom", "Save each rank's shard, or gather the state on the host instead of on one GPU.", ("save",)),
    Advice(
        "device_oom", "Keep the dataset and the collate function on the CPU, and move one batch at a time.", ("data",)
    ),
    Advice(
        "host_oom",
        "Pinned host memory ran out, although the message speaks of the GPU. More offload makes it "
        "worse. Turn pinning off",
        causes=("pinned_memory",),
        lever="pinning",
        enough=True,
    ),
    Advice(
        "host_oom",
        "Nothing in the log explains the SIGKILL. The kernel's OOM killer is the usual sender: dmesg or "
        "sacct will say.",
        causes=("killed",),
    ),
    Advice(
        "host_oom",
        "Every rank holds its own copy of the weights while it loads. Load them in turn, or in 16 bits",
        ("load", "resume"),
        lever="dtype",
    ),
    Advice("host_oom", "Offloaded state lives in host memory. Offload less, or to NVMe.", ("init", "optimizer")),
    Advice(
        "host_oom", "Each loader worker has its own copy of the dataset. Use fewer", ("data", None), lever="workers"
    ),
    Advice(
        "host_oom",
        "If the model trains on the CPU, halve the micro-batch and double the accumulation",
        ("forward", "backward"),
        lever="micro_batch",
    ),
    Advice(
        "host_oom", "Evaluate in smaller batches, and gather metrics instead of logits", ("eval",), lever="eval_batch"
    ),
    Advice("host_oom", "Give the job more host memory (--mem in Slurm, the memory limit of a container)."),
    Advice(
        "shm", "Enlarge /dev/shm: --shm-size or --ipc=host in Docker, an emptyDir with medium: Memory in Kubernetes."
    ),
    Advice("shm", "Batches wait in shared memory. Use fewer loader workers, or none", ("data",), lever="workers"),
    Advice("shm", "If NCCL is what needs it, NCCL_SHM_DISABLE=1 does without, more slowly.", ("init", None)),
    Advice("transient", "Read the other ranks' logs first: this is also what a rank sees when a peer dies."),
    Advice("transient", "If none failed earlier, start again from the last checkpoint", lever="resume"),
    Advice("preempted", "Nothing is wrong with the job. Start it again from the last checkpoint", lever="resume"),
    Advice(
        "hardware",
        "Run on another GPU or node and report this one. nvidia-smi -q -d ECC and the Xid lines of dmesg "
        "show the fault.",
    ),
    Advice(
        "hang",
        "Compare the ranks' stacks (py-spy dump --pid PID): one has usually left out a collective, or waits for data.",
    ),
    Advice("error", "It was interrupted, as by Ctrl-C.", causes=("interrupted",), enough=True),
    Advice("error", "A relaunch or a smaller batch will not help. Start from the first error, which is quoted above."),
)

_TRAINER = {
    "micro_batch": "--per_device_train_batch_size and --gradient_accumulation_steps",
    "checkpointing": "--gradient_checkpointing true",
    "shard": "--deepspeed with a ZeRO stage 3 config, or --fsdp",
    "offload": "offload_optimizer and offload_param in the --deepspeed config",
    "eval_batch": "--per_device_eval_batch_size 1 --eval_accumulation_steps 1",
    "workers": "--dataloader_num_workers",
    "pinning": '--dataloader_pin_memory false, and "pin_memory": false in a DeepSpeed config',
    "resume": "--resume_from_checkpoint DIR",
}
_COMPOSER = {
    "micro_batch": "device_train_microbatch_size, from which the accumulation follows",
    "resume": "autoresume=true, with the same run_name and save_folder",
}
# A framework that lacks a lever falls back on torch's.
FLAGS = {
    "torch": {
        "allocator": "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "checkpointing": "torch.utils.checkpoint with use_reentrant=False",
        "shard": "FSDP or ZeRO stage 3",
        "dtype": "torch_dtype=torch.bfloat16 in from_pretrained",
        "eval_batch": "a smaller batch_size, under torch.no_grad()",
        "workers": "num_workers of the DataLoader",
        "pinning": "pin_memory=False",
    },
    "transformers": _TRAINER,
    "lmflow": {**_TRAINER, "length": "--block_size", "dtype": "--bf16 or --fp16, with --torch_dtype"},
    "deepspeed": {
        "micro_batch": "train_micro_batch_size_per_gpu and gradient_accumulation_steps in the DeepSpeed config",
        "shard": "zero_optimization.stage 3, with the model built under deepspeed.zero.Init",
        "offload": "zero_optimization.offload_optimizer and offload_param",
        "pinning": '"pin_memory": false under offload_optimizer and offload_param',
    },
    "deepspeed-chat": {
        "micro_batch": _TRAINER["micro_batch"],
        "checkpointing": "--gradient_checkpointing",
        "length": "--max_seq_len",
        "shard": "--zero_stage 3",
        "offload": "--offload",
        "dtype": "--dtype bf16",
        "eval_batch": "--per_device_eval_batch_size 1",
    },
    "composer": _COMPOSER,
    "llm-foundry": {
        **_COMPOSER,
        "allocator": "expandable_segments=true",
        "checkpointing": "fsdp_config.activation_checkpointing=true, which needs two GPUs or more",
        "length": "max_seq_len, or variables.max_seq_len where the YAML has it",
        "shard": "fsdp_config.sharding_strategy=FULL_SHARD",
        "offload": "fsdp_config.activation_cpu_offload=true, for activations only",
        "dtype": "model.master_weights_dtype=bf16",
        "eval_batch": "device_eval_batch_size=1",
        "workers": "train_loader.num_workers",
        "pinning": "train_loader.pin_memory=false",
    },
    "llama-cookbook": {
        "micro_batch": "--batch_size_training and --gradient_accumulation_steps",
        "checkpointing": "--enable_fsdp --fsdp_activation_checkpointing True",
        "length": "--context_length, which applies only with --batching_strategy packing",
        "shard": "--enable_fsdp under torchrun",
        "offload": "--fsdp_cpu_offload True",
        "dtype": "--pure_bf16",
        "eval_batch": "--val_batch_size 1",
        "workers": "--num_workers_dataloader",
    },
    "lightning": {
        "micro_batch": "the DataLoader's batch_size and Trainer(accumulate_grad_batches=...)",
        "shard": 'Trainer(strategy="fsdp")',
        "offload": 'Trainer(strategy="deepspeed_stage_3_offload")',
        "dtype": 'Trainer(precision="bf16-true")',
        "resume": "trainer.fit(..., ckpt_path=FILE)",
    },
    "accelerate": {
        "micro_batch": "the DataLoader's batch_size and Accelerator(gradient_accumulation_steps=...)",
        "shard": "accelerate launch --use_fsdp",
        "offload": "--fsdp_offload_params true, or --offload_optimizer_device cpu with DeepSpeed",
        "resume": "accelerator.load_state(DIR)",
    },
    "megatron": {
        "micro_batch": "--micro-batch-size, leaving --global-batch-size as it is",
        "checkpointing": "--recompute-activations",
        "length": "--seq-length",
        "shard": "--use-distributed-optimizer, or a larger --tensor-model-parallel-size",
        "dtype": "--bf16",
        "workers": "--num-workers",
        "resume": "--load DIR",
    },
}


def advise(diagnosis: Diagnosis) -> list[str]:
    """The mistakes that the diagnosis names, and then what to try."""
    flags = {**FLAGS["torch"], **FLAGS.get(diagnosis.framework or "torch", {})}
    advice = list(diagnosis.advice)
    for row in ADVICE:
        if _applies(row, diagnosis):
            ending = f": {flags[row.lever]}" if row.lever in flags else "." if row.lever else ""
            advice.append(row.text + ending)
            if row.enough:
                break
    return advice


def _applies(row: Advice, diagnosis: Diagnosis) -> bool:
    return (
        row.kind == diagnosis.kind
        and (not row.phases or diagnosis.phase in row.phases)
        and (not row.causes or diagnosis.cause in row.causes)
    )


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(diagnosis).items() if name not in ("stage", "step")}
    return {"version": FORMAT_VERSION, **fields, "evidence": list(diagnosis.evidence), "advice": advise(diagnosis)}


def as_text(diagnosis: Diagnosis) -> str:
    headline = " ".join(filter(None, (KIND_NAMES[diagnosis.kind], PHASE_NAMES.get(diagnosis.phase or ""))))
    facts = {
        "kind": diagnosis.kind,
        "cause": diagnosis.cause,
        "requested": diagnosis.requested_bytes and size_text(diagnosis.requested_bytes),
        "capacity": diagnosis.capacity_bytes and size_text(diagnosis.capacity_bytes),
        "rank": diagnosis.rank,
        "host": diagnosis.host,
        "device": diagnosis.device,
        "framework": diagnosis.framework,
    }
    lines = [f"{headline}.", *(f"  {name:<10} {value}" for name, value in facts.items() if value is not None)]
    if diagnosis.evidence:
        lines += ["", "Evidence", *(f"  {quote}" for quote in diagnosis.evidence)]
    if advice := advise(diagnosis):
        lines += ["", "Advice", *(f"  - {item}" for item in advice)]
    return "\n".join(lines)
