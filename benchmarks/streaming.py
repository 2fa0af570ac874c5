"""How well the data keeps up: from the page cache, from a cold disk, as windows, augmented, deflated, and from S3.

python benchmarks/streaming.py [rows] [shards] [readers] [cold] [windows] [augment] [deflated] [s3]
That runs all cases, or those named. `cold` needs 4 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import s3_server
import tapetrain
from harness import Job, compare, evict, never_held
from tapetrain import demo
from tapetrain.base import console, hardware
from tapetrain.base.runtime import keras

RANDOM = np.random.default_rng(0)


def drain(dataset: Any) -> None:
    for _ in dataset:
        pass


def idle(spec: Any) -> keras.Model:
    """A model that does next to nothing with its input."""
    x = keras.Input(spec.inputs["X"].shape)
    return keras.Model(x, keras.layers.Dense(1, "sigmoid")(x[:, :1]))


def rows(folder: Path) -> None:
    """1 GB of shuffled rows in the page cache: held where they are short, and then as on a host too small for that."""
    for width, batch_size in ((32, 1024), (1600, 256), (150_528, 32)):
        x = RANDOM.random((10**9 // (4 * width), width), np.float32)
        np.savez(path := folder / "rows.npz", X=x, y=np.arange(len(x)) % 2)
        order, out = RANDOM.permutation(len(x)), np.empty((2**22 // x[0].nbytes, width), np.float32)

        def take(x: np.ndarray = x, order: np.ndarray = order, out: np.ndarray = out) -> None:
            for start in range(0, len(x) - len(out), len(out)):
                x.take(order[start : start + len(out)], 0, out, "clip")

        for held in (True, False) if width < 10**4 else (False,):
            with nullcontext() if held else never_held():
                contenders = {
                    "tapetrain.dataset": partial(drain, tapetrain.dataset(path, batch_size)),
                    "tapetrain, a job": Job(idle, path, batch_size=batch_size, metrics="accuracy"),
                    "np.take from memory, on one core": take,
                }
                title = f"Rows of {console.size(4 * width)}, in batches of {batch_size}" + ", never held" * (not held)
                compare(title, len(x), "rows", contenders, 3)


def shards(folder: Path) -> None:
    """The same 1 GB as one archive and as a hundred, on a host too small to hold it."""
    x = RANDOM.random((156_200, 1600), np.float32)
    for count in (1, 100):
        (folder / str(count)).mkdir()
        for number, part in enumerate(np.split(x, count)):
            np.savez(folder / f"{count}/{number}.npz", X=part, y=np.arange(len(part)) % 2)
    with never_held():
        one, many = (partial(drain, tapetrain.dataset(folder / str(count), 256)) for count in (1, 100))
    contenders: dict[str, Any] = {"tapetrain, 100 shards": many, "one archive": one}
    compare("The stream alone: shuffled rows of 6.4 kB", len(x), "rows", contenders, 5, always_warm=True)


def turn_and_blur(example: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    image = np.rot90(example["X"], rng.integers(4))
    return example | {"X": (image + np.roll(image, 1, 0) + np.roll(image, 1, 1)) / 3}


def readers(folder: Path) -> None:
    """What a second core gives."""
    values = RANDOM.standard_normal((80_000, 100, 16), np.float32).round(2)
    np.savez_compressed(folder / "deflated.npz", X=values, y=np.arange(80_000) % 2)
    large = {"X": RANDOM.random((600, 224, 224, 3), np.float32), "y": np.arange(600) % 2}
    small = {"X": RANDOM.integers(0, 256, (30_000, 32, 32, 3), np.uint8), "y": np.arange(30_000) % 2}
    cases = {
        "0.5 GB of 6.4 kB rows, deflated, read in place": (80_000, folder / "deflated.npz", {"shuffle": "blocks"}),
        "Turning and blurring 224 x 224 images": (600, large, {"augment": turn_and_blur}),
        "Flipping and cropping 32 x 32 images": (30_000, small, {"augment": flip_and_crop}),
    }

    def on_cores(cores: int, work: Callable[[], Any]) -> Any:
        with mock.patch("os.sched_getaffinity", lambda _: range(cores)):
            hardware.host_cores.cache_clear()
            result = work()
        hardware.host_cores.cache_clear()
        return result

    for title, (count, data, settings) in cases.items():
        contenders = {}
        for name, cores in (("tapetrain, two readers", 2), ("one reader", 1)):
            dataset = on_cores(cores, partial(tapetrain.dataset, data, 64, **settings))
            contenders[name] = partial(on_cores, cores, partial(drain, dataset))
        compare(title, count, "examples", contenders, 5, always_warm=True)


def cold(folder: Path) -> None:
    """One whole epoch, with the file dropped from the page cache before each measurement."""
    path = Path(str(demo.write_data(folder, 4 * 10**9).train))
    fresh = []

    def prepare() -> None:
        """A dataset that has ended an epoch would have read the start of the next."""
        fresh[:] = [tapetrain.dataset(path, 640, shuffle="blocks", check="quick")]
        evict(path)

    prepare()

    def read_through() -> None:
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(2**22)
            while file.readinto(buffer):
                pass

    contenders = {"tapetrain, shuffle=blocks": lambda: drain(fresh[0]), "a plain sequential read": read_through}
    compare("The stream alone: 6.4 kB rows of a cold 4 GB archive", 625_000, "rows", contenders, 5, prepare)


def windows(folder: Path) -> None:
    """The ready-cut archive is in the page cache, which flatters it."""
    series = RANDOM.standard_normal((100_099, 16), np.float32)
    np.savez(folder / "series.npz", X=series, y=series[:, 0] > 0)
    np.savez(folder / "cut.npz", X=sliding_window_view(series, 100, axis=0).swapaxes(1, 2), y=series[99:, 0] > 0)
    cut, ready = tapetrain.dataset(folder / "series.npz", 640, window=100), tapetrain.dataset(folder / "cut.npz", 640)
    contenders: dict[str, Any] = {"tapetrain, window=100": lambda: drain(cut), "ready-cut": lambda: drain(ready)}
    compare("The stream alone: windows of 100 x 16", 100_000, "examples", contenders, 5, always_warm=True)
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
    compare("The stream alone: 6.4 kB rows of 1 GB in the page cache", 160_000, "rows", contenders, 3, always_warm=True)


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
    cases = {case.__name__: case for case in (rows, shards, readers, cold, windows, augment, deflated, s3)}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))
