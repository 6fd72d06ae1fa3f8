"""Picks the failure that ended the job from among its echoes and the failures that the job survived."""

from __future__ import annotations

from safelaunch.core.records import MEMORY_KINDS
from safelaunch.diagnosis.logs.findings import Finding
from safelaunch.diagnosis.logs.signatures import TASK_EXIT, Weight

STEPS_TO_SURVIVE = 3  # fewer lines of progress may be no more than the other ranks finishing their step


def blame(findings: list[Finding]) -> Finding | None:
    standing = _unchained([finding for finding in findings if not finding.mention])
    final = _unswept([finding for finding in standing if not _survived(finding, standing[-1])])
    heaviest = max((finding.weight for finding in final), default=Weight.COMPLAINT)
    if final and heaviest <= Weight.STATUS:
        # The job said that it would carry on, and died before its next step.
        attempts = (f for f in findings if f.recovering and f.kind in MEMORY_KINDS and f.index < final[-1].index)
        if attempt := next((f for f in attempts if not (f.steps_after or f.finished_after)), None):
            return attempt
    if heaviest == Weight.COMPLAINT:
        return next((finding for finding in (*filter(_is_last_word, findings), *final)), None)
    if heaviest == Weight.STATUS:
        # The job died without another word, so it had not got over its last exception after all.
        unmended = [f for f in standing if f.frames and f.weight > heaviest and not f.recovering and not f.caught]
        if unmended:
            return unmended[-1]
    chosen, *rivals = (finding for finding in final if finding.weight == heaviest)
    for later in rivals:
        if _overrules(later, chosen):
            chosen = later
    return next((finding for finding in final if _set_off(finding, chosen)), chosen)


def _is_last_word(finding: Finding) -> bool:
    """A warning with nothing after it is all that some logs show of a failure."""
    quiet = not (finding.recovering or finding.steps_after or finding.finished_after)
    return finding.mention and quiet and finding.kind != "error" and finding.weight > Weight.VAGUE


def _unswept(findings: list[Finding]) -> list[Finding]:
    """With --kill-on-bad-exit, srun cancels and kills the other tasks once one has failed."""
    cancelled = next((f.index for f in findings if f.kind == "preempted" and f.weight == Weight.SIGNAL), 0)
    if not any(f.signature is TASK_EXIT and f.index < cancelled for f in findings):
        return findings
    return [f for f in findings if f.index < cancelled or f.weight > Weight.SIGNAL]


def _unchained(findings: list[Finding]) -> list[Finding]:
    """Keeps of each chain of exceptions the one that tells the most."""
    dropped = set()
    heads: dict[int, Finding] = {}
    for finding in findings:
        if finding.context:
            earlier = heads.get(finding.context.index, finding.context)
            kept, lost = (earlier, finding) if _explains(earlier, finding) else (finding, earlier)
            heads[finding.index] = kept
            dropped.add(lost.index)
            kept.uncaught, kept.caught = finding.uncaught, finding.caught
    return [finding for finding in findings if finding.index not in dropped]


def _explains(earlier: Finding, later: Finding) -> bool:
    if earlier.mention:
        return False
    if earlier.weight == Weight.POISON:
        return True
    if later.signature.wordings:
        return earlier.weight >= later.weight and (later.weight < Weight.SIGNAL or earlier.kind == later.kind)
    # A handler that only tidies up or wraps is no cause, but one with a bug of its own is.
    return earlier.kind != "error" and (later.deliberate or not later.is_bug)


def _survived(finding: Finding, last: Finding) -> bool:
    steps = finding.steps_after
    went_on = last.steps_before - finding.steps_before >= STEPS_TO_SURVIVE
    if finding.signature.external:
        return steps >= STEPS_TO_SURVIVE and (finding.finished_after or went_on or finding.weight <= Weight.STATUS)
    if finding.recovering:
        failed_anew = last is not finding and last.weight >= Weight.SIGNAL
        return not finding.raised or steps > 0 or finding.finished_after or failed_anew
    if not finding.raised:
        return finding.finished_after or steps >= (1 if finding is last else STEPS_TO_SURVIVE)
    if finding.uncaught:
        peers_explain = finding.rank is not None and last.weight < Weight.REASON
        return (finding.finished_after and steps > 1) or (went_on and not peers_explain)
    return (finding.finished_after and steps > 0) or steps >= STEPS_TO_SURVIVE


def _overrules(later: Finding, chosen: Finding) -> bool:
    """The first failure stands, unless a later one of the same weight is the better witness."""
    if later.kind == chosen.kind != "error":
        printed = not chosen.raised and not chosen.signature.external
        return bool(later.frames) and (printed or _outlived(chosen, later))
    if later.weight != Weight.REASON:
        return later.kind == "hardware"
    if later.kind == "preempted" or chosen.signature.external:
        # A requeued job writes on in the same log, and no allocation fails because of a signal.
        refused = later.kind in MEMORY_KINDS and later.uncaught
        return chosen.kind == "preempted" and (refused or later.signature.cause == "oom_killer")
    if not chosen.raised:
        return bool(later.raised) or later.signature.external
    if not later.raised and not later.signature.external:
        return chosen.kind == "error" and not chosen.is_bug and later.index - chosen.index == 1  # its message goes on
    if None not in (later.rank, chosen.rank) and later.rank != chosen.rank:
        return False
    if _outlived(chosen, later):
        return True
    if chosen.kind != "error":
        return later.is_bug and later.uncaught and chosen.caught
    if later.kind == "error":
        return later.uncaught and chosen.caught and later.raised != chosen.raised
    in_its_message = not later.frames and later.index - chosen.index == 1
    return later.uncaught or not (chosen.is_bug and (chosen.uncaught or in_its_message))


def _outlived(earlier: Finding, later: Finding) -> bool:
    """One process printed an exception, trained on, and died of another."""
    return (
        later.uncaught and later.rank == earlier.rank and later.steps_before > earlier.steps_before + earlier.uncaught
    )


def _set_off(earlier: Finding, later: Finding) -> bool:
    """The peers of a rank that crashed time out. After a kill or a timeout, the job fails in all sorts of ways."""
    if earlier.index >= later.index or later.steps_before - earlier.steps_before >= STEPS_TO_SURVIVE:
        return False
    if later.kind == "preempted":
        return earlier.kind == "hang" and earlier.weight == Weight.SIGNAL  # it sat there until its time was up
    if later.kind == "transient":
        return earlier.weight == Weight.OPAQUE and earlier.uncaught
    vague = later.kind == "error" and later.weight == Weight.REASON and not (later.is_bug and later.uncaught)
    return vague and earlier.weight == Weight.SIGNAL
