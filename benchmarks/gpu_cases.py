"""The cases of `make gpu-check`, and their data. This imports no framework, so that every contender can read it."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

TIMED_SECONDS = 2.0  # At the least: a contender ends the epoch that it is in.


class Case(NamedTuple):
    model: str  # The function of that name in gpu_keras.py and gpu_torch.py.
    batch_size: int
    examples: int
    shape: tuple[int, ...]
    classes: int = 2
    tokens: int = 0  # The size of the vocabulary, if the inputs are tokens.
    bfloat16: bool = False


CASES = {
    "lstm": Case("lstm", 256, 51_200, (100, 16)),
    "lstm_256": Case("lstm_256", 256, 51_200, (100, 16)),
    "mlp": Case("mlp", 1024, 2_100_000, (32,)),
    "embedding": Case("embedding", 1024, 1_000_000, (20,), tokens=10**6),
    "cnn": Case("cnn", 256, 50_000, (32, 32, 3), 10),
    "cnn_bfloat16": Case("cnn", 256, 50_000, (32, 32, 3), 10, bfloat16=True),
    "transformer": Case("transformer", 64, 4096, (256,), tokens=30_000),
    "transformer_bfloat16": Case("transformer", 64, 4096, (256,), tokens=30_000, bfloat16=True),
    "resnet": Case("resnet", 128, 5120, (224, 224, 3), 1000),
    "resnet_bfloat16": Case("resnet", 128, 5120, (224, 224, 3), 1000, bfloat16=True),
    "long_rows": Case("glance", 128, 5120, (224, 224, 3), 1000),  # Rows of 602 kB, which the model hardly looks at.
    # model=auto on 20 numbers, with no category and with one. These have no peers.
    "numbers": Case("auto", 512, 500_000, (20,)),
    "categories": Case("auto", 512, 500_000, (20,), tokens=50),
}


def data_of(case: Case, folder: Path) -> Path:
    """Write the case's file, unless it is there."""
    is_table = case.model == "auto"
    path = folder / f"{case.examples}_{case.tokens}.{'parquet' if is_table else 'npz'}"
    if path.exists():
        return path
    random, shape = np.random.default_rng(0), (case.examples, *case.shape)
    labels = random.permutation(case.examples) % case.classes
    if is_table:
        import pyarrow.parquet

        columns = {f"x{index}": values for index, values in enumerate(random.random(shape[::-1], np.float32))}
        if case.tokens:
            columns["kind"] = np.char.add("kind ", random.integers(0, case.tokens, case.examples).astype(str))
        pyarrow.parquet.write_table(pyarrow.table(columns | {"label": labels}), path)
    else:
        x = random.integers(0, case.tokens, shape, np.int32) if case.tokens else random.random(shape, np.float32)
        np.savez(path, X=x, y=labels)
    return path


def wait_for_turn() -> None:
    """Contenders prepare at the same time, and are timed one after another."""
    report("ready", 0)
    sys.stdin.readline()


def report(name: str, value: float) -> None:
    print(f"@ {name} {value}", flush=True)
