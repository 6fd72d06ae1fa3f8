"""Work beside the training pass, such as a second model or generation. Without gradients, it is split by its rows."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from safelaunch.agent.checkpoint import saves
from safelaunch.agent.runtime import anatomy, device, failures, peers, traces
from safelaunch.agent.runtime.batch import Batch, call
from safelaunch.agent.runtime.patching import replaced
from safelaunch.agent.runtime.rng import Draws
from safelaunch.agent.runtime.worker import Worker
from safelaunch.agent.step import backward, outputs
from safelaunch.agent.step.arming import Kind, arming_of
from safelaunch.core import checking, in_place, interruptions
from safelaunch.core.checking import is_a_turn
from safelaunch.core.records import Checked, Failure, Lossy, Treated, Unverified
from safelaunch.core.rungs import Treatment

Join = Callable[[Sequence[torch.Tensor]], torch.Tensor]
Probe = Callable[[nn.Module, Callable[[], Any]], Any]
_ONE_ROW = "only one sample fits, so it cannot be seen whether the samples depend on each other"
_HELPED = "its stopping criteria or logits processors may look at the whole batch"
_COUPLED = "its samples depend on each other"
_LISTED = "it returns a list whose length depends on the samples"
_NO_ROWS = "it returns a tensor that does not have one row for each sample"


class _Unsplittable(Exception):
    """It says why."""


class Inference:
    """An inference is one module's calls from outside the training pass. A failure there is never the batch's."""

    is_running = False  # one of them, on the training thread

    def __init__(self, worker: Worker, name: str, probe: Probe | None = None) -> None:
        """`probe` gives what a check is to compare of a call, where its result will not do."""
        self.worker, self.arming, self.name = worker, arming_of(worker), name
        self._kinds = Kind(name), Kind(name, trains=True)
        self._probe, self._calls, self._splits = probe, 0, 0
        self._trace: str | None = None  # that a call has been seen to leave
        self._is_trainable: bool | None = None
        self._part_tokens: int | None = None
        self._batch_tokens = 0  # of the last call that spilled and drew no random numbers
        self._is_announced = True
        self._dimensions = outputs.Dimensions()
        self._doubts: set[str] = set()  # that have been recorded
        self.has_helpers = False  # the call in hand runs code of the script's that no check sees

    def run(
        self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, join: Join = torch.cat
    ) -> Any:
        is_elsewhere = threading.get_ident() != self.arming.thread or backward.state.running
        if Inference.is_running or is_elsewhere or torch.jit.is_tracing():
            return function(*args, **kwargs)
        inputs, has_graph, batch = {**dict(enumerate(args)), **kwargs}, False, None
        with self.worker.guard("other models"):
            self._is_trainable = _needs_graph(module.parameters()) if self._is_trainable is None else self._is_trainable
            has_graph = torch.is_grad_enabled() and (self._is_trainable or _needs_graph(outputs.leaves(inputs)))
            batch = None if has_graph else Batch(inputs)
        armed = self.arming.beside(self._kinds[has_graph], inputs, self._note_overflow)
        with replaced(Inference, "is_running", True), armed:
            if batch is None:
                return function(*args, **kwargs)
            return self._until_it_fits(module, functools.partial(call, function), batch, join)

    def _note_overflow(self, is_too_dear: bool) -> None:
        if is_too_dear and self._batch_tokens > 1 and "eval_batch" in self.worker.policy.remedies:
            self._part_tokens, self._is_announced = self._batch_tokens // 2, False
            self._kinds = Kind(self.name), self._kinds[1]

    def _until_it_fits(self, module: nn.Module, run: Callable[[Any], Any], batch: Batch, join: Join) -> Any:
        memories = self.arming.memories or device.in_use()
        draws, failure = Draws(memory.where for memory in memories), None
        run = functools.partial(self._watched, module, run)
        while True:
            rows = min(batch.rows, max(1, (self._part_tokens or batch.shape.tokens) // batch.length))
            try:
                if rows < batch.rows and batch.is_splittable and not self._trace:
                    with self._refusing_errors():
                        return self._in_parts(module, run, batch, rows, join, draws)
                with peers.alone() if failure else contextlib.nullcontext():
                    result = run(batch.inputs)
                if self.worker.is_spilling:
                    is_exact = not (draws.have_moved() or self.has_helpers or self._obstacle(module))
                    self._batch_tokens = batch.shape.tokens * is_exact
                return result
            except (_Unsplittable, peers.CollectiveInPass) as why:
                self.worker.tell(f"{self.name} cannot be split: {why}")
                if failure:
                    raise failure from None
                self._part_tokens, self._batch_tokens = None, 0
            except Exception as error:
                failure = error
                if not self._answer(error, module, batch, rows, memories[0]):
                    raise
            draws.rewind()
            memories[0].release()

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """One that is the script's own comes again when the batch runs whole."""
        try:
            yield
        except (_Unsplittable, peers.CollectiveInPass):
            raise
        except Exception as error:
            interruptions.pass_on(error)
            if failures.is_failed_allocation(error) or failures.recorded(error):
                raise
            self._refuse(f"a part has raised {error!r:.200}")

    def _watched(self, module: nn.Module, run: Callable[[Any], Any], inputs: Any) -> Any:
        """The first calls and the large ones show whether a call leaves traces, also when it is cut short."""
        self._calls += 1
        is_careful = not self._probe and (self._calls < 3 or self.worker.is_spilling or bool(self._part_tokens))
        attributes = given = None
        with self.worker.guard("other models"):
            attributes = traces.Variables(module).with_tensors(copies=False) if is_careful and not self._trace else None
            given = traces.Inputs(outputs.leaves(dict(inputs)), is_careful=is_careful)
        try:
            return run(inputs)
        finally:
            with self.worker.guard("other models"):
                if attributes and (name := next(iter(attributes.changes()), None)):
                    self._trace = f"it changes its `{name}`"
                if given and given.have_changed():
                    self._trace = "it changes its input in place"

    def _obstacle(self, module: nn.Module) -> str | None:
        """Against running a call again, or in parts."""
        if any(anatomy.local(parameter) is not parameter for parameter in module.parameters()):
            return "it is sharded"
        if torch.is_grad_enabled() and _needs_graph(module.parameters()):
            return "it has gradients"
        return self._trace or traces.listeners(module)

    def _answer(self, error: Exception, module: nn.Module, batch: Batch, rows: int, memory: device.Host) -> bool:
        worker = self.worker
        if failures.recorded(error) or not failures.is_failed_allocation(error):
            return False
        with worker.during("eval"):
            diagnosis, text = failures.diagnose(worker, error)
        interruptions.pass_on(error)
        if (diagnosis.kind == "device_oom") != (memory.name == "cuda"):
            return False
        loop = worker.loop
        can = worker.offered(loop.status.can if loop else ())
        record = Failure(diagnosis, text, loop.footprint(diagnosis.device) if loop else None, None, can=can)
        failures.record(worker, error, record)
        if why := self._obstacle(module):
            worker.tell(f"{self.name} cannot be run again: {why}")
        if why or not (worker.policy.redo and batch.is_splittable):
            return False
        may_help = memory.name == "cuda" or worker.phase == "forward"  # then there are activations to move
        is_armed = may_help and self.arming.after_failure(self._kinds[0], batch.inputs, self._note_overflow)
        now = in_place.Situation(worker.policy, worker.remedies, frozenset(can), worker.stage, diagnosis.step or 0)
        decision = now.after_inference(self.name, batch.shape, rows, is_armed=is_armed)
        if decision:
            worker.write(decision)
            self._part_tokens = decision.treatment.part_tokens if decision.treatment else self._part_tokens
            self._is_announced = False
        return bool(decision)

    def _in_parts(
        self, module: nn.Module, run: Callable[[Any], Any], batch: Batch, rows: int, join: Join, draws: Draws
    ) -> Any:
        if batch.wants_cache and not self._probe:
            raise _Unsplittable("the script goes on with its key-value cache")
        parts = [range(start, min(start + rows, batch.rows)) for start in range(0, batch.rows, rows)]
        with peers.alone(), saves.noting_saves(self._note_save):
            results = [run(batch.take(parts[0]))]
            if getattr(results[0], "beam_indices", None) is not None:
                self._trace = "it returns the numbers of its beams, which count the rows"
            if "micro_batch" in self.worker.remedies.barred and any(map(outputs.is_cache, outputs.leaves(results[0]))):
                self._trace = "the script may go on with its key-value cache"
            if self._trace:
                raise _Unsplittable(self._trace)
            doubt = "it draws random numbers" if draws.have_moved() else None
            doubt = doubt or self._doubt(module, run, batch, parts[0], results[0])
            doubt = doubt or (_HELPED if self.has_helpers else None)
            if doubt and not self.worker.policy.lossy_split:
                raise _Unsplittable(doubt)
            results += [run(batch.take(part)) for part in parts[1:]]
        found = [self._dimensions.leaves(result, len(part)) for result, part in zip(results, parts)]
        if len(set(map(len, found))) > 1:
            raise _Unsplittable(_LISTED)
        columns = zip(*found)
        whole = outputs.rebuilt(results[0], iter([_joined(pieces, parts, join) for pieces in columns]))
        if not self._is_announced:
            self._is_announced, figures = True, (Treatment(self._part_tokens), len(parts), rows)
            self.worker.write(Treated(self._step, batch.shape, *figures, is_accounted_for=True))
        if doubt and doubt not in self._doubts:
            self._doubts.add(doubt)
            kind = Unverified if doubt in (_ONE_ROW, _HELPED) else Lossy
            self.worker.write(kind("micro_batch", f"{self.name} is split, though {doubt}", self._step))
        return whole

    def _note_save(self, name: str) -> None:
        self.worker.doubt("micro_batch", f"the script saved {name} from only a part of a batch")

    @property
    def _step(self) -> int:
        return self.worker.loop.status.step if self.worker.loop else 0

    def _doubt(
        self, module: nn.Module, run: Callable[[Any], Any], batch: Batch, rows: range, together: Any
    ) -> str | None:
        """In the 1st, 2nd, 4th... split, the last row of a part must come out the same when it runs alone."""
        self._splits += 1
        if not is_a_turn(self._splits):
            return None
        if len(rows) < 2:
            if not self._probe and _has_a_list_of_one(together):
                self._refuse(_LISTED)
            return _ONE_ROW if self._splits == 1 else None
        if self._probe:
            together, alone = (self._probe(module, functools.partial(run, batch.take(rows[-n:]))) for n in (2, 1))
        else:
            alone = run(batch.take(rows[-1:]))
        together, alone = self._dimensions.leaves(together, len(rows)), self._dimensions.leaves(alone, 1)
        if len(together) != len(alone):
            self._refuse(_LISTED)
        tensors = [(a, b) for a, b in zip(together, alone) if isinstance(a, torch.Tensor)]
        if any(both.shape[:1] == one.shape[:1] for both, one in tensors):
            self._refuse(_NO_ROWS)
        error = max((_error(both[-len(one) :], one) for both, one in tensors), default=0)
        used = [*module.parameters(), *(both for both, _ in tensors)]
        kind = "cuda" if any(each.is_cuda for each in used) else "cpu"
        is_half = torch.is_autocast_enabled(kind) or any(each.element_size() <= 2 for each in used)
        has_passed = error <= (checking.COARSE if is_half or device.uses_tf32(module, kind) else checking.FINE)
        self.worker.write(Checked(self._step, ("eval_batch",), min(error, 1e9), has_passed, evaluating=True))
        if not has_passed:
            if self._splits > 1:
                self.worker.write(Lossy("micro_batch", f"{self.name} was split, though {_COUPLED}", self._step))
            self._refuse(_COUPLED)
        return None

    def _refuse(self, why: str) -> NoReturn:
        self._trace = why
        raise _Unsplittable(why)


