"""What the holdout and the baselines cost: python benchmarks/holdout.py [memory] [search] [baselines]

`memory` needs 2 GB of temporary disk.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapetrain
from harness import compare, evict
from memory import measure
from tapetrain import demo
from tapetrain.base.channels import Channels
from tapetrain.base.peers import ALONE
from tapetrain.data.checking import Check
from tapetrain.data.holdout.holding_out import first_look
from tapetrain.data.opening import find_splits
from tapetrain.model_sources import model_source
from tapetrain.settings import parse_settings

RANDOM = np.random.default_rng(0)


def rows(folder: Path, count: int, columns: int = 30) -> Path:
    x = RANDOM.standard_normal((count, columns), np.float32)
    np.savez(folder / "rows.npz", X=x, y=x[:, 0] * x[:, 1] > 0)
    return folder / "rows.npz"


def ready_cut(folder: Path, count: int) -> Path:
    """Shuffled windows of 100 x 16, each of which overlaps its neighbours."""
    series, order = RANDOM.standard_normal((count + 99, 16), np.float32), RANDOM.permutation(count)
    np.savez(folder / "cut.npz", X=sliding_window_view(series, 100, axis=0).swapaxes(1, 2)[order], y=order % 2)
    return folder / "cut.npz"


def memory(folder: Path) -> None:
    for count in (2 * 10**6, 2 * 10**7):
        flags = ["--model", "mlp", "--epochs", 1, "--batch-size", 1024, "--validation-split", 0.1]
        path = rows(folder, count, 16)
        measure(f"A holdout from {count:,} rows of 16", folder / str(count), "train", "--train", path, *flags)


def search(folder: Path) -> None:
    """Both read a cold file. The second is the pass of a job that holds nothing out and looks for no leak."""
    makers: dict[str, Callable[[], Path]] = {
        "1 GB of sequences": lambda: Path(str(demo.write_data(folder, 10**9).train)),
        "5 million rows of 30 numbers": lambda: rows(folder, 5 * 10**6),
        "1 GB of ready-cut windows": lambda: ready_cut(folder, 156_000),
    }
    for title, make in makers.items():
        channels, settings = Channels(path := make()), parse_settings({"validation_split": 0.1})
        needs = model_source(settings).needs
        check, splits = Check(settings, needs, ALONE, False, True), find_splits(channels, settings, needs)
        contenders = {
            "tapetrain, with a holdout": lambda check=check, splits=splits: first_look(splits, check, None),
            "the checks alone": lambda check=check, splits=splits: check.run(splits, {}),
        }
        size = path.stat().st_size // 10**6
        compare(f"The checking pass on {title}", size, "MB", contenders, 3, lambda path=path: evict(path))
        path.unlink()


def baselines(folder: Path) -> None:
    from tapetrain import run

    jobs = {
        "The demo's LSTM on 1 GB": (demo.write_data(folder, 10**9).train, {"model": "lstm", "epochs": 4}),
        "model=auto on 500,000 rows of 30": (rows(folder, 500_000), {}),
    }
    for number, (title, (path, settings)) in enumerate(jobs.items()):
        seconds = [0.0]

        def timed(work: Callable, seconds: list[float] = seconds) -> Callable:
            def call(*arguments: object) -> object:
                began = time.perf_counter()
                result = work(*arguments)
                seconds[0] += time.perf_counter() - began
                return result

            return call

        began = time.perf_counter()
        with (
            mock.patch.object(run, "fit_baselines", timed(run.fit_baselines)),
            mock.patch.object(run.Judge, "scorecards", timed(run.Judge.scorecards)),
        ):
            tapetrain.fit(train=path, output=folder / f"run{number}", validation_split=0.1, verbose=0, **settings)
        whole = time.perf_counter() - began
        print(f"{title}: the baselines took {seconds[0]:.1f} s of {whole:.0f} s, {seconds[0] / whole:.1%}", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (memory, search, baselines)}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))
