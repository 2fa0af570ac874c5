"""How well the data keeps up: from a cold disk, as windows, augmented, deflated, and from S3.

python benchmarks/streaming.py [cold] [windows] [augment] [deflated] [s3] runs all cases or those named.
`cold` needs 4 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import s3_server
import tapetrain
from harness import Job, compare, evict
from tapetrain import demo

RANDOM = np.random.default_rng(0)


def drain(dataset: Any) -> None:
    for _ in dataset:
        pass


def cold(folder: Path) -> None:
    """One whole epoch, with the file dropped from the page cache before each measurement."""
    path = Path(str(demo.write_data(folder, 4 * 10**9).train))
    dataset = tapetrain.dataset(path, 640, shuffle="blocks", check="quick")

    def read_through() -> None:
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(2**22)
            while file.readinto(buffer):
                pass

    contenders = {"tapetrain, shuffle=blocks": lambda: drain(dataset), "a plain sequential read": read_through}
    compare("The stream alone: 6.4 kB rows of a cold 4 GB archive", 625_000, "rows", contenders, 5, lambda: evict(path))


def windows(folder: Path) -> None:
    """The ready-cut archive is in the page cache, which flatters it."""
    series = RANDOM.standard_normal((100_099, 16), np.float32)
    np.savez(folder / "series.npz", X=series, y=series[:, 0] > 0)
    np.savez(folder / "cut.npz", X=sliding_window_view(series, 100, axis=0).swapaxes(1, 2), y=series[99:, 0] > 0)
    cut, ready = tapetrain.dataset(folder / "series.npz", 640, window=100), tapetrain.dataset(folder / "cut.npz", 640)
    contenders: dict[str, Any] = {"tapetrain, window=100": lambda: drain(cut), "ready-cut": lambda: drain(ready)}
    compare("The stream alone: windows of 100 x 16", 100_000, "examples", contenders, 5)
    contenders = {
        "tapetrain, window=100": Job("mlp", folder / "series.npz", window=100),
        "ready-cut": Job("mlp", folder / "cut.npz"),
    }
    compare("The built-in mlp on those windows", 100_000, "examples", contenders, 3)


def flip_and_crop(example: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    image = example["X"][:, ::-1] if rng.random() < 0.5 else example["X"]
    top, left = rng.integers(0, 9, 2)
    return example | {"X": np.pad(image, ((4, 4), (4, 4), (0, 0)))[top : top + 32, left : left + 32]}


def augment(folder: Path) -> None:
    data = {"X": RANDOM.integers(0, 256, (10_000, 32, 32, 3), np.uint8), "y": np.arange(10_000) % 10}
    print("\nThe built-in cnn on 32 x 32 images")
    for index, function in enumerate([None, flip_and_crop] * 2):
        result = tapetrain.fit("cnn", train=data, output=folder / str(index), epochs=2, augment=function, verbose=0)
        show("a flip and a crop" if function else "no augmentation", result)


def deflated(folder: Path) -> None:
    arrays = {"X": RANDOM.standard_normal((160_000, 100, 16), np.float32).round(2), "y": np.arange(160_000) % 2}
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "deflated.npz", **arrays)
    ours, stored = (tapetrain.dataset(folder / f"{it}.npz", 640, shuffle="blocks") for it in ("deflated", "stored"))
    contenders = {"tapetrain, deflated, in place": lambda: drain(ours), "stored": lambda: drain(stored)}
    compare("The stream alone: 6.4 kB rows of 1 GB in the page cache", 160_000, "rows", contenders, 3)


def s3(folder: Path) -> None:
    """A server in a process of its own adds 30 ms to each request."""
    path, epochs = Path(str(demo.write_data(folder / "bucket", 10**9).train)), 3
    command = [sys.executable, s3_server.__file__, str(folder), "0.03"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        os.environ.update(s3_server.environment(url))
        settings = demo.SETTINGS | {"epochs": epochs, "verbose": 0}
        result = tapetrain.fit(train="s3://bucket/train.npz", output=folder / "out", **settings)
        sent = int(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/sent").read())
    print(f"\nThe demo's LSTM on 1 GB in S3, {epochs} epochs")
    show("30 ms a request", result)
    print(f"  The whole job fetched {sent / epochs / path.stat().st_size:.3f} times the data per epoch.")


def show(title: str, result: dict[str, Any]) -> None:
    speed, waited = (result["performance"][it] for it in ("examples_per_second", "data_wait"))
    print(f"  {title:<24}{speed:>8,.0f} examples per second, waiting {waited:.1%} of the time", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (cold, windows, augment, deflated, s3)}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))