def _has_a_list_of_one(output: Any) -> bool:
    inner = output.values() if isinstance(output, dict) else output if isinstance(output, (list, tuple)) else ()
    return (isinstance(output, list) and len(output) == 1) or any(map(_has_a_list_of_one, inner))


def _needs_graph(tensors: Iterable[Any]) -> bool:
    return any(getattr(tensor, "requires_grad", False) is True for tensor in tensors)


def _error(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape or not first.is_floating_point():
        return 0.0 if first.equal(second) else math.inf
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return float((first - second).norm(dtype=torch.float64) / second.norm(dtype=torch.float64).clamp(min=1e-30))


def _joined(pieces: Sequence[Any], parts: Sequence[range], join: Join) -> Any:
    first = pieces[0]
    if not isinstance(first, torch.Tensor):
        if outputs.is_cache(first):
            return outputs.LostCache()
        if first is None or (isinstance(first, (str, bool)) and len(set(pieces)) == 1):
            return first
        raise _Unsplittable(f"it returns a {type(first).__name__}")
    lines = first.ndim and len(first) // len(parts[0])  # generation may return several for each row
    if not lines or any(len(piece) != lines * len(part) for piece, part in zip(pieces, parts)):
        raise _Unsplittable(_NO_ROWS)
    return join(pieces)
