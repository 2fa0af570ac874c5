"""The tf.data side: a generator of packs, read ahead on another thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from tapetrain.base import signals
from tapetrain.base.inputs import Batch, Shape
from tapetrain.base.runtime import keep_freed_memory, tf
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.packs import Pack, Packer, Place

_READ_AHEAD = 2
_PREPARED_AHEAD = 2
Prepare = Callable[[tuple[Pack, ...]], Any]
Element = tuple[Any, bool, bool]  # The replicas' prepared packs; whether they end a pass, and an epoch.


def batch_spec(format: BatchFormat, leading: Shape = (None,)) -> Batch[tf.TensorSpec]:
    """Describe a batch's tensors. Sizes that may vary are left open, so that one trace serves them all."""

    def spec(shape: Shape, dtype: Any) -> tf.TensorSpec:
        return tf.TensorSpec((*leading, *shape), dtype)

    return Batch(
        {name: spec(described.shape, format.input_dtype(name)) for name, described in format.inputs.items()},
        {name: spec(head.target_shape, head.target_dtype) for name, head in format.scored_heads.items()},
        spec(format.weights_shape, tf.float32),
        {name: spec(described.shape, described.dtype) for name, described in format.saved_labels.items()},
    )


def pack_spec(format: BatchFormat) -> Pack[tf.TensorSpec]:
    return Pack(batch_spec(format, (None, None)), tf.TensorSpec((None, len(Place._fields)), tf.int64))


def as_the_model_takes_it(batch: Batch[tf.Tensor]) -> Batch[tf.Tensor]:
    """Cast the inputs that have travelled as float16."""
    inputs = {name: tf.cast(it, tf.float32) if it.dtype == tf.float16 else it for name, it in batch.inputs.items()}
    return batch._replace(inputs=inputs)


class Stream:
    """Gives each epoch's packs as tensors. It reads on into the next epoch, so only the first starts by waiting."""

    def __init__(self, packer: Packer, prepare: Prepare = tuple, in_thread: bool = False) -> None:
        """`prepare` gets the replicas' packs. With `in_thread`, it works on the next ones while the last ones run."""
        self.waited = 0.0
        self._spec = (pack_spec(packer.loader.format),) * len(packer.replicas)
        self._packer, self._prepare, self._augmentation = packer, prepare, packer.loader.augmentation
        # A read may hang in native code, where Python handles no signal.
        may_stall = not packer.loader.examples.in_memory or self._augmentation is not None
        self._prepared_ahead = _PREPARED_AHEAD if in_thread else int(may_stall)
        self._iterator: Iterator[Element] = iter(())
        self._stands_at: tuple[int, int] | None = None  # The epoch and the step that the iterator gives next.
        # The generator refers to these lists and not to self: TensorFlow would keep the cycle, and the data, alive.
        sources: list[Iterator[Any]] = []
        errors: list[Exception] = []
        self._sources, self._errors = sources, errors

        def generate() -> Iterator[Any]:
            try:
                yield from sources.pop()
            except Exception as error:  # tf.data would bury it in an UnknownError.
                errors.append(error)

        element = (tf.TensorSpec((2,), tf.bool), *tf.nest.flatten(self._spec))
        self._dataset = read_ahead(generate, element)

    def of_epoch(self, epoch: int, first_step: int = 0) -> Iterator[tuple[Any, bool]]:
        """Give the replicas' packs, as tensors that have been prepared, and whether they end a pass."""
        asked, last = time.monotonic(), False
        if self._stands_at != (epoch, first_step):
            self.close()
            if self._augmentation:
                self._augmentation.workers.begin()
            self._sources.append(_flattened(self._packer, epoch, first_step))
            self._iterator = _prepared(iter(self._dataset), self._spec, self._prepare)
            if self._prepared_ahead:
                self._iterator = _prefetched(self._iterator, self._prepared_ahead)
        self._stands_at = None
        while not last:
            if (element := next(self._iterator, None)) is None:
                raise self._errors.pop()
            packs, ends_pass, last = element
            self._stands_at = (epoch + 1, 0) if last else None
            self.waited += time.monotonic() - asked
            yield packs, ends_pass
            asked = time.monotonic()

    def close(self) -> None:
        """End the reading thread. The stream can be used again."""
        last_reference = [self._iterator]
        self._iterator, self._stands_at = iter(()), None
        with suppress(signals.Stopped):  # Freeing the iterator waits for the read in progress.
            signals.interruptibly(last_reference.clear)
        self._sources.clear()
        if self._augmentation:
            self._augmentation.workers.end()


def _flattened(packer: Packer, first_epoch: int, first_step: int) -> Iterator[tuple[Any, ...]]:
    for packs, ends_pass, ends_epoch in packer.packs(first_epoch, first_step):
        yield np.array([ends_pass, ends_epoch]), *tf.nest.flatten(packs)


def _prepared(elements: Iterator[Any], spec: tuple[Pack, ...], prepare: Prepare) -> Iterator[Element]:
    for ends, *tensors in elements:
        ends_pass, ends_epoch = ends.numpy().tolist()
        yield prepare(tf.nest.pack_sequence_as(spec, tensors)), ends_pass, ends_epoch


def _prefetched(elements: Iterator[Element], count: int) -> Iterator[Element]:
    """Fetch on a daemon thread, which a read that hangs cannot keep Python waiting for."""
    asked: SimpleQueue[Future[Element | None] | None] = SimpleQueue()

    def fetch() -> None:
        while outcome := asked.get():
            if outcome.set_running_or_notify_cancel():
                signals.fulfil(outcome, partial(next, elements, None))

    def ask() -> Future[Element | None]:
        asked.put(outcome := Future[Element | None]())
        return outcome

    (thread := threading.Thread(target=fetch, name="prefetch", daemon=True)).start()
    coming = deque(ask() for _ in range(count))
    try:
        while element := signals.result_of(coming[0]):
            coming.popleft()
            coming.append(ask())
            yield element
    finally:
        for outcome in coming:
            outcome.cancel()
        asked.put(None)
        with suppress(signals.Stopped):
            signals.interruptibly(thread.join)


def read_ahead(
    generate: Callable[[], Iterator[Any]], element: Sequence[tf.TensorSpec], arrange: Callable[..., Any] | None = None
) -> tf.data.Dataset:
    """`generate` gives flat tuples, since nested ones cost half as much again. `arrange` may nest them in the graph."""

    def start() -> Iterator[Any]:
        keep_freed_memory()  # TensorFlow has just undone it for the whole process, as it built the generator's kernel.
        return generate()

    dataset = tf.data.Dataset.from_generator(start, output_signature=tuple(element))
    # This buffers as `prefetch` does, which would log "SEVERE STARVATION" whenever an element waits ten seconds.
    dataset = dataset.map(arrange or (lambda *parts: parts), num_parallel_calls=_READ_AHEAD, deterministic=True)
    options = tf.data.Options()
    options.autotune.enabled = False  # Or ending an iterator may wait for the tuner to wake, as long as the epoch took.
    options.threading.private_threadpool_size = 1  # Or the reader competes with the model's own operations.
    # These optimizations cannot improve a generator, and trying them costs time each epoch.
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
