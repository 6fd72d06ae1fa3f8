import threading

from safelaunch.agent.runtime.appointment import Appointment
from safelaunch.core.control import Orders


def test_ranks_that_hear_at_different_batches_meet_at_the_same_one(tmp_path):
    ranks = [Appointment(Orders(tmp_path), "loop", rank, 2) for rank in range(2)]
    for start in (0, 20):
        assert not any(ranks[0].is_due() for _ in range(2)) and not any(ranks[1].is_due() for _ in range(5))
        ranks[0].ask()
        ranks[0].hear(Orders(tmp_path).read())
        late = threading.Timer(0.05, lambda: ranks[1].hear(Orders(tmp_path).read()))
        late.start()
        first = [start + batch for batch in range(3, 21) if ranks[0].is_due()]
        second = [start + batch for batch in range(6, 21) if ranks[1].is_due()]
        assert first == second == [start + 6]
