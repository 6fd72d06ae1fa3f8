from types import SimpleNamespace

import pytest

from safelaunch.agent.adapters.trainer import tallies


@pytest.mark.parametrize(
    ("name", "whole"), [("mean_reward", 4.0), ("margin", 4.0), ("min_reward", 1.0), ("rewards/max", 5.0)]
)
def test_the_parts_of_a_batch_leave_the_one_number_that_it_would(name, whole):
    numbers = [9.0]
    trainer = SimpleNamespace(_metrics={"train": {name: numbers}})
    with tallies.as_one(trainer, 4, len, lambda part: numbers.append(part[0])) as run:
        run([1.0])
        run([5.0] * 3)
    assert numbers == [9.0, whole]
