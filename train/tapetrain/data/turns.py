"""An epoch as a sequence of turns. A turn is one pass of one micro-batch through the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapetrain.data.batching import Batching, cut, part
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order

_GROUPING_WINDOW = 8192


class Turn(NamedTuple):
    """A row of a block's schedule. In the graph, and for a whole schedule, each field is a tensor or an array."""

    size: Any
    batch_size: Any
    step: Any  # Counted over the whole run, skipped steps included.
    draw: Any  # Tells the micro-batches of a step apart, over all replicas, for their dropout masks.
    sweep: Any
    scored: Any  # Whether the turn counts towards the metrics: each example does once an epoch.
    ends_step: Any = 0
    slot: Any = 0  # Where its block holds the micro-batch.


class Micro(NamedTuple):
    positions: range | tuple[int, ...]
    shapes: tuple[int, ...] = ()  # Where sizes vary: those of its arrays, end to end.


@dataclass(frozen=True)
class Turns:
    examples: Examples
    order: Order
    batching: Batching
    pad: bool = False  # Whether examples of different sizes may share a micro-batch.
    sweeps: int = 1  # Passes over a batch per step; the middle one is scored.

    def of_step(self, epoch: int, step: int, replica: int) -> Iterator[tuple[Micro, Turn]]:
        batching = self.batching
        batch = batching.batch(step)
        share = part(batch, replica, batching.replicas)
        number = epoch * batching.steps_per_epoch + step
        last_update = (step + 1) % batching.updates_per_batch == 0
        for sweep in range(self.sweeps):
            scored, left = last_update and sweep == self.sweeps // 2, len(share)
            for index, micro in enumerate(self._micro_batches(epoch, share)):
                size, draw = len(micro.positions), index * batching.replicas + replica
                left -= size
                yield (
                    micro,
                    Turn(size, len(batch), number, draw, sweep, scored, not left and sweep + 1 == self.sweeps),
                )

    def _micro_batches(self, epoch: int, share: range) -> Iterator[Micro]:
        most = self.batching.micro_batch_size
        if not self._ragged:
            yield from [Micro(share)] if 0 < len(share) <= most else map(Micro, cut(share, most))
        elif self.pad:
            for positions in cut(share, most):
                yield Micro(positions, tuple(self._shapes(epoch, positions).max(axis=0).tolist()))
        else:
            for window in cut(share, _GROUPING_WINDOW):
                groups: dict[tuple[int, ...], list[int]] = {}
                for position, shapes in zip(window, self._shapes(epoch, window).tolist(), strict=True):
                    groups.setdefault(tuple(shapes), []).append(position)
                for shapes, group in groups.items():
                    for places in cut(range(len(group)), most):
                        yield Micro(tuple(group[places.start : places.stop]), shapes)

    @cached_property
    def _ragged(self) -> bool:
        return self.examples.ragged

    def _shapes(self, epoch: int, positions: range) -> np.ndarray:
        rows = self.examples.rows(self.order.examples(epoch, np.arange(positions.start, positions.stop)))
        return np.hstack([column.shapes(rows) for column in self.examples.columns])
