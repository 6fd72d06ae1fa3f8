"""Which layers checkpointing recomputes one by one."""

from collections import Counter

import peft
import pytest
import torch
import transformers
from torch import nn

from safelaunch.agent.runtime import anatomy


def built(name):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))


def kinds(model):
    return Counter(type(block).__name__ for block in anatomy.blocks(model))


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("gpt2", {"GPT2Block": 12}),
        ("t5", {"T5Block": 12}),
        ("swin", {"SwinLayer": 12}),
        ("resnet", {"ResNetBottleNeckLayer": 16}),
    ],
)
def test_neither_a_stack_nor_a_stage_is_a_block(name, found):
    assert kinds(built(name)) == found


def test_a_student_and_its_teacher_are_not_two_blocks():
    pair = nn.Module()
    pair.student, pair.teacher = built("gpt2"), built("gpt2")
    assert kinds(pair) == {"GPT2Block": 24}


def test_a_layer_with_experts_stays_whole():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.router = nn.MultiheadAttention(4, 1), nn.Linear(4, 8)
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(8))

    assert kinds(nn.ModuleList([Layer(), Layer()])) == {"Layer": 2}


def test_so_does_one_that_has_adapters_throughout():
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), built("distilbert"))
    assert kinds(model) == {"TransformerBlock": 6}


def test_a_head_that_shares_the_embedding_is_found_before_another_layer():
    model = nn.ModuleDict({"embed": nn.Embedding(50, 8), "head": nn.Linear(8, 50), "value": nn.Linear(8, 1)})
    assert anatomy.head(model) is None
    model.head.weight = model.embed.weight
    assert anatomy.head(model) is model.head
