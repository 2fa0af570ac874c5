"""Tables of 30 columns: a job's peak memory, the first pass beside pyarrow's own full read, and an epoch beside .npz.

    python benchmarks/tables.py [ROWS]

It needs about 600 bytes of disk for each row, and pyarrow's full read needs memory for a tenth of them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from harness import TAPETRAIN, Job, compare
from tapetrain.base.channels import Channels
from tapetrain.data.needs import DataNeeds
from tapetrain.data.opening import find_splits
from tapetrain.settings import parse_settings

PART = 100_000


def parts(rows: int, mixed: bool) -> Iterator[pa.Table]:
    """A mixed table has gaps, dates, and categories, of which one has a million values."""
    random = np.random.default_rng(0)
    for _ in range(rows // PART):
        x = random.normal(size=(29, PART)).round(4)
        columns = {f"x{number:02}": pa.array(values) for number, values in enumerate(x)}
        if mixed:
            columns["x23"] = pa.array(x[23], mask=random.random(PART) < 0.1)
            columns["x24"] = pa.array(random.integers(18000, 20000, PART).astype("datetime64[D]"))
            for name, count in {"x25": 3, "x26": 20, "x27": 1000, "x28": 10**6}.items():
                columns[name] = pa.array(np.strings.add("v", random.integers(0, count, PART).astype(str)))
        yield pa.table(columns | {"y": (x[0] + x[1] > 0).astype(int)})


def write(path: Path, rows: int, mixed: bool) -> Path:
    schema = next(parts(PART, mixed)).schema
    with (arrow_csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter)(path, schema) as writer:
        for part in parts(rows, mixed):
            writer.write_table(part)
    return path


def peak_gigabytes(path: Path) -> float:
    output = path.with_name(f"run-{path.name}")
    words = ["train", "--train", path, "--output", output, "--epochs", 1, "--verbose", 0, "--model-units", 16]
    job = subprocess.Popen([*TAPETRAIN, *map(str, words)])
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, "the job failed"
    return usage.ru_maxrss * 1024 / 1e9


def seconds(work: Callable[[], object]) -> np.ndarray:
    """By the clock, and of the processors."""
    began = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - began


def first_pass(path: Path, title: str) -> None:
    read = arrow_csv.read_csv if path.suffix == ".csv" else pq.read_table
    works = (lambda: read(path), lambda: find_splits(Channels(path), parse_settings({}), DataNeeds(takes_nan=True)))
    theirs, ours = np.median([[seconds(work) for work in works] for _ in range(3)], axis=0)
    by_clock, by_processor = theirs / ours
    print(f"  {title:<20}{theirs[0]:6.2f} s {ours[0]:6.2f} s   {by_clock:.2f}x; {by_processor:.2f}x by processor time")


def main(rows: int, folder: Path) -> None:
    small = max(rows // 10, PART)
    # These come first, since a child's peak starts at its parent's.
    print("Peak memory of a job of one epoch, on a mixed table")
    for suffix in ("csv", "parquet"):
        for count in (small, rows):
            path = write(folder / f"{count}.{suffix}", count, mixed=True)
            print(f"  {count:>12,} rows of {suffix:<8}{peak_gigabytes(path):6.2f} GB", flush=True)
            path.unlink()
    print(f"\nOne read of {small:,} rows: pyarrow's into memory, tapetrain's into scratch space, and its speed")
    for name in ("mixed.csv", "mixed.parquet", "numbers.csv", "numbers.parquet"):
        first_pass(write(folder / name, small, name.startswith("mixed")), name)
    *x, y = pq.read_table(folder / "numbers.parquet").columns
    np.savez(folder / "numbers.npz", X=np.column_stack(x).astype("float32"), y=y)
    jobs = {
        title: Job("mlp", folder / name, batch_size=256)
        for title, name in {"tapetrain from CSV": "numbers.csv", "from .npz": "numbers.npz"}.items()
    }
    compare("An epoch of model=mlp", small, "examples", dict(jobs), rounds=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000, Path(scratch))
