"""What keeps a hand-written loop from being replayed. Each function gives the reason, or None."""

from __future__ import annotations

from typing import Any

from safelaunch import api
from safelaunch.agent.adapters.handwritten.readings import MOST_VALUES, Readings
from safelaunch.agent.adapters.handwritten.sightings import Sightings
from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import anatomy
from safelaunch.agent.step.trace_watch import TraceWatch
from safelaunch.core import words


def at_the_start(site: Site) -> str | None:
    worker, strategy = site.worker, site.strategy
    if not (worker.policy.resume_loops or api.registered is not None):
        return "the recipe has `resume_loops: false`"
    if not (worker.policy.rescue or worker.policy.timed_share):
        return "the recipe switches all checkpoints off"
    if "resume" in worker.remedies.barred:
        return words.RESUME_FAILED
    if strategy.has_uneven_ranks():
        return "its ranks may take unequal numbers of steps, under `Join`"
    stepped = anatomy.stepped(strategy.optimizers)
    if len(strategy.optimizers) > 1 and (strategy.sharded or len(set(stepped)) < len(stepped)):
        return "several optimizers share its weights"
    has_others = len(strategy.parameters) > len(list(strategy.model.parameters()))
    return (
        "it trains more than one model on several ranks or GPUs" if has_others and strategy.name != "single" else None
    )


def without_a_forward(optimizer: Any) -> str | None:
    """Such a step is not counted. After the last batch of an epoch it may find nothing to do."""
    has_work = any(each.grad is not None for each in anatomy.stepped([optimizer]))
    return "its optimizer steps without a call of the model" if has_work else None


def after_a_step(watch: TraceWatch, readings: Readings, seen: Sightings, *, has_closure: bool) -> str | None:
    if seen.is_in_parallel:
        return "it trains in several threads"
    if has_closure:
        return "its optimizer calls the model itself"
    if api.registered is not None:
        return None
    if len(readings.values) > MOST_VALUES:
        return "the script has read more numbers than safelaunch can keep"
    return f"each forward changes `{watch.other}`, which cannot be saved" if watch.recur and watch.other else None
