import pytest

from safelaunch.core.in_place import Situation
from safelaunch.core.memory import Footprint
from safelaunch.core.policy import Policy
from safelaunch.core.records import Remedies

MIB = 2**20
CAN = frozenset({"single_tensor", "offload_idle", "offload_optimizer", "rescue", "resume"})


def situation(barred=(), **policy):
    return Situation(Policy(**policy), Remedies(barred=barred), CAN)


def held(used, idle=0, below=1000):
    sizes = {"optimizer": 300 * MIB, "idle_optimizer": idle * MIB, "spare_below": below * MIB}
    return Footprint("cuda", 1000 * MIB, used * MIB, largest=10 * MIB, **sizes)


def taken(decision):
    return set(decision.remedies.settings) if decision else set()


@pytest.mark.parametrize(
    ("footprint", "settings"),
    [
        (held(500, idle=200), set()),
        (held(800, idle=200), {"offload_idle"}),
        (held(890), {"offload_optimizer"}),
        (held(890, below=100), set()),
        (held(990, idle=50), {"offload_idle", "offload_optimizer"}),
    ],
)
def test_new_state_gets_the_least_that_makes_room(footprint, settings):
    assert taken(situation().before_new_state(footprint, 100 * MIB, 0)) == settings


@pytest.mark.parametrize(
    "now", [situation(max_slowdown=1.2), situation(ladder=("allocator",)), situation(barred=("offload_optimizer",))]
)
def test_foresight_keeps_to_the_recipe(now):
    assert now.before_new_state(held(890), 100 * MIB, 0) is None


def test_temporaries_are_spared_only_if_they_would_not_fit():
    found = [taken(situation().before_temporaries(100 * MIB, 0, free * MIB)) for free in (120, 200)]
    assert found == [{"single_tensor"}, set()]


def test_growth_is_offloaded_if_it_is_idle_state_and_else_restarted():
    assert taken(situation().against_growth(held(900, idle=200), is_state=True)) == {"offload_idle"}
    assert situation(max_slowdown=1.0).against_growth(held(900, idle=200), is_state=True) is None
    assert situation().against_growth(held(900), is_state=False).action == "relaunch"
    assert situation(remedies=()).against_growth(held(900), is_state=False) is None
