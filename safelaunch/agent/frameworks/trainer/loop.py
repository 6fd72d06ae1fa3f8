"""A Trainer as a loop: what it can do, and its checkpoint."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

import torch

from safelaunch.agent import identity
from safelaunch.agent.checkpoints import chance, tensors
from safelaunch.agent.checkpoints.past import Save
from safelaunch.agent.loop import Loop
from safelaunch.agent.passes.batch import Batch
from safelaunch.agent.passes.replicas import ReplicaInterceptor
from safelaunch.agent.patching import nothing, replaced
from safelaunch.agent.worker import Worker
from safelaunch.core.values import immutable

# Their collators stack the chosen rows on the rejected ones.
_PAIRED = {"DPOTrainer", "RewardTrainer", "CPOTrainer", "ORPOTrainer"}


@immutable
class Mark:
    """Where the Trainer stood when its last step ended."""

    epoch: int = 0
    windows: int = 0  # of batches, fetched in this epoch
    owed: tuple[str, ...] = ()  # the flags of its control that were set and are not yet acted on
    random: Mapping[str, Any] = field(default_factory=dict)
    epoch_random: dict[str, Any] | None = None
    generators: tuple[str, ...] = ()  # the loader's own, between two epochs
    first_batch: str | None = None  # of the epoch, as a digest


class TrainerLoop(Loop):
    framework = "transformers"

    def __init__(self, worker: Worker, trainer: Any, model: Any) -> None:
        args, optimizers = trainer.args, [trainer.optimizer] if trainer.optimizer else []
        super().__init__(worker, model, optimizers, Path(args.output_dir))
        self.trainer, self.mark = trainer, Mark()
        flag = "--activation_checkpointing" if "activation_checkpointing" in vars(args) else "--gradient_checkpointing"
        self.facts.update(
            micro_batch=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            eval_batch=args.per_device_eval_batch_size,
            loader_workers=args.dataloader_num_workers,
            mixed_precision="bf16" if args.bf16 else "fp16" if args.fp16 else None,
            checkpointing_flag=flag,
            sharding_asked="--fsdp" if args.fsdp else None,
        )
        self._paired = bool(_PAIRED & {base.__name__ for base in type(trainer).__mro__})
        self.opaque = _why_opaque(trainer)
        self.offer_passes(self.opaque)
        if args.fp16 or self.backend.sharded:
            self.offer("half_weights", "it does not go with fp16 or a sharded model")
        self.replicas: tuple[ReplicaInterceptor, ...] = ()  # for training and for evaluation, under DataParallel
        if self.backend.data_parallel and not self.opaque:
            self.replicas = tuple(ReplicaInterceptor(self, model, evaluating=each) for each in (False, True))
            self.coach = self.replicas[0].coach
            self.offer("split_reruns")

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        return self.replicas[0].backward(run, roots, simple=simple) if self.replicas else run()

    def batch(self, inputs: Mapping[str, Any]) -> Batch:
        return Batch(inputs, 2 if self._paired and "input_ids" in inputs else 1)

    @contextlib.contextmanager
    def part(self, *, last: bool, probe: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().part(last=last, probe=probe))
            if probe:
                stack.enter_context(replaced(self.trainer.accelerator, "backward", nothing))
                for name in {"_metrics", "_stored_metrics", "_total_train_tokens"} & vars(self.trainer).keys():
                    stack.enter_context(replaced(self.trainer, name, copy.deepcopy(getattr(self.trainer, name))))
            yield

    def position(self) -> dict[str, Any]:
        position = {name: getattr(self.mark, name) for name in ("epoch", "windows", "owed", "generators")}
        return {**super().position(), **position}

    def saver(self, save_tensors: Save) -> Save:
        trainer, mark, (rank, world) = self.trainer, self.mark, identity.place()
        schedule = trainer.lr_scheduler.state_dict() if hasattr(trainer.lr_scheduler, "state_dict") else None
        state, logged = self._state(), len(trainer.state.log_history)

        def save(path: Path, shared: bool) -> None:
            random = dict(mark.random)
            if "cuda" in random and world > 1:  # Trainer reads one state for each of the node's devices
                random["cuda"] = [random["cuda"]] * torch.cuda.device_count()
            tensors.write(random, path / (f"rng_state_{rank}.pth" if world > 1 else "rng_state.pth"))
            self.save_epoch(mark)
            save_tensors(path, shared)
            if not shared:
                return
            if schedule is not None:
                tensors.write(schedule, path / "scheduler.pt")
            if getattr(trainer.accelerator, "scaler", None) is not None:  # its state is on the device
                tensors.write(trainer.accelerator.scaler.state_dict(), path / "scaler.pt")
            state.log_history = state.log_history[:logged]
            state.save_to_json(path / "trainer_state.json")

        return save

    def _state(self) -> Any:
        trainer, state = self.trainer, copy.copy(self.trainer.state)
        exported: dict[str, list[Any]] = {}
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if type(callback).__name__ in state.stateful_callbacks:
                exported.setdefault(type(callback).__name__, []).append(callback.state())
        state.stateful_callbacks = {name: each if len(each) > 1 else each[0] for name, each in exported.items()}
        state.total_flos += trainer.current_flos * identity.place()[1]
        return state

    def epoch_file(self, name: str, epoch: int, rank: object) -> Path:
        return self.store / f"epoch-{name}-{epoch}-{rank}.pt"

    def save_epoch(self, mark: Mark) -> None:
        """How the epoch began, which decides its order. It lies beside the checkpoints: the user's need it too."""
        path = self.epoch_file(self.keeper.shelf.name, mark.epoch, identity.place()[0])
        if mark.epoch_random and not path.exists():
            self.keeper.shelf.open()
            tensors.write({"random": mark.epoch_random, "first_batch": mark.first_batch}, path)

    def end(self) -> None:
        self.advance(epoch=sys.maxsize, windows=0, owed=(), random=chance.capture(), epoch_random=None)
        super().end()

    def advance(self, **changes: Any) -> None:
        self.mark = Mark(**{**vars(self.mark), **changes})


def _why_opaque(trainer: Any) -> str | None:
    owners = (base for base in type(trainer).__mro__ if "_prepare_inputs" in vars(base))
    if not next(owners).__module__.startswith("transformers."):
        return "the trainer makes its batches inside the step"
    if "lomo" in str(trainer.args.optim).lower() or "layerwise" in str(trainer.args.optim).lower():
        return "the optimizer steps inside backward"
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(parallelism, name, False) for name in ("cp_enabled", "sp_enabled", "tp_enabled")):
        return "the ranks share each batch"
    return None
