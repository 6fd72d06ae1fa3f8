"""How the supervisors of several nodes agree: each rewrites one small file, and node 0 decides.

Node 0 reads everyone's file, and the others read only node 0's. A file is replaced by renaming, and a node counts as
silent by the reader's own clock, so nothing is needed that NFS does not give.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from safelaunch.core import codec
from safelaunch.core.records import AttemptEnded, Diagnosis, RunEnded
from safelaunch.core.values import immutable
from safelaunch.supervise.lease import RENEW_SECONDS
from safelaunch.supervise.refusal import Refused

POLL_SECONDS = 0.2  # between attempts


@immutable
class Presence:
    """A presence is what one node's supervisor tells the others, in the file that it rewrites."""

    nonce: str  # new for each supervisor, so that files left by an earlier launch mislead nobody
    host: str
    beat: int = 0
    leader: str | None = None  # the nonce of node 0, as this node has seen it
    attempt: int = 0
    ended: AttemptEnded | None = None  # of that attempt, on this node
    left: bool = False

    # Node 0 alone sets these.
    members: tuple[str, ...] = ()  # the nonces of the nodes that have answered
    run: str | None = None
    verdict: RunEnded | None = None
    reason: str = ""  # for the latest attempt: what failed and what changes
    wait_for_bytes: int | None = None  # of free GPU memory, before that attempt

    @property
    def has_failed(self) -> bool:
        return self.ended is not None and self.ended.diagnosis.kind != "none"


class Lost(Exception):
    """This error says that a node has gone, so this launch cannot go on."""


class Peers:
    """Peers are the supervisors of a job's nodes, as one of them sees them. A job of one node touches no file here."""

    def __init__(self, folder: Path, node: int | None, nodes: int, timeout: float) -> None:
        self.nodes = nodes
        self.me = Presence(os.urandom(8).hex(), os.uname().nodename)
        self.folder = folder
        self._timeout = timeout
        self._name = f"unnumbered-{self.me.nonce}" if node is None else str(node)
        self._alias: str | None = None  # the name that it had before its number, until the meeting is over
        self._seen: dict[str, tuple[Presence, float]] = {}
        self._sworn: dict[str, str] = {}
        self._lock = threading.Lock()

    @property
    def node(self) -> int:
        return int(self._name)

    @property
    def leads(self) -> bool:
        return self._name == "0"

    def announce(self, **changes: Any) -> None:
        """With no changes, only a sign of life."""
        with self._lock, contextlib.suppress(OSError):
            self.me = replace(self.me, beat=self.me.beat + 1, **changes)
            for name in filter(None, (self._name, self._alias)) if self.nodes > 1 else ():
                codec.store(self.folder / name, self.me)

    def refuse_a_twin(self) -> None:
        """Before this node's file is first written: it may be that of a live copy of the job."""
        earlier = self._read(self._name) if self.nodes > 1 else None
        for _ in range(int(2 * RENEW_SECONDS / POLL_SECONDS) if earlier and not earlier.left else 0):
            time.sleep(POLL_SECONDS)
            if (now := self._read(self._name)) and now != earlier and not now.left:
                raise Refused(
                    f"node {self._name} of this job is already running, on {now.host}; "
                    "give each node its own rank, and a second copy its own --run-dir"
                )
        self._seen.clear()

    def failure(self) -> Diagnosis | None:
        """What has ended the attempt on another node, unless it succeeded. Raises Lost if a node has gone."""
        others = self.check().values()
        for other in others:
            if other.verdict and other.verdict.outcome != "finished" and not other.has_failed:
                raise Lost(f"{other.host} has left the job: {other.verdict.summary}")
        ends = [other.ended for other in others if other.attempt == self.me.attempt and other.has_failed]
        return next((ended.diagnosis for ended in ends if ended), None)

    def others(self) -> dict[str, Presence]:
        """Of all other nodes for node 0, and of node 0 for the rest."""
        if self.nodes == 1:
            return {}
        for name in self._listing():
            if name.isdecimal() and name != self._name and (self.leads or name == "0"):
                self._read(name)
        return {name: presence for name, (presence, _) in self._seen.items() if name.isdecimal()}

    def take_a_number(self) -> bool:
        """For nodes that a rendezvous numbers: in the order of their nonces, once all are seen to be beating."""
        if self._name.isdecimal():
            return True
        self.announce()
        names = [name for name in self._listing() if name.startswith("unnumbered-")]
        first = {name: self._seen[name][0].beat for name in names if name in self._seen}
        self._sworn.update((name, "") for name in names if (p := self._read(name)) and p.beat > first.get(name, p.beat))
        if len(self._sworn) < self.nodes:
            return False
        with self._lock:  # a slower node has yet to see the old name beating
            self._alias, self._name = self._name, str(sorted(self._sworn).index(self._name))
        self._seen, self._sworn = {}, {}
        self.announce()
        return True

    def drop_alias(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            alias, self._alias = self._alias, None
            if alias:
                (self.folder / alias).unlink()

    def absent(self) -> list[int]:
        """One round of the meeting at the start. Returns the nodes that are still waited for."""
        others = self.others()
        if self.leads:
            answered = {name: p.nonce for name, p in others.items() if p.leader == self.me.nonce and not p.left}
            missing = [node for node in range(1, self.nodes) if str(node) not in answered]
            if not missing:
                self._sworn = answered
                self.announce(members=tuple(answered.values()))
            return missing
        leader = others.get("0")
        if leader and leader.nonce != self.me.leader:
            self.announce(leader=leader.nonce)
        if leader and self.me.nonce in leader.members:
            self._sworn = {"0": leader.nonce}
            return []
        return [0]

    def check(self) -> dict[str, Presence]:
        """The nodes that met at the start. Raises Lost if one has gone."""
        others = self.others()
        for name, nonce in self._sworn.items():
            presence, heard = self._seen[name]
            who = f"node {name} ({presence.host})"
            if presence.nonce != nonce:
                raise Lost(f"the supervisor of {who} was replaced")
            if time.monotonic() - heard > self._timeout and not presence.left:
                raise Lost(f"{who} has been silent for {self._timeout:g} s")
            unfinished = presence.ended is None or presence.attempt < self.me.attempt
            if presence.left and unfinished and (self.leads or presence.verdict is None):
                raise Lost(f"{who} has left the job")
        return {name: others[name] for name in self._sworn}

    def heard(self) -> list[Presence]:
        """The last word of the nodes that met at the start, whether or not they have gone since."""
        return [presence for name, presence in self.others().items() if presence.nonce == self._sworn.get(name)]

    def _listing(self) -> list[str]:
        try:
            return os.listdir(self.folder)  # also makes an NFS client drop the names that it has cached
        except OSError:
            return []

    def _read(self, name: str) -> Presence | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            presence = codec.load(Presence, self.folder / name)
            if name not in self._seen or self._seen[name][0] != presence:
                self._seen[name] = presence, time.monotonic()
            return presence
        return None
