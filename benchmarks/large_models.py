"""Large tables, large layers, large outputs and two devices, beside `fit`.

Run all comparisons, or name some: python benchmarks/large_models.py embedding memory
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import peers
from harness import Job, Work, compare

layers = keras.layers
Build = Callable[[], keras.Model]
ROUNDS = int(os.environ.get("ROUNDS", 3))
RANDOM = np.random.default_rng(0)
WORDS, CLASSES = 10**6, 20_000
ACCELERATORS: dict[str, dict[str, Any]] = {
    "fit": {},
    "fit, steps_per_execution": {"steps_per_execution": 32},
    "fit, XLA": {"jit_compile": True},
    "fit, XLA, steps_per_execution": {"jit_compile": True, "steps_per_execution": 32},
}
FOR_LONG_STEPS = ("fit", "fit, XLA")


def table_model() -> keras.Model:
    top = [layers.GlobalAveragePooling1D(), layers.Dense(32, "relu"), layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((20,), dtype="int32"), layers.Embedding(WORDS, 32), *top])


def wide_model() -> keras.Model:
    hidden = [layers.Dense(units, "relu") for units in (4096, 4096, 1024)]
    return keras.Sequential([keras.Input((1024,)), *hidden, layers.Dense(1, "sigmoid")])


def tagging_model() -> keras.Model:
    return keras.Sequential([keras.Input((32, 16)), layers.Dense(32, "relu"), layers.Dense(CLASSES, "softmax")])


def image_model() -> keras.Model:
    return keras.Sequential([keras.Input((128, 128, 3)), layers.Dense(8, "relu"), layers.Dense(3)])


def saved(folder: Path, x: np.ndarray, y: np.ndarray | None = None) -> tuple[Path, np.ndarray, np.ndarray]:
    y = (RANDOM.random(len(x)) < 0.3).astype(np.float32) if y is None else y
    np.savez(folder / "data.npz", X=x, y=y)
    return folder / "data.npz", x, y


def fits(
    build: Build,
    x: np.ndarray,
    y: np.ndarray,
    batch_size: int = 64,
    optimizer: str = "adam",
    loss: str = "binary_crossentropy",
    metric: str = "accuracy",
    names: tuple[str, ...] = FOR_LONG_STEPS,
) -> dict[str, Work]:
    found = {}
    for name in names:
        model = build()
        model.compile(optimizer, loss, metrics=[metric], **ACCELERATORS[name])
        found[name] = lambda model=model: model.fit(x, y, batch_size, verbose=0)
    return found


def embedding(folder: Path) -> None:
    path, x, y = saved(folder, RANDOM.integers(0, WORDS, (256 * 96, 20), np.int32))
    job = Job(table_model, path, batch_size=256, accumulation_steps=4, optimizer="sgd", metrics="accuracy")
    title = "Embedding(1M, 32) with SGD, batch 256: four micro-batches a step, against whole batches"
    others = fits(table_model, x, y, 256, "sgd", names=tuple(ACCELERATORS))
    compare(title, len(x), "examples", {"tapetrain": job} | others, ROUNDS)


def wide_data(folder: Path, steps: int = 10) -> tuple[Path, np.ndarray, np.ndarray]:
    return saved(folder, RANDOM.standard_normal((64 * steps, 1024), np.float32))


def large_mlp(folder: Path) -> None:
    path, x, y = wide_data(folder, steps=24)
    contenders = {"tapetrain": Job(wide_model, path, metrics="accuracy")} | fits(wide_model, x, y)
    compare("An MLP of 25M parameters with Adam, batch 64", len(x), "examples", contenders, ROUNDS)


def small_mlp(folder: Path) -> None:
    path, x, y = saved(folder, RANDOM.standard_normal((131_072, 32), np.float32))
    contenders = {"tapetrain": Job(peers.mlp, path, metrics="accuracy")} | peers.keras_fits(peers.mlp, x, y)
    compare("MLP 32-64-64-1, batch 64", len(x), "examples", contenders, ROUNDS)


def many_classes(folder: Path) -> None:
    classes = RANDOM.permutation(640 * 32).reshape(640, 32) % CLASSES
    path, x, y = saved(folder, RANDOM.standard_normal((640, 32, 16), np.float32), classes)
    others = fits(tagging_model, x, y, 32, loss="sparse_categorical_crossentropy")
    job = Job(tagging_model, path, batch_size=32, micro_batch_size=32)
    compare("32 examples x 32 tokens x 20,000 classes a step", len(x), "examples", {"tapetrain": job} | others, ROUNDS)


def large_regression(folder: Path) -> None:
    images = RANDOM.standard_normal((640, 128, 128, 3), np.float32)
    path, x, y = saved(folder, images, images[..., ::-1])
    others = fits(image_model, x, y, 32, loss="mse", metric="mae")
    job = Job(image_model, path, batch_size=32)
    compare("Regression of 32 images of 128 x 128 x 3 a step", len(x), "examples", {"tapetrain": job} | others, ROUNDS)


def two_devices(folder: Path) -> None:
    """In a process of its own, since TensorFlow's devices are fixed once it has run anything."""
    subprocess.run([sys.executable, __file__, "--child", on_two_devices.__name__, folder], check=True)


