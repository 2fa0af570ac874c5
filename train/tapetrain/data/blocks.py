"""Pack turns into blocks: a few megabytes of micro-batches with their schedule, which go to the device together.

Each array of a block has the shape (slots, rows, ...). One block can hold hundreds of small steps,
and one large step can span many blocks.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, TypeVar

import numpy as np

from tapetrain.data.feed import EpochReader, Feed, map_arrays
from tapetrain.data.turns import Micro, Turn, Turns

T = TypeVar("T")
Block = dict[str, Any]
_BLOCK_BYTES = 2**22
_RESIDENT_BYTES = 2**28  # A batch that is used again stays in one block, on the device, up to this size.
_MOST_TURNS = 1024


@dataclass(frozen=True)
class Blocks:
    turns: Turns
    feed: Feed
    replicas: range = range(1)  # Those on this host.
    fixed_shapes: bool = False  # XLA compiles anew for every shape, so blocks are filled up to one.

    def of_epoch(self, epoch: int, first_step: int = 0) -> Iterator[tuple[tuple[Block, ...], bool]]:
        """Give one block per local replica at a time, and whether the replicas must then meet to end a step."""
        turns = self.turns
        reader = EpochReader(self.feed, turns.examples, turns.order, epoch)
        steps = range(first_step, turns.batching.steps_per_epoch)
        if turns.batching.replicas == 1:
            for block in self._pack(chain.from_iterable(turns.of_step(epoch, step, 0) for step in steps), reader):
                yield (block,), False
            return
        for step in steps:
            shares = [self._pack(turns.of_step(epoch, step, replica), reader) for replica in self.replicas]
            shares[0] = chain([next(shares[0], self._empty)], shares[0])  # At least one round, to meet in.
            yield from with_last(zip_longest(*shares, fillvalue=self._empty))

    def _pack(self, turns: Iterable[tuple[Micro, Turn]], reader: EpochReader) -> Iterator[Block]:
        most_slots, most_turns = self._limits
        slots: dict[Micro, int] = {}
        schedule: list[tuple[int, ...]] = []
        block_kind = None
        for micro, turn in turns:
            kind = (micro.shapes, self.fixed_shapes and turn.size)
            full = len(schedule) == most_turns or (len(slots) == most_slots and micro not in slots)
            if schedule and (full or kind != block_kind):
                yield self._block(list(slots), schedule, reader)
                slots, schedule = {}, []
            block_kind = kind
            schedule.append((*turn[:-1], slots.setdefault(micro, len(slots))))
        if schedule:
            yield self._block(list(slots), schedule, reader)

    def _block(self, micros: list[Micro], schedule: list[tuple[int, ...]], reader: EpochReader) -> Block:
        sizes = np.array([len(micro.positions) for micro in micros])
        # A short micro-batch fills its slot with its last example, which the graph slices off.
        places = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        if isinstance(micros[0].positions, range):
            positions = np.array([micro.positions[0] for micro in micros])[:, None] + places
        else:
            positions = np.array([np.take(micro.positions, row) for micro, row in zip(micros, places, strict=True)])
        block = map_arrays(lambda rows: rows.reshape(*places.shape, *rows.shape[1:]), reader.read(positions.ravel()))
        table = np.array(schedule, np.int64)
        if self.fixed_shapes:
            most_slots, most_turns = self._limits
            block, table = (map_arrays(lambda array: _filled(array, most_slots), block), _filled(table, most_turns))
        return block | {"schedule": table}

    @cached_property
    def _limits(self) -> tuple[int, int]:
        """The most slots and the most turns of a block."""
        batching, examples = self.turns.batching, self.turns.examples
        rows, repeats = batching.largest_micro_batch, batching.updates_per_batch * self.turns.sweeps
        slot_bytes = rows * examples.example_bytes
        slots = max(_BLOCK_BYTES // slot_bytes, 1)
        if repeats > 1 and slot_bytes * batching.accumulation_steps <= _RESIDENT_BYTES:
            slots = max(slots // batching.accumulation_steps, 1) * batching.accumulation_steps
        if self.fixed_shapes:
            alike = batching.even and batching.replicas == 1
            slots = min(slots, batching.accumulation_steps * (batching.examples // batching.batch_size if alike else 1))
        outputs = sum(
            head.units * math.prod(examples.labels[name].largest[: len(head.positions)])
            for name, head in self.feed.heads.items()
        )
        turns = max(min(slots * repeats, _MOST_TURNS, _BLOCK_BYTES // (4 * rows * max(outputs, 1))), 1)
        return min(slots, turns), turns

    @cached_property
    def _empty(self) -> Block:
        """For a replica that has no share of a small batch."""
        examples = self.turns.examples
        block = map_arrays(lambda rows: rows[None], self.feed.read(examples, examples.rows(np.arange(1))))
        return block | {"schedule": np.zeros((1, len(Turn._fields)), np.int64)}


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
