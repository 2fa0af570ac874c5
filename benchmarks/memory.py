"""Peak resident memory of real jobs, summed over their processes, each under a limit of 2 GB as in a container.

python benchmarks/memory.py [size] [in_place] [forms] [epochs] runs all cases or those named. `size` needs 9 GB of
temporary disk and `in_place` 3 GB, and each takes five to ten minutes on two cores.
The limit needs root, and version 1 of Linux's control groups.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from harness import TAPETRAIN

LIMIT_BYTES = 2 * 10**9


@contextmanager
def memory_limit() -> Iterator[Callable[[], object]]:
    """Make a control group below this process's own. Give the function with which a child joins it."""
    own = next(line for line in Path("/proc/self/cgroup").read_text().splitlines() if ":memory:" in line)
    group = Path(f"/sys/fs/cgroup/memory{own.split(':')[2]}", f"tapetrain-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(LIMIT_BYTES))
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        group.rmdir()


def measure(title: str, output: Path, *arguments: object) -> None:
    began, peak = time.monotonic(), 0
    command = [*TAPETRAIN, *map(str, arguments), "--output", output]
    with memory_limit() as join, psutil.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=join) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(process.memory_info().rss for process in (job, *job.children(recursive=True))))
            time.sleep(0.05)
    if job.returncode:
        sys.exit(f"{title}: the job ended with {job.returncode}")
    metrics = json.loads((output / "output/data/metrics.json").read_text())
    peak = max(peak, metrics["performance"]["peak_memory_bytes"])  # The kernel's own mark misses no spike.
    examples = metrics["history"][0]["examples"]
    print(f"{title:<44}{peak / 1e9:6.2f} GB  {examples:>10,} examples  {time.monotonic() - began:5.0f} s", flush=True)


def size() -> None:
    for text in ("450MB", "8GB"):
        with tempfile.TemporaryDirectory() as folder:
            measure(f"The demo's LSTM, one epoch of {text}", Path(folder), "demo", "--size", text, "--epochs", 1)


def in_place() -> None:
    """No scratch file is possible: its folder cannot be made. So the job must turn to blocks by itself."""
    for text, rows in (("1.3 GB", 203_125), ("17.8 GB", 2_781_250)):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "data.npz"), deflated=True, fortran=False, rows=rows)
            flags = ["--train", path, "--model", "lstm", "--epochs", 1, "--scratch-dir", "/dev/null/none"]
            measure(f"The lstm, one epoch of {text}, in place", Path(folder, "out"), "train", *flags)


def write(path: Path, deflated: bool, fortran: bool, rows: int = 625_000) -> None:
    random = np.random.default_rng(0)
    compression = zipfile.ZIP_DEFLATED if deflated else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        with archive.open("X.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": fortran, "shape": (rows, 100, 16)}
            np.lib.format.write_array_header_1_0(member, header)
            for _ in range(1600):
                member.write(random.integers(0, 4, rows).astype("<f4").tobytes())
        with archive.open("y.npy", "w") as member:
            np.save(member, np.arange(rows) % 2)


def forms() -> None:
    for title, deflated, fortran, batch_size in [
        ("deflated", True, False, 64),
        ("in Fortran order", False, True, 64),
        ("stored, batch_size=full", False, False, "full"),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "data.npz"), deflated, fortran)
            flags = ["--train", path, "--model", "mlp", "--epochs", 1, "--batch-size", batch_size]
            measure(f"An MLP, one epoch of 4 GB {title}", Path(folder, "out"), "train", *flags)


def epochs() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TAPETRAIN, "demo", "--size", "10MB", "--epochs", "31", "--output", folder]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            for line in (line for line in job.stdout if line.startswith(("epoch=3;", "epoch=30;"))):
                counts = f"{job.num_threads()} threads, {job.num_fds()} open files"
                print(f"The demo's LSTM at {line.split()[0]} {job.memory_info().rss / 1e9:.3f} GB, {counts}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("size", "in_place", "forms", "epochs"):
        {"size": size, "in_place": in_place, "forms": forms, "epochs": epochs}[name]()
