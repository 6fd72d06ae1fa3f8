"""A batch without gradients, in one call of a framework's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map

from safelaunch.agent.remedies.micro_batch import Part
from safelaunch.agent.remedies.stand_in import made_real
from safelaunch.agent.runtime.batch import Batch
from safelaunch.agent.step import outputs
from safelaunch.agent.step.executor import Executor, Pass
from safelaunch.core.rungs import Treatment


class EvaluationPass(Pass):
    """In this pass, `run` returns the loss or None, and then results that have a row for each row of its inputs."""

    def __init__(self, executor: Executor, batch: Batch, inputs: Any, run: Callable[[Any], tuple[Any, ...]]) -> None:
        super().__init__(executor, batch, lambda part: 0.0 if (loss := run(part)[0]) is None else loss)
        self._inputs, self._run = inputs, run

    def plain(self) -> Any:
        return self._run(self._inputs)

    def treated(self, treatment: Treatment) -> Any:
        parts = self.executor.divide(Part(self.batch, range(self.batch.rows)), treatment)
        results = []
        for part in [*self.executor.fillers(parts, treatment), *parts]:
            self.worker.enter("eval")
            with self.strategy.apart(), self.executor.applied(treatment):
                results.append(tree_map(made_real, tuple(self._run(part.inputs()))))
        self.parts, rows, results = [len(p.rows) for p in parts], [p.rows for p in parts], results[-len(parts) :]
        loss = outputs.join([result[0] for result in results], rows, [part.weight for part in parts])
        shares = [size / self.batch.rows for size in self.parts]

        def join(*pieces: Any) -> Any:
            return outputs.join(pieces, rows, shares, group=self.batch.group, otherwise=torch.cat)

        return loss, *tree_map(join, *(result[1:] for result in results))

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[bool]:
        self.worker.enter("eval")
        with super().salvaging() as redoable:
            yield redoable
