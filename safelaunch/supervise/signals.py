"""The signals that ask the supervisor to stop, and a pause that they cut short."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from safelaunch.core.records import RunEnded
from safelaunch.supervise import ends
from safelaunch.supervise.refusal import Refused


class Signals:
    """This notes the signals that ask the supervisor to stop, and offers a pause that they cut short."""

    def __init__(self) -> None:
        self.stop: str | None = None  # why the run is being stopped from outside
        self.stopped_at = float("inf")  # when a signal began the grace period
        self.interrupts = 0  # presses of Ctrl-C
        self.on_resize: Callable[[], None] = lambda: None
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    @property
    def ending(self) -> bool:
        return bool(self.stop or self.interrupts)

    @property
    def verdict(self) -> RunEnded | None:
        return ends.INTERRUPTED if self.interrupts else ends.stopped(f"stopped by {self.stop}") if self.stop else None

    def within(self, grace: float) -> bool:
        return self.stopped_at <= time.monotonic() < self.stopped_at + grace

    def refuse_if_ending(self) -> None:
        if verdict := self.verdict:
            raise Refused(f"{verdict.summary} before the job began", verdict.status)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            os.close(self._woken)
            os.close(self._wake)

    def pause(self, seconds: float, *sockets: int) -> None:
        """Ends early on a signal, or when one of the sockets can be read."""
        if self._woken in select.select([self._woken, *sockets], [], [], seconds)[0]:
            os.read(self._woken, 4096)

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.ending and (left := deadline - time.monotonic()) > 0:
            self.pause(left)

    def _receive(self, number: int, _frame: object) -> None:
        if number == signal.SIGWINCH:
            self.on_resize()
            return
        if number in (signal.SIGINT, signal.SIGQUIT):
            self.interrupts += 1
        else:
            self.stop = self.stop or signal.Signals(number).name
            self.stopped_at = min(self.stopped_at, time.monotonic())
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"!")
