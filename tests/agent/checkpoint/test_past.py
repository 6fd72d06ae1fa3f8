from collections import Counter
from types import SimpleNamespace

import torch

from safelaunch.agent.checkpoint.past import Snapshot


def test_what_the_next_step_changes_is_kept_as_it_was():
    state = {"tokens": 5, "count": torch.tensor(2), "losses": [1.0], "nested": ({"seen": {1}}, [])}
    snapshot = Snapshot([SimpleNamespace(state_dict=lambda: state)])
    state["tokens"] += 1
    state["count"] += 1
    state["losses"].append(2.0)
    state["nested"][0]["seen"].add(2)
    assert snapshot.states == [{"tokens": 5, "count": 2, "losses": [1.0], "nested": ({"seen": {1}}, [])}]


def test_a_counter_stays_one():
    (kept,) = Snapshot([SimpleNamespace(state_dict=lambda: Counter("aab"))]).states
    assert kept.most_common() == [("a", 2), ("b", 1)]


def test_weights_are_not_copied_and_a_write_to_them_is_noticed():
    average = torch.nn.Linear(2, 2).requires_grad_(False)
    snapshot = Snapshot([average])
    assert snapshot.states[0]["weight"].data_ptr() == average.weight.data_ptr()
    assert not snapshot.has_changed()
    average.weight.mul_(0.9)
    assert snapshot.has_changed()
