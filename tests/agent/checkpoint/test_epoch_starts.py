"""The first batches of an earlier attempt's epochs."""

from safelaunch.agent.checkpoint.epoch_starts import EpochStarts


def test_an_attempt_finds_the_whole_lines_of_the_one_before_it(tmp_path):
    first, second, third = (EpochStarts(tmp_path / "loop" / "epochs") for _ in range(3))
    assert first.earlier(0) is None
    for step, digest in ((1, "a"), (1, "b"), (12, "c")):
        first.note(step, digest)
    with (tmp_path / "loop" / "epochs").open("a") as file:
        file.write("24 cut sh")
    assert [second.earlier(step) for step in (1, 12, 2, 24)] == ["a", "c", None, None]
    second.note(12, "d")
    assert (second.earlier(12), third.earlier(1), third.earlier(12)) == (None, None, "d")
