"""What goes into a loop's checkpoint, and the checks on a resume from it. Each adapter adds its framework's part."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safelaunch.agent.checkpoint import first_start
from safelaunch.agent.checkpoint.adjustments import Replacements, Settings
from safelaunch.agent.checkpoint.draw_marks import draw_marks_of
from safelaunch.agent.checkpoint.loop_state import LoopState, first_of
from safelaunch.agent.checkpoint.omissions import Generators
from safelaunch.agent.checkpoint.past import Draft, Save
from safelaunch.agent.checkpoint.side_state import SideState
from safelaunch.agent.continuity import Continuity
from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import (
    anatomy,
    own_code,
    peers,
    rng,
)
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step.trace_watch import TraceWatch
from safelaunch.agent.step.training import Accumulation
from safelaunch.core import interruptions
from safelaunch.core.records import Lossy
from safelaunch.core.rungs import ON_CHECKPOINTS
from safelaunch.watch import disk


class SavedLoop:
    """This is the side of a loop that the checkpoint manager and the rescuer draw on."""

    scope = "pytorch"  # that of its foreign names in `compat`

    def __init__(self, site: Site, training: TraceWatch, evaluation: TraceWatch) -> None:
        self.site, self.worker, self.strategy = site, site.worker, site.strategy
        self.status, self.can = site.status, site.status.can
        self.state = LoopState()  # as the last step ended
        self.epoch: dict[str, Any] = {}  # how the one that is under way began
        self.continuity = Continuity(site, training, evaluation, self._side_state)
        self._accumulation, self._has_compared = Accumulation(), False

    def withdraw_checkpoints(self, reason: str | None) -> None:
        self.can.offer(*ON_CHECKPOINTS * bool(reason), unless=reason)

    def note_state(self, random: Any, read: Callable[[], dict[str, Any]]) -> None:
        """`read` gives the counters. It calls `state_dict` methods that a job without checkpoints has never run."""
        self.continuity.release_values()
        self.mark_draws(first_of(random))
        try:
            groups = [list(map(dict, each.param_groups)) for each in self.strategy.scheduled()]
            self.state = LoopState(read(), random, self.epoch, groups)
        except Exception as error:
            interruptions.pass_on(error)
            self.withdraw_checkpoints(why := f"reading its state failed with {error!r:.200}")
            self.worker.tell(f"no more checkpoints are made for this job, because {why}")

    def mark_draws(self, random: dict[str, Any]) -> None:
        if self.status.has_twins and "resume" in self.can:
            with self.worker.guard("saving"):
                draw_marks_of(self.worker, self.status.rank).add(random)

    def hooks_begin(self) -> None:
        """A resume from the state that was last noted would run them again, so it needs the values that they find."""
        if "resume" in self.can and not self._accumulation.has_begun:
            self.continuity.hold_values()

    def saver(self, save_tensors: Save) -> Save:
        """Adds the loop's state, as it is now, to the weights and the optimizer."""
        state = self.state

        def save(path: Path, shared: bool) -> None:
            if not state.counters:
                raise RuntimeError("no step has ended since the job's own checkpoint")
            state.write(path)
            save_tensors(path, shared)

        return save

    def draft(self, *, interrupted: bool) -> Draft:
        save = self.strategy.saver(self.strategy.buffers.as_at_step if interrupted else lambda buffer: buffer)
        save_all, is_outdated = self.saver(save), self.has_other_optimizers()

        def save_trained(path: Path, shared: bool) -> None:
            if is_outdated:
                raise RuntimeError("the job has replaced its optimizer or its scheduler")
            self.continuity.refuse_other_weights()
            save_all(path, shared)
            self.continuity.refuse_other_weights()  # the training thread may have gone on meanwhile

        return Draft(self.status.step, save_trained, self.notes())

    def notes(self, **position: Any) -> Callable[[], dict[str, Any]]:
        notes = self.continuity.notes(self.frozen_for_now(), is_in_step=self._accumulation.has_begun)
        outdated = {"lacks": "the new optimizer or scheduler"} if self.has_other_optimizers() else {}
        return lambda: {**notes(), **outdated, **position}

    def frozen_for_now(self) -> Collection[Any]:
        """The parameters that will be trained again before the step has ended."""
        return ()

    def has_other_optimizers(self) -> bool:
        """Or other schedulers, than the loop began with."""
        return False

    def _side_state(self) -> SideState | None:
        """A replay needs none, since it runs the script's own changes again."""
        if self.scope == "pytorch":
            return None
        parts = self.status.owner, self.callbacks(), self.unsaved_callbacks(), self.loaders(), self.status.schedulers
        assigned, owners = own_code.assigned(), (*anatomy.configs(self.strategy.model), *self.settings())
        kinds = Settings, Replacements
        settings = [kind(each, assigned) for each in owners if hasattr(each, "__dict__") for kind in kinds]
        generators = Generators("the evaluation's generators", self.evaluation_data)
        return SideState(self.strategy, self.site.variables, *parts, [*self.functions(), *settings, generators])

    def loaders(self) -> list[Any]:
        """Of the training data."""
        return []

    def evaluation_data(self) -> list[Any]:
        """Its loaders or datasets, as far as they have been made."""
        return []

    def callbacks(self) -> list[Any]:
        return []

    def functions(self) -> list[Any]:
        """Those that the framework was given, such as one for the metrics, and other objects whose code it calls."""
        return []

    def settings(self) -> list[Any]:
        """The framework's objects that hold settings, which a hook may change."""
        return []

    def unsaved_callbacks(self) -> list[Any]:
        """Those that export no state."""
        return []

    def check_order(self, first_batch: Any) -> None:
        """Of the epoch that is being resumed, against that of the batch that it had begun with."""
        self.continuity.has_seen_order = True
        if self.epoch["first_batch"] not in (None, rng.digest(first_batch)):
            detail = "the data loader gives other batches than before the restart"
            self.worker.write(Lossy("resume", detail, self.status.step))

    def note_first_batch(self, batch: Any) -> None:
        with self.worker.guard("data"):
            self.epoch["first_batch"] = digest = rng.digest(batch)
            self.continuity.compare_first_batch(digest)
        self.continuity.note_new_epoch()
        self.compare_start(batch)

    def compare_start(self, first_batch: Any) -> None:
        """Unless the loop has been resumed, by us or by the script."""
        if not (self.status.step or self._has_compared):
            self._has_compared = True
            with self.worker.guard("data"):
                first_start.compare(self.worker, self.status.name, self.strategy, first_batch)

    def check_agreement(self, step: int) -> None:
        if self.worker.attempt > 1 and len(set(map(abs, peers.largest([step, -step], self.strategy.memory.where)))) > 1:
            raise RuntimeError("safelaunch: the ranks do not see the same checkpoints; their folder must be shared")


def store_for(worker: Worker, output: Path | None) -> Path:
    chosen, beside = worker.policy.checkpoint_dir, (output or Path("checkpoints")).resolve()
    parent = Path(chosen).resolve() if chosen else beside.with_name(f"{beside.name or 'output'}.safelaunch")
    if not chosen and not os.access(disk.nearest_existing(parent), os.W_OK):  # read-only, or another user's
        parent = worker.folder.root / "checkpoints"
    return parent / worker.folder.root.name
