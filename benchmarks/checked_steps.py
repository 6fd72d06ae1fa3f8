"""A script for `checks`: the rows differ in their number of labels."""

import functools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "jobs"))

import common
import tiny

from safelaunch.agent.runtime.patching import wrap
from safelaunch.agent.step.check import Checker

chosen, spent = common.options(layers=2, width=48, vocabulary=64, dropout=0.0, lengths=(96, 128), steps=10_000), []


counting = []  # the time for a batch's labels, which the split needs for its weights anyway


class WithLoss(tiny.Tiny):
    def forward(self, ids, labels):
        return tiny.loss_of(super().forward(ids), labels)


def timed(into, original, *args, **kwargs):
    began = time.thread_time()
    try:
        return original(*args, **kwargs)
    finally:
        into.append(time.thread_time() - began)


def counting_first(original, checker, batch, *args):
    if weighting := checker.planner.weighting:
        timed(counting, weighting.rule.counts, batch)
    return original(checker, batch, *args)


for name in ("before_treating", "note_results", "weigher"):
    wrap(Checker, name, functools.partial(timed, spent))
wrap(Checker, "before_treating", counting_first)
model, data = WithLoss(chosen), common.samples(chosen)
optimizer, batches = tiny.optimizer(chosen, model), [common.collate(data[start : start + 8]) for start in range(32)]
began = time.thread_time()
for step in range(chosen.steps):
    batch = batches[step % len(batches)]
    model(batch["input_ids"], batch["labels"]).backward()
    optimizer.step()
    optimizer.zero_grad()
seconds = time.thread_time() - began
common.note(
    chosen,
    "checked",
    steps=chosen.steps,
    step=seconds / chosen.steps,
    share=sum(spent + counting) / seconds,
    counting=sum(counting) / seconds,
)
