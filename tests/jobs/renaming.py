"""renaming.py SCRIPT OPTIONS NAME...: runs a job bare, and then once for each name as if its library had renamed it.

The name is misspelt in the agent, which to the agent is the same and leaves the library whole. Each run is a fork of
this process, so that the libraries are imported once. It works in the folder without/NAME.
"""

import atexit
import contextlib
import importlib
import os
import re
import runpy
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path

from safelaunch.core import codec
from safelaunch.core.folder import PLAN_VARIABLE, RunFolder
from safelaunch.core.policy import Policy
from safelaunch.core.records import Plan

script, options, *names = sys.argv[1:]
sys.argv[:] = script, options


def enter_without(name):
    is_private = re.match("_[^_]|ds_", name)
    word = re.compile(rf"\b({name})\b")
    pattern, usual = word if is_private else re.compile(rf'(?<=")({name})(?=")'), SourceFileLoader.get_code

    def get_code(loader, module):
        if module.startswith("safelaunch.agent") and pattern.search(text := loader.get_source(module)):
            return compile(pattern.sub(r"\1_gone", text), loader.path, "exec")
        return usual(loader, module)

    SourceFileLoader.get_code = get_code
    from safelaunch.agent import compat

    for scope, rows in compat.TABLE.items():
        compat.TABLE[scope] = [row._replace(names=word.sub(r"\1_gone", row.names)) for row in rows]
    plan = RunFolder(Path("run").resolve()).plan(1)
    codec.store(plan, Plan(1, Policy(memory_limit_share=1.0)))
    os.environ[PLAN_VARIABLE] = str(plan)
    importlib.import_module("safelaunch.agent.shim.safelaunch_shim").start()


def run(name):
    if child := os.fork():
        Path(name, "status").write_text(str(os.waitpid(child, 0)[1]))
        return
    try:
        os.mkdir(name)
        os.chdir(name)
        if name != "bare":
            enter_without(name)
        runpy.run_path(script, run_name="__main__")
        Path("modules").write_text("\n".join(sys.modules))
        atexit._run_exitfuncs()
    except BaseException:
        Path("error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


exec(Path(script).read_text().partition("chosen = ")[0], {})
for extra in os.environ.get("ALSO_IMPORT", "").split():
    importlib.import_module(extra)
run("bare")
for module in Path("bare/modules").read_text().split():
    if module.startswith(("torch.", "transformers.", "accelerate", "deepspeed")):
        with contextlib.suppress(Exception):
            importlib.import_module(module)
os.mkdir("without")
os.chdir("without")
for name in names:
    run(name)
