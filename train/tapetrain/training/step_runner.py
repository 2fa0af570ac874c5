"""Run one kind of step over one loader's batches, and count the results of the steps that were applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from tapetrain.base import signals
from tapetrain.base.errors import InputError, first_line, is_out_of_memory
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import Packer
from tapetrain.data.streaming.stream import Stream
from tapetrain.hosts.cluster import Cluster
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.training.devices import Devices
from tapetrain.training.graph_loop import CallOptions, CallResults, GraphLoop
from tapetrain.training.measuring import Measurer
from tapetrain.training.steps.step import Step


class OutOfMemory(Exception):
    """A device's memory ran out, on this host or another. The text, if any, names another possible cause."""


class NotCompilable(Exception):
    """XLA cannot compile the model."""


class StepRunner:
    def __init__(
        self, step: Step, loader: Loader, scorer: Scorer, devices: Devices, cluster: Cluster, options: CallOptions
    ) -> None:
        self.step, self.batching, self.xla = step, loader.batching, options.xla
        self._measurer, self._cluster = Measurer(scorer, loader, step.scored_pass), cluster
        # Hosts meet after each pass, to agree that all can go on. One host runs many steps in one call.
        self.pass_by_pass = cluster.hosts.count > 1 or options.one_step_per_call
        packer = Packer(loader, step.passes, devices.local_replicas, self.pass_by_pass, fixed_shapes=options.xla)
        self.stream = Stream(packer, devices.to_prefetch_to)
        self.loop = GraphLoop(step, packer, self.stream.spec, self._measurer, devices, options)
        self._end_pass = [tf.function(partial(self.loop.end_pass, i), autograph=False) for i in range(step.passes)]
        for end_pass in self._end_pass if self.pass_by_pass else ():
            end_pass.get_concrete_function()
        self._discard = tf.function(step.discard, autograph=False)
        self._sums_before_step: MetricSums | None = None  # Set while a step spans several calls.

    def run(self, epoch: int, first_step: int, sums: MetricSums) -> Iterator[np.ndarray]:
        """Run the rest of the epoch. Between steps, yield for each step since the last yield whether it was applied."""
        packs = self.stream.of_epoch(epoch, first_step)
        calls = (call for local_packs, _ in packs for call in self.loop.run(local_packs))
        done = first_step
        while done < self.batching.steps_per_epoch:
            try:
                applied = self._one_step(packs, sums) if self.pass_by_pass else self._many_steps(calls, sums)
            except BaseException:
                self._discard()
                self._close_step(sums, applied=False)
                raise
            done += len(applied)
            yield applied

    def take_time_waited(self) -> float:
        """Return the seconds spent waiting for data since the last call."""
        waited, self.stream.waited = self.stream.waited, 0.0
        return waited

    def _many_steps(self, calls: Iterator[CallResults], sums: MetricSums) -> np.ndarray:
        with self._together():
            while not (call := next(calls)).ends_step[-1]:
                self._add_to_open_step(sums, call)
        applied = call.applied[call.ends_step]
        self._close_step(sums, applied[0])
        self._measurer.add(sums, call.replicas, applied[np.cumsum(call.ends_step) - call.ends_step])
        return applied

    def _one_step(self, packs: Iterator, sums: MetricSums) -> np.ndarray:
        for end_pass in self._end_pass:
            with self._together():
                ended = False
                while not ended:
                    local_packs, ended = next(packs)
                    for call in self.loop.run(local_packs):
                        self._add_to_open_step(sums, call)
            applied = bool(end_pass())
        self._close_step(sums, applied)
        return np.array([applied])

    def _add_to_open_step(self, sums: MetricSums, call: CallResults) -> None:
        self._sums_before_step = self._sums_before_step or sums.copy()
        self._measurer.add(sums, call.replicas, np.ones_like(call.applied))
        signals.check()

    def _close_step(self, sums: MetricSums, applied: bool) -> None:
        if self._sums_before_step and not applied:
            sums.assign(self._sums_before_step)
        self._sums_before_step = None

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Do this host's work. If that is cut short on any host, all raise alike, and none waits in a collective."""
        mine: dict[str, int | str] = {}
        try:
            yield
        except signals.Stopped as stop:
            mine = {"signal": stop.signal}
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not self.xla:
                raise InputError(f"The model or its loss failed on a batch: {first_line(error)}") from error
            mine = {"xla": first_line(error)}
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            doubt = f" cuDNN and XLA also fail this way if they do not suit the GPU or the driver: {first_line(error)}"
            mine = {"memory": "" if isinstance(error, tf.errors.ResourceExhaustedError) else doubt}
        troubles = {key: value for vote in self._cluster.gather(mine) for key, value in vote.items()}
        if "signal" in troubles:
            raise signals.Stopped(troubles["signal"])
        if troubles:
            raise OutOfMemory(troubles["memory"]) if "memory" in troubles else NotCompilable(troubles["xla"])
