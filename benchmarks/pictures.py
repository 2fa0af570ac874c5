"""Picture files: decoding beside tf.data, `serve` beside its model, memory by their number, and accuracy.

    python benchmarks/pictures.py [decoding] [serving] [memory] [FOLDER]

A FOLDER holds train/ and test/, each with a subfolder for each class.
"""

import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tapetrain
from harness import TAPETRAIN, compare
from serving import started
from tapetrain.base.runtime import tf


def write(folder: Path, count: int, width: int, height: int) -> list[str]:
    random, paths = np.random.default_rng(0), []
    for number in range(count):
        coarse = random.integers(0, 256, (height // 12, width // 12, 3), np.uint8)
        (path := folder / f"class{number % 2}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(path, quality=90)
        paths.append(str(path))
    return paths


def decoding(scratch: Path) -> None:
    for count, width, height in ((4000, 320, 240), (2000, 640, 480), (60, 4032, 3024)):
        compare_decoding(scratch / str(width), count, width, height)


def compare_decoding(folder: Path, count: int, width: int, height: int) -> None:
    def pixels(path: tf.Tensor) -> tf.Tensor:
        picture = tf.io.decode_jpeg(tf.io.read_file(path), 3)
        return tf.cast(tf.image.resize(picture, (224, 224)), tf.uint8)

    def drain(dataset: tf.data.Dataset) -> None:
        for _ in dataset:
            pass

    paths = tf.data.Dataset.from_tensor_slices(write(folder, count, width, height)).shuffle(count)
    tuned = paths.map(pixels, tf.data.AUTOTUNE, deterministic=False).batch(32).prefetch(tf.data.AUTOTUNE)
    ours = tapetrain.dataset(folder, 32)
    for title, work in {
        "the first epoch, with its set-up": lambda: drain(tapetrain.dataset(folder, 32, check="quick")),
        "a later epoch": lambda: drain(ours),
    }.items():
        contenders = {"tapetrain": work, "tf.data": lambda: drain(tuned)}
        compare(f"JPEGs of {width} x {height} to 224 x 224: {title}", count, "pictures", contenders, rounds=3)


def serving(scratch: Path) -> None:
    from tapetrain.serving.manifest import Manifest
    from tapetrain.serving.served import Served

    content = Path(write(scratch / "few", 8, 640, 480)[0]).read_bytes()
    tapetrain.fit(train=scratch / "few", output=scratch / "run", epochs=1, verbose=0)
    version, ratios = scratch / "run/model/000000001", []
    model = Served(version, Manifest.read(version).inputs)
    with started(*TAPETRAIN, "serve", version, "--port", 0) as (_, port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for _ in range(40):
            times = [time.perf_counter()]
            model({"image": np.zeros((1, 224, 224, 3), np.uint8)})
            times.append(time.perf_counter())
            connection.request("POST", "/invocations", content, {"Content-Type": "image/jpeg"})
            assert connection.getresponse().read().startswith(b'{"predictions"')
            ratios.append((time.perf_counter() - times[1]) / (times[1] - times[0]))
    print(f"\nserve with one JPEG takes {statistics.median(ratios):.2f} times the model's own call on pixels")


def memory(scratch: Path) -> None:
    print("\nPeak memory of one epoch of mlp at 16 x 16")
    originals = write(scratch / "originals", 100, 24, 24)
    for count in (10**4, 10**6):
        for number in range(count):
            (folder := scratch / f"many{count}" / f"class{number % 100}").mkdir(parents=True, exist_ok=True)
            os.link(originals[number % 100], folder / f"{number}.jpg")
        flags = ["--model", "mlp", "--image-size", 16, "--epochs", 1, "--batch-size", 512, "--verbose", 0]
        words = ["train", "--train", folder.parent, "--output", scratch / f"run{count}", *flags]
        _, status, usage = os.wait4(subprocess.Popen([*TAPETRAIN, *map(str, words)]).pid, 0)
        assert status == 0, "the job failed"
        print(f"  {count:>9,} files  {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)


def accuracy(folder: Path, scratch: Path) -> None:
    began = time.monotonic()
    final = tapetrain.fit(train=folder, output=scratch / "accuracy", verbose=0)["final"]
    print(f"\n{folder.name}: {final['test_accuracy']:.1%} of the test pictures, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    CASES = {"memory": memory, "decoding": decoding, "serving": serving}  # A child's peak starts at its parent's.
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[name](Path(scratch)) if name in CASES else accuracy(Path(name), Path(scratch))
