"""One call of `Trainer.train`: the hooks through which its steps are followed."""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoints import chance, shelf
from safelaunch.agent.frameworks.trainer.loop import TrainerLoop
from safelaunch.agent.frameworks.trainer.resumption import Resumption
from safelaunch.agent.passes.runner import Runner
from safelaunch.agent.patching import replaced, wrapped
from safelaunch.agent.remedies import half_weights
from safelaunch.agent.worker import Worker

_FLAGS = ("should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


class Session:
    def __init__(self, worker: Worker, trainer: Any, module: Any, arguments: dict[str, Any]) -> None:
        self.worker, self.trainer, self.module, self.arguments = worker, trainer, module, arguments
        worker.hello()
        worker.enter("init")
        self.name = shelf.next_name(worker)
        self.resumption = Resumption(self, arguments.get("resume_from_checkpoint"))
        self.loop: TrainerLoop | None = None
        self.runner: Runner | None = None
        self.epoch = self.windows = 0
        self.epoch_random: dict[str, Any] | None = None
        self.first_batch: str | None = None
        self._unstepped = False  # batches have been fetched since the last step

    def prepare(self, patches: contextlib.ExitStack) -> Any:
        """Returns the checkpoint to resume from."""
        trainer, handler = self.trainer, self.trainer.callback_handler
        if "half_weights" in self.worker.settings:
            half_weights.apply(self.worker, trainer.model)
        # An override that calls the base method gets to see each batch once, and whole.
        own_step = "training_step" in vars(trainer) or not _calls_base(type(trainer), self.module.Trainer)
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "training_step", self.training_step)
            if own_step
            else (self.module.Trainer, "training_step", self.base_step),
            (trainer, "get_batch_samples", self.fetch),
            (trainer, "_maybe_log_save_evaluate", self.after_step),
            (trainer, "_save_checkpoint", self.user_save),
            (handler, "on_train_begin", self.on_train_begin),
            (handler, "on_epoch_begin", self.on_epoch_begin),
            (handler, "on_pre_optimizer_step", self.on_pre_optimizer_step),
            (handler, "on_step_end", self.on_step_end),
            (handler, "on_epoch_end", self.on_epoch_end),
        ]
        for owner, name, hook in hooks:
            if hasattr(owner, name):
                patches.enter_context(wrapped(owner, name, hook))
        if trainer.args.auto_find_batch_size and "micro_batch" in self.worker.policy.ladder:
            self.worker.tell("auto_find_batch_size is set aside: it would change the batch, where a split does not")
            patches.enter_context(replaced(trainer.args, "auto_find_batch_size", False))
        return self.resumption.prepare(patches)

    def make_loop(self) -> TrainerLoop:
        if self.loop is None:
            self.loop = TrainerLoop(self.worker, self.trainer, self.trainer.model_wrapped)
            self.loop.take_settings()
        return self.loop

    def on_train_begin(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        state.global_step = int(state.global_step)
        control = self.trainer.control = original(args, state, control)
        self.leave()
        with self.worker.vital("Trainer", resuming=bool(self.resumption.receipt)):
            loop = self.make_loop()
            self.resumption.settle(loop)
            self.epoch, self.windows = loop.mark.epoch - 1, loop.mark.windows
            self.runner = None if loop.opaque or loop.replicas else Runner(loop)
            loop.begin(self.name, state.global_step, state.max_steps, self.resumption.path)
        if self.worker.loop is not self.loop:
            self.loop = self.runner = None
        self.resumption.catch_up()
        return self.trainer.control

    def on_epoch_begin(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self.epoch += 1
        if self.loop is None:
            return original(args, state, control)
        control = original(args, state, control)
        if not self.resumption.reenter_epoch():
            self.windows, self.first_batch = 0, None
            self.epoch_random = chance.capture(self.trainer.callback_handler.train_dataloader)
        return control

    def fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.worker.enter("data")
        if self.resumption.stops_at_once():
            return [], None
        batches, items = original(*args, **kwargs)
        if batches and self.loop:
            if not self.windows:
                with self.worker.guard("Trainer"):
                    self.first_batch = chance.digest(batches[0])
            self.windows += 1
        self._unstepped |= bool(batches)
        return batches, items

    def base_step(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(trainer)
        return self.training_step(bound, *args, **kwargs) if trainer is self.trainer else bound(*args, **kwargs)

    def training_step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.loop and self.loop.replicas:
            with self.loop.replicas[0].around(self.loop.backend.data_parallel):
                return original(model, inputs, *args, **kwargs)
        if self.runner is None or self.loop is None or not isinstance(inputs, Mapping):
            self.worker.enter("forward")
            return original(model, inputs, *args, **kwargs)
        return self.runner.train(self.loop.batch(inputs), inputs, lambda part: original(model, part, *args, **kwargs))

    def on_pre_optimizer_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self.loop:
            self.loop.before_update()
        return original(*args)

    def on_step_end(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self.resumption.correct(state)
        control = original(args, state, control)
        self._unstepped = False
        if self.loop:
            position = {"epoch": self.epoch, "windows": self.windows, "owed": _owed(control)}
            self.loop.advance(
                **position, random=chance.capture(), epoch_random=self.epoch_random, first_batch=self.first_batch
            )
            self.loop.step_ended(state.global_step)
        if self.runner:
            self.runner.step_ended()
        return control

    def on_epoch_end(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self.resumption.leave_epoch(control)
        control = original(args, state, control)
        # Older releases can carry the gradients of an epoch's last batches into the next.
        if self.loop and not self._unstepped:
            following = sys.maxsize if control.should_training_stop else self.epoch + 1
            owed = tuple(flag for flag in _owed(control) if not flag.endswith("_stop"))
            self.loop.advance(epoch=following, windows=0, owed=owed, random=chance.capture(), epoch_random=None)
            self.loop.advance(generators=tuple(chance.loader_state(self.trainer.callback_handler.train_dataloader)))
        return control

    def after_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        control = self.trainer.control
        busy = control.should_evaluate or control.should_save
        original(*args, **kwargs)
        if self.loop:
            if busy:
                self.nothing_owed()
            self.loop.keeper.between_steps()

    def nothing_owed(self) -> None:
        assert self.loop
        stops = self.trainer.control.should_training_stop
        owed = (
            tuple(flag for flag in self.loop.mark.owed if flag == "should_epoch_stop")
            + ("should_training_stop",) * stops
        )
        self.loop.advance(owed=owed, random=chance.capture())

    def user_save(self, original: Callable[..., None], model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        trainer, loop = self.trainer, self.loop
        if loop is None:
            return original(model, trial, *args, **kwargs)
        path = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}").resolve()

        def save() -> None:
            original(model, trial, *args, **kwargs)
            self.nothing_owed()
            with self.worker.guard("saving"):
                loop.save_epoch(loop.mark)

        # Between two steps of the optimizer, a callback may ask for a checkpoint that no run can go on from.
        complete = not trainer.args.save_only_model and trainer.state.global_step == loop.step and not self._unstepped
        return loop.keeper.user_save(save, path, complete=complete)

    def act_on(self, flags: tuple[str, ...]) -> None:
        """Evaluate or save as the Trainer would have, had the process lived."""
        trainer = self.trainer
        for flag in flags:
            setattr(trainer.control, flag, True)
        trainer.control.should_log = False
        known = {**self.arguments, "model": trainer.model_wrapped, "epoch": self.epoch + 1, "start_time": time.time()}
        names = inspect.signature(self.module.Trainer._maybe_log_save_evaluate).parameters
        trainer._maybe_log_save_evaluate(*(known.get(name) for name in list(names)[1:]))

    def leave(self) -> None:
        if self.loop and self.worker.loop is self.loop:
            self.loop.leave()
            self.loop = None


def _owed(control: Any) -> tuple[str, ...]:
    return tuple(flag for flag in _FLAGS if getattr(control, flag))


def _calls_base(kind: type, base: type) -> bool:
    steps = [
        vars(owner)["training_step"] for owner in kind.__mro__ if owner is not base and "training_step" in vars(owner)
    ]
    return all(
        "training_step" in getattr(inspect.unwrap(step), "__code__", Session.leave.__code__).co_names for step in steps
    )
