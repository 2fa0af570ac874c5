"""Tokens into an Embedding with a label per time step; then fine-tuning from the run's model.keras."""

from pathlib import Path

import keras
import numpy as np

import tapetrain

folder = Path("runs/tagging")
folder.mkdir(parents=True, exist_ok=True)

# Token 0 is padding. The Embedding's mask keeps those steps out of the loss and the metrics.
random = np.random.default_rng(0)
tokens = random.integers(1, 50, (600, 12)) * (np.arange(12) < random.integers(3, 13, (600, 1)))
tags = np.array(["noun", "verb", "other"])[tokens % 3]
np.savez(folder / "data.npz", X_train=tokens[:500], y_train=tags[:500], X_test=tokens[500:], y_test=tags[500:])


def build() -> keras.Model:
    embedding = keras.layers.Embedding(50, 8, mask_zero=True)
    model = keras.Sequential([keras.Input((12,), dtype="int32"), embedding, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.AdamW(0.02), "sparse_categorical_crossentropy")
    return model


tapetrain.fit(build, train=folder / "data.npz", output=folder / "first", epochs=2)
result = tapetrain.fit(
    folder / "first/model/model.keras",
    train=folder / "data.npz",
    output=folder / "tuned",
    epochs=2,
    lr_schedule="cosine",
    warmup_steps=2,
    clip_norm=1,
)
