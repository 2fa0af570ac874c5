"""Several micro-batches go to the device together, as a pack, with a schedule that says when each runs.

Each array of a pack has the shape (micro-batches, examples, ...). One pack can hold hundreds of small steps,
and one large step can span many packs. Each replica has its own pack. Their schedules have the same length, and
their passes end in the same rows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, count, zip_longest
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.data.streaming.loader import Loader, MicroBatch
from tapetrain.data.streaming.reader import Read, Reader

T = TypeVar("T")
PACK_BYTES, LARGE_PACK_BYTES = 2**24, 2**26
RESIDENT_BYTES = 2**28  # A batch that is used again stays in one pack, on the device, up to this size.
LONGEST_SCHEDULE = 1024
MOST_AUGMENTED = 2048  # Examples in a pack. The first step and a stop both wait for one.
_MOST_PADDED_STEPS = 32  # In a pack for XLA. One of another shape ends it early, and it is then filled up.


class Place(NamedTuple, Generic[T]):
    """A row of a schedule: where one run of a micro-batch stands in its batch, its step and its pack."""

    size: T  # 0 where a replica only waits for the others.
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


class Packs(NamedTuple):
    of_replicas: tuple[Pack[np.ndarray], ...]
    ends_pass: bool  # Told only with `pass_by_pass`.
    ends_epoch: bool


Run = tuple[MicroBatch | None, Place]
_WAIT: Run = None, Place(*[0] * len(Place._fields))


@dataclass
class _Draft:
    """A pack whose examples are not read yet."""

    held: dict[MicroBatch, int] = field(default_factory=dict)  # With their indices in the pack.
    schedule: list[tuple[int, ...]] = field(default_factory=list)

    def add(self, micro: MicroBatch | None, place: Place) -> None:
        index = 0 if micro is None else self.held.setdefault(micro, len(self.held))
        self.schedule.append((*place[:-1], index))


@dataclass(frozen=True)
class Packer:
    loader: Loader
    passes: int = 1
    replicas: range = range(1)  # Those on this host.
    pass_by_pass: bool = False  # Whether a pack must end where a pass does.
    fixed_shapes: bool = False  # For XLA: whether all micro-batches of a pack must have one size.
    pack_bytes: int = PACK_BYTES
    length: int | None = None  # Micro-batches up to this length share a pack, since all will be padded to it.
    added_bytes: int = 0  # What an example grows by before it reaches the device.

    def packs(self, first_epoch: int, first_step: int) -> Iterator[Packs]:
        """Give one pack per replica at a time, epoch after epoch. Threads read the next ones meanwhile."""
        readers = self.loader.readers(self.replicas)
        examples = len(readers) * self.limits[0] * self.loader.batching.largest_micro_batch
        reads = self._deferred(readers, first_epoch, first_step)
        return readers[0].run_ahead(reads, min(examples, len(self.loader.examples)))

    def _deferred(self, readers: list[Reader], first_epoch: int, first_step: int) -> Iterator[Callable[[], Packs]]:
        for epoch in count(first_epoch):
            of_epoch = self._drafts_of_epoch(epoch, first_step if epoch == first_epoch else 0)
            for (drafts, ends_pass), ends_epoch in with_last(of_epoch):
                reads = [self._read_of(draft, reader, epoch) for draft, reader in zip(drafts, readers, strict=True)]
                yield partial(_filled, drafts, reads, ends_pass, ends_epoch)

    def _drafts_of_epoch(self, epoch: int, first_step: int) -> Iterator[tuple[list[_Draft], bool]]:
        steps = range(first_step, self.loader.batching.steps_per_epoch)
        passes = (self._rows(epoch, step, index) for step in steps for index in range(self.passes))
        if self.pass_by_pass:
            for rows in passes:
                yield from with_last(self._drafts(rows))
        else:
            for drafts in self._drafts(chain.from_iterable(passes)):
                yield drafts, False

    def _rows(self, epoch: int, step: int, pass_index: int) -> Iterator[tuple[Run, ...]]:
        """The runs of one pass, with those of all replicas side by side."""
        if self.loader.batching.replicas == 1:
            return zip(self._runs(epoch, step, pass_index, 0))
        runs = (self._runs(epoch, step, pass_index, replica) for replica in self.replicas)
        rows = zip_longest(*runs, fillvalue=_WAIT)
        first = next(rows, (_WAIT,) * len(self.replicas))  # A host with no examples ends the pass too.
        return (
            tuple((micro, place._replace(pass_index=pass_index, ends_pass=last)) for micro, place in row)
            for row, last in with_last(chain([first], rows))
        )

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

    def _drafts(self, rows: Iterable[tuple[Run, ...]]) -> Iterator[list[_Draft]]:
        drafts = [_Draft() for _ in self.replicas]
        for row in rows:
            if not all(map(self._has_room, drafts, row)):
                yield drafts
                drafts = [_Draft() for _ in self.replicas]
            for draft, run in zip(drafts, row, strict=True):
                draft.add(*run)
        if drafts[0].schedule:
            yield drafts

    def _has_room(self, draft: _Draft, run: Run) -> bool:
        (most_held, most_runs), (micro, place) = self.limits, run
        if len(draft.schedule) == most_runs:
            return False
        if micro is None or not draft.held:
            return True
        first = next(iter(draft.held))
        are_padded_alike = self.length is not None and max(micro.length, first.length) <= self.length
        if self.fixed_shapes and place.size != len(first.positions):
            return False
        alike = are_padded_alike or micro.shapes == first.shapes
        return alike and (len(draft.held) < most_held or micro in draft.held)

    def _read_of(self, draft: _Draft, reader: Reader, epoch: int) -> Read:
        if not draft.held:
            return lambda: self._unused_example
        positions = _positions(list(draft.held))
        read = reader.deferred(epoch, positions.ravel())
        return lambda: map_batches(lambda rows: rows.reshape(*positions.shape, *rows.shape[1:]), read())

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The most micro-batches in a pack, and the most rows in its schedule."""
        batching, examples = self.loader.batching, self.loader.examples
        rows, repeats = batching.largest_micro_batch, batching.updates_per_batch * self.passes
        per_step, micro_batch_bytes = batching.accumulation_steps, rows * (examples.example_bytes + self.added_bytes)
        held = max(self.pack_bytes // micro_batch_bytes, 1)
        if self.loader.augmentation:
            held = min(held, max(MOST_AUGMENTED // rows, 1))
        if repeats > 1 and micro_batch_bytes * per_step <= RESIDENT_BYTES:
            held = max(held // per_step, 1) * per_step
        if self.fixed_shapes:
            steps = batching.examples // batching.batch_size if batching.even and not self.pass_by_pass else 1
            held = min(held, per_step * (min(steps, _MOST_PADDED_STEPS) if examples.ragged else steps))
        outputs = max(sum(predictions_per_micro_batch(self.loader).values()), rows)
        # Their predictions, at four bytes each, may take a quarter of what the pack does.
        runs = max(min(held * repeats, LONGEST_SCHEDULE, self.pack_bytes // (16 * outputs)), 1)
        return min(held, runs), runs

    @cached_property
    def _unused_example(self) -> Batch[np.ndarray]:
        """A placeholder example, for the pack of a replica that gets no part of a small batch."""
        examples, format = self.loader.examples, self.loader.format
        return map_batches(lambda rows: rows[None], format.read(examples, examples.rows(np.arange(1))))


def pack_bytes_for(epoch_bytes: int, memory_bytes: int) -> int:
    """Python takes as long over a pack as a core does to copy 20 MB, so packs grow where data and host are large."""
    return max(min(LARGE_PACK_BYTES, epoch_bytes // 16, memory_bytes // 256), PACK_BYTES)


def predictions_per_micro_batch(loader: Loader) -> dict[str, int]:
    """For each head that the job scores, the most values that it predicts."""
    rows = loader.batching.largest_micro_batch
    return {name: rows * loader.examples.values_per_example(head) for name, head in loader.format.scored_heads.items()}


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Give each item, and whether it is the last."""
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True


def _filled(drafts: list[_Draft], reads: list[Read], ends_pass: bool, ends_epoch: bool) -> Packs:
    packs = (Pack(read(), np.array(draft.schedule, np.int64)) for draft, read in zip(drafts, reads, strict=True))
    return Packs(tuple(packs), ends_pass, ends_epoch)


def _positions(micros: list[MicroBatch]) -> np.ndarray:
    sizes = np.array([len(micro.positions) for micro in micros])
    # A short micro-batch is filled up with its last example, which the graph slices off.
    places = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
    if isinstance(micros[0].positions, range):
        return np.array([micro.positions[0] for micro in micros])[:, None] + places
    return np.array([np.take(micro.positions, row) for micro, row in zip(micros, places, strict=True)])
