"""tapetrain beside its peers. Run all cases, or name some: python benchmarks/speed.py lstm mlp"""

import inspect
import math
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import peers
import tapetrain
from harness import ColdJob, Job, PlainJob, Work, compare, evict, never_held
from tapetrain import demo, keras_compat
from tapetrain.data.order import Order
from tapetrain.kernels.fused_layers import fused

ROUNDS = int(os.environ.get("ROUNDS", 3))
STREAMED_BYTES = 260 * 10**6  # More than a job holds in memory.
RANDOM = np.random.default_rng(0)


def binary(folder: Path, *shape: int, name: str = "data.npz") -> tuple[Path, np.ndarray, np.ndarray]:
    x, y = RANDOM.standard_normal(shape, np.float32), (RANDOM.random(shape[0]) < 0.3).astype(np.float32)
    np.savez(folder / name, X=x, y=y)
    return folder / name, x, y


def from_disk(folder: Path, build: Callable[[], keras.Model]) -> dict[str, Job]:
    shape = build().input_shape[1:]
    path = binary(folder, STREAMED_BYTES // (4 * math.prod(shape)), *shape, name="large.npz")[0]
    return {"tapetrain, from disk": ColdJob(build, path, metrics="accuracy")}


def recurrent(folder: Path, build: Callable[[], keras.Model], others: Callable[..., dict[str, Work]]) -> None:
    _, x, y = binary(folder, 4096, 100, 16)
    title = f"Two-layer {build.__name__.upper()}, batch 64, 100 steps x 16 features"
    compare(title, len(x), "examples", from_disk(folder, build) | others(build, x, y), ROUNDS)


def lstm(folder: Path) -> None:
    recurrent(folder, peers.lstm, peers.keras_fits)


def lstm_pytorch(folder: Path) -> None:
    """In one process, and so with the same settings of the allocator."""
    recurrent(folder, peers.lstm, peers.pytorch)


def gru(folder: Path) -> None:
    recurrent(folder, peers.gru, peers.keras_fits)


def units(_folder: Path) -> None:
    """Whether the native kernel is the faster at every size."""
    for kind, size in product((keras.layers.LSTM, keras.layers.GRU), (32, 128, 512)):
        layer, x = kind(size, return_sequences=True), tf.random.normal((64, 50, size))
        repeats = max(2**16 // size**2, 1)
        contenders = {
            "tapetrain's kernel": peers.layer_alone(layer, x, repeats, fused([layer])),
            "Keras's loop": peers.layer_alone(layer, x, repeats),
            "Keras's loop, XLA": peers.layer_alone(layer, x, repeats, xla=True),
        }
        title = f"One {kind.__name__} of {size} units and features, forward and backward, batch 64, 50 steps"
        compare(title, len(x) * repeats, "examples", contenders, ROUNDS)


def beside_pytorch(folder: Path, build: Callable[[], keras.Model], title: str) -> None:
    path, x, y = binary(folder, 2048, *build().input_shape[1:])
    contenders = {"tapetrain": Job(build, path, metrics="accuracy")} | peers.pytorch(build, x, y)
    compare(f"{title}, batch 64", len(x), "examples", contenders, ROUNDS)


def dilated(folder: Path) -> None:
    beside_pytorch(folder, peers.dilated, "Four residual blocks of dilated Conv1D(64, 3), 128 steps x 8")


def stages(folder: Path) -> None:
    beside_pytorch(folder, peers.stages, "Three stages of Conv2D with BatchNormalization, 32 x 32 x 3")


def encoder(folder: Path) -> None:
    beside_pytorch(folder, peers.encoder, "Two encoder layers of width 64, 64 steps")


def built_in(folder: Path) -> None:
    """What model=auto builds, beside the same job on Keras's own operations."""
    for kind, shape in {"sequence": (2048, 128, 8), "image": (2048, 32, 32, 3), "table": (16_384, 30)}.items():
        job = Job("auto", binary(folder, *shape)[0], model_reads=kind, batch_size=64, validation_split=0)
        contenders = {"tapetrain": job, "with no native kernel": PlainJob("auto", job.path, **job.settings)}
        compare(f"model=auto on a {kind} of {shape[1:]}, batch 64", shape[0], "examples", contenders, ROUNDS)


def sizes(_folder: Path) -> None:
    """Whether the kernels are the faster at other sizes."""
    cases = [(peers.dilated, 8, 32), (peers.dilated, 256, 64), (peers.stages, 4, 16), (peers.stages, 40, 16)]
    for build, width, length in [*cases, (peers.encoder, 16, 8), (peers.encoder, 32, 256), (peers.encoder, 256, 32)]:
        model = build(width, length)
        x, native = tf.random.normal((32, *model.input_shape[1:])), fused(keras_compat.all_layers(model))
        contenders = {
            "tapetrain's kernels": peers.layer_alone(model, x, 10, native),
            "Keras's operations": peers.layer_alone(model, x, 10),
        }
        title = f"{build.__name__} of width {width} and size {length}, forward and backward, batch 32"
        compare(title, len(x) * 10, "examples", contenders, ROUNDS)


def mlp(folder: Path) -> None:
    path, x, y = binary(folder, 262_144, 32)
    ours = {"tapetrain, held in memory": Job(peers.mlp, path, metrics="accuracy")} | from_disk(folder, peers.mlp)
    others = peers.keras_fits(peers.mlp, x, y) | peers.pytorch(peers.mlp, x, y)
    compare("MLP 32-64-64-1, batch 64", len(x), "examples", ours | others, ROUNDS)


def cnn(folder: Path) -> None:
    x = RANDOM.standard_normal((8192, 32, 32, 1), np.float32)
    y = {name: RANDOM.permutation(len(x)) % units for name, units in peers.HEADS.items()}
    np.savez(folder / "data.npz", X=x, **y)
    job = Job(peers.cnn, folder / "data.npz", label_keys=list(y))
    compare(
        "A small CNN with three heads",
        len(x),
        "examples",
        {"tapetrain": job} | peers.keras_fits(peers.cnn, x, y),
        ROUNDS,
    )


def accumulation(folder: Path) -> None:
    path, x, y = binary(folder, 131_072, 32)
    job = Job(peers.mlp, path, batch_size=512, accumulation_steps=8, metrics="accuracy")
    fits = peers.keras_fits(peers.mlp, x, y, gradient_accumulation_steps=8)
    compare("The MLP with 8 micro-batches of 64 a step", len(x), "examples", {"tapetrain": job} | fits, ROUNDS)


def mixed_sizes(folder: Path) -> None:
    images = [RANDOM.standard_normal((*RANDOM.integers(24, 64, 2), 1), np.float32) for _ in range(200)]
    y = np.arange(200) % 3
    np.savez(folder / "data.npz", X=np.fromiter(images, object), y=y)
    job = Job(lambda: peers.cnn(None, {"y": 3}), folder / "data.npz", batch_size="full")
    eager = peers.eager_by_example(peers.cnn(None, {"y": 3}), images, y)
    compare(
        "200 images of mixed sizes, one batch", 200, "examples", {"tapetrain": job, "eager, one by one": eager}, ROUNDS
    )


def repeated(folder: Path) -> None:
    path, x, y = binary(folder, 64 * 40, 32)
    job = Job(peers.mlp, path, updates_per_batch=100, metrics="accuracy")
    contenders = {"tapetrain": job} | {
        name: peers.repeating(peers.mlp(), x, y, 100, xla)
        for name, xla in (("tf.function, unrolled", False), ("a bare XLA loop", True))
    }
    compare("The MLP with 100 updates on each of 40 batches", 4000, "updates", contenders, ROUNDS, per_example=100 / 64)


def exact_batch_norm(folder: Path) -> None:
    path, x, _ = binary(folder, 4096, 100, 16)
    exact, micro = (
        Job(peers.lstm, path, batch_size=256, accumulation_steps=4, batch_norm=it) for it in ("exact", "micro")
    )
    contenders = {"tapetrain, batch_norm=exact": exact, "batch_norm=micro": micro}
    compare("The LSTM, with its two BatchNormalization layers", len(x), "examples", contenders, ROUNDS)


def second_pass(folder: Path) -> None:
    x = RANDOM.standard_normal((4096, 32, 32, 1), np.float32)
    np.savez(folder / "data.npz", X=x, y=np.arange(len(x)) % 10)
    two, one = (
        Job(lambda: peers.cnn(32, {"y": 10}), folder / "data.npz", batch_size=512, micro_batch_size=32, loss_scope=it)
        for it in ("batch", "example")
    )
    contenders = {"tapetrain, loss_scope=batch": two, "loss_scope=example": one}
    compare("The CNN with 16 micro-batches a step, and a second pass", len(x), "examples", contenders, ROUNDS)


def callbacks(folder: Path) -> None:
    path, x, _ = binary(folder, 262_144, 32)
    small = binary(folder, 32_768, 32, name="small.npz")[0]
    by_epoch = [keras.callbacks.ReduceLROnPlateau("loss"), keras.callbacks.EarlyStopping("loss", patience=5)]
    by_step = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]
    contenders = {
        "tapetrain, callbacks for each epoch": Job(peers.mlp, path, callbacks=by_epoch),
        "tapetrain, a callback for each step": Job(peers.mlp, small, callbacks=by_step),
        "no callbacks": Job(peers.mlp, path),
    }
    compare("The MLP with Keras callbacks", len(x), "examples", contenders, ROUNDS)


def xla(folder: Path) -> None:
    """Whether xla=auto takes the faster way. A whole job counts, with its compiling."""
    print("\nSeconds for a job of model=mlp and 10 epochs, by xla")
    small = {"rows": 12_800, "classes": 2, "units": 64, "heads": 1, "batch_size": 64, "dropout": 0}
    changes = [
        {},
        {"rows": 3200},
        {"rows": 128_000},
        {"classes": 100},
        {"classes": 4000},
        {"rows": 3200, "units": 1024},
        {"heads": 8},
        {"units": 512, "dropout": 0.1},
    ]
    for change in [*changes, {"rows": 128_000, "batch_size": 1024}, {"rows": 32_000, "batch_size": 256, "units": 512}]:
        rows, classes, width, heads, batch_size, dropout = (small | change).values()
        labels = {f"y{head}": RANDOM.permutation(rows) % classes for head in range(heads)}
        np.savez(folder / "data.npz", X=RANDOM.standard_normal((rows, 32), np.float32), **labels)
        job = {"label_keys": list(labels), "model_units": [width] * 2, "batch_size": batch_size, "resume": "never"}
        job |= {"model_dropout": dropout, "patience": 10}
        seconds = {}
        for choice in ("true", "false", "auto"):
            began = time.perf_counter()
            tapetrain.fit("mlp", train=folder / "data.npz", output=folder / "out", xla=choice, verbose=0, **job)
            seconds[choice] = time.perf_counter() - began
        print(
            f"  {change!s:<56}" + "".join(f"{choice:>7} {taken:5.1f}" for choice, taken in seconds.items()), flush=True
        )


@never_held()
def cold(folder: Path) -> None:
    """A 4 GB archive that is dropped from the page cache before every measurement."""
    path = demo.write_data(folder, 4 * 10**9).train
    dataset = tapetrain.dataset(path, 640, label_keys=[], shuffle="rows", check="quick")
    rows, shape = 640 * 64, (625_000, demo.STEPS, demo.FEATURES)
    with path.open("rb") as file:
        lead = file.read(1024)
    start = lead.index(b"\n", lead.index(b"NUMPY")) + 1  # Of the first member's values.

    def stream() -> None:
        for _ in dataset.take(64):
            pass

    def memmap() -> None:
        mapped = np.memmap(path, np.float32, "r", start, shape)
        for batch in RANDOM.permutation(len(mapped))[:rows].reshape(-1, 64):
            mapped[batch]

    def bare() -> None:
        """The same system calls and nothing else: what this kernel and disk allow."""
        buffer = bytearray(4 * math.prod(shape[1:]))
        offsets = start + RANDOM.permutation(shape[0])[:rows] * len(buffer)
        with path.open("rb", buffering=0) as file:
            for block in offsets.reshape(-1, 640).tolist():
                for offset in block:
                    os.posix_fadvise(file.fileno(), offset, len(buffer), os.POSIX_FADV_WILLNEED)
                for offset in block:
                    os.preadv(file.fileno(), [buffer], offset)

    contenders = {"tapetrain, shuffle=rows": stream, "np.memmap": memmap, "a bare loop of hints and reads": bare}
    compare("The stream alone: 6.4 kB rows from a cold 4 GB archive", rows, "rows", contenders, 3, lambda: evict(path))

    def read_through() -> None:
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(2**22)
            while file.readinto(buffer):
                pass

    contenders = {
        "tapetrain, check=full": lambda: tapetrain.dataset(path),
        "a plain sequential read": read_through,
    }
    compare("The checking pass on that archive", path.stat().st_size // 10**6, "MB", contenders, 3, lambda: evict(path))


@contextmanager
def running(folder: Path, *command: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        yield process
        process.terminate()


def mixing(_folder: Path) -> None:
    print("\nA 4 GB archive sorted into 10 classes, in batches of 64")
    for shuffle in ("rows", "blocks", "false"):
        batches = (Order(640_000, shuffle, 0, 6404).examples(0, np.arange(640_000)) // 64_000).reshape(-1, 64)
        counts = np.stack([(batches == label).sum(axis=1) for label in range(10)])
        classes, commonest = (counts > 0).sum(axis=0).mean(), counts.max(axis=0).mean() / 64
        print(f"  shuffle={shuffle:<8} classes per batch {classes:5.2f}, share of the commonest {commonest:.1%}")


# Each writes a file under out/checkpoints after its first step.
_DEMO = """
import tapetrain
from tapetrain import demo
tapetrain.fit(train="train.npz", validation="val.npz", output="out", checkpoint_seconds=0, **demo.SETTINGS, %s)
"""
_FIRST_STEP = {
    "tapetrain, with its export check": _DEMO % "",
    "the same with batch_norm=micro": _DEMO % "batch_norm='micro'",
    "a plain fit script": """
import os, keras, numpy as np
from keras import layers
{model}
train, val, model = np.load("train.npz"), np.load("val.npz"), lstm()
model.compile("adam", "binary_crossentropy", metrics=["accuracy", "precision", "recall", "AUC"])
def write(batch, logs): os.makedirs("out/checkpoints/1", exist_ok=True)
mark = keras.callbacks.LambdaCallback(on_train_batch_end=write)
model.fit(train["X"], train["y"], 64, validation_data=(val["X"], val["y"]), callbacks=[mark], verbose=0)
""",
}


def start(folder: Path) -> None:
    demo.write_data(folder, 40 * 10**6)
    seconds: dict[str, list[float]] = {name: [] for name in _FIRST_STEP}
    for _ in range(ROUNDS):
        for name, script in _FIRST_STEP.items():
            code, began = script.format(model=inspect.getsource(peers.lstm)), time.perf_counter()
            with running(folder, sys.executable, "-c", code) as process:
                while not any(folder.glob("out/checkpoints/*")):
                    if process.poll() is not None:
                        sys.exit(f"{name} ended before its first step.")
                    time.sleep(0.02)
                seconds[name].append(time.perf_counter() - began)
            shutil.rmtree(folder / "out")
    print("\nSeconds from the start of the process to the first step of the demo")
    for name, values in seconds.items():
        print(f"  {name:<44}{statistics.median(values):>10.1f}{min(values):>10.1f}{max(values):>10.1f}")


CASES = {
    case.__name__: case
    for case in (
        lstm,
        lstm_pytorch,
        gru,
        units,
        dilated,
        stages,
        encoder,
        built_in,
        sizes,
        mlp,
        cnn,
        accumulation,
        mixed_sizes,
        repeated,
        exact_batch_norm,
        second_pass,
        callbacks,
        xla,
        cold,
        mixing,
        start,
    )
}

if __name__ == "__main__":
    gpus = len(tf.config.list_physical_devices("GPU"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, {gpus} GPUs, TensorFlow {tf.__version__}")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))
