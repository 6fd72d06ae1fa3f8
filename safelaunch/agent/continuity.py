"""What a checkpoint needs beside its tensors, and whether a resume has brought all of that back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from safelaunch.agent.checkpoint import likeness, outputs, plain_values, tensors
from safelaunch.agent.checkpoint.epoch_starts import EpochStarts
from safelaunch.agent.checkpoint.loaded import Loaded
from safelaunch.agent.checkpoint.log_files import log_files_of
from safelaunch.agent.checkpoint.read_back import read_back_of
from safelaunch.agent.checkpoint.side_state import SideState
from safelaunch.agent.checkpoint.swaps import Norms
from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import anatomy, rng
from safelaunch.agent.runtime.chance_seeds import chance_seeds_of, seed_anew
from safelaunch.agent.step.trace_watch import TraceWatch
from safelaunch.core.checking import is_a_turn
from safelaunch.core.receipts import Receipt
from safelaunch.core.records import Lossy, Unverified

_LOST_DRAWS = "a rank that was killed has lost its random state, and draws other numbers"


class Continuity:
    """The continuity writes the notes of a loop's checkpoints, and takes those of the one that it resumes from."""

    def __init__(
        self, site: Site, training: TraceWatch, evaluation: TraceWatch, side_state: Callable[[], SideState | None]
    ) -> None:
        """`side_state` begins to follow the job's own values, if the loop needs that."""
        self._worker, self._status, self._strategy = site.worker, site.status, site.strategy
        self._training, self._evaluation, self._side_state = training, evaluation, side_state
        self._side: SideState | None = None
        self._norms: Norms | None = None  # as the evaluation or the step that is under way began
        self._loaded: Loaded | None = None  # until the first update after a resume
        self._resumed: Receipt | None = None  # likewise
        self._cut_short: int | None = None  # the step that a resume runs again, until its passes have been seen
        self._draws: list[rng.Draws] | None = None  # at the first updates of a rank that has lost torch's random state
        self._settings = _settings(self._strategy.optimizers)
        self._has_updated = self.has_seen_order = False  # of the epoch that is resumed
        self._evaluations, self._likeness = 0, likeness.Notes(site.worker, site.status)
        self.is_past_border = False  # the job's hooks for the next step, or the next epoch, may have run

    def note_start(self) -> None:
        if "resume" in self._status.can and not self._side:
            with self._worker.guard("saving"):
                self._side = self._side_state()

    def note_new_epoch(self) -> None:
        """Right after a resume, no batch of it has been seen before that could show whether it is the right one."""
        if self._resumed and not self.has_seen_order and (name := self._side and self._side.lasting_iterator):
            self._worker.doubt("resume", f"the data's iterator `{name}` has begun anew")

    @functools.cached_property
    def _epoch_starts(self) -> EpochStarts:
        return EpochStarts(self._worker.folder.epoch_starts(self._status.name, self._status.rank))

    def compare_first_batch(self, digest: str) -> None:
        """Of an epoch. A rank that was killed draws anew, and so do persistent workers."""
        receipt, side, step = self._resumed, self._side, self._status.step
        if side and not side.keeps_workers:
            is_comparable = receipt and not (self.has_seen_order or receipt.notes.get("is_anothers"))
            if is_comparable and self._epoch_starts.earlier(step) not in (None, digest):
                self._worker.doubt("resume", "the epoch begins with another batch than it did before the restart")
            self._epoch_starts.note(step, digest)

    def note_moving(self) -> None:
        """Between two steps: the values that each pass changes."""
        if self._side and self._training.recur and not self._side.is_held:
            with self._worker.guard("saving"):
                self._side.note(self._training.changed)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around a framework's evaluation, with the hooks that may swap an EMA in. A failure leaves it under way."""
        self.note_weights(also_shards=True)
        yield
        self.forget_weights()
        self._evaluations += 1
        self._note_likeness(f"evaluation {self._evaluations}", is_due=is_a_turn(self._evaluations))
        with self._worker.guard("saving"):
            self._likeness.write(may_wait=True)

    def between_steps(self) -> None:
        if self._status.world > 1:
            if is_a_turn(self._status.step - self._status.first_step):
                self._note_likeness("step", is_due=True)
            with self._worker.guard("saving"):
                self._likeness.write(may_wait=False)

    def _note_likeness(self, occasion: str, *, is_due: bool) -> None:
        if self._status.has_twins and "resume" in self._status.can:
            with self._worker.guard("saving"):
                by_passes = {*self._training.changed, *self._evaluation.changed}
                changed = self._side.changed(by_passes, is_due=is_due) if self._side else {}
                if changed is not None:
                    self._likeness.add(occasion, changed, tensors.trained(self._strategy.optimizers) if is_due else [])

    def hold_values(self) -> None:
        """Until they are released, the job's own values are saved as they are now."""
        if self._side and not self._side.is_held:
            with self._worker.guard("saving"):
                self._side.hold(self._training.changed if self._training.recur else set())

    def release_values(self) -> None:
        if self._side:
            with self._worker.guard("saving"):
                self._side.release()

    def note_weights(self, *, also_shards: bool = False) -> None:
        """Code follows that may change them for a while. Inside a step, a sharding library does that itself."""
        strategy = self._strategy
        if self._side and "rescue" in self._status.can and not self._norms and (also_shards or not strategy.sharded):
            with self._worker.guard("saving"):
                self._norms = Norms(each for each in strategy.weights() if each.requires_grad or strategy.sharded)

    def forget_weights(self) -> None:
        self._norms = None

    def refuse_other_weights(self) -> None:
        if (norms := self._norms) and norms.have_changed():
            raise RuntimeError("the job has put other weights into the model for a while")

    def notes(self, paused: Collection[Any], *, is_in_step: bool) -> Callable[[], dict[str, Any]]:
        """A script may freeze other layers from step to step, and no framework's checkpoint says which.

        `paused` are the parameters that will be trained again before the step has ended."""
        frozen = [i for i, p in enumerate(self._strategy.parameters) if not (p.requires_grad or p in paused)]
        step, watch, side = self._status.step, self._training, self._side
        if not is_in_step:
            self.note_moving()
        values, place = side.moving if side else {}, {"in_step": is_in_step, "past_border": self.is_past_border}

        def notes() -> dict[str, Any]:
            by_passes, moving = {*watch.changed, *self._evaluation.changed}, set(watch.changed if watch.recur else ())
            found = side.notes(by_passes, moving, values, is_in_step=is_in_step) if side else {}
            too_late = next(iter(found.get("adjusted", ())), None) if self._status.step != step else None  # of the host
            by_pass = side and (watch.iterator or (is_in_step and watch.written))
            lacks = by_pass or found.get("lacks") or too_late or self._strategy.unsaved()
            own = {**found, "frozen": frozen, "lacks": lacks, "optimizer_settings": self._settings}
            own["outputs"] = outputs.listed(self._worker, self._status) if side else None
            return {"untrained": self._strategy.untrained_digest(), **own, **place}

        return notes

    def note_loaded(self, receipt: Receipt) -> None:
        """Before any of the job's hooks runs."""
        buffers = anatomy.lasting_buffers(self._strategy.model)
        own = plain_values.unpack(receipt.notes.get("buffers", ""))
        for name in own.keys() & buffers.keys():
            buffers[name].data.copy_(own[name])
        self._loaded = Loaded(self._strategy, self._status.schedulers, receipt)
        if (then := receipt.notes.get("trained")) and then != self._strategy.trained_digest():
            self._worker.doubt("resume", "the job's checkpoint did not bring back all weights and optimizer state")
        if (then := receipt.notes.get("all_buffers")) and then != self._strategy.buffers_digest():
            self._worker.doubt("resume", "the job's checkpoint did not bring back all of the model's buffers")

    def take_notes(self, receipt: Receipt) -> None:
        """Of a checkpoint that has been loaded."""
        self._freeze(receipt)
        self.note_start()
        place, is_anothers = (self._status.rank, self._status.world), receipt.notes.get("is_anothers")
        parted = likeness.parted(self._worker, receipt.loop, *place) if is_anothers else {}
        if parted is None or parted.pop(likeness.TRAINED, False) is not False:
            self._worker.doubt("resume", "a rank was not saved, and may have had other weights or optimizer state")
        if self._side:
            self._side.take(receipt, parted or {})
            self._resumed, log_files_of(self._worker).is_resumed = receipt, True
            read_back_of(self._worker).resumed_from = receipt.written_ns / 1e9
            with self._worker.guard("files"):
                outputs.take(self._worker, receipt, self._status)
            if self._side.has_other_samples(receipt):
                detail = "the dataset holds other samples than before the restart; is a split not seeded?"
                self._worker.write(Unverified("resume", detail, receipt.step))
        then = receipt.notes.get("optimizer_settings", {})
        if any(then.get(name, value) != value for name, value in self._settings.items()):
            self._worker.doubt("resume", "the script has given its optimizer other settings than last time")
        if name := receipt.notes.get("lacks"):
            self._worker.write(Unverified("resume", f"the checkpoint does not hold `{name}`", receipt.step))
        if not self._strategy.has_untrained(receipt.notes["untrained"]):
            detail = "the frozen weights that the script made differ from last time"
            self._worker.write(Lossy("resume", detail, receipt.step))

    def replace_lost(self, random: dict[str, Any]) -> None:
        """The generators of a rank that was killed stand at their start. Without a seed, any new draws are as good."""
        if (lost := rng.lost(random)) and not chance_seeds_of(self._worker).is_unseeded():
            self._draws = []
            if lost != ["torch"]:
                self._worker.doubt("resume", _LOST_DRAWS)
        seed_anew(lost)

    def _look_for_draws(self, earlier: list[rng.Draws]) -> None:
        """A loader draws from torch's generator once in each epoch, and that is only a seed for its workers."""
        if earlier and not earlier[-1].has_moved_on_host():
            self._draws = None
        elif earlier[1:]:
            self._draws = None
            self._worker.doubt("resume", _LOST_DRAWS)
        earlier.append(rng.Draws(()))

    def hooks_ran_again(self) -> None:
        """Those for the start of the training, or of the epoch that is resumed. The first find the job's values as
        they did then."""
        if self._side and self._resumed:
            self._freeze(self._resumed)
            self._side.put_back()
            if self._loaded and not self._loaded.put_back():
                self._worker.doubt("resume", "a hook that ran a second time has changed the model or its optimizer")
            self._strategy.buffers.note_step()

    def _freeze(self, receipt: Receipt) -> None:
        frozen = set(receipt.notes["frozen"])
        for index, parameter in enumerate(self._strategy.parameters):
            if parameter.requires_grad == (index in frozen):
                parameter.requires_grad_(index not in frozen)

    def vouch_for_weights(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded and loaded.is_written_again():
            self._worker.doubt("resume", "a hook that changes the weights before a step may have done so twice")

    def vouch(self) -> None:
        """As an update begins, by when the job's hooks have run."""
        self.vouch_for_weights()
        if not self._has_updated:
            self._before_first_update()
        if self._draws is not None:
            self._look_for_draws(self._draws)
        receipt, self._resumed = self._resumed, None
        if receipt and receipt.notes.get("in_step") and not receipt.notes.get("lacks"):
            self._cut_short = receipt.step
        if self._cut_short is not None:
            self._look_for_writes(self._cut_short)
        if receipt and (detail := self._side and self._side.doubt()):
            self._worker.write(Unverified("resume", detail, receipt.step))

    def _look_for_writes(self, step: int) -> None:
        """They may have begun after the first passes of the earlier attempt, where nothing looked for them."""
        if name := self._training.written:
            self._worker.write(Unverified("resume", f"the step that failed may have written to `{name}` already", step))
        self._cut_short = None if name or self._status.step > step else step

    def vouch_at_the_end(self) -> None:
        """A resume that had no step left comes to no update."""
        if self._resumed and self._side and (detail := self._side.doubt_about_rank()):
            self._worker.write(Unverified("resume", detail, self._resumed.step))
        elif self._side and (detail := self._side.doubt_about_caches()):
            self._worker.doubt("resume", detail)

    def _before_first_update(self) -> None:
        self._has_updated = True
        if self._side:
            with self._worker.guard("saving"):
                self._side.note_first_update()
        log_files_of(self._worker).settle()


def _settings(optimizers: list[Any]) -> dict[str, float]:
    """The numbers that the script has asked for, perhaps at random. A checkpoint brings its own."""
    return {
        f"{index}.{name}.{place}": float(number)
        for index, each in enumerate(optimizers)
        for name, value in getattr(each, "defaults", {}).items()
        for place, number in enumerate(value if type(value) in (tuple, list) else [value])
        if plain_values.is_a_number(number)
    }
