"""What a command line runs: its launcher, its script and that script's arguments."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import field, replace

from safelaunch.core.values import immutable
from safelaunch.supervise.refusal import Refused

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
LAUNCHERS = {  # by the names of their programs
    **{name: name for name in ("torchrun", "deepspeed", "accelerate", "composer")},
    "ds": "deepspeed",
    "accelerate-launch": "accelerate",
}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate",
    "composer": "composer",
}
# Each launcher's options that take no value, from its argument parser. All others take one.
_SWITCHES = {
    "torchrun": "m module standalone no-python run-path virtual-local-rank use-env",
    "deepspeed": "q quiet module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid bind-cores-to-rank "
    "elastic-training",
    "accelerate": "m module q quiet no-python cpu multi-gpu tpu ipex enable-cpu-affinity dynamo-use-fullgraph debug "
    "dynamo-use-dynamic dynamo-use-regional-compilation use-deepspeed use-fsdp use-parallelism-config use-megatron-lm "
    "same-network tpu-cluster no-tpu-cluster tpu-use-sudo",
    "composer": "m module-mode c command-mode v verbose",
}
_WRAPPERS = ("env", "nohup", "time", "nice", "timeout", "stdbuf", "numactl", "taskset", "uv", "poetry", "pixi", "conda")
_FAN_OUT = ("srun", "mpirun", "mpiexec")
_HEAD_BYTES = 64 * 1024
_MOST_SCRIPTS = 16


@immutable
class Command:
    """A command is the job's command line, read into its launcher, its script and that script's arguments."""

    argv: tuple[str, ...]
    launcher: str | None = None  # torchrun, deepspeed, accelerate, composer, python, srun, mpirun, shell or None
    script: str | None = None  # a path, or the name of a module
    arguments: tuple[str, ...] = ()
    is_shell: bool = False
    options: dict[str, str] = field(default_factory=dict)  # the launcher's own, spelled like nproc-per-node
    fans_out: bool = False  # it starts workers on other nodes by itself


def recognise(command: Sequence[str]) -> Command:
    return replace(_recognise(list(command)), argv=tuple(command))


def runnable(command: Sequence[str]) -> list[str]:
    """The words to execute. Refuses, as a shell would, a program that is missing or may not be run."""
    program = command[0]
    path = shutil.which(program)
    if path is None and os.sep in program and os.path.exists(program):
        raise Refused(f"{program}: {'is a directory' if os.path.isdir(program) else 'permission denied'}", 126)
    if path is None:
        hint = f"; put `env` in front to set {program.partition('=')[0]}" if re.match(r"\w+=", program) else ""
        hint = hint or (f"; for the file here, write ./{program}" if os.path.isfile(program) else "")
        raise Refused(f"{program or repr(program)}: command not found{hint}", 127)
    head = _head(path)
    if head.startswith("#!") and (interpreter := re.split(r"[ \t\n]", head[2:].lstrip(" \t"))[0]):
        if "\r" in head.partition("\n")[0] and not re.search(r"[ \t]-\S*\r", head.partition("\n")[0]):
            raise Refused(f"{program}: its first line ends in a carriage return; save it with Unix line ends", 126)
        if not os.path.exists(interpreter):
            raise Refused(f"{program}: its interpreter {interpreter} was not found", 126)
    if head and not head.startswith("#!"):  # bash runs such a file itself, so its author may have used bash's syntax
        return ["bash" if shutil.which("bash") else "sh", path, *command[1:]]
    return list(command)


def _recognise(words: list[str]) -> Command:
    name = os.path.basename(words[0])
    if name == "accelerate" and words[1:2] == ["launch"]:
        return _launched("accelerate", words[2:])
    if name in LAUNCHERS and name != "accelerate":
        return _launched(LAUNCHERS[name], words[1:])
    if PYTHON.fullmatch(name):
        return _python(words[1:])
    if name in _SHELLS:
        return _shell(words[1:])
    if name in _FAN_OUT or name in _WRAPPERS:
        start = next((index for index in range(1, len(words)) if _is_program(words[index])), None)
        inner = _recognise(words[start:]) if start else Command((), arguments=tuple(words[1:]))
        return replace(inner, launcher=name, fans_out=True) if name in _FAN_OUT else inner
    path = shutil.which(words[0]) or words[0]
    head = _head(path)
    first_line = head.partition("\n")[0]
    if "python" in first_line and first_line.startswith("#!"):
        return Command((), "python", path, tuple(words[1:]))
    if head and (not head.startswith("#!") or re.search(rf"\b({'|'.join(_SHELLS)})\b", first_line)):
        return Command((), "shell", path, tuple(words[1:]), is_shell=True)
    return Command((), None, words[0], tuple(words[1:]))


def _is_program(word: str) -> bool:
    name = os.path.basename(word)
    known = name in (*LAUNCHERS, *_SHELLS, *_FAN_OUT, *_WRAPPERS) or PYTHON.fullmatch(name)
    return "=" not in word and bool(known or name.endswith((".py", ".sh")))


def _launched(launcher: str, words: list[str]) -> Command:
    switches = _SWITCHES[launcher].split()
    options: dict[str, str] = {}
    while words and words[0].startswith("-"):
        word, *words = words
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("_", "-")
        abbreviated = word.startswith("--") and launcher != "accelerate" and len(name) > 2
        is_switch = not name or name in switches or (abbreviated and any(s.startswith(name) for s in switches))
        if not equals and not is_switch and words:
            value, *words = words
        options[name] = value
    hostfile = options.get("hostfile", options.get("H", "/job/hostfile"))
    fans_out = launcher == "deepspeed" and "no-ssh" not in options and os.path.isfile(hostfile)
    fans_out |= "deepspeed-hostfile" in options and options.get("deepspeed-multinode-launcher") != "standard"
    return Command((), launcher, words[0] if words else None, tuple(words[1:]), options=options, fans_out=fans_out)


def _python(words: list[str]) -> Command:
    while words and words[0].startswith("-") and words[0] != "-":
        word, *words = words
        if match := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", word):
            value, *words = [match[2], *words] if match[2] else words or [""]
            if match[1] == "c":
                return Command((), "python", None, (value, *words))
            if match[1] == "m":
                known = _MODULES.get(value)
                return _launched(known, words) if known else Command((), "python", value, tuple(words))
    if words and os.path.basename(words[0]) in LAUNCHERS:
        return _recognise(words)
    return Command((), "python", words[0] if words else None, tuple(words[1:]))


def _shell(words: list[str]) -> Command:
    inline = False
    while words and words[0].startswith(("-", "+")):
        word, *words = words
        inline |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
        if re.fullmatch(r"[-+][a-zA-Z]*[oO]", word):
            words = words[1:]
    if inline or not words:
        return Command((), "shell", None, tuple(words), is_shell=True)
    return Command((), "shell", words[0], tuple(words[1:]), is_shell=True)


def words_of(command: Command) -> list[str]:
    """The script's arguments, or every word of a shell script: what may name a file that the job reads."""
    if not command.is_shell:
        return list(command.arguments)
    text = _head(command.script) if command.script else " ".join(command.arguments[:1])
    text = re.sub(r"(\d?>+|\btee(\s+-a)?)\s*\S+", " ", text)
    words = list(command.arguments)
    for line in text.replace("\\\n", " ").splitlines():
        try:
            words += shlex.split(line, comments=True)
        except ValueError:  # a quotation that goes on in the next line
            words += line.split()
    return words


def shell_texts(command: Command) -> dict[str, str]:
    """A shell command's code, and that of the files which it runs or sources, by their names."""
    texts = {"": _head(command.script) if command.script else " ".join(command.arguments[:1])}
    waiting, beside = list(texts.values()), os.path.dirname(command.script or "")
    for text in waiting:
        for name in re.findall(r"(?<![\w./+@-])[\w./+@-]*\.(?:sh|bash|env)\b", re.sub(r"\$\w+", " ", text)):
            found = _head(name) or _head(name.lstrip("/")) or _head(os.path.join(beside, name.lstrip("/")))
            if found and os.path.basename(name) not in texts and found not in waiting and len(texts) < _MOST_SCRIPTS:
                texts[os.path.basename(name)] = found
                waiting.append(found)
    return texts


def code_of(command: Command) -> list[str]:
    """That of the script, and of the scripts that it names."""
    named = (word for word in (command.script or "", *words_of(command)) if word.endswith(".py"))
    return [*map(_head, named), *(shell_texts(command).values() if command.is_shell else ())]


def _head(path: str) -> str:
    """The start of a text file, and nothing for any other."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return "" if b"\0" in head else os.fsdecode(head)
