"""Run many rows of the packs' schedules in one call into the graph, with no return to Python in between."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Pack, Packer, Place, without_filling
from tapetrain.training.devices import Devices
from tapetrain.training.measuring import Measured, Measurer, Measures, filled_up
from tapetrain.training.steps.step import Step

CALL_SECONDS = 0.2  # Python handles signals only between calls.


class CallOptions(NamedTuple):
    xla: bool
    compiled_size: int | None  # Of the micro-batches of a full batch, if XLA compiles a graph for those alone.
    xla_for_other_sizes: bool  # An epoch's last, shorter batch does not repay compiling, but a model may need it.
    one_step_per_call: bool  # For a hook that sees every step.
    static_sizes: bool  # Whether the step knows the size of its micro-batches if all have the same, as under `fit`.


class CallResults(NamedTuple):
    """The results of one call. Every array has a row for each row of the schedule that ran."""

    ends_step: np.ndarray
    applied: np.ndarray  # False where a step ended and was skipped.
    replicas: list[Measured]


class GraphLoop:
    def __init__(
        self,
        step: Step,
        packer: Packer,
        spec: tuple[Pack, ...],
        measurer: Measurer,
        devices: Devices,
        options: CallOptions,
    ) -> None:
        self._step, self._measurer, self._devices = step, measurer, devices
        self._xla, self._ends_passes = packer.fixed_shapes, not packer.pass_by_pass
        self._alone = devices.replicas == 1
        self._each_row_is_a_pass = self._alone and not packer.loader.splits_batches
        self._spec, self._rows_per_call = spec, 1
        # XLA compiles for one device, so with several it gets each replica's part and not the loop.
        self._on_replica = self._run_row if self._alone or not self._xla else _function(self._run_row, xla=True)

        def traced(size: int | None, xla: bool) -> Any:
            index = tf.TensorSpec((), tf.int32)
            return _function(partial(self._loop, size), xla).get_concrete_function(spec, index, index)

        # By the size of a pack's micro-batches. None stands for any other.
        self._calls: dict[int | None, Any] = {}
        only_size = packer.loader.only_size
        if size := options.compiled_size:
            self._calls[size] = traced(size, xla=True)
            if only_size != size:
                self._calls[None] = traced(only_size, options.xla_for_other_sizes)
        else:
            self._calls[None] = traced(only_size if options.static_sizes else None, self._xla and self._alone)
        self.graph = next(iter(self._calls.values())).graph

    def warm_up(self) -> None:
        """Run no row. TensorFlow then optimizes the graph, as on any first call. XLA would need the real shapes."""
        if self._alone and not self._xla:
            zeros = tf.nest.map_structure(lambda it: tf.zeros([size or 1 for size in it.shape], it.dtype), self._spec)
            self._calls[None](zeros, tf.constant(0), tf.constant(0))

    def run(self, packs: tuple[Pack, ...]) -> Iterator[CallResults]:
        """Run a pack on each local replica, and give the results after every call."""
        schedules = [without_filling(pack.schedule.numpy()) for pack in packs]
        predicted = self._measurer.predicted
        targets = [{name: pack.micro_batches.targets[name].numpy() for name in predicted} for pack in packs]
        places = Place(*schedules[0].T)
        ends_step = (places.ends_pass > 0) & (places.pass_index == self._step.passes - 1) & self._ends_passes
        step_ends = np.flatnonzero(ends_step) + 1
        call = self._calls.get(packs[0].micro_batches.weights.shape[1]) or self._calls[None]
        start, length = 0, len(ends_step)
        while start < length:
            # Where the calls end changes no result, so their length can follow the clock.
            stop = min(start + self._rows_per_call, length)
            stop = int(max(step_ends[(step_ends > start) & (step_ends <= stop)], default=stop))
            began, rows = time.monotonic(), slice(start, stop)
            applied, tables = call(packs, tf.constant(start), tf.constant(stop))
            replicas = [_fetched(*replica, rows) for replica in zip(tables, schedules, targets, strict=True)]
            pace = (stop - start) / max(time.monotonic() - began, 1e-6)
            self._rows_per_call = max(min(int(pace * CALL_SECONDS), 8 * self._rows_per_call, 2**20), 1)
            yield CallResults(ends_step[rows], applied.numpy()[rows] > 0, replicas)
            start = stop

    def end_pass(self, pass_index: int) -> tf.Tensor:
        """End a pass. Return False if that ended a step, and the step was skipped."""
        if pass_index == self._step.passes - 1:
            return self._step.apply()
        self._step.end_pass(pass_index)
        return tf.constant(True)

    def _loop(
        self, size: int | None, packs: tuple[Pack, ...], start: tf.Tensor, stop: tf.Tensor
    ) -> tuple[tf.Tensor, tuple]:
        """Run the schedule's rows from start to stop. Return by row: whether applied, and each replica's measures."""

        def run_row(index: tf.Tensor, applied: tf.Tensor, tables: tuple) -> tuple[tf.Tensor, tf.Tensor, tuple]:
            tables = self._devices.on_each(self._on_replica, tuple(zip(packs, tables, strict=True)), index, size)
            ended = self._end_pass_if_due(_place(packs[0], index))
            return index + 1, _with_row(index, applied, tf.cast(ended, tf.float32)), tables

        empty = tf.zeros(tf.shape(packs[0].schedule)[:1]), self._devices.on_each(self._empty_tables, packs)
        return tf.while_loop(lambda index, *_: index < stop, run_row, (start, *empty), parallel_iterations=1)[1:]

    def _empty_tables(self, pack: Pack) -> Measures:
        first = map_batches(lambda array: array[0], pack.micro_batches)
        return self._measurer.zeros(first, [tf.shape(pack.schedule)[0]])

    def _run_row(self, pack_and_tables: tuple[Pack, Measures], index: tf.Tensor, size: int | None) -> Measures:
        pack, tables = pack_and_tables
        place = _place(pack, index)

        def run() -> Measures:
            batch = map_batches(partial(self._micro_batch, place, size), pack.micro_batches)
            measures = self._for_pass(place, partial(self._accumulate, batch, place))
            row = measures if self._xla else filled_up(measures, tf.shape(pack.micro_batches.weights)[1])
            return tf.nest.map_structure(partial(_with_row, index), tables, row)

        return run() if self._alone else tf.cond(place.size > 0, run, lambda: tables)

    def _end_pass_if_due(self, place: Place) -> tf.Tensor:
        if not self._ends_passes:
            return tf.constant(True)
        end = partial(self._for_pass, place, self.end_pass)
        # The condition also waits for all replicas, so none is left alone in a collective when another has failed.
        return end() if self._each_row_is_a_pass else tf.cond(place.ends_pass > 0, end, lambda: tf.constant(True))

    def _accumulate(self, batch: Batch, place: Place, pass_index: int) -> Measures:
        return self._measurer.measure(batch, self._step.accumulate(batch, place, pass_index))

    def _for_pass(self, place: Place, function: Callable[[int], Any]) -> Any:
        branches = [partial(function, index) for index in range(self._step.passes)]
        return tf.switch_case(tf.cast(place.pass_index, tf.int32), branches) if len(branches) > 1 else branches[0]()

    def _micro_batch(self, place: Place, size: int | None, array: tf.Tensor) -> tf.Tensor:
        values = tf.gather(array, place.index_in_pack) if self._xla else array[place.index_in_pack][: place.size]
        return tf.ensure_shape(values, (size, *values.shape[1:])) if size else values


def _function(function: Callable[..., Any], xla: bool) -> Any:
    return tf.function(function, autograph=False, jit_compile=xla or None)


def _place(pack: Pack, index: tf.Tensor) -> Place:
    return Place(*tf.unstack(tf.gather(pack.schedule, index)))


def _with_row(index: tf.Tensor, table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(table, tf.reshape(index, [1, 1]), values[None])


def _fetched(tables: Measures, schedule: np.ndarray, targets: dict[str, np.ndarray], rows: slice) -> Measured:
    places = Place(*schedule[rows].T)
    measures = tf.nest.map_structure(lambda table: table.numpy()[rows], tables)
    return Measured(places, measures, {name: values[places.index_in_pack] for name, values in targets.items()})
