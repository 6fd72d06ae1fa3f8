"""The steps of training and evaluation in parts, with the logs and the outputs of the whole batch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.adapters.lightning.clearing import Clearing
from safelaunch.agent.adapters.lightning.means import is_monitored, taken_back_on_failure
from safelaunch.agent.adapters.lightning.tallies import Entries, Tallies
from safelaunch.agent.loop import Loop
from safelaunch.agent.runtime import own_code, places
from safelaunch.agent.runtime.patching import nothing, replaced
from safelaunch.agent.step import backward
from safelaunch.agent.step.any_batch import WEIGHTLESS, AnyBatch, Traces
from safelaunch.agent.step.joining import Joiner


class Steps:
    """These stand in for the module's steps, and hand their batches to the loop."""

    def __init__(self, loop: Loop, trainer: Any) -> None:
        self.loop, self.trainer, self.module = loop, trainer, trainer.lightning_module
        self.metrics = _metrics_of(self.module, trainer.callbacks)
        self._tallies = Tallies(self.module, self.metrics)
        self._joiners = {True: loop.training.joiner, False: loop.evaluation.joiner}  # by whether it trains
        by_callback = any(reads(each.on_train_batch_end, 3) for each in trainer.callbacks)
        self._reads_outputs = by_callback or reads(self.module.on_train_batch_end, 1)

    def _counts(self, key: Any) -> bool:
        """What a training step returns beside its loss goes only to the hooks."""
        is_returned = not isinstance(key, (Entries, _Size))
        return not isinstance(key, _Logged) and (not is_returned or self._reads_outputs or not self.trainer.training)

    def _joined(self, whole: AnyBatch, key: Any) -> Any:
        pieces = whole.by_part(key)
        joiner = self._joiners[self.trainer.training] if self._counts(key) else Joiner(nothing)
        return joiner.join(_name(key), pieces) if pieces[1:] else pieces[0].value

    def closure(self, original: Callable[..., Any], kwargs: dict[str, Any], optimizer: Any, index: int) -> Any:
        closure = original(kwargs, optimizer, index)
        closure.closure = functools.partial(self._train, closure._zero_grad_fn, closure._backward_fn, kwargs, optimizer)
        return closure

    def _train(self, zero_grad: Any, run_backward: Any, kwargs: dict[str, Any], optimizer: Any) -> Any:
        automatic = self.trainer.fit_loop.epoch_loop.automatic_optimization
        whole, results = AnyBatch(kwargs["batch"]), self.trainer._results
        clearing = Clearing(self.loop, automatic, zero_grad, optimizer)

        def run(part: Any) -> Any:
            with self._recorded(whole, part, results) as made:
                with clearing.after(is_whole=whole.is_all(part)):
                    result = whole.call(lambda batch: automatic._training_step({**kwargs, "batch": batch}), part)
                if not backward.state.sketch and part is not whole.whole:
                    names = {str(key) for key, value in made.items() if _is_logged_mean(key, value)}
                    self.loop.training.checker.note_logged(names)
                if result.closure_loss is not None and run_backward and torch.is_grad_enabled():
                    run_backward(result.closure_loss)
                made.update(result.extra if result.loss is not None else {None: None})
            return 0.0 if result.loss is None else result.loss

        with torch.enable_grad(), self._tallies.of_batch():
            loss = self.loop.train(whole.batch, whole.whole, run)
        clearing.finish()
        returned = self._log(whole, results)
        if not self.trainer.fit_loop._should_accumulate():
            self.loop.before_update()
        return automatic.output_result_cls(None if None in returned else loss, extra=returned)

    def evaluate(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        whole, results, start = AnyBatch(batch), self.trainer._results, self._traces()

        def run(part: Any) -> tuple[Any]:
            weight, weighting, rows = backward.state.weight, self.loop.evaluation.planner.weighting, whole.rows(part)
            if weight is None:  # not a trial
                weight = (weighting.of(whole.batch, rows) if weighting else 1) or WEIGHTLESS
                if part is not batch and 0 in rows:  # a redo begins with the first row again
                    start.undo()
                    whole.forget()
            with backward.weighted(weight), self._recorded(whole, part, results) as made:
                output = made[None] = whole.call(lambda rows: step(rows, *args), part)
            found = {**made, **output} if isinstance(output, Mapping) else made
            numbers = {name: value for name, value in found.items() if _is_one_number(value)}
            names = [name for name in numbers if isinstance(name, _Logged) or "loss" in str(name)]
            names.sort(key=lambda name: "loss" not in str(name))
            if sketch := backward.state.sketch:
                logged = (name for name in names[1:] if isinstance(name, _Logged))
                sketch.numbers.update({str(name): (float(numbers[name]), _reduction(name)) for name in logged})
            elif part is not batch:
                self.loop.evaluation.checker.note_names(set(map(str, names)), may_stop=0 in rows)
            return (numbers[names[0]] if names else None,)

        self.loop.evaluate(whole.batch, batch, run)
        return self._log(whole, results)[None]

    def _traces(self) -> Traces:
        return Traces(self.metrics.values(), (value for value in vars(self.module).values() if type(value) is list))

    @contextlib.contextmanager
    def _recorded(self, whole: AnyBatch, part: Any, results: Any) -> Iterator[dict[Any, Any]]:
        """For a part, `self.log` is put off until the batch is through. So is any call that waits for other ranks."""
        made: dict[Any, Any] = {}
        is_whole, at_once = whole.is_all(part), getattr(results, "log", nothing)

        def log(fx: str, name: str, value: Any, **options: Any) -> None:
            if is_whole and not (options.get("sync_dist") and options.get("on_step")):
                at_once(fx, name, value, **options)
                return
            turn = sum(isinstance(key, _Logged) and (key.fx, key.name) == (fx, name) for key in made)
            made[_Logged(fx, name, turn, options)] = value.detach() if torch.is_tensor(value) else value
            size = options.get("batch_size")
            made[_Size(fx, name, turn)] = size if size is None or part is whole.whole else int(size)

        logged = torch.compiler.disable(log) if self.loop.strategy.compiled else log
        with (
            self._traces().kept_if(whole.counts(part)),
            taken_back_on_failure(results) if is_whole else contextlib.nullcontext(),
            contextlib.nullcontext() if part is whole.whole else self._tallies.of_part(len(whole.rows(part)), made),
            contextlib.nullcontext() if results is None else replaced(results, "log", logged),  # none in `predict`
        ):
            yield made
        whole.keep(part, made)
        if sketch := backward.state.sketch:
            sketch.results = {_name(key): value for key, value in made.items() if self._counts(key)}
            if self.trainer.training:
                sketch.logged = {_log_name(key): each for key, each in made.items() if _is_logged_mean(key, each)}
            sketch.joiner = self._joiners[self.trainer.training]

    def _log(self, whole: AnyBatch, results: Any) -> dict[Any, Any]:
        """Returns what the step gave back besides."""
        returned = {}
        for key in whole.names():
            if isinstance(key, Entries):
                getattr(self.module, key.name).extend(self._joined(whole, key))
            elif isinstance(key, _Logged):
                value, size = self._logged(whole, key), self._joined(whole, _Size(key.fx, key.name, key.turn))
                results.log(key.fx, key.name, value, **{**key.options, "batch_size": size})
            elif not isinstance(key, _Size):
                returned[key] = self._joined(whole, key)
        return returned

    def _logged(self, whole: AnyBatch, key: _Logged) -> Any:
        pieces, reduce, worker = whole.pieces(key), _reduction(key), self.loop.worker
        if len(pieces) > 1 and torch.is_tensor(pieces[-1]) and reduce in ("sum", "max", "min"):
            return getattr(torch, reduce)(torch.stack(pieces))
        if not (len(pieces) > 1 and self.trainer.training and _is_logged_mean(key, pieces[-1])):
            return whole.joined(key)
        value, is_off = self.loop.training.joiner.join_logged(_log_name(key), whole.by_part(key))
        if is_off:
            text = f"the `{key}` that is logged for a split batch is the mean over its parts, and may differ a little"
            worker.doubt("micro_batch", text) if is_monitored(self.trainer, key.name) else worker.tell(text)
        return value


@dataclass(frozen=True)
class _Logged:
    fx: str
    name: str
    turn: int  # a step may log one name several times
    options: dict[str, Any] = field(compare=False)

    def __str__(self) -> str:
        return f"{self.name} (call {self.turn + 1})" if self.turn else self.name


@dataclass(frozen=True)
class _Size:
    fx: str
    name: str
    turn: int

    def __str__(self) -> str:
        return f"the batch_size of {_Logged(self.fx, self.name, self.turn, {})}"


def _metrics_of(module: Any, callbacks: list[Any]) -> dict[str, Any]:
    """Also those in a plain container or in a callback, which are no submodules."""
    kind, search = getattr(sys.modules.get("torchmetrics"), "Metric", ()), places.Search()
    for owner in (module, *callbacks) if kind else ():
        search.enter(type(owner).__name__, owner)
    seen: set[Any] = set()
    named = (each for name, root in {"": module, **search.metrics}.items() for each in root.named_modules(seen, name))
    metrics = {name: each for name, each in named if isinstance(each, kind) and "_defaults" in vars(each)}
    places.tallied.update({id(each): each for each in metrics.values()})
    return metrics


def _reduction(key: Any) -> str:
    reduce = key.options["reduce_fx"] if isinstance(key, _Logged) else "mean"
    return str(getattr(reduce, "__name__", reduce))


def _is_logged_mean(key: Any, value: Any) -> bool:
    return isinstance(key, _Logged) and _reduction(key) == "mean" and _is_one_number(value)


def _log_name(key: Any) -> str:
    """A step may return a result of the same name."""
    return f"the logged {key}"


def _is_one_number(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() == 1 and value.is_floating_point()


def _name(key: Any) -> str:
    return "the step's result" if key is None else str(key)


def reads(hook: Any, place: int) -> bool:
    """It is the job's own, and uses the argument at this place."""
    code = getattr(hook, "__code__", None)
    return bool(code and own_code.is_own(code.co_filename) and own_code.uses_argument(code, place))
