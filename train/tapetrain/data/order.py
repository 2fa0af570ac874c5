"""Which example comes when: pure functions of the seed, the epoch and the position, with nothing stored."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

BLOCK_BYTES = 2**20
BUFFER_BLOCKS = 128
_UNSHUFFLED_BUFFER_BLOCKS = 32  # These only have to keep slow storage busy.
_MOST_BLOCK_ROWS = 8192  # For tiny rows, a buffer's indices would outweigh its data.
_ROUNDS = 6


def derive(*parts: object) -> int:
    """Make an independent 63-bit key from a seed and what it is for."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """Hash each value to 32 bits. NumPy's generators may change between releases; this does not."""
    mixed = (values.astype(np.uint64) + np.uint64(key)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0x94D049BB133111EB)
    return (mixed >> np.uint64(32)).view(np.int64)


def permute(positions: np.ndarray, count: int, key: int) -> np.ndarray:
    """Map positions one to one onto range(count), by a Feistel network on a square just above `count`."""
    side = max(math.isqrt(max(count - 1, 0)) + 1, 4)
    result, outside = positions.astype(np.int64), np.arange(len(positions))
    while len(outside):  # What lands beyond `count` goes round again, which keeps the map one to one.
        left, right = (half.astype(np.uint32) for half in np.divmod(result[outside], side))
        for shifts in _round_functions(side, key):
            left, right = right, left + shifts.take(right)
            right = np.minimum(right, right - np.uint32(side))  # Modulo `side`: a negative difference wraps round.
        result[outside] = left.astype(np.int64) * side + right
        outside = outside[result[outside] >= count]
    return result


@lru_cache(maxsize=8)
def _round_functions(side: int, key: int) -> list[np.ndarray]:
    """Each round's function as a table, since it has only `side` arguments."""
    return [(scramble(np.arange(side), derive(key, index)) * side >> 32).astype(np.uint32) for index in range(_ROUNDS)]


@dataclass(frozen=True)
class Order:
    """Maps positions in an epoch to examples. With shuffle=blocks, a few blocks at a time fill a shuffle buffer."""

    count: int
    shuffle: str = "false"
    seed: int = 0
    example_bytes: int = 1

    @property
    def block(self) -> int:
        return min(max(BLOCK_BYTES // self.example_bytes, 1), _MOST_BLOCK_ROWS)

    @property
    def buffer_rows(self) -> int:
        """The most rows in a buffer. Unless there is only one buffer, each has at least half as many."""
        return self.block * (BUFFER_BLOCKS if self.shuffle == "blocks" else _UNSHUFFLED_BUFFER_BLOCKS)

    @property
    def blocks(self) -> int:
        return math.ceil(self.count / self.block)

    @property
    def buffers(self) -> int:
        return math.ceil(self.count / self.buffer_rows)

    def examples(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        key = derive(self.seed, "order", epoch)
        if self.shuffle == "false":
            return positions
        if self.shuffle == "rows":
            return permute(positions, self.count, key)
        # Buffers are of equal size, give or take a block: a short last one would hardly be mixed.
        mixed, buffers = np.empty_like(positions), self.buffer_of(positions)
        for buffer in np.unique(buffers).tolist():
            start, stop = self.buffer_bounds(buffer)
            inside = buffers == buffer
            mixed[inside] = start + permute(positions[inside] - start, stop - start, derive(key, "window", buffer))
        return self._from_blocks(mixed, key)

    def buffer_of(self, positions: np.ndarray) -> np.ndarray:
        return ((positions // self.block + 1) * self.buffers - 1) // self.blocks

    def buffer_bounds(self, buffer: int) -> tuple[int, int]:
        start, stop = (index * self.blocks // self.buffers * self.block for index in (buffer, buffer + 1))
        return start, min(stop, self.count)

    def _from_blocks(self, places: np.ndarray, key: int) -> np.ndarray:
        blocks, offsets = np.divmod(places, self.block)
        whole = blocks < self.count // self.block  # The short block at the end keeps its place.
        blocks[whole] = permute(blocks[whole], self.count // self.block, key)
        # The rotation moves the blocks' borders each epoch, and with them the short block.
        return (blocks * self.block + offsets + key % self.count) % self.count
