"""The table of foreign names is whole, true of the installed libraries, and enough to keep a healthy job healthy."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest

from safelaunch.agent import compat
from safelaunch.cli import interpreter
from safelaunch.core.policy import Policy
from safelaunch.core.records import Notice, Training
from safelaunch.core.words import remedy
from tests.harness import JOBS, PYTHON, ROOT, Run, environment, free_port, remove_deepspeed_buffers, run_command

TREES = [ast.parse(path.read_text()) for path in (ROOT / "safelaunch/agent").rglob("*.py") if path.stem != "compat"]
NODES = [node for tree in TREES for node in ast.walk(tree)]
LISTED = {
    word for rows in compat.TABLE.values() for row in rows for word in re.findall(r"\w+", row.owner + " " + row.names)
}
DOCUMENTED = {"_fields", "_replace", "_getframe", "_current_frames"}  # by Python itself


def is_private(name):
    return bool(re.fullmatch(r"(_[a-zA-Z]|ds_)\w*", name))


def test_every_private_name_is_listed():
    def is_on_self(node):
        return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")

    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    ours = {node.name for node in NODES if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if is_on_self(node)}
    used = {node.attr for node in attributes}
    used |= {part for node in NODES if isinstance(node, ast.ImportFrom) for part in node.module.split(".")}
    used |= {node.value for node in NODES if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    affixes = {"_mask", "_stop", "_end", "_epoch", "_checkpoint", "_raw_saved_", "ds_"}
    assert set(filter(is_private, used)) - ours - affixes - DOCUMENTED - LISTED == set()


def test_every_patched_name_is_listed():
    calls = [node for node in NODES if isinstance(node, ast.Call) and len(node.args) > 2]
    patching = ("wrap", "wrapped", "wrap_marked", "replaced", "_hook")
    targets = [call.args[1] for call in calls if ast.unparse(call.func).rpartition(".")[2] in patching]
    not_foreign = {"before", "weight", "done", "now", "_inside", "len", "range", "running", "sketch", "fetch"}
    not_foreign |= {
        "_is_in_force",
        "_is_saving",
        "_minds_listings",
        "forget_gradients",
        "in_charge",
        "is_in_forward",
        "is_in_model",
        "is_paused",
        "is_running",
        "show",
        "spill",
        "thread",
    }
    not_foreign |= {"use_cache", "eval_on_start", "best_model_checkpoint"}  # they are only set if they are there
    not_foreign |= {"reducer_override"}  # pickle documents that it looks for one
    assert {node.value for node in targets if isinstance(node, ast.Constant)} - not_foreign - LISTED == set()


@pytest.mark.slow
@pytest.mark.old_stack
def test_the_installed_libraries_lack_none():
    assert not interpreter.withdrawn(PYTHON, Policy(), environment())


def test_a_release_below_the_range_is_only_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", type("Module", (), {"__version__": "4.9.2"}))
    assert compat.lost.__wrapped__("transformers") == {"following": "transformers 4.9.2 is older than 4.44"}


def test_a_deleted_method_and_a_renamed_attribute_are_noticed(monkeypatch):
    class Owner:
        def __init__(self):
            self._kept = self._method()

    rows = [compat.Names((each,), "library:Owner", name) for each, name in (("redo", "_method"), ("timed", "._gone"))]
    monkeypatch.setitem(compat.TABLE, "library", [*rows, compat.Names(("rescue",), "library:Owner", "._kept")])
    monkeypatch.setitem(
        sys.modules, "library", type("Module", (), {"Owner": Owner, "__version__": "1", "__spec__": None})
    )
    assert compat.lost.__wrapped__("library") == {
        "redo": "library 1 has no Owner._method",
        "timed": "library 1 has no Owner._gone",
    }


SMALL = {"layers": 2, "width": 16, "vocabulary": 32, "steps": 2, "optimizer": "adam", "evaluate": {"samples": 4}}
SAVING = {"save_strategy": "steps", "save_steps": 1}
BY_HAND = {**SMALL, "api": True}
# A job, and the scopes whose names it is run without.
USERS = {
    "plain": ("loop_job", BY_HAND, "python torch pytorch spill"),
    "ddp": ("loop_job", {**BY_HAND, "on": "ddp"}, "distributed ddp"),
    "data_parallel": ("loop_job", {**BY_HAND, "on": "dp"}, "data_parallel"),
    "fsdp1": ("loop_job", {**BY_HAND, "on": "fsdp1"}, "fsdp"),
    "fsdp2": ("loop_job", {**BY_HAND, "on": "fsdp"}, "dtensor"),
    "deepspeed": ("loop_job", {**BY_HAND, "on": "deepspeed", "zero": {"stage": 3}}, "deepspeed"),
    "trainer": ("trainer_job", {**SMALL, "arguments": SAVING}, "transformers generation pretrained accelerate"),
    "lightning": ("lightning_job", SMALL, "lightning.pytorch lightning.pytorch.loggers lightning.fabric.loggers"),
    "composer": ("composer_job", SMALL, "composer"),
    "others": (
        "loop_job",
        BY_HAND,
        "accelerate.saves accelerate.memory lightning.fabric builds bitsandbytes wandb mlflow tensorboard",
    ),
}
USUAL = ("plain",)


def test_every_scope_has_a_job():
    # These have the same rows, under Lightning's other names.
    twins = {"pytorch_lightning", "pytorch_lightning.loggers", "lightning_fabric", "lightning_fabric.loggers"}
    assert {scope for *_, scopes in USERS.values() for scope in scopes.split()} | twins == set(compat.TABLE)


@pytest.mark.cpu
@pytest.mark.parametrize("user", [pytest.param(u, marks=[pytest.mark.variation] * (u not in USUAL)) for u in USERS])
def test_without_each_name_a_job_trains_the_same_and_is_told_what_it_has_lost(jobs, user):
    script, options, scopes = USERS[user]
    rows = [row for scope in scopes.split() for row in compat.TABLE[scope]]
    needs = {}
    for row in rows:
        for entry in row.names.split():
            name = "|".join(each.rpartition(".")[2] for each in entry.split("|"))
            needs.setdefault(name, set()).update(row.needed_for)
    folder, port = jobs.fresh(), free_port()
    ranks = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    words = [sys.executable, str(JOBS / "renaming.py"), str(JOBS / f"{script}.py"), json.dumps(options), *needs]
    modules = " ".join(row.owner.partition(":")[0] for row in rows if row.if_imported or user == "others")
    served = run_command(folder, words, ALSO_IMPORT=modules, **(ranks if "on" in options else {}))
    remove_deepspeed_buffers([f"--port={port}"])
    assert served.status == 0, served.output[-6000:]
    for name, lost in needs.items():
        run = Run(folder / "without" / name, int((folder / "without" / name / "status").read_text()), "")
        assert run.status == 0, (name, Path(run.folder, "error").read_text())
        assert run.drift(Run(folder / "bare", 0, "")) == 0, name
        notices = run.records(Notice)
        assert [notice.text for notice in notices if notice.topic == "fault"] == [], name
        told = " ".join(notice.text for notice in notices if f"{name.rpartition('|')[2]}_gone" in notice.text)
        if "following" in lost or "not followed" in told:
            assert ("not followed" in told, run.records(Training)) == (True, []), name
        else:
            assert all(remedy(each) in told for each in lost), (name, told)
            assert lost.isdisjoint(run.records(Training)[-1].can), name
