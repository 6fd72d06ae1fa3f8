import pytest
import torch
from torch import nn

from safelaunch.agent.loop import Loop
from safelaunch.agent.runtime.batch import Batch
from safelaunch.core import journal
from safelaunch.core.records import Lossy


@pytest.mark.parametrize("cuts_what_is_left", [False, True])
def test_tokens_that_a_redo_cuts_again_are_counted_once(worker_with, cuts_what_is_left):
    loop = Loop(worker_with(max_dropped=1.0), nn.Linear(1, 1), [])
    truncation, batch = loop.training.truncation, Batch({"input_ids": torch.ones(1, 1000, dtype=torch.long)})
    shorter = truncation.cut(batch, 400)
    assert truncation.cut(shorter if cuts_what_is_left else batch, 100).length == 100
    records = [entry.record for entry in journal.select(journal.read(loop.worker.folder.journal), Lossy)]
    assert [(record.dropped_tokens, record.run_tokens) for record in records] == [(600, 1000), (300, 1000)]
