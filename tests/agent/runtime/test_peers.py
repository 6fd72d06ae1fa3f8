import pytest


@pytest.mark.two_ranks
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_rank_that_runs_alone_reaches_no_other(jobs, device):
    run = jobs.bare("collectives_job", launcher="torchrun", ranks=2)
    assert run.status == 0, run.output[-6000:]
    refused = run.events("refused")
    assert len(refused) == refused[0]["of"]
    assert run.events("end")[0]["total"] == 2  # nothing went out, and the group works afterwards
