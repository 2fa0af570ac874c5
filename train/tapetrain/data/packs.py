"""Several micro-batches go to the device together, as a pack, with a schedule that says when each runs.

Each array of a pack has the shape (micro-batches, examples, ...). One pack can hold hundreds of small steps,
and one large step can span many packs.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.data.loader import Loader, MicroBatch
from tapetrain.data.readers import Reader

T = TypeVar("T")
Read = Callable[[np.ndarray], Batch[np.ndarray]]  # Gives the examples at these positions of an epoch.
PACK_BYTES = 2**22
RESIDENT_BYTES = 2**28  # A batch that is used again stays in one pack, on the device, up to this size.
LONGEST_SCHEDULE = 1024


class Place(NamedTuple, Generic[T]):
    """A row of a schedule: where one run of a micro-batch stands in its batch, its step and its pack."""

    size: T
    batch_size: T
    offset: T  # How many examples of the batch come before it.
    step: T  # Counted over the whole run, skipped steps included.
    number: T  # Tells the micro-batches of a step apart, over all replicas, for their dropout masks.
    pass_index: T
    last_update: T  # Whether this is the batch's last step, which alone counts in the metrics.
    ends_pass: T
    index_in_pack: T


class Pack(NamedTuple, Generic[T]):
    micro_batches: Batch[T]
    schedule: T


@dataclass(frozen=True)
class Packer:
    loader: Loader
    passes: int = 1
    replicas: range = range(1)  # Those on this host.
    pass_by_pass: bool = False  # Whether a pack must end where a pass does.
    fixed_shapes: bool = False  # XLA compiles anew for every shape, so packs are filled up to one.

    def readers(self) -> list[Reader]:
        """To be kept from one epoch to the next, which they begin to read before it starts."""
        return self.loader.readers(self.replicas)

    def of_epoch(self, readers: list[Reader], epoch: int, first_step: int) -> Iterator[tuple[tuple[Pack, ...], bool]]:
        """Give one pack per replica at a time. With `pass_by_pass`, also tell whether they end a pass."""
        reads = [partial(reader.read, epoch) for reader in readers]
        steps = range(first_step, self.loader.batching.steps_per_epoch)
        passes = ((epoch, step, index) for step in steps for index in range(self.passes))
        if not self.pass_by_pass:
            for pack in self._packs(chain.from_iterable(self._runs(*it, replica=0) for it in passes), reads[0]):
                yield (pack,), False
            return
        for it in passes:
            packs = [
                self._packs(self._runs(*it, replica), read) for replica, read in zip(self.replicas, reads, strict=True)
            ]
            packs[0] = chain([next(packs[0], self._empty)], packs[0])  # A host with no examples ends the pass too.
            yield from with_last(zip_longest(*packs, fillvalue=self._empty))

    def _runs(self, epoch: int, step: int, pass_index: int, replica: int) -> Iterator[tuple[MicroBatch, Place]]:
        batching = self.loader.batching
        batch = batching.batch(step)
        offset, own = batching.part_of(step, replica)
        run_step = epoch * batching.steps_per_epoch + step
        last_update = (step + 1) % batching.updates_per_batch == 0
        end = offset + len(own)
        for index, micro in enumerate(self.loader.micro_batches(epoch, step, replica)):
            size, number = len(micro.positions), index * batching.replicas + replica
            ends_pass = offset + size == end
            yield micro, Place(size, len(batch), offset, run_step, number, pass_index, last_update, ends_pass, 0)
            offset += size

    def _packs(self, runs: Iterable[tuple[MicroBatch, Place]], read: Read) -> Iterator[Pack]:
        most_held, most_runs = self._limits
        held: dict[MicroBatch, int] = {}
        schedule: list[tuple[int, ...]] = []
        pack_kind = None
        for micro, place in runs:
            kind = (micro.shapes, self.fixed_shapes and place.size)
            full = len(schedule) == most_runs or (len(held) == most_held and micro not in held)
            if schedule and (full or kind != pack_kind):
                yield self._read(list(held), schedule, read)
                held, schedule = {}, []
            pack_kind = kind
            schedule.append((*place[:-1], held.setdefault(micro, len(held))))
        if schedule:
            yield self._read(list(held), schedule, read)

    def _read(self, micros: list[MicroBatch], schedule: list[tuple[int, ...]], read: Read) -> Pack:
        sizes = np.array([len(micro.positions) for micro in micros])
        # A short micro-batch is filled up with its last example, which the graph slices off.
        places = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        if isinstance(micros[0].positions, range):
            positions = np.array([micro.positions[0] for micro in micros])[:, None] + places
        else:
            positions = np.array([np.take(micro.positions, row) for micro, row in zip(micros, places, strict=True)])
        arrays = map_batches(lambda rows: rows.reshape(*places.shape, *rows.shape[1:]), read(positions.ravel()))
        table = np.array(schedule, np.int64)
        if self.fixed_shapes:
            most_held, most_runs = self._limits
            return Pack(map_batches(lambda array: _filled(array, most_held), arrays), _filled(table, most_runs))
        return Pack(arrays, table)

    @cached_property
    def _limits(self) -> tuple[int, int]:
        """The most micro-batches in a pack, and the most rows in its schedule."""
        batching, examples = self.loader.batching, self.loader.examples
        rows, repeats = batching.largest_micro_batch, batching.updates_per_batch * self.passes
        per_step, micro_batch_bytes = batching.accumulation_steps, rows * examples.example_bytes
        held = max(PACK_BYTES // micro_batch_bytes, 1)
        if repeats > 1 and micro_batch_bytes * per_step <= RESIDENT_BYTES:
            held = max(held // per_step, 1) * per_step
        if self.fixed_shapes:
            steps = batching.examples // batching.batch_size if batching.even and not self.pass_by_pass else 1
            held = min(held, per_step * steps)
        outputs = sum(
            head.units * math.prod(examples.labels[name].largest[: len(head.positions)])
            for name, head in self.loader.format.scored_heads.items()
        )
        runs = max(min(held * repeats, LONGEST_SCHEDULE, PACK_BYTES // (4 * rows * max(outputs, 1))), 1)
        return min(held, runs), runs

    @cached_property
    def _empty(self) -> Pack:
        """For a replica that gets no example of a small batch."""
        examples = self.loader.examples
        first = self.loader.format.read(examples, examples.rows(np.arange(1)))
        return Pack(map_batches(lambda rows: rows[None], first), np.zeros((1, len(Place._fields)), np.int64))


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Give each item, and whether it is the last."""
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True


def _filled(array: np.ndarray, length: int) -> np.ndarray:
    if len(array) == length:
        return array
    return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])
