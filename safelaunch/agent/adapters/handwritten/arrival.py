"""The end of a replay: it loads the checkpoint, and watches the script until that has passed the point of the save."""

from __future__ import annotations

import contextlib
import threading
import weakref
from pathlib import Path
from typing import Any

import torch

from safelaunch import api
from safelaunch.agent.adapters.handwritten import followers, scalers
from safelaunch.agent.adapters.handwritten.made_up import AFTER_UPDATE, BEFORE_FORWARD, BORDER, IN_STEP, Mark
from safelaunch.agent.adapters.handwritten.own_writes import WeightWatch
from safelaunch.agent.adapters.handwritten.replay import Replay
from safelaunch.agent.adapters.handwritten.totals import Place, Totals
from safelaunch.agent.adapters.handwritten.twins import Twins, version_of
from safelaunch.agent.checkpoint import loop_state, tensors
from safelaunch.agent.checkpoint.read_back import read_back_of
from safelaunch.agent.runtime import anatomy, buffers, modes, operators, peers, rng, tier
from safelaunch.agent.runtime.patching import nothing
from safelaunch.agent.step import outputs
from safelaunch.core.records import Lossy

_OWN_WRITES = "the script changes the weights itself, and the checkpoint may be from the middle of that"


class Arrival:
    """An arrival sees to it that nothing made up stays behind, and that nothing in the checkpoint is done twice."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._lack, self._followers = replay, replay.lack, replay.followers
        self.loop, self.worker, self.receipt, self.state = replay.loop, replay.worker, replay.receipt, replay.state
        self.saved, self.made_up, self.readings = replay.saved, replay.made_up, replay.readings
        self._weights, self._frozen, self.marking = replay.weights, replay.frozen, replay.marking
        self._writes_weights = "stretch" not in self.saved  # the script does, outside the optimizer
        self._twins = Twins(replay)
        self._uncleared: list[tuple[Any, weakref.ref[torch.Tensor], int]] = []  # weights with made-up gradients
        self._kept_up: list[torch.Tensor] = []  # the followers that are saved as they were, like the weights
        self._totals = Totals(self.saved, replay.followers)
        self._watching: WeightWatch | None = None  # from the arrival to the point of the save, or to the next update
        self._moments: str | None = None  # of the optimizers' state, for as long
        self._shards: WeightWatch | None = None  # of a sharded model, from the arrival on
        is_late = self.receipt.notes.get("late")
        self._saved_in = self.saved.get("stretch", BORDER if is_late else None)  # of the next step
        self._may_be_ahead = self._saved_in == IN_STEP  # the checkpoint, of the script
        self._has_released = False  # the script's files
        self._is_before_the_save = False  # in the stretch in which it was made, if that was between two steps

    def load(self, stateful: list[Any]) -> contextlib.ExitStack:
        """Loads the checkpoint. What the script does with this step's loss is still part of the replay, so the rest is
        done when the stack is closed."""
        loop, later, self._replay.has_arrived = self.loop, contextlib.ExitStack(), True
        has_moved = any(map(self.made_up.mark_of, self._frozen))
        if not (has_moved or loop.strategy.has_untrained(self.receipt.notes["untrained"])):
            self._replay.abandon("the script has made other frozen weights than last time")
        self._replay.patches.close()
        modes.remove(self.made_up)
        self._vouch()
        rates = self._rates()
        loop.strategy.load(Path(self.receipt.path))
        loop.continuity.take_notes(self.receipt)
        self._take_attributes(self.saved.get("attributes", {}))
        loop.strategy.buffers.note_step()
        if len(stateful) != len(self.saved["states"]):
            self._lack("the script has other schedulers than it had")
        for each, state in zip(reversed(stateful), reversed(self.saved["states"])):
            if self.state.is_own or isinstance(each, torch.amp.GradScaler):  # the replay has stepped its own schedulers
                scalers.load(each, state, loop.strategy.optimizers)
        self.state.restore_groups(loop.strategy.scheduled())
        if not self.state.is_own and rates != self._rates():
            self.worker.doubt("resume", "a rank was killed, and had another learning rate than the one that saved")
        self._check_killed_ranks()
        rng.restore(self.state.random)
        if self._saved_in == AFTER_UPDATE:
            self._twins.hold_back()
        if self._saved_in in (None, AFTER_UPDATE):
            self._twins.load()
        for each, state in zip(api.registered or (), self.saved["registered"]):
            later.callback(each.load_state_dict, state)
        later.callback(setattr, api, "passing_over", False)
        if self._saved_in not in (None, BORDER):
            held = loop.strategy.weights() if loop.strategy.sharded else self._saved_as_they_were()
            self.made_up.watched = set(map(operators.storage_of, filter(tier.is_plain, (*held, *self._kept_up))))
            self.made_up.on_write = self._note_write
            self._watching = None if self._saved_in == IN_STEP else self._watch(by_value=False)
        self._moments = tensors.state_digest(loop.strategy.scheduled())
        self._shards = self._watch(by_value=True) if loop.strategy.sharded else None
        modes.add(self.made_up)
        if self._saved_in == AFTER_UPDATE:
            self._approach_the_save()
        self.worker.enter(None)
        return later

    def _rates(self) -> list[float]:
        groups = (group for each in self.loop.strategy.scheduled() for group in each.param_groups)
        return [float(group.get("lr") or 0) for group in groups]

    def _take_attributes(self, saved: dict[str, Any]) -> None:
        """A rank that was killed has got its own numbers back in the replay. Any other value is the other rank's."""
        if not self.state.is_own:
            now = {place.path(key): value for place, key, value in self.loop.site.variables().items()}
            own = {name: now[name] for name in saved if type(now.get(name)) in (bool, int, float)}
            if name := next(iter(saved.keys() - own.keys()), None):
                self.worker.doubt("resume", f"a rank was killed, and its `{name}` is not known")
            saved = {**saved, **own}
        self.loop.training.planner.traces.take_attributes(saved)

    def _watch(self, *, by_value: bool) -> WeightWatch:
        return WeightWatch(self.loop.strategy, self._frozen, by_value=by_value)

    def _vouch(self) -> None:
        """Each made-up tensor that matters must be in the checkpoint, and not from the middle of a change to it."""
        if name := self.saved.get("unsaved"):
            self._lack(f"the forward changes `{name}`, which cannot be saved")
        self._replay.note_use(())
        if self._followers.has_a_sealed_copy(followers.stack(threading.get_ident())):
            self._lack("the script keeps a scripted or quantized copy of the model")
        if self.state.is_own and self._replay.draws.are_others(self.state.random):
            self._lack("the script draws random numbers that depend on those of the model, or that have a new seed")
        if self._saved_in is None or not (self.state.is_own or self.readings.has_gone_on):
            self._release_files()  # a rank may have been killed before the saves that follow this step
        made_up, strategy, twins = self.made_up, self.loop.strategy, self.saved.get("followers", {})
        marks = filter(None, map(made_up.mark_of, map(anatomy.local, self._saved_as_they_were())))
        stretches = {stretch for mark in marks for stretch in mark.stretches}
        self._writes_weights |= bool(stretches)
        if self._saved_in in stretches or self.saved.get("has_other_weights"):
            self._lack(_OWN_WRITES)
        made_up.forget([*map(anatomy.local, self._weights), *self._frozen, *strategy.masters()])
        made_up.forget(each.grad for each in strategy.parameters)
        if self.receipt.step == 1:  # no step has shown yet that they are cleared
            self._uncleared = [
                (each, weakref.ref(each.grad), each.grad._version)
                for each in strategy.parameters
                if each.grad is not None
            ]
        made_up.forget([*self._replay.first_buffers, *anatomy.lasting_buffers(strategy.model).values()])
        made_up.forget(outputs.leaves([each.state_dict() for each in api.registered or ()]))
        found = self._twins.look_again()
        for name, tensor in found.items():
            mark = made_up.mark_of(tensor)
            matters = mark and tensor.numel() > 1 and (mark.follows_weights or mark.is_kept_up) and not tensor.grad_fn
            matters = matters and not (self._saved_in in (AFTER_UPDATE, BEFORE_FORWARD) and self._twins.was_gone(name))
            is_saved = mark and name in twins and (self._saved_in not in mark.stretches or self._is_a_copy(mark))
            is_a_tally = mark and not mark.follows_weights and name in twins and self._saved_in == IN_STEP
            if mark and self._saved_in in mark.stretches and (is_a_tally or (mark.is_carried and not matters)):
                if self._may_steer(name, tensor, mark):
                    self._lack(f"the step that failed may have changed `{name.removeprefix('<module>.')}` already")
                # Another rank's would replace results of the step in hand, such as its targets.
                if self.state.is_own and self._saved_in == IN_STEP:
                    self._totals.add(name, tensor, mark, script_sums=made_up.has_summed)
            elif matters and not is_saved:
                self._lack(f"`{name.removeprefix('<module>.')}` follows the training, and could not be saved with it")
            elif matters:
                self._kept_up.append(tensor)
                if mark and self._saved_in in mark.stretches:
                    self._twins.copies.add(name)
        self.readings.has_arrived = True

    def _is_a_copy(self, mark: Mark) -> bool:
        """Such as the best weights. A new one may take its place, before the point of the save or after it."""
        return mark.follows_weights and self._saved_in == BEFORE_FORWARD and self.state.is_own

    def _may_steer(self, name: str, tensor: torch.Tensor, mark: Mark) -> bool:
        """It lasts from step to step. Only a second step would have shown whether it is a total or enters the loss."""
        is_new = self._saved_in == IN_STEP and not (mark.is_carried or mark.is_a_buffer) and tensor.grad_fn is None
        is_like_a_total = self.receipt.step > 2 and not (tensor.numel() > 1 and tensor.is_floating_point())
        return is_new and not is_like_a_total and (mark.is_kept_up or name in self._followers.first_names)

    def _saved_as_they_were(self) -> list[Any]:
        """At the moment of the save, and so with what the script had done to them since the step."""
        return [*self._weights, *self._frozen, *buffers.large(self.loop.strategy.model).values()]

    def _note_write(self) -> None:
        """To the weights, after the arrival. It may be the first of its kind, as before the first validation."""
        self._writes_weights = True
        if self.made_up.stretch == self._saved_in:
            self._lack(_OWN_WRITES)

    def look_at_weights(self) -> None:
        if self._watching and self._watching.have_changed():
            self._watching = None
            self._lack(_OWN_WRITES)
        if self._moments and self._moments != tensors.state_digest(self.loop.strategy.scheduled()):
            self._moments = None
            self._lack("the script changes the optimizer's state itself, and the checkpoint may have that change")

    def _release_files(self) -> None:
        if self._has_released:
            return
        self._has_released = True
        left_out = self._replay.files.left_out() if self.state.is_own else None
        read_back_of(self.worker).has_caught_up(self._replay.saved_at, left_out)
        if path := self._replay.files.still_open():
            self._lack(f"the script is in the middle of writing {path.name}")
        if path := self._replay.release_files(self.saved.get("kept", [])):
            self._lack(
                f"the script's {path.name} is gone or overwritten, and could only be saved again with untrained weights"
            )

    def note_save(self, saved: Any) -> None:
        """One of the script's, after the arrival."""
        found = outputs.leaves(saved.state_dict() if isinstance(saved, torch.nn.Module) else saved)
        if self._has_released and any(map(self.made_up.mark_of, found)):
            self._lack("the script saves a result of a step that was skipped")

    def catch_up(self, stretch: int) -> None:
        """After the arrival, a stretch begins. What the script has done to the tensors is in the checkpoint already."""
        modes.remove(self.made_up)
        self.look_at_weights()
        self._moments = self._moments if stretch <= (self._saved_in or AFTER_UPDATE) else None
        held_back = list[torch.Tensor]()
        if self._saved_in == IN_STEP or (stretch != IN_STEP and self._saved_in not in (None, AFTER_UPDATE)):
            if self._shards and self._shards.have_changed():  # they cannot be loaded without the rest
                self._lack(_OWN_WRITES)
            if self._writes_weights or self._saved_in == BORDER:  # its first write may have come only now
                self.loop.strategy.load_weights(Path(self.receipt.path))
            now = self._twins.look_again()
            if stretch != IN_STEP and self._saved_in != BORDER:
                held_back = self._twins.hold_back()
            self._twins.load()
            if self._saved_in != IN_STEP or stretch == IN_STEP:
                self._at_the_point_of_the_save(now)
        else:
            self._pass_the_save()
        if stretch == BEFORE_FORWARD and self.saved["registered"]:  # the step ended only here
            self.loop.strategy.buffers.back_to_step()
        self._replay.pretence.forget()
        if stretch == IN_STEP:
            self._replay.check_course()
            self._watching = self._watch(by_value=True) if self._saved_in == IN_STEP else None
        self.made_up.stretch = stretch
        self._follow_only(held_back)
        if stretch == self._saved_in == BEFORE_FORWARD:
            self._approach_the_save()

    def _approach_the_save(self) -> None:
        """As the stretch begins in which it was made."""
        self.readings.on_last, self._is_before_the_save = self._near_the_save, True
        if self.readings.is_complete or not self.state.is_own:
            self._near_the_save()

    def _near_the_save(self) -> None:
        """It was made after the script's last reading or evaluation, and before the one that would have followed."""
        self.readings.on_last, self.readings.on_new = nothing, self._pass_the_save
        modes.remove(self.made_up)
        if self.state.is_own:
            self._replay.files.at_the_last_save(self._release_files)
        else:
            self._release_files()
        self._follow_only(self._twins.load_near())

    def _pass_the_save(self) -> None:
        if self._is_before_the_save:
            self.readings.on_last, self.readings.on_new, self._is_before_the_save = nothing, nothing, False
            modes.remove(self.made_up)
            self._release_files()
            self._twins.load_past()
            self._follow_only([])

    def batch_begins(self) -> None:
        """A later one of the stretch before the forward, as in a validation."""
        if self._twins.are_due():
            self._near_the_save()

    def _follow_only(self, held_back: list[torch.Tensor]) -> None:
        made_up = self.made_up
        self._replay.note_use(())
        made_up.forget([*map(anatomy.local, self._saved_as_they_were()), *self.loop.strategy.scratch()])
        made_up.guard_the_rest(lambda: self._lack("the script uses a result of a step that was skipped"), but=held_back)
        if self.readings.has_borrowed:
            self.worker.doubt("resume", "a rank was killed, and got another rank's numbers for some that it had read")
        made_up.is_paused = not held_back
        if held_back or made_up.uses or (made_up.stretch != IN_STEP and made_up.watched):
            modes.add(made_up)
        else:
            self.marking.close()

    def loop_ends(self) -> None:
        """With no step since the arrival. A final checkpoint was made only here, of what had these names by then."""
        self.look_at_weights()
        self._pass_the_save()
        modes.remove(self.made_up)
        now = self._twins.find()
        for name in self._twins.loaded.keys() & now.keys() if self.receipt.notes.get("has_ended") else ():
            if now[name].untyped_storage() is not self._twins.loaded[name]():
                self._lack(f"`{name.removeprefix('<module>.')}` was saved when it belonged to the next training")

    def reach(self, place: Place) -> None:
        """A call of the first step after the arrival."""
        if self._may_be_ahead and (name := self._twins.first_moved()):
            self._lack(f"the step that failed may have moved `{name.removeprefix('<module>.')}` along already")
        self._may_be_ahead &= place != self.saved.get("place")
        self._load_totals(place)
        if place[1] == "backward":
            uncleared, self._uncleared = self._uncleared, []
            if any(
                each.grad is not None and each.grad is then() and version_of(each.grad) == at
                for each, then, at in uncleared
            ):
                self._lack("gradients that the script does not clear would count in the next step")

    def _load_totals(self, place: Place) -> None:
        self._totals.load(place)
        if place[1] == "update" and (lost := self._totals.lost()):  # a running mean is made anew before it is used
            why = f"the step that failed may have added to `{next(iter(lost)).removeprefix('<module>.')}` already"
            self.made_up.add(lost)
            self.made_up.guard(lost.values(), lambda: self._lack(why))

    def _at_the_point_of_the_save(self, found: dict[str, torch.Tensor]) -> None:
        if self._saved_in != BEFORE_FORWARD:
            self._release_files()
        for name, version in self.saved.get("versions", {}).items():
            tensor, twin = found.get(name), self.saved["followers"][name]
            is_made_up = name in self._twins.wanted or self.made_up.mark_of(tensor) or not tier.is_plain(tensor)
            is_behind = tensor is not None and not is_made_up and 0 <= version_of(tensor) < version
            is_behind &= not name.endswith(".num_batches_tracked")  # the step that failed may have counted already
            if is_behind and tensor is not None and tensor.shape == twin.shape and not tensor.cpu().equal(twin):
                self._lack(f"the training has written to `{name.removeprefix('<module>.')}`, which cannot be restored")
        copied = (name for name in self.saved.get("followers", {}) if ".state." in name and name not in found)
        if next(copied, None):
            self._lack("the script keeps a copy of the optimizer's state")
        now = followers.outline(self.loop.site)
        for name, value in self.saved.get("outline", {}).items():
            if name not in self.saved["attributes"] and now.get(name) != value:
                self._lack(f"the training has changed the model's `{name}`")

    def _check_killed_ranks(self) -> None:
        """One with a seed of its own is where the replay has brought it. The others can tell whether that is right."""
        if loop_state.are_all_there(Path(self.receipt.path)):
            return
        elsewhere, lost = peers.largest(rng.doubts(self.state.random), self.loop.strategy.memory.where)
        if elsewhere and lost:
            detail = "the random state of a rank that was killed is lost, so it may draw other samples"
            self.worker.write(Lossy("resume", detail, self.receipt.step))
