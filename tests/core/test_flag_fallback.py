from safelaunch.core.flag_fallback import climb_by_flags
from safelaunch.core.flags import read_flags
from safelaunch.core.policy import Flags, Policy
from safelaunch.core.records import Diagnosis, Remedies


def climbed(line, **recipe):
    policy, remedies, decisions = Policy(**recipe), Remedies(), []
    flags = read_flags(line.split(), policy.flags)
    while (decision := climb_by_flags(Diagnosis("device_oom"), remedies, policy, flags)).action == "relaunch":
        remedies = decision.remedies
        decisions.append(decision)
    return decisions


def test_a_split_that_nobody_vouches_for_comes_after_the_exact_rungs():
    decisions = climbed("--per_device_train_batch_size 2", flags=Flags(checkpointing="--recompute"))
    assert [(*d.rungs, bool(d.lossy)) for d in decisions] == [
        ("allocator", False),
        ("checkpointing", False),
        ("micro_batch", True),
    ]


def test_no_accumulation_is_claimed_where_the_recipe_names_none():
    [decision] = climbed("--batch 2", ladder=("micro_batch",), flags=Flags("--batch"))
    assert decision.summary == "micro-batch 1, through the script's flags"
