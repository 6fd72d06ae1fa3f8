import contextlib

import pytest

from safelaunch.agent.runtime import whereabouts

SCRIPT = """
def step():
    whereabouts.note_step(1)

def train():
    for epoch in range(2):
        with contextlib.nullcontext():
            while True:
                step()
                at("between steps")
                break
        at("after an epoch")
        if epoch:
            at("before the break")
            break
    try:
        at("after the loop")
    except KeyError:
        pass

def main():
    train()
    for _ in range(2):
        at("in another loop")

main()
at("at the top")
"""
INSIDE = ("between steps", "after an epoch")
OUTSIDE = ("before the break", "after the loop", "in another loop", "at the top")


def run(at):
    """pytest, which is installed, calls this from loops of its own."""
    exec(compile(SCRIPT, "train.py", "exec"), {"whereabouts": whereabouts, "contextlib": contextlib, "at": at})


def test_a_running_script():
    seen = {}
    run(lambda place: seen.update({place: whereabouts.is_past_loop()}))
    assert seen == {**dict.fromkeys(INSIDE, False), **dict.fromkeys(OUTSIDE, True)}


@pytest.mark.parametrize("place", [*INSIDE, *OUTSIDE])
def test_an_error(place):
    with pytest.raises(ZeroDivisionError) as raised:
        run(lambda here: 1 / (here != place))
    assert whereabouts.was_past_loop(whereabouts.places_of(raised.value)) == (place in OUTSIDE)
