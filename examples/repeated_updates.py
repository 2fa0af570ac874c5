"""Many updates on each batch, with two inputs, outputs by name and no labels: the model computes its own error."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

import tapetrain

folder = Path("runs/repeated-updates")
folder.mkdir(parents=True, exist_ok=True)

random = np.random.default_rng(0)
before = random.normal(size=(256, 3))
np.savez(folder / "data.npz", before=before, after=before @ random.normal(size=(3, 3)))


def build(spec: Any) -> keras.Model:
    inputs = {name: keras.Input(described.shape, name=name) for name, described in spec.inputs.items()}
    moved = keras.layers.Dense(3)(inputs["before"])
    return keras.Model(inputs, {"moved": moved, "error": keras.ops.square(moved - inputs["after"])})


result = tapetrain.fit(
    build,
    train=folder / "data.npz",
    output=folder,
    input_keys=["before", "after"],
    label_keys=[],
    objective="error",
    updates_per_batch=100,
    learning_rate=0.02,
    epochs=2,
)
