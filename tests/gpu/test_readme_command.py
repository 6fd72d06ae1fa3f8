"""The README's DeepSpeed command on two cards or one, with one long sample at a chosen rank and step."""

import json
import os
import random
import re
import shlex

import pytest

from safelaunch.core.records import Failure, Training
from tests.harness import ON_GPU, ROOT, WITHOUT_SPILL, guarded_words, launch_words, run_command, up_to_two_ranks

pytestmark = pytest.mark.gpu

STEPS, RANKS, BATCH = 3, up_to_two_ranks(), 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def readme_arguments(**changes):
    line = re.search(r"^safelaunch deepspeed (.*\\\n.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    script, *words = shlex.split(line.replace("\\\n", "").replace("examples/", f"{ROOT}/examples/"))
    options = {**dict(zip(words[::2], words[1::2])), **{f"--{name}": value for name, value in changes.items()}}
    return [script, *(str(word) for pair in options.items() for word in pair)]


def four_layers(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    known = dict.fromkeys(["<pad>", *(ROOT / "examples/samples.txt").read_text().split()])
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(known)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=2000, **sizes)).save_pretrained(folder)
    return folder


def samples(path, length, rank, step):
    """Trainer shuffles with seed 42, and deals out whole batches."""
    import torch

    words, source = (ROOT / "examples/samples.txt").read_text().split(), random.Random(0)
    order = torch.randperm(STEPS * RANKS * BATCH, generator=torch.Generator().manual_seed(42))
    lengths = [length if index == order[(step * RANKS + rank) * BATCH] else 10 for index in range(len(order))]
    path.write_text("".join(" ".join(source.choices(words, k=each)) + "\n" for each in lengths))
    return path


def losses(run):
    history = json.loads((run.folder / "out/trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def check(jobs, model, length, mib, rank, step, *sets):
    from safetensors.torch import load_file

    rank %= RANKS
    data = samples(jobs.folder / "samples.txt", length, rank, step)
    arguments = readme_arguments(model=model, data=data, logging_steps=1, num_train_epochs=1, disable_tqdm=True)
    is_simulated = os.environ[ON_GPU] == "sim"
    front = guarded_words(*sets, flags=() if is_simulated else ("--memory-limit", f"{mib}MiB"))
    run = run_command(jobs.fresh(), [*front, *launch_words("deepspeed", RANKS), *arguments], CUDASIM_MIB=str(mib))
    assert run.status == 0, run.output[-6000:]
    if sets:
        first = run.records(Failure)[0].diagnosis
        assert (first.kind, first.rank, first.step) == ("device_oom", rank, step)
        assert run.records(Training)[-1].step == step, run.said
    else:
        (attempt,) = run.report["attempts"]
        assert (rank, step) in [(spill["rank"], spill["step"]) for spill in attempt["spills"]], run.said
    assert len(re.findall(r"\{'loss':", run.output)) == STEPS
    assert (run.report["exact"], run.report["steps_lost"]) == (True, 0)
    roomy = run_command(jobs.fresh(), [*launch_words("deepspeed", RANKS), *arguments])
    assert losses(run) == pytest.approx(losses(roomy), rel=1e-5)
    mine, theirs = (load_file(each.folder / "out/adapter_model.safetensors") for each in (run, roomy))
    trained = [name for name in theirs if "lora_B" in name]  # these start at zero
    apart = sum((mine[name] - theirs[name]).square().sum() for name in trained)
    assert apart.sqrt() < 1e-2 * sum(theirs[name].square().sum() for name in trained).sqrt()
    return sets and first.phase


@pytest.mark.parametrize(
    ("mib", "phase", "rank", "step"),
    [
        (250, "forward", 1, 2),
        pytest.param(250, "forward", 0, 1, marks=pytest.mark.variation),
        pytest.param(250, "forward", 1, 0, marks=pytest.mark.variation),
        pytest.param(570, "backward", 0, 2, marks=pytest.mark.variation),
        pytest.param(570, "backward", 1, 1, marks=pytest.mark.variation),
    ],
)
def test_four_layers(jobs, mib, phase, rank, step):
    assert check(jobs, four_layers(jobs.folder / "model"), 1024, mib, rank, step, WITHOUT_SPILL) == phase


def test_four_layers_in_one_start(jobs):
    check(jobs, four_layers(jobs.folder / "model"), 1024, 250, 1, 2)


@pytest.mark.variation
@pytest.mark.parametrize(("rank", "step", "sets"), [(0, 1, [WITHOUT_SPILL]), (1, 2, [])])
def test_the_readmes_own_model(jobs, rank, step, sets):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        model = os.path.dirname(hf_hub_download(SMOL, name))
    check(jobs, model, 140, 2000, rank, step, *sets)
