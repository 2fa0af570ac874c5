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
from tapetrain.training.counting import Counter
from tapetrain.training.devices import Devices
from tapetrain.training.execution import ExecutionPlan
from tapetrain.training.feeding import Feed, Feeder
from tapetrain.training.graph_loop import CallOptions, CallResults, GraphLoop, NotCompilable
from tapetrain.training.host_stage import HostStage
from tapetrain.training.measuring import Measurer
from tapetrain.training.steps.step import Step


class OutOfMemory(Exception):
    """A device's memory ran out, on this host or another. The text, if any, names another possible cause."""


class StepRunner:
    def __init__(
        self,
        step: Step,
        loader: Loader,
        plan: ExecutionPlan,
        host_stage: HostStage | None,
        scorer: Scorer,
        devices: Devices,
        cluster: Cluster,
        options: CallOptions,
    ) -> None:
        self.step, self.batching, self.plan, self._cluster = step, loader.batching, plan, cluster
        self.xla = plan.xla != "none"
        # Hosts meet after each pass, to agree that all can go on. One host runs many steps in one call.
        self.pass_by_pass = cluster.hosts.count > 1 or options.one_step_per_call
        length = loader.padded_length(for_all=plan.xla == "all") if self.xla else None
        added = host_stage.added_bytes(loader.format.sample(loader.examples)) if host_stage else 0
        packer = Packer(
            loader, step.passes, devices.local_replicas, self.pass_by_pass, self.xla, plan.pack_bytes, length, added
        )
        feeder = Feeder(packer, plan.xla, host_stage, devices.to_prefetch_to)
        measurer = Measurer(scorer, loader, step.scored_pass)
        self.stream = Stream(packer, feeder, in_thread=bool(devices.to_prefetch_to))
        self.loop = GraphLoop(step, packer, feeder, measurer, devices, options)
        self.counter = Counter(measurer, plan.counts_in_background)
        self._end_pass = [tf.function(partial(self.loop.end_pass, i), autograph=False) for i in range(step.passes)]
        for end_pass in self._end_pass if self.pass_by_pass else ():
            end_pass.get_concrete_function()
        self._discard = tf.function(step.discard, autograph=False)

    def run(self, epoch: int, first_step: int, sums: MetricSums) -> Iterator[np.ndarray]:
        """Run the rest of the epoch. Between steps, yield for each step since the last yield whether it was applied.

        The sums may lag behind until `counter.wait()` is called.
        """
        feeds = self.stream.of_epoch(epoch, first_step)
        calls = (call for feed, _ in feeds for call in self.loop.run(feed))
        done = first_step
        while done < self.batching.steps_per_epoch:
            try:
                applied = self._one_step(feeds, sums) if self.pass_by_pass else self._many_steps(calls, sums)
            except BaseException:
                self._discard()
                self.counter.close_step(sums, applied=False)
                self.counter.wait()
                raise
            done += len(applied)
            yield applied

    def take_time_waited(self) -> float:
        """Return the seconds spent waiting for data since the last call."""
        waited, self.stream.waited = self.stream.waited, 0.0
        return waited

    def close(self) -> None:
        """End the threads that read and count. The runner can be used again."""
        self.stream.close()
        self.counter.close()

    def _many_steps(self, calls: Iterator[CallResults], sums: MetricSums) -> np.ndarray:
        with self._together():
            while not (call := next(calls)).ends_step[-1]:
                self._add_to_open_step(sums, call)
        self.counter.add_steps(sums, call)
        return call.applied[call.ends_step]

    def _one_step(self, feeds: Iterator[tuple[Feed, bool]], sums: MetricSums) -> np.ndarray:
        for end_pass in self._end_pass:
            with self._together():
                ended = False
                while not ended:
                    feed, ended = next(feeds)
                    for call in self.loop.run(feed):
                        self._add_to_open_step(sums, call)
            applied = bool(end_pass())
        self.counter.close_step(sums, applied)
        return np.array([applied])

    def _add_to_open_step(self, sums: MetricSums, call: CallResults) -> None:
        self.counter.add_to_open_step(sums, call)
        signals.check()

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Do this host's work. If that is cut short on any host, all raise alike, and none waits in a collective."""
        mine: dict[str, int | str] = {}
        try:
            yield
        except signals.Stopped as stop:
            mine = {"signal": stop.signal}
        except NotCompilable as refusal:
            mine = {"xla": str(refusal)}
        except tf.errors.OpError as error:
            if is_out_of_memory(error):
                doubt = " cuDNN and XLA also fail this way if they do not suit the GPU or the driver: "
                is_certain = isinstance(error, tf.errors.ResourceExhaustedError)
                mine = {"memory": "" if is_certain else doubt + first_line(error)}
            elif isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnimplementedError):
                raise InputError(f"The model or its loss failed on a batch: {first_line(error)}") from error
            else:
                raise
        troubles = {key: value for vote in self._cluster.gather(mine) for key, value in vote.items()}
        if "signal" in troubles:
            raise signals.Stopped(troubles["signal"])
        if troubles:
            raise OutOfMemory(troubles["memory"]) if "memory" in troubles else NotCompilable(troubles["xla"])
