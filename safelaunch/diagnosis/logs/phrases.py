"""Families of wordings: the many ways to say one thing, for the table of signatures."""

from __future__ import annotations


def died_of(number: int, name: str) -> tuple[str, ...]:
    """How launchers, shells and schedulers report a death by signal."""
    status = rf"(?: is| was| of)?[ :=(\"']{{1,8}}(?:-{number}|{128 + number})\b"
    signal = rf":? (?:{number}|{name})\b"
    return (
        *(rf"exit ?_?(?:code|status){status}", rf"return ?_?code{status}"),
        *(rf"{verb} with (?:code|status){status}" for verb in ("exited", "ended", "finished", "terminated")),
        rf"error code:? -{number}\n",
        *(rf"{link} signal{signal}" for link in ("with", "on", "by", "due to")),
        *(rf"signal {number} \({name}\)", rf"with <signals\.{name}", rf"ed by {name}\b"),
    )


def shell_says(word: str) -> tuple[str, ...]:
    """On a line of its own, after a process id, or run into the job's unfinished last line."""
    return (
        rf"{word}(?<=[\n\])%.\d*`]{word})(?: {{1,24}}\(core dumped\)|: \d+|[*`]{{1,2}})?\n",
        *(rf" {word}(?<=\d {word})(?: \(core| {{2}}|\n)", rf": {word}\n", rf"\n{word} {{2}}"),
    )


def ran_short(*places: str) -> tuple[str, ...]:
    """Any library's way to say that memory was refused. It counts only beside a name for that memory."""
    memory = r"(?:(?!shared|host|cpu)\w{1,10} ){0,2}(?:memory|v?ram)\b(?![ -](?:bank|slot|format|map|in static))"
    refusals = (
        *(rf"{lack} {memory}" for lack in ("out of", "not enough", "insufficient")),
        *(rf"{verb} (?:allocate|malloc) (?:{memory}|\d)" for verb in ("failed to", "unable to", "cannot", "could not")),
        *(r"memory is (?:insufficient|not enough)", r"memory allocation (?:fail|error)"),
    )
    place, refusal = "|".join(places), "|".join(refusals)
    return (
        *(rf"{words}.{{0,80}}(?<![\w/-])(?:{place})(?![\w/-])" for words in refusals),
        *(rf"{name}(?<![\w/-]{name})(?![\w/-]).{{0,40}}(?:{refusal})" for name in places),
        *(rf"{lack} (?:free )?(?:{place}) memory" for lack in ("out of", "not enough", "insufficient")),
    )


def slurm_state(*states: str) -> tuple[str, ...]:
    """As seff, scontrol and sacct show it."""
    forms = (r"\nstate: {}\b", r"jobstate={}\b", r"{}[ |]{{1,20}}\d:\d")
    return tuple(form.format(state) for form in forms for state in states)


def was_sent(number: int, name: str) -> tuple[str, ...]:
    """How a handler announces a signal."""
    signal = rf"(?:an? )?(?:signal:? (?:{number}|{name})|(?:signals\.)?{name})\b"
    return (*(f"{verb} {signal}" for verb in ("received", "receives", "caught", "got")), rf"{name}\)? received")


def said_of(subjects: tuple[str, ...], state: str) -> tuple[str, ...]:
    """A statement about one of `subjects`, which may be named or numbered."""
    verb = r"(?:is|are|was|were|got|ha(?:s|ve) been|(?:seems|appears)(?: to be)?)(?: being)?"
    name = r"(?: \S{0,80}[\d/-]\S{0,40})?"
    return tuple(rf"{subject}(?<![a-z]{subject})s?{name} {verb} (?:{state})\b" for subject in subjects)
