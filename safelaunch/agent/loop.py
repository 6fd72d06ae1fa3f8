"""The interface between a framework's adapter and the rest of the agent.

An adapter makes a `Loop`, and calls `begin`, then `before_update` before the optimizer writes and `step_ended` when
the step is complete, and at last `end`. It passes batches to a runner, and fills in `saver` if the loop can be resumed.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from safelaunch.agent import device, failures, identity, measure, mistakes, parallel
from safelaunch.agent.checkpoints import chance, tensors
from safelaunch.agent.checkpoints.keeper import Keeper
from safelaunch.agent.checkpoints.past import Draft, Save
from safelaunch.agent.checkpoints.rescuer import Rescuer
from safelaunch.agent.growth import Growth
from safelaunch.agent.passes import peers
from safelaunch.agent.passes.coach import Coach
from safelaunch.agent.passes.evaluator import Evaluator
from safelaunch.agent.remedies import heap, offload_weights, single_tensor, tier
from safelaunch.agent.remedies.offload_state import StateOffload, steps_one_by_one
from safelaunch.agent.remedies.statistics import Statistics
from safelaunch.agent.worker import Worker
from safelaunch.core.memory import Footprint
from safelaunch.core.policy import RUNGS
from safelaunch.core.receipts import Receipt
from safelaunch.core.records import Lossy, Trained, Training

_OFFLOADS = ("offload_idle", "offload_optimizer", "offload_weights")


class Loop:
    framework = "pytorch"

    def __init__(self, worker: Worker, model: nn.Module, optimizers: list[Any], output: Path | None = None) -> None:
        """`model` is the outermost wrapper, and `output` the folder that the job saves to."""
        self.worker = worker
        self.backend = parallel.backend_of(worker, model, optimizers)
        self.model, self.optimizers = self.backend.model, self.backend.optimizers
        self.parameters = self.backend.parameters
        self.memories = list(map(device.of, self.backend.cards()))
        self.memory = self.memories[0]
        self.scales = measure.Scales(self.model, self.memories)
        self.statistics = Statistics(self.model)
        self.compiled = any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules())
        self.lockstep = self.backend.lockstep or worker.remedies.lockstep
        self.reducer = None if self.lockstep else self.backend.reducer()
        self.step = self.first_step = self.treated = 0
        self.total_steps: int | None = None
        self.longest_step = 0.0
        self.facts: dict[str, Any] = dict(self.backend.facts)
        self.store = self._store(output)
        self.keeper, self.rescuer, self.growth = Keeper(self), Rescuer(self), Growth(self)
        self.may_run_ahead = self.backend.may_run_ahead  # of the device, since `draft` is cheap and complete
        self.coach: Coach | None = None  # set where the script's own code runs between forward and backward
        self.evaluator: Evaluator | None = None
        self.masked: frozenset[Any] = frozenset()  # frozen only while a redo leaves them out
        self.can: set[str] = set()
        self.cannot: dict[str, str] = {}
        self._offloads: list[StateOffload] = []
        self._for_this_update = contextlib.ExitStack()
        self._resumed_from: str | None = None
        self._stepped_at = time.monotonic()
        self._take_stock()

    def saver(self, save_tensors: Save) -> Save:
        """Adds the framework's own state, as it is now, to the weights and the optimizer."""
        raise NotImplementedError

    def position(self) -> dict[str, Any]:
        return {"frozen": self.frozen()}

    def draft(self, *, interrupted: bool) -> Draft:
        """Of the last step that the host has finished. `interrupted`: a forward of the next may have run."""
        save = self.backend.saver(self.statistics.as_at_step if interrupted else lambda buffer: buffer)
        return Draft(self.step, self.saver(save), self.position())

    def notes(self, position: dict[str, Any]) -> dict[str, Any]:
        """What a resume needs beyond the checkpoint's files."""
        return {"untrained": tensors.untrained_digest(self.parameters, self.backend), **position}

    def frozen(self) -> list[int]:
        """A script may freeze other layers from step to step, and no framework's checkpoint says which."""
        return [i for i, p in enumerate(self.parameters) if not (p.requires_grad or p in self.masked)]

    def offer_passes(self, unless: str | None) -> None:
        for name in parallel.PASS_RUNGS if unless else ():
            self.offer(name, unless)

    def take_notes(self, receipt: Receipt) -> None:
        """Of a checkpoint that has been loaded."""
        self.freeze(receipt.notes["frozen"])
        if receipt.notes["untrained"] != tensors.untrained_digest(self.parameters, self.backend):
            detail = "the frozen weights that the script made differ from last time"
            self.worker.write(Lossy("resume", detail, receipt.step))

    def check_order(self, first_batch: Any, digest: str | None) -> None:
        """Of the epoch that is being resumed, against that of the batch that it had begun with."""
        if digest not in (None, chance.digest(first_batch)):
            detail = "the data loader gives other batches than before the restart; is a shuffle not seeded?"
            self.worker.write(Lossy("resume", detail, self.step))

    def check_agreement(self, step: int) -> None:
        if self.worker.attempt > 1 and len(set(map(abs, peers.largest([step, -step], self.memory.where)))) > 1:
            raise RuntimeError("safelaunch: the ranks do not see the same checkpoints; their folder must be shared")

    def freeze(self, indices: list[int]) -> None:
        frozen = set(indices)
        for index, parameter in enumerate(self.parameters):
            if parameter.requires_grad == (index in frozen):
                parameter.requires_grad_(index not in frozen)

    def run_backward(self, run: Callable[[], None], roots: Any, *, simple: bool) -> None:
        """Every call of backward in the loop comes through here."""
        run()

    def recover(self) -> None:
        """The loop is ending with an error. An adapter that is to blame for it may ask for a restart instead."""

    def part(self, *, last: bool, probe: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around the forward and backward of one part of a batch."""
        return self.backend.part(last=last, probe=probe)

    def offer(self, name: str, unless: str | None = None) -> None:
        (self.can.discard if unless else self.can.add)(name)
        self.cannot.pop(name, None)
        self.cannot.update({name: unless} if unless else {})

    def _take_stock(self) -> None:
        policy, lockstep = self.worker.policy, self.lockstep
        for name in ("micro_batch", "offload", "max_length"):
            self.offer(name)
        self.offer("allocator", heap.why_not_expandable() if self.memory.name == "cuda" else None)
        if self.memory.name == "cuda" and single_tensor.groups(self.optimizers):
            self.offer("single_tensor")
        self.offer("checkpointing", None if self.scales.blocks else "the model has no repeated blocks")
        self.offer("chunked_loss", None if self.scales.head else "the model has no head over a vocabulary")
        in_step = f"under {self.backend.name} the ranks wait for each other inside the step" if lockstep else None
        self.offer("redo", in_step or (None if policy.redo else "the recipe switches it off"))
        self.offer_checkpoints(None)
        if not self.backend.sharded:
            self.offer("offload_idle")
            whole = not all(map(steps_one_by_one, self.optimizers))
            self.offer("offload_optimizer", "the optimizer cannot step one parameter at a time" if whole else None)
            plain = any(tier.is_plain(parameter) and parameter.ndim == 2 for parameter in self.parameters)
            self.offer("offload_weights", None if plain else "the weights are quantised")
        for name in self.worker.able & {"half_weights"}:
            self.offer(name)
        self._take_backend_offers(unsaved=True)

    def _take_backend_offers(self, *, unsaved: bool) -> None:
        for name, reason in self.backend.offers(unsaved=unsaved).items():
            self.offer(name, reason)

    def offer_checkpoints(self, unless: str | None) -> None:
        policy = self.worker.policy
        self.offer("resume", unless)
        self.offer("rescue", unless or (None if policy.rescue else "the recipe switches it off"))
        self.offer("timed", unless or (None if policy.timed_share else "the recipe switches it off"))

    def _store(self, output: Path | None) -> Path:
        chosen = self.worker.policy.checkpoint_dir
        beside = (output or Path("checkpoints")).resolve()
        parent = Path(chosen).resolve() if chosen else beside.with_name(f"{beside.name or 'output'}.safelaunch")
        return parent / self.worker.folder.root.name

    def footprint(self, card: str | None = None) -> Footprint:
        """Of the card with this index, or else of the one with the least room."""
        named = [memory for memory in self.memories if str(memory.where.index) == card]
        return min(map(self.footprint_on, named or self.memories), key=lambda held: held.room)

    def footprint_on(self, memory: device.Host) -> Footprint:
        held = self.backend.adjusted(measure.footprint(self.worker, memory, self.parameters, self.optimizers))
        held = replace(held, appetite=self.scales.appetite_on(memory), world=identity.place()[1])
        temporaries = single_tensor.temporaries(self.optimizers, memory.where) if self._update_failed() else 0
        return replace(held, grown=self.growth.unexplained(memory, held), temporaries=temporaries)

    def _update_failed(self) -> bool:
        return self.rescuer.is_updating and self.worker.phase == "optimizer"

    def take_settings(self) -> None:
        """Those that a running process can take up."""
        worker = self.worker
        new = {key for key in worker.settings if key not in worker.in_force and key in self.can}
        new &= {"allocator", "single_tensor", *(() if self.backend.sharded else _OFFLOADS)}
        if "allocator" in new and worker.settings["allocator"] == "device":
            heap.expand_segments()
        if new & {"offload_idle", "offload_optimizer"}:
            self._offloads = self._offloads or list(map(self.offload_for, self.optimizers))
            for offload in self._offloads:
                offload.everything = "offload_optimizer" in worker.settings
                offload.sweep()
            if self.memory.name == "cpu" and "allocator" in worker.policy.ladder:
                heap.keep_returning_memory()  # state that comes and goes would leave the heap in pieces
        if "offload_weights" in new:
            offload_weights.apply(worker, self.model)
        worker.in_force.update({key: worker.settings[key] for key in new})
        if new - {"single_tensor"}:
            self.memory.release()
        if new and worker.loop is self:
            self.announce()

    def offload_for(self, optimizer: Any) -> StateOffload:
        return StateOffload(self.worker, optimizer).evict_and_fetch()

    def begin(self, name: str, step: int, total_steps: int | None, resumed_from: str | None = None) -> None:
        worker = self.worker
        self.step = self.first_step = step
        self.total_steps, self._resumed_from = total_steps, resumed_from
        worker.hello()
        chance.note_origins()
        if self.memory.name == "cuda":
            self._begin_on_cards()
        self._take_backend_offers(unsaved=not step)
        self.take_settings()
        self.statistics.note_step()
        self.keeper.begin(name)
        self.rescuer.begin()
        worker.loop = self
        self.announce()
        with worker.guard("checking"):
            mistakes.look_for(self)
        worker.enter("data")
        self._stepped_at = time.monotonic()

    def _begin_on_cards(self) -> None:
        for memory in self.memories:
            device.limit_card(memory.where.index, self.worker.policy)
        if identity.place()[1] > 1:
            peers.watch_for_aborts()

    def announce(self) -> None:
        worker, (rank, world) = self.worker, identity.place()
        left_out = dict.fromkeys(set(RUNGS) - set(worker.policy.ladder), "not in the recipe")
        worker.write(
            Training(
                self.framework,
                self.backend.name,
                self.memory.name,
                step=self.first_step,
                total_steps=self.total_steps,
                resumed_from=self._resumed_from,
                can=tuple(sorted(self.can - left_out.keys())),
                cannot={**self.cannot, **left_out},
                settings=worker.in_force,
                facts=self.facts,
                rank=rank,
                world=world,
                gpu=self.memory.uuid,
                sources=identity.sources(worker.arguments) if rank == 0 else (),
            )
        )

    def before_update(self) -> None:
        """The optimizer is about to write."""
        if not self.rescuer.is_updating:
            self.growth.make_room_for_update()
            self.rescuer.updating()
            if "single_tensor" in self.worker.in_force:
                self._for_this_update.enter_context(single_tensor.applied(self.optimizers))
            self.worker.enter("optimizer")

    def update_ended(self, step: int) -> None:
        self._for_this_update.close()
        self.rescuer.updated(step)

    def step_ended(self, step: int) -> None:
        now = time.monotonic()
        self.longest_step, self._stepped_at = max(self.longest_step, now - self._stepped_at), now
        self.statistics.note_step()
        self.update_ended(step)
        self.worker.enter("data")
        if step == 1 and self.backend.sharded:
            self._take_backend_offers(unsaved=False)
        if step >= self.growth.next_look:
            with self.worker.guard("forecast"):
                self.growth.look()

    def end(self) -> None:
        with self.worker.guard("ending"):
            self.growth.report_progress()
            self.keeper.end()
            self.worker.last = replace(self.footprint(), pending=0), tuple(sorted(self.can))
        self.backend.end()
        self.worker.write(Trained(self.step))
        self.leave()
        self.worker.enter("save")

    def leave(self) -> None:
        self.rescuer.close()
        self.worker.loop = None
        self.worker.in_force = {k: v for k, v in self.worker.in_force.items() if k not in (*_OFFLOADS, "single_tensor")}


@contextlib.contextmanager
def following(worker: Worker) -> Iterator[None]:
    """Around a framework's loop, so that a failure is saved from before the framework tears the model down."""
    earlier = worker.loop  # it stays the current one if a fault keeps the framework's from beginning
    try:
        yield
    except Exception as error:
        with worker.guard("failure"):
            failures.fatal(worker, error)
        raise
    else:
        if worker.loop and worker.loop is not earlier:
            worker.loop.end()
    finally:
        if worker.loop and worker.loop is not earlier:
            worker.loop.leave()
