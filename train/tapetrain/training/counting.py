"""Count the results of calls into the metrics' sums, and take back those of a step that is dropped."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tapetrain.metrics.sums import MetricSums
from tapetrain.training.graph_loop import CallResults
from tapetrain.training.measuring import Measurer


class Counter:
    """In the background it works in order, and at most one call behind. Call `wait` before reading the sums."""

    def __init__(self, measurer: Measurer, in_background: bool) -> None:
        self._measurer, self._in_background = measurer, in_background
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None
        self._sums_before_step: MetricSums | None = None  # Set while a step spans several calls.

    def add_steps(self, sums: MetricSums, call: CallResults) -> None:
        """Count a call whose last row ends a step. Its first rows may end the step that is open."""

        def count() -> None:
            applied = call.applied[call.ends_step]
            self._close_step(sums, applied[0])
            self._measurer.add(sums, call.fetch(), applied[np.cumsum(call.ends_step) - call.ends_step])

        self._start(count)

    def add_to_open_step(self, sums: MetricSums, call: CallResults) -> None:
        def count() -> None:
            self._sums_before_step = self._sums_before_step or sums.copy()
            self._measurer.add(sums, call.fetch(), np.ones_like(call.applied))

        self._start(count)

    def close_step(self, sums: MetricSums, applied: bool) -> None:
        self._start(lambda: self._close_step(sums, applied))

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def _start(self, work: Callable[[], None]) -> None:
        if not self._in_background:
            return work()
        self.wait()
        self._thread = self._thread or ThreadPoolExecutor(1, "count")
        self._pending = self._thread.submit(work)

    def _close_step(self, sums: MetricSums, applied: bool) -> None:
        if self._sums_before_step and not applied:
            sums.assign(self._sums_before_step)
        self._sums_before_step = None
