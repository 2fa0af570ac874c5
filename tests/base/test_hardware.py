"""The host's cores and memory, within a container's limits."""

import os
from pathlib import Path

import pytest

from tapetrain.base import hardware

GB = 2**30
HOSTS = {
    "version 2, in a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": GB}, 2, GB),
    "version 2, limited further up": (
        "0::/jobs/mine",
        {"jobs/memory.max": GB, "jobs/mine/memory.max": "max", "jobs/mine/cpu.max": "max 100000"},
        64,
        GB,
    ),
    "version 1, in a container that sees only its own group": (
        "4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab",
        {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": GB},
        1,
        GB,
    ),
    "version 1, no limits": (
        "4:memory:/\n3:cpu:/",
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**63},
        64,
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    ),
}


@pytest.mark.parametrize("name", HOSTS)
def test_limits(name, monkeypatch):
    own, files, cores, memory = HOSTS[name]
    for path, content in {"own": own, **files}.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "CGROUPS", Path())
    monkeypatch.setattr(hardware, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (hardware.host_cores.__wrapped__(), hardware.host_memory_bytes()) == (cores, memory)
