"""The machine that a job runs on, as a plain value. A test can describe one that it does not have."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@cache
def host_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(max(round(quota / period), 1) for quota, period in quotas)])


def host_memory_bytes() -> int:
    """The host's memory, within the container's limit."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([installed, *(limit for (limit,) in limits)])


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each above it that has such a limit.

    Version 2 of control groups has no name for a controller.
    """
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # A container may see only its own group, as the root.
            with suppress(OSError):
                words = [word for name in names for word in (CGROUPS / controller / group / name).read_text().split()]
                if all(map(str.isdigit, words)):
                    yield list(map(int, words))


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
