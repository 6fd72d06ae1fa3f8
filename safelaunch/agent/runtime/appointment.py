"""Lets one rank ask all the others to meet before some later batch, at no cost to the batches in between."""

from __future__ import annotations

import threading
import time

from safelaunch.core.control import Order, Orders

_POLL_SECONDS = 0.02


class Appointment:
    """An appointment is made through orders. Each rank's heartbeat promises that it will not begin its next batch
    before it knows the others' promises, and they meet at the furthest. No collective is called until then."""

    def __init__(self, orders: Orders, name: str, rank: int, world: int) -> None:
        self._orders, self._name, self._rank, self._world = orders, name, rank, world
        self._lock = threading.Lock()
        self._round = self._batches = 0
        self._promised: int | None = None

    @property
    def _key(self) -> str:
        return f"meet-{self._name}-{self._round}"

    def ask(self) -> None:
        self._orders.post(self._key, Order())

    def hear(self, orders: dict[str, Order]) -> None:
        with self._lock:
            if self._promised is None and self._key in orders:
                self._promised = self._batches + 1
            if self._promised and f"{self._key}-{self._rank}" not in orders:
                self._orders.post(f"{self._key}-{self._rank}", Order(step=self._promised))

    def is_due(self) -> bool:
        """Once before each batch. It is true on all ranks for the same one."""
        with self._lock:
            self._batches += 1
            if self._promised is None:
                return False
        while len(promises := self._promises()) < self._world:
            time.sleep(_POLL_SECONDS)
        if self._batches < max(promises):
            return False
        with self._lock:
            self._round, self._promised = self._round + 1, None
        return True

    def _promises(self) -> list[int]:
        return [order.step or 0 for key, order in self._orders.read().items() if key.startswith(f"{self._key}-")]
