"""One call of `Trainer.fit`, followed and resumed.

Lightning's own resume starts the loader again from its first batch. Here the epoch that was under way begins again
as it did then, its batches are passed over, and the counters are set as they were saved.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import importlib
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safelaunch.agent.adapters import fitting
from safelaunch.agent.adapters.lightning.lightning_loop import HOOKED, LightningLoop
from safelaunch.agent.adapters.lightning.means import Means
from safelaunch.agent.adapters.lightning.monitors import Monitors
from safelaunch.agent.adapters.lightning.saves import Saves
from safelaunch.agent.checkpoint import files, schedulers
from safelaunch.agent.checkpoint.log_files import log_files_of
from safelaunch.agent.checkpoint.omissions import Sources
from safelaunch.agent.checkpoint.past import mapped
from safelaunch.agent.loop import following
from safelaunch.agent.runtime import rng
from safelaunch.agent.runtime.patching import nothing, replaced, wrapped
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.strategies.base import digest_of_buffers
from safelaunch.core import words


class LightningHooks:
    """These hooks tell a loop where `fit` has got to, and take `fit` back to a loop state."""

    loop: LightningLoop
    means: Means

    def __init__(self, worker: Worker, trainer: Any, patches: contextlib.ExitStack) -> None:
        self.worker, self.trainer, self.patches = worker, trainer, patches
        self.fit, self.batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.package = type(self.fit).__module__.rpartition(".loops")[0]
        self.call = importlib.import_module(f"{self.package}.trainer.call")
        self.saved = fitting.Saved(worker)
        self.owed = self.saved.state.counters if self.saved.state else {}  # until the loop is back at it
        self.saved_epoch = self.saved.state.epoch if self.saved.state else {}
        self.fetched = 0  # in this epoch
        self._at_iter: list[dict[str, Any]] = []
        self._has_validated = self.owed.get("has_validated", False)
        self._until_an_epoch = patches.enter_context(contextlib.ExitStack())
        self._made_from: list[Any] | None = None  # the loaders, if the script makes them again and again
        self._unloaded_buffers: str | None = None
        self._pending = False  # there are gradients that no step has used
        self._hook(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self.restore_callbacks)
        self._hook(trainer, "_run_stage", self.run_stage)
        self.monitors = Monitors(worker, trainer, self.saved.name)
        self.saves = saves = Saves(worker.folder.receipts / self.saved.name, trainer)
        for callback in saves.callbacks:
            self._hook(callback, "_save_checkpoint", saves.save)
            self._hook(callback, "file_exists", saves.exists)

    def _hook(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        self.patches.enter_context(wrapped(owner, name, hook))

    def restore_callbacks(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Where Lightning does so: a callback may add parameter groups before the optimizer's state is loaded."""
        original(*args, **kwargs)
        trainer, receipt = self.trainer, self.saved.receipt
        if receipt is None:
            return
        if Path(receipt.path, HOOKED).exists():
            self._unloaded_buffers = digest_of_buffers(trainer.lightning_module)
            hooked = torch.load(Path(receipt.path, HOOKED), map_location="cpu", weights_only=False)
            self.call._call_lightning_module_hook(trainer, "on_load_checkpoint", hooked)
            self.call._call_callbacks_on_load_checkpoint(trainer, hooked)
        if self.saved.state and not self.saved.state.is_own:
            self.monitors.take_own(self.owed)
        self.saves.bring_along(self.owed["callbacks"], copies=trainer.is_global_zero)
        self.call._call_callbacks_load_state_dict(trainer, mapped(self.owed, lambda leaf: leaf))
        self.saves.take_last(self.owed.get("last_saved", ()))
        if self.owed["datamodule"]:
            trainer.datamodule.load_state_dict(self.owed["datamodule"])

    def run_stage(self, original: Callable[[], Any]) -> Any:
        """Before this, a tuner may run the loop for trials. It keeps their results where no checkpoint has them."""
        self._hook(self.fit, "run", self.run)
        if self.saved.receipt:
            self._hook(self.trainer, "_run_sanity_check", functools.partial(self._again, has_loaded=False))
            self._hook(self.fit, "on_run_start", self._again)
            self._hook(self.fit, "on_run_end", lambda run: self._again(run) if self._had_ended() else run())
        return original()

    def _again(self, original: Callable[[], None], *, has_loaded: bool = True) -> None:
        """For hooks that have run in an earlier attempt."""
        with files.as_they_are(self.worker, has_loaded=has_loaded):
            original()

    def _had_ended(self) -> bool:
        return bool(self.owed.get("has_ended"))

    def run(self, original: Callable[[], None]) -> None:
        if hasattr(self, "loop"):  # a tuner, from a hook
            return original()
        with following(self.worker):
            self._hook(importlib.import_module(f"{self.package}.utilities").CombinedLoader, "__iter__", self.iterate)
            if self.trainer.reload_dataloaders_every_n_epochs:
                self._hook(self.fit, "setup_data", self._note_loaders)
            if self.owed:
                self._set_progress(self.saved_epoch["progress"] if self.owed["fetched"] else self.owed["progress"])
            self._set_up_data()
            with self.worker.vital("Lightning", resuming=bool(self.saved.receipt)):
                self._begin()
            if self.owed and self.worker.loop and self.trainer.reload_dataloaders_every_n_epochs:
                self._load_data_again()
            original()
            if self.saved.receipt and self.saves.has_best_changed(self.saved.receipt):
                self.worker.doubt("resume", words.BEST_CHANGED)
            if self.owed:  # no epoch was left
                self.loop.continuity.hooks_ran_again()
                self._restore_modes(self.owed)
                self._set_random(self.loop.state.random)
            elif self.worker.loop and self.fit._combined_loader is not None:
                self._note_state(validated=True, has_ended=True)
        return None

    def _set_up_data(self) -> None:
        """In the epoch in which that was last done, since the script may make its loader by the epoch's number."""
        epoch, counts = self.owed.get("loaded_in"), self.fit.epoch_progress.current
        with contextlib.ExitStack() as stack:
            for name in ("processed", "completed") if epoch is not None else ():
                stack.enter_context(replaced(counts, name, epoch))
            self.fit.setup_data()

    def _load_data_again(self) -> None:
        """With the values that the job's hooks had changed, such as a batch size."""
        if self.fit._should_reload_train_dl:  # `run` would do so at once, and not as the epoch begins
            self._until_an_epoch.enter_context(replaced(self.fit, "setup_data", nothing))
            return
        self.loop.continuity.hooks_ran_again()
        self.fit._combined_loader = None
        self._set_up_data()
        if self.owed.get("made_from", self._made_from) != self._made_from:
            self.worker.doubt("resume", "the data loader is not made as it was before the restart")

    def _note_loaders(self, original: Callable[[], None]) -> None:
        before = self.fit._combined_loader
        original()
        if self.fit._combined_loader is not before:
            with self.worker.guard("data"):
                self._made_from = [self.fit.max_batches, Sources(self.fit._combined_loader.flattened).at_start]

    def _begin(self) -> None:
        trainer = self.trainer
        self.loop = loop = LightningLoop(self.worker, trainer)
        loop.strategy.unloaded_buffers = self._unloaded_buffers
        self.means = Means(trainer, loop.steps.metrics)
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        by_epochs = (trainer.max_epochs or 0) * math.ceil(per_epoch) if math.isfinite(per_epoch) else 0
        total = min((limit for limit in (trainer.max_steps, by_epochs) if limit > 0), default=None)
        loop.follow(self.patches, self.saved, trainer.global_step, total)
        if self.saved.receipt:
            self._restore()
            loop.continuity.note_loaded(self.saved.receipt)
        if loop.opaque:
            self.patches.enter_context(register_optimizer_step_pre_hook(self.before_update))
        else:
            self._hook(self.batches.automatic_optimization, "_make_closure", loop.steps.closure)
        self._hook(self.fit, "on_advance_start", self.begin_epoch)
        self._hook(self.batches, "on_run_start", self.enter_epoch)
        self._hook(self.batches, "advance", self.advance)
        self._hook(trainer._logger_connector, "on_batch_start", self.begin_batch)
        self._hook(self.batches, "on_advance_end", self.validate)
        self._hook(self.batches.val_loop, "run", self.evaluate)
        self._hook(self.fit, "on_advance_end", self.end_epoch)

    def before_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self.loop.strategy.optimizers:
            self.loop.before_update()

    def _progress(self) -> dict[str, Any]:
        return {"epochs": self.fit.epoch_progress.state_dict(), "batches": self.batches.state_dict()}

    def _set_progress(self, progress: dict[str, Any]) -> None:
        self.fit.epoch_progress.load_state_dict(progress["epochs"])
        self.batches.load_state_dict(progress["batches"])
        inner = (self.batches.val_loop, self.batches.automatic_optimization, self.batches.manual_optimization)
        for each in (self.fit, self.batches, *inner):
            each.on_iteration_done()  # so that Lightning does not take this for a restart of its own

    def _random(self) -> list[dict[str, Any]]:
        return [rng.capture(loader) for loader in self.fit._combined_loader.flattened]

    def _set_random(self, states: list[dict[str, Any]]) -> None:
        for state, loader in zip(states, self.fit._combined_loader.flattened):
            rng.restore(state, loader)

    def _note_state(self, *, validated: bool, has_ended: bool = False) -> None:
        if "resume" in self.loop.can and not self._pending:
            self.loop.note_state(self._random(), functools.partial(self._counters, validated, has_ended))

    def _counters(self, validated: bool, has_ended: bool) -> dict[str, Any]:
        trainer, model = self.trainer, self.trainer.lightning_module
        return {
            "progress": self._progress(),
            "fetched": self.fetched,
            "loaded_in": max(0, self.fit._last_train_dl_reload_epoch),
            "made_from": self._made_from,
            "validated": validated,
            "has_ended": has_ended,
            "has_validated": self._has_validated,
            "stops": trainer.should_stop,
            "schedulers": [schedulers.state_of(config.scheduler) for config in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin.state_dict(),
            "callbacks": self.call._call_callbacks_state_dict(trainer),
            "last_saved": self.saves.last(),
            "datamodule": trainer.datamodule and trainer.datamodule.state_dict(),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "logged": dict(trainer._logger_connector._logged_metrics),
            "means": self.means.note(is_after_a_step=not validated),
            "in_training": None if model.training else [name for name, each in model.named_modules() if each.training],
        }

    def _restore(self) -> None:
        trainer, saved = self.trainer, self.owed
        for config, state in zip(trainer.lr_scheduler_configs, saved["schedulers"]):
            schedulers.load(config.scheduler, state)
        trainer.precision_plugin.load_state_dict(saved["precision"])
        trainer._logger_connector._callback_metrics.update(saved["metrics"])
        trainer._logger_connector._logged_metrics.update(saved.get("logged", {}))
        trainer.should_stop = saved["stops"] and not saved["fetched"]
        with self.worker.guard("log files"):
            self._restore_rows(saved["progress"]["batches"]["state_dict"]["_batches_that_stepped"])

    def _restore_modes(self, saved: dict[str, Any]) -> None:
        """Lightning does not call `train()`, so an `eval()` in one of the job's hooks lasts."""
        if (in_training := saved.get("in_training")) is not None:
            for name, module in self.trainer.lightning_module.named_modules():
                module.training = name in in_training

    def _restore_rows(self, step: int) -> None:
        """A CSVLogger deletes the file that it finds in its folder."""
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            if any(kind.__name__ == "CSVLogger" for kind in type(logger).__mro__):
                writer = logger.experiment
                rows = csv.DictReader(io.StringIO(log_files_of(self.worker).take(writer.metrics_file_path)))
                writer.metrics[:0] = [row for row in rows if float(row["step"]) < step]

    def iterate(self, original: Callable[[Any], Any], loaders: Any) -> Any:
        """A loader with workers draws its order here, and one without when the first batch is asked for."""
        if loaders is self.fit._combined_loader:
            if self.owed and self.owed["fetched"]:
                self._set_random(self.saved_epoch["at_iter"])
            self._at_iter = self._random()
        else:
            has_kept_workers = self._has_validated and not self.trainer.reload_dataloaders_every_n_epochs
            for loader in loaders.flattened if has_kept_workers and self.saved.receipt else ():
                rng.start_workers(loader)
            self._has_validated = True
        return original(loaders)

    def begin_epoch(self, original: Callable[[], None]) -> None:
        if self.owed:
            self._until_an_epoch.close()
            self.loop.continuity.hooks_ran_again()
            self._restore_modes(self.owed)
        if self.owed and not self.owed["fetched"]:
            self._set_random(self.loop.state.random)
            self.means.take(self.owed.get("means"))
            self.owed = {}
        elif self.owed and "before_hooks" in self.saved_epoch:
            rng.restore(self.saved_epoch["before_hooks"])
        self.loop.epoch = {"progress": self._progress(), "before_hooks": rng.capture(), "first_batch": None}
        if self.owed:
            return self._again(original)
        self.loop.hooks_begin()
        return original()

    def enter_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        saved, loop, self.owed, self.fetched = self.owed, self.loop, {}, 0
        if not saved:
            loop.epoch.update(at_iter=self._at_iter, at_first=self._random())
            return
        loop.epoch = self.saved_epoch
        self.call._call_callbacks_load_state_dict(self.trainer, saved)
        loop.continuity.hooks_ran_again()
        self._restore_modes(saved)
        self.means.take(saved.get("means"))
        if not loop.state.is_own:
            self.means.tell_of_use(saved.get("means") or {}, self._doubt_share)
            if name := self.means.steering():
                self._doubt_share(name)
        self._set_random(loop.epoch["at_first"])
        self._pass_over(fetcher, saved["fetched"])
        self._set_progress(saved["progress"])
        self._set_random(loop.state.random)
        loop.state.restore_groups(loop.strategy.optimizers)
        self.trainer.should_stop = saved["stops"]
        if not saved["validated"]:
            self.batches.on_advance_end(fetcher)

    def _pass_over(self, fetcher: Any, batches: int) -> None:
        """A stream, or a loader that begins anew beside a longer one, keeps an order that it draws on the way."""
        loop, loaders, first = self.loop, self.fit._combined_loader.flattened, rng.capture()
        with loop.passing_over():
            for self.fetched in range(1, batches + 1):
                self.worker.enter("resume")
                batch = next(getattr(fetcher, "iterator_wrapper", fetcher), [None])[0]
                if self.fetched == 1:
                    loop.check_order(batch)
                    first = rng.capture()
        is_shared = rng.moved(first, rng.capture()) & rng.moved(loop.state.random[0], rng.capture())
        if is_shared and loop.state.is_own and (len(loaders) > 1 or rng.is_a_stream(loaders[0])):
            self.worker.doubt("resume", words.SHARED_GENERATOR)

    def advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self.worker.enter("data")
        loop, ready = self.loop, self.batches.batch_progress.total.ready
        with wrapped(self.trainer.precision_plugin, "convert_input", self._note_first):
            try:
                original(fetcher)
            finally:
                self.fetched += self.batches.batch_progress.total.ready - ready
                if hasattr(fetcher, "iterator_wrapper"):  # the step fetches as many as it likes
                    self.fetched = fetcher.fetched
        self.means.pay()
        self._pending = self.trainer.global_step == loop.status.step
        if not self._pending:
            self._note_state(validated=False)
            loop.step_ended(self.trainer.global_step)

    def _note_first(self, original: Callable[[Any], Any], batch: Any) -> Any:
        if not self.fetched:
            self.loop.note_first_batch(batch)
        return original(batch)

    def begin_batch(self, original: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
        self.worker.enter("forward" if self.trainer.training else "eval")
        if self.trainer.training and self.loop.opaque:
            self.loop.own_step_begins()
            self.loop.unseen_batch(batch)
        original(batch, *args, **kwargs)

    def validate(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        self._note_state(validated=True)
        if not self._pending:
            self.loop.between_steps()

    def evaluate(self, original: Callable[[], Any]) -> Any:
        self.loop.hooks_begin()
        with self.loop.continuity.evaluating():
            result = original()
        self._note_monitors("evaluation")
        return result

    def _doubt_share(self, name: str) -> None:
        self.worker.doubt("resume", f"a rank was killed, and its share of `{name}` is not known")

    def _note_monitors(self, after: str) -> None:
        if self.loop.status.has_twins and "resume" in self.loop.can:
            with self.worker.guard("saving"):
                self.monitors.note(after, self.trainer.global_step)

    def end_epoch(self, original: Callable[[], None]) -> None:
        self.loop.hooks_begin()
        with self.worker.during("save"), self.means.all_there(), self.loop.continuity.evaluating():
            original()
        self.fetched = 0
        self._note_monitors("epoch")
        self._note_state(validated=True)
