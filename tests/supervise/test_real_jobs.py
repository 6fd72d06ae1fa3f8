"""The supervisor around real Trainer jobs and real launchers, with the weights compared."""

import json
import os
import signal
import sys

import pytest

from safelaunch.core import records
from tests import harness
from tests.supervise.harness import until

VARIATION = pytest.mark.variation
pytestmark = [pytest.mark.cpu, pytest.mark.two_ranks]
SHAPE = {"steps": 4, "layers": 4}
TOO_LONG = {"long": {"21": 1024}, "room": 170, "layers": 8}
KILL = {"faults": [{"at": "forward", "step": 2, "rank": 1, "do": "kill"}]}
# Stands in for pdsh: runs the command here once for each host, with no more environment than a login would have.
PDSH = """
shift 5
for node in 0 1; do
    env -i PATH="$PATH" HOME="$HOME" SITE="$SITE" OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo DS_ACCELERATOR=cpu \
        CUDA_VISIBLE_DEVICES= bash -c "$(printf '%s ' "$@" | sed "s/%n/$node/")" &
    nodes="$nodes $!"
done
for node in $nodes; do wait $node || status=$?; done
exit $status
"""


@pytest.fixture(autouse=True)
def real(site):
    site.environ = harness.environment(SITE=str(site.folder))
    (site.folder / "hosts").write_text("first slots=1\nsecond slots=1\n")


def script(options):
    return harness.JOBS / "trainer_job.py", json.dumps(options)


def start(site, *words, **options):
    started = site.start("--run-dir", "run", *words, **options)
    started.patience = 600
    return started


def outcome(site, *nodes):
    statuses = [node.finish().returncode for node in nodes]
    assert not site.survivors()
    return harness.Run(site.folder, max(statuses), "".join(node.err for node in nodes))


def reach(site, step, rank=0):
    path = site.folder / f"out/events-{rank}.jsonl"
    until(lambda: path.exists() and f'"step": {step},' in path.read_text(), 300)
    return json.loads(path.read_text().partition("\n")[0])["pid"]


@pytest.mark.parametrize("trouble", [pytest.param(KILL, marks=VARIATION), TOO_LONG], ids=["kill", "allocation"])
@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("deepspeed", marks=VARIATION)])
def test_two_nodes(site, jobs, launcher, trouble):
    # Under ZeRO a killed rank takes its shard with it, so there the job goes back to its own checkpoint.
    zero = {"zero": {"stage": 2}, "arguments": {"save_strategy": "steps", "save_steps": 2}}
    options = {**SHAPE, **trouble, **(zero if launcher == "deepspeed" else {})}
    words = {
        "torchrun": ["torch.distributed.run", "--nnodes=2"],
        "deepspeed": ["deepspeed.launcher.runner", "--hostfile=hosts", "--no_ssh"],
    }[launcher] + ["--master_addr=127.0.0.1", f"--master_port={harness.free_port()}"]
    nodes = [start(site, sys.executable, "-m", *words, f"--node_rank={n}", *script(options)) for n in range(2)]
    run = outcome(site, *nodes)
    in_place = launcher == "torchrun" and trouble is TOO_LONG
    run.assert_same_as(jobs.roomy("trainer_job", launcher=launcher, ranks=2, **options), starts=2 - in_place)
    assert trouble is KILL or run.records(records.Failure) or run.records(records.Spilled)


@pytest.mark.variation
def test_one_safelaunch_in_front_of_a_hostfile(site, jobs):
    (site.folder / "bin").mkdir()
    site.script(PDSH, "bin/pdsh")
    options = {**SHAPE, **TOO_LONG, "zero": {"stage": 2}}
    words = ["--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={harness.free_port()}"]
    path = {"PATH": f"{site.folder}/bin:{site.environ['PATH']}"}
    run = outcome(
        site, start(site, sys.executable, "-m", "deepspeed.launcher.runner", *words, *script(options), env=path)
    )
    run.assert_same_as(jobs.roomy("trainer_job", launcher="deepspeed", ranks=2, **options), starts=2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.variation
def test_the_same_command_finishes_after_a_signal(site, jobs, number):
    options = {"launcher": "torchrun", "ranks": 2, "steps": 60, "layers": 4}
    first = start(site, *harness.job_words("trainer_job", **options))
    reach(site, 2)
    first.send_signal(number)
    assert first.finish().returncode == (75 if number == signal.SIGTERM else -number)
    until(lambda: not site.survivors(), 15)
    run = outcome(site, start(site, *harness.job_words("trainer_job", **options)))
    run.assert_same_as(jobs.roomy("trainer_job", **options), starts=2, no_step_twice=number == signal.SIGTERM)


@pytest.mark.variation
def test_a_frozen_rank_is_named(site, jobs):
    options = {"launcher": "torchrun", "ranks": 2, "steps": 60, "layers": 4}
    started = start(site, "--hang-timeout", "10s", *harness.job_words("trainer_job", **options))
    os.kill(reach(site, 10, rank=1), signal.SIGSTOP)
    run = outcome(site, started)
    run.assert_same_as(jobs.roomy("trainer_job", **options), starts=2, no_step_twice=False)
    assert f"rank 1 on {os.uname().nodename} is frozen" in run.said
