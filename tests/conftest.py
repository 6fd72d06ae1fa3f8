import os
import sys

import pytest

from tests.harness import OLDEST, ON_GPU, PYTHON, WITHOUT_SPILL, Jobs, visible_cards

_ROOMY = {}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the jobs on a GPU, under a cap on torch's allocator")
    parser.addoption("--sim", action="store_true", help="run the jobs on simulated cards, whose size is their limit")


def pytest_configure(config):
    if config.getoption("--sim") and "CUDASIM_DIR" not in os.environ:
        raise pytest.UsageError("--sim needs the simulator around it: use bin/test --sim")
    for option in ("gpu", "sim"):
        if config.getoption(option):
            os.environ[ON_GPU] = option
    if ON_GPU in os.environ and not visible_cards():
        raise pytest.UsageError("there is no GPU here; bin/test --sim simulates some")


def pytest_generate_tests(metafunc):
    """Every Trainer job can run on the oldest release too; those marked `oldest` do so in the usual run."""
    if getattr(metafunc.module, "ON_EACH_RELEASE", False) and "jobs" in metafunc.fixturenames:
        if sys.executable != PYTHON:  # the old stack has a release of its own
            return
        marks = () if metafunc.definition.get_closest_marker("oldest") else pytest.mark.variation
        metafunc.parametrize("jobs", ["current", pytest.param("oldest", marks=marks)], indirect=True)


def pytest_collection_modifyitems(config, items):
    device = os.environ.get(ON_GPU)
    others = {None: ("gpu", "sim"), "gpu": ("cpu", "sim"), "sim": ("cpu", "real")}[device]
    for item in items:
        if "jobs" in item.fixturenames:
            item.add_marker(pytest.mark.job)
            item.add_marker(pytest.mark.slow)
        if any(map(item.get_closest_marker, others)):
            item.add_marker(pytest.mark.skip(reason="is for another device"))
        options = getattr(item, "callspec", None) and item.callspec.params.values()
        counts = [each.get(key, 1) for each in options or () if isinstance(each, dict) for key in ("ranks", "cards")]
        cards = max([1 + bool(item.get_closest_marker("two_ranks") or "two_ranks" in item.name), *counts])
        if device and len(visible_cards()) < cards:
            item.add_marker(pytest.mark.skip(reason=f"needs {cards} GPUs"))


@pytest.fixture
def jobs(tmp_path, request):
    made = Jobs(tmp_path, _ROOMY)
    made.sets = (WITHOUT_SPILL,) * bool(request.node.get_closest_marker("without_spill"))
    if getattr(request, "param", None) == "oldest":
        if not OLDEST.is_dir():
            pytest.skip("bin/setup has not installed the oldest transformers")
        made.use_oldest_transformers()
    return made
