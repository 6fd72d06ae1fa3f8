"""Resumes a loop that has no resume, by running it from its start with the computing left out.

The script goes through the same batches and reads the same numbers, so its counters, schedules and shuffles come out as
they did. The model only pretends to answer. At the step that was saved, an `Arrival` takes over.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from safelaunch import api
from safelaunch.agent.adapters.handwritten import commands, followers, handovers, readings, scalers
from safelaunch.agent.adapters.handwritten.appends import Appends
from safelaunch.agent.adapters.handwritten.made_up import MadeUp
from safelaunch.agent.adapters.handwritten.model_numbers import KeptNumbers, Listener, has_another_size, note_evaluation
from safelaunch.agent.adapters.handwritten.outlines import Outlines
from safelaunch.agent.adapters.handwritten.pretence import Pretence
from safelaunch.agent.adapters.handwritten.readings import Recital
from safelaunch.agent.adapters.handwritten.script_draws import ScriptDraws
from safelaunch.agent.adapters.handwritten.sightings import Sightings, written_at
from safelaunch.agent.adapters.handwritten.spool import Spool
from safelaunch.agent.checkpoint import draw_marks, files, omissions, stand_ins, store
from safelaunch.agent.checkpoint.loop_state import LoopState
from safelaunch.agent.checkpoint.read_back import read_back_of
from safelaunch.agent.loop import Loop
from safelaunch.agent.runtime import anatomy, modes, places, rng, traces
from safelaunch.agent.runtime.batch import as_batch
from safelaunch.agent.runtime.patching import replaced, wrapped
from safelaunch.agent.step import outputs
from safelaunch.agent.step.planner import situation
from safelaunch.core import receipts
from safelaunch.core.receipts import Receipt
from safelaunch.core.records import Unverified

_OTHER_DATA = "the data that it loads now is not the data that was trained on"


class Replay:
    """A replay answers for the model until the saved step. Where it cannot vouch for the result, it gives up."""

    def __init__(
        self, loop: Loop, receipt: Receipt, model: Callable[..., Any], found: followers.Followers, spool: Spool
    ) -> None:
        self.loop, self.worker, self.receipt, self.followers = loop, loop.worker, receipt, found
        self.state, strategy = LoopState.read(Path(receipt.path)), loop.strategy
        self.saved, self.forwards = self.state.counters, self.state.counters["forwards"]
        self.weights = anatomy.stepped(strategy.optimizers) or strategy.parameters
        self.frozen = strategy.frozen_in(Path(receipt.path))  # the script may move them, as an average in the model
        self.first_buffers = list(anatomy.lasting_buffers(strategy.model).values())  # a forward may replace them
        self.made_up = MadeUp([*self.weights, *strategy.masters()])
        self.made_up.add_buffers(self.first_buffers)
        numbers = self.saved.get("readings", [b"", b""])
        self.readings = Recital(numbers, self.made_up, self.lack)
        if not self.state.is_own:
            self.readings.prefer(spool.read(), self.forwards)
            draw_marks.compare(self.worker, loop.status.rank, self.state.random)
            found.drop_untouched(self.saved)
        weights, outlines = [] if strategy.sharded else strategy.parameters, self.saved.get("outlines")
        self.outlines = Outlines(weights, outlines) if outlines else None
        self.pretence = Pretence(loop.site, model, self.made_up, self.lack)
        self._gradients: dict[Any, Any] = {}
        self._kept: KeptNumbers | None = None  # once a forward has made its attributes
        self._is_doubted = False
        self.has_arrived = False  # what goes wrong from then on may be due to the point of the save
        self.draws = ScriptDraws()
        self.patches = contextlib.ExitStack()
        api.passing_over = True
        self.skipped = {each for each in self.saved.get("skipped", ()) if each <= self.forwards}
        self.patches.enter_context(scalers.replayed(lambda: self.readings.forwards in self.skipped))
        self.patches.enter_context(handovers.noted(self._hand_over))
        since, self.saved_at = (each.stat().st_mtime for each in (self.worker.folder.plan(1), Path(receipt.path)))
        self.files = files.FileGuard(self.saved.get("saves", {}), self.worker.began, self.lack, since=since)
        self.files.before_making = functools.partial(stand_ins.note, self.worker)
        self._commands = commands.Commands(self.files, self.lack, functools.partial(self.worker.doubt, "resume"))
        self._appends = Appends(read_back_of(self.worker).has_earlier_lines, self.files.patches)
        self.marking = contextlib.ExitStack()
        self.marking.enter_context(torch.compiler.set_stance("force_eager"))
        self.marking.enter_context(wrapped(torch.nn.functional, "one_hot", self.made_up.one_hot))
        modes.add(self.made_up)
        self.marking.callback(modes.remove, self.made_up)
        self.worker.enter("resume")

    def lack(self, why: str) -> None:
        """A script that has asked to be resumed is, but is not called exact. So is one that an older release saved."""
        if (api.registered is None and "readings" in self.saved) or not self.worker.policy.lossy_split:
            self.abandon(why)
        if not self._is_doubted:
            self._is_doubted = True
            self.worker.write(Unverified("resume", f"while the finished steps were skipped, {why}", self.receipt.step))

    def _hand_over(self, values: Any, is_leaving: bool) -> None:
        """A copy of the weights is most likely on its way into a file, and those are guarded in this process."""
        given, to = [] if self.made_up.is_paused else outputs.leaves(values), "process" if is_leaving else "thread"
        if any(mark and (is_leaving or not mark.follows_weights) for mark in map(self.made_up.mark_of, given)):
            self.lack(f"the script gives the model's results to another {to}, where they cannot be followed")
        models = (each for each in given if issubclass(type(each), torch.nn.Module))
        if any(self.made_up.mark_of(weight) for model in models for weight in model.parameters()):
            self.lack(f"the script gives the model to another {to}, which would find untrained weights")

    def check_first_batch(self, digest: str | None) -> None:
        if self.state.is_own and self.saved.get("first_batch") not in (None, digest):
            self.abandon(_OTHER_DATA)

    def check_files(self, seen: Sightings) -> None:
        """Steps that were lost, or the next fold, may have saved one again. Lost steps will do so once more."""
        now = {path: written_at(path) for path in self.saved.get("written", {})}
        later = {path: time for path, time in now.items() if time not in (0, self.saved["written"][path])}
        seen.later.update(later)
        others = (group for group in receipts.signed(self.worker.folder) if group[0].loop != self.receipt.loop)
        shared = later.keys() & store.script_files(others)
        if shared and self.receipt.notes.get("has_ended"):
            self.lack(f"the script's {Path(min(shared)).name} has been saved again by a later training")

    def loader_begins(self, count: int, loader: Any) -> None:
        """Dropout draws on the generator that also seeds a shuffle, and it is left out now."""
        if count < len(self.saved["loaders"]):
            rng.restore(self.saved["loaders"][count])
            self.draws.are_right = True
        held = traces.tensors_in(omissions.of_loaders([loader])) if loader.num_workers else ()
        if any(self.made_up.mark_of(tensor) for _, tensor in held):
            self.lack("the loader's workers would keep data that the model has made")

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        with replaced(self.made_up, "is_paused", True):
            yield

    def in_model(self) -> contextlib.AbstractContextManager[None]:
        """A sharding library gathers the weights into tensors that it keeps, and those are no results."""
        return replaced(self.made_up, "is_in_model", not self.loop.strategy.sharded)

    def evaluate(self, run: Callable[[], Any], inputs: Any) -> Any:
        note_evaluation(self.readings)
        listener = Listener(self.made_up, lambda: self.loop.site.variables(*places.of_batch(inputs), inputs))
        with self.unseen(), self.draws.apart(), replaced(readings.now, "in_charge", listener):
            output = run()
        if name := listener.kept_in(but=self.saved.get("attributes", ())):
            self.lack(f"an evaluation keeps numbers in `{name}`, which cannot be given back")
        if has_another_size(self.readings, output):
            self.lack("the size of an evaluation's result depends on the weights")
        return self._marked(output, inputs)

    def _marked(self, output: Any, inputs: Any) -> Any:
        """Only tensors can be followed. A model may also hand its inputs back."""
        found, given = outputs.leaves(output), set(map(id, outputs.leaves(inputs)))
        for each in found:
            if not (each is None or torch.is_tensor(each) or outputs.is_cache(each) or id(each) in given):
                self.lack("the model returns numbers, text or objects, which cannot be given back")
        self.made_up.add(found)
        if names := self.saved.get("attributes"):
            self._kept = self._kept or KeptNumbers(self.loop.site.variables(), names)
            self._kept.give_back(self.readings)
        return output

    def forward(self, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.worker.enter("resume")
        self.check_course()
        self.readings.advance(count)
        self._appends.forward_begins()
        self._commands.look()
        self.files.forwards, self.made_up.lacks_gradients = count, False
        self.note_use((args, kwargs))
        self.draws.are_right = False
        with self.unseen(), self.draws.apart():
            is_checked = count == self.forwards and self.state.is_own
            if count > self.forwards or (is_checked and rng.digest((args, kwargs)) != self.saved["inputs"]):
                self.abandon(_OTHER_DATA)
            shapes = self.outlines.shapes_of(count) if self.outlines and self.state.is_own else None
            output = self.pretence.output(as_batch(args, kwargs), shapes)
        return self._marked(output, (args, kwargs))

    def check_course(self) -> None:
        """As a forward begins."""
        if not self.readings.is_complete and self.state.is_own and not api.is_asked:
            self.lack("the script takes another course than it did")

    def note_use(self, values: Any) -> None:
        """They go into the model, or into backward."""
        if self.made_up.has_shaped:
            self.lack("the script picks values by the model's results, so their number is not known")
        if self.made_up.has_compared:
            self.lack("the script compares the model's results or weights")
        if self.made_up.is_carried(values):
            self.lack("the script carries a result of the model from step to step")

    def backward(self, roots: Any) -> None:
        """The weights get gradients of nought, so that what the script does with those can be followed.

        So do those that no optimizer has. Their gradients add up from step to step, and may count in a clipping."""
        self.note_use(roots)
        strategy = self.loop.strategy
        self.made_up.lacks_gradients = strategy.sharded
        trained = [
            each
            for place, each in enumerate([] if strategy.sharded else strategy.parameters)
            if each.requires_grad and (not self.outlines or self.outlines.had_gradient(place, self.readings.forwards))
        ]
        with self.unseen():
            for weight in (each for each in trained if each.grad is None):
                weight.grad = torch.zeros_like(weight)
        self.made_up.add([weight.grad for weight in trained if not self.made_up.mark_of(weight.grad)])

    def update_begins(self) -> None:
        """The optimizer finds no gradients, and so has no work."""
        self.made_up.lacks_gradients = False
        self._gradients = {each: each.grad for each in self.weights if each.grad is not None}
        self.note_use(list(self._gradients.values()))
        for weight in self._gradients:
            weight.grad = None

    def update_ended(self) -> None:
        while self._gradients:
            weight, gradient = self._gradients.popitem()
            weight.grad = gradient

    def release_files(self, kept: list[str]) -> Path | None:
        """As `FileGuard.clear_away`."""
        self._commands.look()
        lacking = self.files.clear_away(kept, self.saved_at)
        stand_ins.release(self.worker)
        return lacking

    def abandon(self, why: str) -> NoReturn:
        readings.now.in_charge = None
        self.patches.close()
        self.marking.close()
        self.files.clear_away([])
        stand_ins.release(self.worker)
        groups = self.loop.checkpoints.store.groups()
        certain = (group[0] for group in groups if not group[0].is_tentative and receipts.is_whole(group))
        earlier = next(certain, None) if self.has_arrived and self.receipt.is_tentative else None
        if earlier:
            self.worker.tell(f"the last checkpoint cannot be used, so the job goes back to step {earlier.step}: {why}")
        else:
            self.worker.tell(f"the job cannot be resumed, and starts again from step 0: {why}")
        for first in (group[0] for group in groups if group[0].is_tentative or not earlier):
            receipts.withdraw(self.worker.folder, first)
        self.loop.withdraw_checkpoints(why)
        self.loop.status.is_updating = False  # or the restart would wait for the step to end
        self.worker.write(situation(self.loop.site, ()).after_replay(has_another=bool(earlier)))
        self.loop.rescuer.restart_and_wait(RuntimeError(why))
