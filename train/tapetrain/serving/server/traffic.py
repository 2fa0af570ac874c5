"""One line a minute about the requests that were answered."""

import time

import numpy as np

from tapetrain.base import console

SECONDS_BETWEEN_SUMMARIES = 60.0


class Traffic:
    def __init__(self) -> None:
        self._since = time.monotonic()
        self._requests: list[tuple[int, float]] = []  # Each one's status and seconds.

    def add(self, status: int, seconds: float) -> None:
        self._requests.append((status, seconds))

    def summarise_if_due(self) -> None:
        if time.monotonic() - self._since >= SECONDS_BETWEEN_SUMMARIES:
            self.summarise()

    def summarise(self) -> None:
        """Say nothing if there was no request, so that an idle endpoint logs nothing."""
        if self._requests:
            statuses, seconds = np.array(self._requests).T
            median, high, most = 1000 * np.percentile(seconds, [50, 99, 100])
            console.say(
                f"In {time.monotonic() - self._since:.0f} s: {console.counted(len(seconds), 'request')}, "
                f"{np.sum(statuses // 100 == 4):,} refused (4xx), {np.sum(statuses >= 500):,} failed (5xx); "
                f"latency p50 {median:,.1f} ms, p99 {high:,.1f} ms, max {most:,.1f} ms."
            )
        self._since, self._requests = time.monotonic(), []
