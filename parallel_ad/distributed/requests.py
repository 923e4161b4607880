"""Waits for MPI's requests with a time limit, and keeps them moving while nobody waits."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from parallel_ad.runtime import sync

T = TypeVar("T")
# MPI moves data only while it is being called.
_BETWEEN_CALLS_SECONDS = 1e-4
_LONGEST_NAP_SECONDS = 1e-3


class Requests:
    def __init__(self) -> None:
        # Guards the fields below and every call of MPI, which may not allow two at once.
        self._lock = sync.make_lock()
        #: The requests not yet seen to finish. They hold buffers that MPI may still write to.
        self._open: list[Any] = []
        self._helped = False

    def start(self, call: Callable[..., T], *arguments: Any) -> T:
        with self._lock:
            self._open.append(request := call(*arguments))
        return request

    def unfinished(
        self, requests: Sequence[Any], seconds: float, eager_for: float
    ) -> Sequence[Any]:
        """Poll for up to `seconds`, without sleeping for the first `eager_for` of them."""
        start = time.monotonic()
        while (requests := self._poll(requests)) and (waited := time.monotonic() - start) < seconds:
            if waited > eager_for:
                time.sleep(min(waited / 20, _LONGEST_NAP_SECONDS))
        return requests

    def move_in_background(self) -> None:
        """Have a thread poll until no request is open."""
        # It cannot start once the interpreter is exiting, and then the next wait does the work.
        with self._lock, suppress(RuntimeError):
            if not self._helped:
                threading.Thread(target=self._help, name="parallel_ad_mpi", daemon=True).start()
                self._helped = True

    def stop_helping(self) -> None:
        with self._lock:
            self._helped = False

    def _help(self) -> None:
        while True:
            time.sleep(_BETWEEN_CALLS_SECONDS)
            with self._lock:
                if not (self._helped and self._poll(self._open)):
                    self._helped = False
                    return

    def _poll(self, requests: Sequence[Any]) -> list[Any]:
        with self._lock:
            left = [request for request in requests if not request.Test()]
            if len(left) < len(requests):
                self._open = list(filter(None, self._open))  # A finished request is false.
        return left
