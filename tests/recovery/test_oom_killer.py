"""A CPU job in a cgroup gets no error to catch."""

import shlex

import pytest

from safelaunch.core.records import AttemptEnded
from safelaunch.watch.cgroup import Cgroup
from tests.harness import WITHOUT_SPILL, guarded_words, job_words, run_command
from tests.jobs.kernel import NAMES
from tests.supervise.harness import may_unshare

CGROUP = Cgroup.find()
LONG = {"long": {"13": 1024}, "room": 90, "steps": 5, "api": True}
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not (CGROUP and may_unshare("--map-root-user", "--mount")), reason="needs a mount namespace"),
]


def in_a_fake_cgroup(jobs, words):
    own, top = CGROUP.folders[0], CGROUP.folders[-1]
    script = 'mount -t tmpfs fake "$0" && mkdir -p "$1" && echo oom_kill 0 > "$1/$2" && exec ' + shlex.join(words)
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, top, own, NAMES[str(CGROUP.version)][-1]]
    return run_command(jobs.fresh(), hidden, FAKE_CGROUP=f"{CGROUP.version}:{own}")


@pytest.mark.parametrize(
    ("sets", "said"),
    [((), "went to disk"), pytest.param([WITHOUT_SPILL], "before memory runs out", marks=pytest.mark.variation)],
)
def test_the_batch_that_would_be_fatal_is_foreseen(jobs, sets, said):
    assert in_a_fake_cgroup(jobs, job_words("loop_job", **LONG)).status == -9
    run = in_a_fake_cgroup(jobs, [*guarded_words(*sets), *job_words("loop_job", **LONG)])
    run.assert_same_as(jobs.roomy("loop_job", **LONG), starts=1)
    assert said in run.said


@pytest.mark.variation
@pytest.mark.parametrize("script", ["loop_job", "trainer_job"])
def test_without_foresight_the_kill_is_named_and_answered(jobs, script):
    run = in_a_fake_cgroup(jobs, [*guarded_words("forecast=false", WITHOUT_SPILL), *job_words(script, **LONG)])
    run.assert_same_as(jobs.roomy(script, **LONG), no_step_twice=False)
    assert run.records(AttemptEnded)[0].diagnosis.cause == "oom_killer"
