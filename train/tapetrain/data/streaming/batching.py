"""How an epoch is cut: into batches, each device's part of a batch, and the micro-batches of that part."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapetrain.base.console import counted
from tapetrain.base.errors import InputError
from tapetrain.settings import Settings

DEFAULT_BATCH_SIZE = 64


@dataclass(frozen=True)
class Batching:
    examples: int
    batch_size: int
    micro_batch_size: int  # An upper bound.
    replicas: int = 1
    updates_per_batch: int = 1
    shards: tuple[int, ...] = ()  # How many of the examples each host has, if each has its own.
    drop_remainder: bool = False

    @cached_property
    def largest_part(self) -> int:
        """The most examples of one batch that a replica gets."""
        if not self.shards:
            return math.ceil(self.batch_size / self.replicas)
        most, left, rest = 0, self.batch_size, self.examples
        for count in filter(None, self.shards):
            most = max(most, math.ceil(left * count / rest))
            left, rest = left - left * count // rest, rest - count
        return math.ceil(most / (self.replicas // len(self.shards)))

    @property
    def accumulation_steps(self) -> int:
        return math.ceil(self.largest_part / self.micro_batch_size)

    @property
    def largest_micro_batch(self) -> int:
        return math.ceil(self.largest_part / self.accumulation_steps)

    @cached_property
    def usual_sizes(self) -> frozenset[int]:
        """The sizes of a full batch's micro-batches. With shards they vary a little, so a few batches are looked at."""
        steps = range(0, min(self.examples // self.batch_size, 8) * self.updates_per_batch, self.updates_per_batch)
        parts = {len(self.part_of(step, replica)[1]) for step in steps for replica in range(self.replicas)}
        counts = [(size, math.ceil(size / self.micro_batch_size)) for size in parts if size]
        return frozenset(rounded(size / count) for size, count in counts for rounded in (math.floor, math.ceil))

    @property
    def splits(self) -> bool:
        """Whether a batch may be split. On several devices it always may, even if one host has most shards."""
        return self.replicas > 1 or self.largest_micro_batch < self.batch_size

    @property
    def even(self) -> bool:
        """Whether all micro-batches of a full batch have one size."""
        return self.batch_size == self.largest_micro_batch * self.accumulation_steps * self.replicas

    @property
    def short_batch(self) -> int:
        """The size of an epoch's last batch, or 0 if all of its batches are full."""
        return 0 if self.drop_remainder else self.examples % self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return (self.examples // self.batch_size + bool(self.short_batch)) * self.updates_per_batch

    def batch(self, step: int) -> range:
        """The positions in the epoch that one of its steps trains on."""
        start = step // self.updates_per_batch * self.batch_size
        return range(start, min(start + self.batch_size, self.examples))

    def part_of(self, step: int, replica: int) -> tuple[int, range]:
        """How many examples of a batch come before a replica's, and the positions of its own in its host's epoch."""
        batch = self.batch(step)
        if not self.shards:
            own = part(batch, replica, self.replicas)
            return own.start - batch.start, own
        by_host = list(map(range, self._shares(batch.start), self._shares(batch.stop)))
        devices = self.replicas // len(self.shards)
        host, device = divmod(replica, devices)
        own = part(by_host[host], device, devices)
        return sum(map(len, by_host[:host])) + own.start - by_host[host].start, own

    def is_for(self, replicas: range, positions: np.ndarray) -> np.ndarray:
        """Which positions go to these replicas, with replicated data."""
        within = positions % self.batch_size
        size, larger = np.divmod(np.minimum(self.examples - (positions - within), self.batch_size), self.replicas)
        low, high = (index * size + np.minimum(index, larger) for index in (replicas.start, replicas.stop))
        return (low <= within) & (within < high)

    def _shares(self, count: int) -> list[int]:
        """How many of an epoch's first examples are each host's: in proportion, so that all run out together."""
        shares, rest = [], self.examples
        for size in self.shards:
            shares.append(count * size // max(rest, 1))
            count, rest = count - shares[-1], rest - size
        return shares

    def examples_before(self, step: int) -> int:
        return min(self.batch(step).start, self.examples)

    def __str__(self) -> str:
        sign = "=" if self.even else "<="
        return (
            f"batch_size {self.batch_size:,} {sign} micro_batch_size {self.largest_micro_batch:,} "
            f"x accumulation_steps {self.accumulation_steps:,} x {counted(self.replicas, 'device')}"
        )


def part(whole: range, index: int, parts: int) -> range:
    """One of `parts` consecutive parts whose sizes differ by at most one, the larger ones first."""
    size, larger = divmod(len(whole), parts)
    start = index * size + min(index, larger)
    return whole[start : start + size + (index < larger)]


def cut(whole: range, most: int) -> Iterator[range]:
    """Cut into as few parts as `most` allows, as equal as possible, so that no tiny one is left over."""
    parts = math.ceil(len(whole) / most)
    return (part(whole, index, parts) for index in range(parts))


def plan_batching(
    settings: Settings, examples: int, replicas: int = 1, auto_limit: int | None = None, shards: tuple[int, ...] = ()
) -> Batching:
    """Derive what is missing of batch, micro-batch and accumulation. `auto_limit` bounds an automatic micro-batch."""
    batch = examples if settings.batch_size == "full" else settings.batch_size
    micro, steps = settings.micro_batch_size, settings.accumulation_steps
    if micro == "auto":
        batch = batch or DEFAULT_BATCH_SIZE
        whole = Batching(examples, min(batch, examples), batch, replicas, shards=shards)
        micro = min(math.ceil(whole.largest_part / (steps or 1)), auto_limit or batch)
    elif batch is None:
        batch = micro * steps * replicas if steps else DEFAULT_BATCH_SIZE
    elif steps and (needed := math.ceil(batch / (micro * replicas))) != steps:
        raise InputError(
            f"batch_size={batch} with micro_batch_size={micro} on {counted(replicas, 'device')} takes "
            f"{needed} accumulation steps, but accumulation_steps={steps}. Give any two of the three."
        )
    drops = settings.drop_remainder == "true"
    return Batching(examples, min(batch, examples), micro, replicas, settings.updates_per_batch, shards, drops)


def automatic_limit(example_bytes: int) -> int:
    """Bound a micro-batch on a CPU by the host's memory: when that runs out, the kernel kills the process."""
    modest = min(max(2**23 // example_bytes, DEFAULT_BATCH_SIZE), 4096)
    return min(modest, most_that_fit(example_bytes))


def most_that_fit(example_bytes: int) -> int:
    return max(2**27 // example_bytes, 1)
