"""The loop inside the graph. One call runs many rows of a pack's schedule, with no return to Python in between."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.errors import first_line, is_out_of_memory
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import Pack, Place
from tapetrain.data.streaming.stream import as_the_model_takes_it
from tapetrain.training.devices import Devices
from tapetrain.training.feeding import Feed, Feeder
from tapetrain.training.host_stage import HostStage
from tapetrain.training.measuring import Measurer, Measures, filled_up
from tapetrain.training.steps.step import Step

MODEL_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)  # As opposed to those of the machine.


class NotCompilable(Exception):
    """XLA cannot compile the model."""


class _Graph(NamedTuple):
    compiled: bool
    size: int | None  # Of every micro-batch that it takes, if that is known.


@dataclass(eq=False)
class GraphLoop:
    step: Step
    feeder: Feeder
    measurer: Measurer
    devices: Devices
    static_sizes: bool  # Whether the step knows the size of its micro-batches if all have the same, as under `fit`.
    kernels: Callable[[bool], AbstractContextManager[None]]  # Gives the context to trace in, with XLA or without.

    def __post_init__(self) -> None:
        self.packer = self.feeder.packer
        self._alone = self.devices.replicas == 1
        self._has_compiled = False
        graphs = _graphs(self.packer.loader, self.feeder.xla, self.static_sizes)
        self._calls = {graph: self._traced(graph) for graph in graphs}
        self.graph = next(iter(self._calls.values())).graph
        self.discard = _function(self.step.discard)
        if self.packer.pass_by_pass:  # Then the loop ends no pass, and its caller does so with these.
            ends = (partial(self._end_pass, index) for index in range(self.step.passes))
            self.end_passes = [_function(end).get_concrete_function() for end in ends]

    def warm_up(self) -> None:
        """Run no row. TensorFlow then optimizes the graph, as on any first call. XLA would need the real shapes."""
        if self._alone and self.feeder.xla == "none":
            (call,) = self._calls.values()
            zeros = tf.nest.map_structure(lambda it: tf.zeros([n or 1 for n in it.shape], it.dtype), self.feeder.spec)
            call((zeros,), tf.constant(0), tf.constant(0))

    def call(self, feed: Feed, start: int, stop: int) -> tuple[tf.Tensor, tuple]:
        """Run the schedule's rows from start to stop. Return by row: whether applied, and each replica's measures."""
        sizes = {pack.micro_batches.weights.shape[1] for pack in feed.packs}
        size = sizes.pop() if len(sizes) == 1 else None
        call = self._calls.get(_Graph(feed.compiled, size)) or self._calls[_Graph(feed.compiled, None)]
        try:
            results = call(feed.packs, np.int32(start), np.int32(stop))
        except tf.errors.OpError as error:
            # The first call also fails where XLA lacks a tool or does not suit the driver, with errors of any kind.
            is_refusal = isinstance(error, MODEL_ERRORS) or not self._has_compiled
            if feed.compiled and is_refusal and not is_out_of_memory(error):
                raise NotCompilable(first_line(error)) from error
            raise
        self._has_compiled |= feed.compiled
        return results

    def _traced(self, graph: _Graph) -> Any:
        spec = self.feeder.compiled_spec if graph.compiled else self.feeder.spec
        index = tf.TensorSpec((), tf.int32)
        # XLA compiles for one device, so with several it gets each replica's part and not the loop.
        loop = _function(partial(self._loop, graph), xla=graph.compiled and self._alone)
        with self.kernels(graph.compiled), self.step.tracing():
            return loop.get_concrete_function((spec,) * len(self.packer.replicas), index, index)

    def _loop(
        self, graph: _Graph, packs: tuple[Pack, ...], start: tf.Tensor, stop: tf.Tensor
    ) -> tuple[tf.Tensor, tuple]:
        on_replica = partial(self._run_row, graph)
        if graph.compiled and not self._alone:
            on_replica = partial(_function(on_replica, xla=True))  # Bare, it may be compiled for all replicas as one.

        def run_row(index: tf.Tensor, applied: tf.Tensor, tables: tuple) -> tuple[tf.Tensor, tf.Tensor, tuple]:
            tables = self.devices.on_each(on_replica, tuple(zip(packs, tables, strict=True)), index)
            ended = self._end_pass_if_due(_place(packs[0], index))
            return index + 1, _with_row(index, applied, tf.cast(ended, tf.float32)), tables

        empty = tf.zeros(tf.shape(packs[0].schedule)[:1]), self.devices.on_each(self._empty_tables, packs)
        return tf.while_loop(lambda index, *_: index < stop, run_row, (start, *empty), parallel_iterations=1)[1:]

    def _empty_tables(self, pack: Pack) -> Measures:
        first = map_batches(lambda array: array[0], pack.micro_batches)
        return self.measurer.zeros(first, [tf.shape(pack.schedule)[0]])

    def _run_row(self, graph: _Graph, pack_and_tables: tuple[Pack, Measures], index: tf.Tensor) -> Measures:
        pack, tables = pack_and_tables
        place = _place(pack, index)

        def run() -> Measures:
            batch = _micro_batch(graph, pack, place)
            measures = self._for_pass(place, partial(self._accumulate, graph, batch, place))
            row = measures if graph.compiled else filled_up(measures, tf.shape(pack.micro_batches.weights)[1])
            return tf.nest.map_structure(partial(_with_row, index), tables, row)

        return run() if self._alone or self.step.replicas_meet else tf.cond(place.size > 0, run, lambda: tables)

    def _end_pass_if_due(self, place: Place) -> tf.Tensor:
        if self.packer.pass_by_pass:
            return tf.constant(True)
        end = partial(self._for_pass, place, self._end_pass)
        if self._alone and not self.packer.loader.splits_batches:  # Every row is a whole pass.
            return end()
        # The condition also waits for all replicas, so none is left alone in a collective when another has failed.
        return tf.cond(place.ends_pass > 0, end, lambda: tf.constant(True))

    def _end_pass(self, pass_index: int) -> tf.Tensor:
        """End a pass. Return False if that ended a step, and the step was skipped."""
        if pass_index == self.step.passes - 1:
            return self.step.apply()
        self.step.end_pass(pass_index)
        return tf.constant(True)

    def _accumulate(self, graph: _Graph, given: Batch, place: Place, pass_index: int) -> Measures:
        host_stage = self.feeder.host_stage if graph.compiled else None
        with host_stage.replaying(given) if host_stage else nullcontext(given) as batch:
            return self.measurer.measure(batch, self.step.accumulate(batch, place, pass_index))

    def _for_pass(self, place: Place, function: Callable[[int], Any]) -> Any:
        branches = [partial(function, index) for index in range(self.step.passes)]
        return tf.switch_case(tf.cast(place.pass_index, tf.int32), branches) if len(branches) > 1 else branches[0]()


def _graphs(loader: Loader, xla: str, static_sizes: bool) -> list[_Graph]:
    """The graphs to trace. A pack takes the one for its size if there is one, and else the one for any size."""
    batching = loader.batching
    if xla == "none":
        return [_Graph(False, loader.only_size if static_sizes else None)]
    sizes = batching.usual_sizes
    usual = _Graph(True, min(sizes) if len(sizes) == 1 and not loader.splits_by_shape else None)
    one_may_wait = batching.replicas > 1 and not batching.even
    has_others = batching.short_batch or batching.shards or loader.examples.ragged or one_may_wait
    return list(dict.fromkeys([usual, _Graph(xla == "all", None)])) if has_others else [usual]


def _function(function: Callable[..., Any], xla: bool = False) -> Any:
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
    inputs = {name: array if HostStage.is_result(name) else sized(array) for name, array in batch.inputs.items()}
    return map_batches(sized, batch._replace(inputs={}))._replace(inputs=inputs)


def _with_row(index: tf.Tensor, table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(table, tf.reshape(index, [1, 1]), values[None])
