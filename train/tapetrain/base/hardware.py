"""The machine that a job runs on, as a plain value. A test can describe one that it does not have."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@cache
def host_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, max(round(quota[0] / quota[1]), 1)) if quota else cores


def host_memory_bytes() -> int:
    """The host's memory, within the container's limit."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def _limits(*names: str) -> list[int]:
    """The numbers in these files of the container's control group. Empty where there is no such limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int  # What TensorFlow may use of it.
    compute_capability: tuple[int, int]

    @property
    def has_bfloat16(self) -> bool:
        return self.compute_capability >= (8, 0)


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu | None = None  # The kind that the job trains on. None for the CPU.
    cores: int = field(default_factory=host_cores)
    memory_bytes: int = field(default_factory=host_memory_bytes)
