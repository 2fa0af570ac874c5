"""The inner loop: run the steps of an epoch in short calls into the graph, and count their results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tapetrain.base import signals
from tapetrain.base.errors import InputError, first_line, is_out_of_memory
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.packs import Place
from tapetrain.data.streaming.stream import Stream
from tapetrain.hosts.cluster import Cluster
from tapetrain.metrics.sums import MetricSums
from tapetrain.training.counting import CallResults, Counter
from tapetrain.training.execution import ExecutionPlan
from tapetrain.training.feeding import Feed
from tapetrain.training.graph_loop import MODEL_ERRORS, GraphLoop, NotCompilable
from tapetrain.training.steps.step import Step

CALL_SECONDS = 0.2  # Python handles signals only between calls.


class OutOfMemory(Exception):
    """A device's memory ran out, on this host or another. The text, if any, names another possible cause."""


@dataclass(eq=False)
class InnerLoop:
    step: Step
    plan: ExecutionPlan
    batching: Batching
    pass_by_pass: bool  # Whether to come back after each pass. If not, one call may run many steps.
    stream: Stream
    loop: GraphLoop
    counter: Counter
    cluster: Cluster
    _rows_per_call: int = 1

    @property
    def xla(self) -> bool:
        return self.plan.xla != "none"

    def run(self, epoch: int, first_step: int, sums: MetricSums) -> Iterator[np.ndarray]:
        """Run the rest of the epoch. Between steps, yield for each step since the last yield whether it was applied.

        The sums may lag behind until `counter.wait()` is called.
        """
        feeds = self.stream.of_epoch(epoch, first_step)
        calls = (call for feed, _ in feeds for call in self._run_pack(feed))
        done = first_step
        while done < self.batching.steps_per_epoch:
            try:
                applied = self._one_step(feeds, sums) if self.pass_by_pass else self._many_steps(calls, sums)
            except BaseException:
                self.loop.discard()
                self.counter.close_step(sums, applied=False)
                self.counter.wait()
                raise
            done += len(applied)
            yield applied

    def close(self) -> None:
        """End the threads that read and count. The loop can be used again."""
        self.stream.close()
        self.counter.close()

    def _many_steps(self, calls: Iterator[CallResults], sums: MetricSums) -> np.ndarray:
        with self._failing_together():
            while not (call := next(calls)).ends_step[-1]:
                self.counter.add(sums, call)
                signals.check()
        self.counter.add(sums, call)
        return call.applied[call.ends_step]

    def _one_step(self, feeds: Iterator[tuple[Feed, bool]], sums: MetricSums) -> np.ndarray:
        for end_pass in self.loop.end_passes:
            with self._failing_together():
                for feed, ends_pass in feeds:
                    for call in self._run_pack(feed):
                        self.counter.add(sums, call)
                        signals.check()
                    if ends_pass:
                        break
            applied = bool(end_pass())
        self.counter.close_step(sums, applied)
        return np.array([applied])

    def _run_pack(self, feed: Feed) -> Iterator[CallResults]:
        """Run a pack on each local replica, in calls that end with a step where they can."""
        places = Place(*feed.schedules[0].T)
        ends_step = (places.ends_pass > 0) & (places.pass_index == self.step.passes - 1) & (not self.pass_by_pass)
        step_ends = np.flatnonzero(ends_step) + 1
        start = 0
        while start < len(ends_step):
            stop = min(start + self._rows_per_call, len(ends_step))
            stop = int(max(step_ends[(step_ends > start) & (step_ends <= stop)], default=stop))
            began = time.monotonic()
            applied, tables = self.loop.call(feed, start, stop)
            rows = slice(start, stop)
            results = CallResults(
                rows, ends_step[rows], applied.numpy()[rows] > 0, tables, feed.schedules, feed.targets
            )
            # Where the calls end changes no result, so their length can follow the clock.
            pace = (stop - start) / max(time.monotonic() - began, 1e-6)
            self._rows_per_call = max(min(int(pace * CALL_SECONDS), 8 * self._rows_per_call, 2**20), 1)
            yield results
            start = stop

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """If the block is cut short on any host, raise the same error on all, so that none waits in a collective."""
        own: dict[str, int | str] = {}
        try:
            yield
        except signals.Stopped as stop:
            own = {"signal": stop.signal}
        except NotCompilable as refusal:
            own = {"xla": str(refusal)}
        except tf.errors.ResourceExhaustedError:
            own = {"memory": ""}
        except tf.errors.OpError as error:
            if is_out_of_memory(error):
                doubt = " cuDNN and XLA also fail this way if they do not suit the GPU or the driver: "
                own = {"memory": doubt + first_line(error)}
            elif isinstance(error, MODEL_ERRORS):
                raise InputError(f"The model or its loss failed on a batch: {first_line(error)}") from error
            else:
                raise
        failures = {kind: detail for of_host in self.cluster.gather(own) for kind, detail in of_host.items()}
        if "signal" in failures:
            raise signals.Stopped(failures["signal"])
        if failures:
            raise OutOfMemory(failures["memory"]) if "memory" in failures else NotCompilable(failures["xla"])
