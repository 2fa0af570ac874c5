"""Images of many resolutions in one batch: nothing is resized or padded, and each epoch is one update."""

from pathlib import Path

import numpy as np

import tapetrain

folder = Path("runs/mixed-sizes")
folder.mkdir(parents=True, exist_ok=True)

random = np.random.default_rng(0)
labels = np.array(["upright", "level"] * 12)
images = {}
for number, label in enumerate(labels):
    image = random.integers(0, 100, (*random.integers(8, 20, 2), 3), np.uint8)
    image[np.s_[:, ::2] if label == "upright" else np.s_[::2]] += 100
    images[f"X_{number}"] = image
np.savez(folder / "data.npz", y=labels, **images)

result = tapetrain.fit(
    "cnn",
    train=folder / "data.npz",
    output=folder,
    batch_size="full",
    epochs=10,
    learning_rate=0.01,
    model_filters=[16],
)
