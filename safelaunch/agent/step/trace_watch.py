"""Watches the real passes of a job that spills for traces, before any of them is tried in parts or run twice."""

from __future__ import annotations

from safelaunch.agent.remedies import Site
from safelaunch.agent.runtime import traces


class TraceWatch:
    """The watch looks at the model from the first forward to the backward that follows it."""

    def __init__(self, site: Site) -> None:
        self._worker, self._strategy = site.worker, site.strategy
        self.is_wanted = False  # a batch has spilled
        self.reason: str | None = None
        self._before: traces.Attributes | None = None

    @property
    def is_watching(self) -> bool:
        return self._before is not None and not self.reason

    def before_forward(self) -> None:
        if self.is_wanted and self._worker.is_spilling and not (self.reason or self._before):
            strategy = self._strategy
            self._before = traces.Attributes(strategy.model, strategy.buffers, is_sharded=strategy.sharded)

    def look(self) -> None:
        if self._before and not self.reason and (name := self._before.change()):
            self.reason = f"the model's `{name}` changes in the course of a pass"

    def after_backward(self) -> None:
        self.look()
        self._before = None

    def found(self) -> str | None:
        return self.reason or traces.listeners(self._strategy.model)