def on_two_devices(folder: Path) -> None:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    path, x, y = saved(folder, RANDOM.standard_normal((32_768, 32), np.float32))
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        others = fits(peers.mlp, x, y, names=("fit", "fit, steps_per_execution"))
    contenders = {"tapetrain": Job(peers.mlp, path, metrics="accuracy")} | others
    compare("MLP 32-64-64-1, batch 64, on two CPU devices", len(x), "examples", contenders, ROUNDS)


def memory(folder: Path) -> None:
    peaks: dict[Callable, list[float]] = {whole_job: [], plain_fit: [], fit_with_xla: []}
    for _ in range(ROUNDS):
        for child, values in peaks.items():
            command = [sys.executable, __file__, "--peak", child.__name__, str(folder)]
            status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            values.append(int(re.findall(r"VmHWM:\s*(\d+)", status)[-1]) * 1024 / 1e9)
    print(f"\nThe MLP of 25M parameters, each in a process of its own\n  {'peak memory in GB':<44}", end="")
    print(f"{'median':>10}{'least':>10}{'most':>10}  tapetrain's ratio")
    for child, values in peaks.items():
        figures = "".join(f"{it:>10.2f}" for it in (statistics.median(values), min(values), max(values)))
        ratio = statistics.median(peaks[whole_job]) / statistics.median(values)
        print(f"  {child.__doc__:<44}{figures}  {'' if child is whole_job else f'{ratio:.2f}x'}")


def whole_job(folder: Path) -> None:
    """tapetrain, with checkpoints and the export"""
    Job(wide_model, wide_data(folder)[0], metrics="accuracy")()


def plain_fit(folder: Path) -> None:
    """fit"""
    _two_epochs("fit", folder)


def fit_with_xla(folder: Path) -> None:
    """fit, XLA"""
    _two_epochs("fit, XLA", folder)


def _two_epochs(name: str, folder: Path) -> None:
    _, x, y = wide_data(folder)
    epoch = fits(wide_model, x, y, names=(name,))[name]
    epoch()
    epoch()


COMPARISONS = {
    it.__name__: it for it in (embedding, large_mlp, memory, small_mlp, many_classes, large_regression, two_devices)
}
CHILDREN = {child.__name__: child for child in (on_two_devices, whole_job, plain_fit, fit_with_xla)}

if __name__ == "__main__":
    if sys.argv[1:2] in (["--child"], ["--peak"]):
        CHILDREN[sys.argv[2]](Path(sys.argv[3]))
        if sys.argv[1] == "--peak":  # Not ru_maxrss, which starts at the size of the parent.
            print(Path("/proc/self/status").read_text())
    else:
        for name in sys.argv[1:] or COMPARISONS:
            with tempfile.TemporaryDirectory() as scratch:
                COMPARISONS[name](Path(scratch))
