"""Run many rows of the packs' schedules in one call into the graph, with no return to Python in between."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.errors import first_line, is_out_of_memory
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Pack, Packer, Place
from tapetrain.data.streaming.stream import as_the_model_takes_it
from tapetrain.training.devices import Devices
from tapetrain.training.feeding import Feed, Feeder
from tapetrain.training.host_stage import HostStage
from tapetrain.training.measuring import Measured, Measurer, Measures, filled_up
from tapetrain.training.steps.step import Step

CALL_SECONDS = 0.2  # Python handles signals only between calls.


class NotCompilable(Exception):
    """XLA cannot compile the model."""


class CallOptions(NamedTuple):
    one_step_per_call: bool  # For a hook that sees every step.
    static_sizes: bool  # Whether the step knows the size of its micro-batches if all have the same, as under `fit`.
    kernels: Callable[[bool], AbstractContextManager[None]]  # The context to trace in, with XLA or without.


class CallResults(NamedTuple):
    """The results of one call. Every array has a row for each row of the schedule that ran."""

    ends_step: np.ndarray
    applied: np.ndarray  # False where a step ended and was skipped.
    fetch: Callable[[], list[Measured]]  # Copies each replica's measures to the host.


class _Graph(NamedTuple):
    compiled: bool
    size: int | None  # Of every micro-batch that it takes, if that is known.


class GraphLoop:
    def __init__(
        self, step: Step, packer: Packer, feeder: Feeder, measurer: Measurer, devices: Devices, options: CallOptions
    ) -> None:
        self._step, self._feeder, self._measurer, self._devices = step, feeder, measurer, devices
        self._ends_passes = not packer.pass_by_pass
        self._alone = devices.replicas == 1
        self._each_row_is_a_pass = self._alone and not packer.loader.splits_batches
        self._rows_per_call, self._has_compiled = 1, False
        self._calls: dict[_Graph, Any] = {}
        for graph in _graphs(packer, feeder.xla, options.static_sizes):
            spec, index = feeder.compiled_spec if graph.compiled else feeder.spec, tf.TensorSpec((), tf.int32)
            # XLA compiles for one device, so with several it gets each replica's part and not the loop.
            loop = _function(partial(self._loop, graph), xla=graph.compiled and self._alone)
            with options.kernels(graph.compiled), step.tracing():
                self._calls[graph] = loop.get_concrete_function((spec,) * len(packer.replicas), index, index)
        self.graph = next(iter(self._calls.values())).graph

    def warm_up(self) -> None:
        """Run no row. TensorFlow then optimizes the graph, as on any first call. XLA would need the real shapes."""
        if self._alone and self._feeder.xla == "none":
            spec, (call,) = self._feeder.spec, self._calls.values()
            zeros = tf.nest.map_structure(lambda it: tf.zeros([size or 1 for size in it.shape], it.dtype), spec)
            call((zeros,), tf.constant(0), tf.constant(0))

    def run(self, feed: Feed) -> Iterator[CallResults]:
        """Run a pack on each local replica, and give the results after every call."""
        places = Place(*feed.schedules[0].T)
        ends_step = (places.ends_pass > 0) & (places.pass_index == self._step.passes - 1) & self._ends_passes
        step_ends = np.flatnonzero(ends_step) + 1
        start, length = 0, len(ends_step)
        while start < length:
            # Where the calls end changes no result, so their length can follow the clock.
            stop = min(start + self._rows_per_call, length)
            stop = int(max(step_ends[(step_ends > start) & (step_ends <= stop)], default=stop))
            began, rows = time.monotonic(), slice(start, stop)
            applied, tables = self._call(feed, start, stop)
            applied = applied.numpy()[rows] > 0
            pace = (stop - start) / max(time.monotonic() - began, 1e-6)
            self._rows_per_call = max(min(int(pace * CALL_SECONDS), 8 * self._rows_per_call, 2**20), 1)
            yield CallResults(ends_step[rows], applied, partial(_fetched, tables, feed.schedules, feed.targets, rows))
            start = stop

    def end_pass(self, pass_index: int) -> tf.Tensor:
        """End a pass. Return False if that ended a step, and the step was skipped."""
        if pass_index == self._step.passes - 1:
            return self._step.apply()
        self._step.end_pass(pass_index)
        return tf.constant(True)

    def _call(self, feed: Feed, start: int, stop: int) -> tuple[tf.Tensor, tuple]:
        sizes = {pack.micro_batches.weights.shape[1] for pack in feed.packs}
        call = self._calls.get(_Graph(feed.compiled, sizes.pop() if len(sizes) == 1 else None))
        try:
            results = (call or self._calls[_Graph(feed.compiled, None)])(feed.packs, np.int32(start), np.int32(stop))
        except tf.errors.OpError as error:
            # The first call also fails where XLA lacks a tool or does not suit the driver, with errors of any kind.
            is_refusal = isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnimplementedError)
            if feed.compiled and (is_refusal or not self._has_compiled) and not is_out_of_memory(error):
                raise NotCompilable(first_line(error)) from error
            raise
        self._has_compiled |= feed.compiled
        return results

    def _loop(
        self, graph: _Graph, packs: tuple[Pack, ...], start: tf.Tensor, stop: tf.Tensor
    ) -> tuple[tf.Tensor, tuple]:
        """Run the schedule's rows from start to stop. Return by row: whether applied, and each replica's measures."""
        on_replica = partial(self._run_row, graph)
        if graph.compiled and not self._alone:
            on_replica = partial(_function(on_replica, xla=True))  # Bare, it may be compiled for all replicas as one.

        def run_row(index: tf.Tensor, applied: tf.Tensor, tables: tuple) -> tuple[tf.Tensor, tf.Tensor, tuple]:
            tables = self._devices.on_each(on_replica, tuple(zip(packs, tables, strict=True)), index)
            ended = self._end_pass_if_due(_place(packs[0], index))
            return index + 1, _with_row(index, applied, tf.cast(ended, tf.float32)), tables

        empty = tf.zeros(tf.shape(packs[0].schedule)[:1]), self._devices.on_each(self._empty_tables, packs)
        return tf.while_loop(lambda index, *_: index < stop, run_row, (start, *empty), parallel_iterations=1)[1:]

    def _empty_tables(self, pack: Pack) -> Measures:
        first = map_batches(lambda array: array[0], pack.micro_batches)
        return self._measurer.zeros(first, [tf.shape(pack.schedule)[0]])

    def _run_row(self, graph: _Graph, pack_and_tables: tuple[Pack, Measures], index: tf.Tensor) -> Measures:
        pack, tables = pack_and_tables
        place = _place(pack, index)

        def run() -> Measures:
            batch = _micro_batch(graph, pack, place)
            measures = self._for_pass(place, partial(self._accumulate, graph, batch, place))
            row = measures if graph.compiled else filled_up(measures, tf.shape(pack.micro_batches.weights)[1])
            return tf.nest.map_structure(partial(_with_row, index), tables, row)

        return run() if self._alone or self._step.replicas_meet else tf.cond(place.size > 0, run, lambda: tables)

    def _end_pass_if_due(self, place: Place) -> tf.Tensor:
        if not self._ends_passes:
            return tf.constant(True)
        end = partial(self._for_pass, place, self.end_pass)
        # The condition also waits for all replicas, so none is left alone in a collective when another has failed.
        return end() if self._each_row_is_a_pass else tf.cond(place.ends_pass > 0, end, lambda: tf.constant(True))

    def _accumulate(self, graph: _Graph, given: Batch, place: Place, pass_index: int) -> Measures:
        host_stage = self._feeder.host_stage if graph.compiled else None
        with host_stage.replaying(given) if host_stage else nullcontext(given) as batch:
            return self._measurer.measure(batch, self._step.accumulate(batch, place, pass_index))

    def _for_pass(self, place: Place, function: Callable[[int], Any]) -> Any:
        branches = [partial(function, index) for index in range(self._step.passes)]
        return tf.switch_case(tf.cast(place.pass_index, tf.int32), branches) if len(branches) > 1 else branches[0]()


def _graphs(packer: Packer, xla: str, static_sizes: bool) -> list[_Graph]:
    """The graphs to trace. A pack takes the one for its size if there is one, and else the one for any size."""
    loader, batching = packer.loader, packer.loader.batching
    if xla == "none":
        return [_Graph(False, loader.only_size if static_sizes else None)]
    sizes = batching.usual_sizes
    usual = _Graph(True, min(sizes) if len(sizes) == 1 and not loader.splits_by_shape else None)
    one_may_wait = batching.replicas > 1 and not batching.even
    has_others = batching.short_batch or batching.shards or loader.examples.ragged or one_may_wait
    return list(dict.fromkeys([usual, _Graph(xla == "all", None)])) if has_others else [usual]


def _function(function: Callable[..., Any], xla: bool) -> Any:
    return tf.function(function, autograph=False, jit_compile=xla or None)


def _place(pack: Pack, index: tf.Tensor) -> Place:
    return Place(*tf.unstack(tf.gather(pack.schedule, index)))


def _micro_batch(graph: _Graph, pack: Pack, place: Place) -> Batch:
    def taken(array: tf.Tensor) -> tf.Tensor:
        return tf.gather(array, place.index_in_pack) if graph.compiled else array[place.index_in_pack][: place.size]

    def sized(array: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(array, (graph.size, *array.shape[1:]))

    batch = as_the_model_takes_it(map_batches(taken, pack.micro_batches))
    if not graph.size:
        return batch
    # What a lookup layer gives may have several rows for each example.
    inputs = {name: array if HostStage.made(name) else sized(array) for name, array in batch.inputs.items()}
    return map_batches(sized, batch._replace(inputs={}))._replace(inputs=inputs)


def _with_row(index: tf.Tensor, table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(table, tf.reshape(index, [1, 1]), values[None])


def _fetched(
    tables: tuple[Measures, ...], schedules: list[np.ndarray], targets: list[dict[str, np.ndarray]], rows: slice
) -> list[Measured]:
    return [Measured.of(*replica, rows) for replica in zip(tables, schedules, targets, strict=True)]
