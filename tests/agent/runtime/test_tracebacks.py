import traceback
import weakref

import pytest

from safelaunch.agent.runtime import tracebacks


class Activations:
    pass


def printed(error):
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def failed(held, how):
    def layer():
        return 1 + [held][int(held is not None)] + 2

    def model():
        try:
            layer()
        except IndexError as error:
            if how == "plain":
                raise
            if how == "during":
                raise MemoryError("full")  # noqa: B904
            raise MemoryError("full") from (error if how == "from" else None)

    try:
        model()
    except Exception as error:
        return error


@pytest.mark.parametrize("how", ["plain", "during", "from", "hidden"])
def test_an_error_prints_as_before_and_holds_nothing(how):
    alive = weakref.ref(held := Activations())
    error = failed(held, how)
    before = printed(error)
    del held
    assert alive()
    for _ in range(2):
        tracebacks.detach(error)
        assert (printed(error), alive()) == (before, None)


def test_an_error_that_is_its_own_cause_ends():
    error = failed(Activations(), "plain")
    error.__cause__ = error
    before = printed(error)
    tracebacks.detach(error)
    assert printed(error) == before


def test_a_frame_that_has_been_looked_into_lets_go_of_its_variables_too():
    def layer(given):
        raise MemoryError

    alive = weakref.ref(held := Activations())
    with pytest.raises(MemoryError) as caught:
        layer(held)
    del held
    assert caught.tb.tb_next.tb_frame.f_locals["given"] is alive()
    tracebacks.detach(caught.value)
    assert alive() is None
