"""Which host has which examples, when each has its own files."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Shards:
    host: int  # This one.
    counts: tuple[int, ...]  # Of examples, by host.
    own_firsts: np.ndarray  # For each of this host's files: its first example, counted over all hosts,
    own_starts: np.ndarray  # and counted over this host alone.

    @classmethod
    def of(cls, host: int, hosts: int, owners: list[int], borders: np.ndarray) -> "Shards":
        """File i is on the host `owners[i]`, and holds the examples from `borders[i]` up to the next border."""
        sizes, own = np.diff(borders), np.array(owners) == host
        counts = np.bincount(owners, sizes, hosts).astype(np.int64)
        return cls(host, tuple(counts.tolist()), borders[:-1][own], np.cumsum(sizes[own]) - sizes[own])

    def among_all(self, own_indices: np.ndarray) -> np.ndarray:
        files = np.searchsorted(self.own_starts, own_indices, side="right") - 1
        return self.own_firsts[files] + own_indices - self.own_starts[files]
