from dataclasses import replace

import pytest

from safelaunch.core import cost
from safelaunch.core.ladder import climb
from safelaunch.core.memory import Appetite, Footprint, Shape
from safelaunch.core.policy import Policy
from safelaunch.core.records import Diagnosis, Failure, Remedies
from safelaunch.core.rungs import RUNGS, Treatment

GIB, MIB = 2**30, 2**20
PASS_RUNGS = ("allocator", "micro_batch", "checkpointing", "chunked_loss", "offload", "max_length")
APPETITE = Appetite(activations=2 * MIB, block=MIB / 16, boundaries=MIB / 8, logits=MIB / 8, measured=True)
HELD = Footprint("cuda", limit=24 * GIB, used=16 * GIB, frozen=15 * GIB, appetite=APPETITE, spare_below=200 * GIB)
EXPANDED = Remedies({"allocator": "device"})


def failure(shape=None, phase="forward", *, held=HELD, can=PASS_RUNGS, remedies=EXPANDED, **more):
    diagnosis = Diagnosis("device_oom", phase, requested_bytes=256 * MIB, step=100)
    return Failure(diagnosis, footprint=held, shape=shape, can=can, remedies=remedies, **more)


def test_a_large_batch_is_split_and_nothing_else():
    decision = climb(failure(Shape(16, 1024)), Policy(), in_place=True)
    assert (decision.action, decision.rungs) == ("redo", ("micro_batch",))
    assert HELD.used < decision.predicted_bytes < HELD.limit


def test_a_batch_of_one_is_recomputed_and_smaller_ones_are_left_alone():
    decision = climb(failure(Shape(1, 8192), fitted=Shape(1, 2000)), Policy(), in_place=True)
    assert decision.rungs == ("checkpointing",)
    assert cost.choose(Shape(1, 2000), decision.remedies.budget, Policy(), PASS_RUNGS) == Treatment()
    assert decision.slowdown < 1.01


def test_logits_that_dominate_are_chunked_with_whatever_else_is_needed():
    held = replace(HELD, appetite=replace(APPETITE, logits=2 * MIB))
    decision = climb(failure(Shape(1, 8192), held=held), Policy(), in_place=True)
    assert decision.rungs == ("checkpointing", "chunked_loss")


def test_expandable_segments_comes_with_the_first_remedy():
    decision = climb(failure(Shape(16, 1024), remedies=Remedies()), Policy(), in_place=False)
    assert decision.rungs == ("allocator", "micro_batch")


def test_expandable_segments_is_no_remedy_for_a_job_that_has_them():
    failed = failure(Shape(16, 1024), held=replace(HELD, is_expandable=True), remedies=Remedies())
    assert climb(failed, Policy(), in_place=False).rungs == ("micro_batch",)
    on_host = replace(failed, diagnosis=Diagnosis("host_oom", "load"), shape=None)
    assert climb(on_host, Policy(), in_place=False).remedies.settings["allocator"] == "host"


def test_a_failure_in_the_optimizer_is_not_answered_with_the_batch():
    held = replace(HELD, frozen=0, trainable=7 * GIB, gradients=7 * GIB, pending=14 * GIB)
    decision = climb(
        failure(None, "optimizer", held=held, can=(*PASS_RUNGS, "offload_optimizer")), Policy(), in_place=False
    )
    assert (decision.rungs, decision.remedies.settings["offload_optimizer"]) == (("offload",), True)


def test_offload_is_not_taken_where_the_host_has_no_room():
    held = replace(HELD, frozen=0, trainable=7 * GIB, gradients=7 * GIB, pending=14 * GIB, spare_below=4 * GIB)
    decision = climb(failure(None, "optimizer", held=held, can=("offload_optimizer",)), Policy(), in_place=False)
    assert decision.action == "give_up"
    assert "needs about" in decision.summary


def test_giving_up_names_the_rung_that_would_help():
    held = Footprint("cuda", 24 * GIB, 23 * GIB, trainable=28 * GIB, by_dtype={"float32": 28 * GIB})
    decision = climb(failure(None, "load", held=held, can=("half_weights",)), Policy(), in_place=False)
    assert decision.action == "give_up"
    assert "`half_weights`" in decision.summary
    allowed = climb(
        failure(None, "load", held=held, can=("half_weights",)), Policy(ladder=tuple(RUNGS)), in_place=False
    )
    assert allowed.rungs == ("half_weights",)


@pytest.mark.parametrize(("certain", "action"), [(True, "relaunch"), (False, "give_up")])
def test_a_lossy_rung_needs_evidence(certain, action):
    decision = climb(failure(Shape(1, 8192), can=("max_length",)), Policy(), in_place=False, certain=certain)
    assert decision.action == action
    assert decision.remedies.lossy == certain


def test_a_hopeless_batch_gets_the_lossy_split_though_the_allocator_is_still_to_try():
    hopeless = failure(Shape(512, 1024), can=("allocator", "lossy_split"), remedies=Remedies())
    decision = climb(hopeless, Policy(), in_place=False)
    assert (decision.action, decision.remedies.lossy, "micro_batch" in decision.rungs) == ("relaunch", True, True)


def test_max_slowdown_rules_out_what_is_too_slow():
    policy = Policy(max_slowdown=1.2, ladder=("checkpointing",))
    assert climb(failure(Shape(1, 8192)), policy, in_place=False).action == "give_up"
    rare = failure(Shape(1, 8192), fitted=Shape(1, 2000))
    assert climb(rare, policy, in_place=False).rungs == ("checkpointing",)


def test_repeated_failures_come_to_an_end():
    current, seen = failure(Shape(8, 4096)), []
    for repeats in range(12):
        decision = climb(current, Policy(), in_place=True, repeats=repeats)
        if decision.action != "redo":
            break
        assert decision.treatment not in seen
        seen.append(decision.treatment)
        current = replace(current, treatment=decision.treatment, remedies=decision.remedies)
    assert decision.action == "relaunch"
    assert not seen[0].max_length
    assert seen[-1].max_length == Policy().min_length


def test_a_failed_save_does_not_slow_the_training_for_a_trifle_until_it_fails_again():
    small = failure(None, "save", held=replace(HELD, optimizer=MIB), can=("allocator", "offload_optimizer"))
    decisions = [climb(replace(small, remedies=Remedies()), Policy(), in_place=False, repeats=n) for n in (0, 1)]
    assert [decision.rungs for decision in decisions] == [("allocator",), ("allocator", "offload")]
