"""What the benchmarks share: interleaved timing, real jobs, and a cold page cache."""

import contextlib
import io
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tapetrain

Work = Callable[[], object]
TAPETRAIN = [sys.executable, "-m", "tapetrain"]


def never_held() -> Any:
    """Read short rows from their file, as a job does whose host has too little memory to hold them."""
    return mock.patch("tapetrain.formats.staging.MEMORY_SHARE_FOR_SHORT_ROWS", 0)


class Job:
    """Each call is a whole job of two epochs, and gives the second one's seconds per example."""

    def __init__(self, model: Any, path: Path, /, **settings: Any) -> None:
        self.model, self.path, self.settings = model, path, settings

    def __call__(self) -> float:
        with tempfile.TemporaryDirectory(dir=self.path.parent) as output, contextlib.redirect_stdout(io.StringIO()):
            epoch = tapetrain.fit(self.model, train=self.path, output=output, epochs=2, **self.settings)["history"][1]
        return epoch["seconds"] / epoch["examples"]


class PlainJob(Job):
    """It runs as if the native kernels were not built."""

    def __call__(self) -> float:
        with mock.patch("tapetrain.kernels.library.load", lambda: None):
            return super().__call__()


class ColdJob(Job):
    """Its file is dropped from the page cache before each epoch."""

    def __call__(self) -> float:
        from tapetrain.base.runtime import keras

        read_before = []

        def drop(*_: object) -> None:
            evict(self.path)
            read_before.append(_bytes_from_disk())

        with never_held():
            seconds = Job(self.model, self.path, callbacks=[keras.callbacks.LambdaCallback(drop)], **self.settings)()
        if _bytes_from_disk() - read_before[-1] < self.path.stat().st_size / 2:
            sys.exit(f"{self.path} was not read from a disk. Set TMPDIR to a folder on one.")
        return seconds


def _bytes_from_disk() -> int:
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def compare(
    title: str,
    amount: int,
    unit: str,
    contenders: dict[str, Work],
    rounds: int,
    untimed: Work = object,
    per_example: float = 1,
    always_warm: bool = False,
) -> None:
    """Warm each contender up, then run them one after another, since a shared machine's speed drifts.

    A peer's call does `amount` units of work. A job does `per_example` of them for each example.
    A peer may have a shorter `warm_up`. The ratios are taken within each round.
    A stream that reads on into its next epoch needs `always_warm`, or it would do so in another's time.
    """
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    has_jobs = any(isinstance(work, Job) for work in contenders.values())
    for round_number in range(rounds):
        for name, work in contenders.items():
            # A job sets TensorFlow's seed, which empties the cache of compiled functions.
            if not isinstance(work, Job) and (has_jobs or always_warm or not round_number):
                getattr(work, "warm_up", work)()
            untimed()
            began = time.perf_counter()
            if isinstance(work, Job):
                rates[name].append(per_example / work())
            else:
                work()
                rates[name].append(amount / (time.perf_counter() - began))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ours = [name for name in contenders if name.startswith("tapetrain")]
    print(f"\n{title}\n  {unit + ' per second':<44}{'median':>12}{'least':>12}{'most':>12}  tapetrain's ratio")
    for name, values in rates.items():
        ratios = "" if name in ours else ", ".join(_ratio(rates[own], values) for own in ours)
        figures = "".join(
            f"{value:>12,.{0 if value > 99 else 2}f}" for value in (medians[name], min(values), max(values))
        )
        print(f"  {name:<44}{figures}  {ratios}", flush=True)


def _ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def evict(path: Path) -> None:
    """Drop a file from the page cache. A virtual machine's host may still hold it."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)
