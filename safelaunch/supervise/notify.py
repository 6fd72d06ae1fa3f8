"""Hands events to the recipe's `notify` command. Its failure never harms the run."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

from safelaunch.core.codec import FORMAT
from safelaunch.core.folder import RunFolder
from safelaunch.core.policy import Policy

_BACKLOG = 100


class Notifier:
    """The notifier hands events to the recipe's `notify` command.

    It runs one command at a time and in order, from a thread, so that a slow one delays no relaunch.
    """

    def __init__(self, policy: Policy, folder: RunFolder, say: Callable[[str], None]) -> None:
        self._policy = policy
        self._head = {"v": FORMAT, "run": folder.root.name, "folder": str(folder.root), "host": os.uname().nodename}
        self._say = say
        self._events: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._deadline = float("inf")
        self._complained = False
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        if policy.notify:
            self._sender.start()

    def send(self, event: str, summary: str, **fields: Any) -> None:
        if self._policy.notify and (event == "end" or self._events.qsize() < _BACKLOG):
            from safelaunch.core.secrets import mask

            body = {**self._head, "event": event, "time": round(time.time(), 3), "summary": mask(summary), **fields}
            self._events.put(json.dumps(body).encode() + b"\n")

    def close(self) -> None:
        """Gives the backlog one time limit in all, and the last event one of its own."""
        if self._policy.notify:
            self._deadline = time.monotonic() + self._policy.notify_timeout
            self._events.put(None)
            self._sender.join()

    def _send_all(self) -> None:
        while event := self._events.get():
            if time.monotonic() > self._deadline and self._events.qsize() > 1:
                continue
            if (problem := self._deliver(event)) and not self._complained:
                self._complained = True
                self._say(f"the notify command {problem}; the run is not affected")

    def _deliver(self, event: bytes) -> str | None:
        try:
            process = subprocess.Popen(
                self._policy.notify,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        with process:
            try:
                process.communicate(event, timeout=self._policy.notify_timeout)
            except subprocess.TimeoutExpired:
                return f"was ended after {self._policy.notify_timeout:g} s"
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        return f"exited with status {process.returncode}" if process.returncode else None
