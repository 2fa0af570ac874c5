"""One image in, three classifications out, from settings alone. Labels may be integers or one-hot."""

from pathlib import Path

import numpy as np

import tapetrain

folder = Path("runs/several-heads")
folder.mkdir(parents=True, exist_ok=True)

# Each image has one bright square. Its row, its column and its size are the three labels.
random = np.random.default_rng(0)
row, column, size = (random.integers(0, classes, 1500) for classes in (6, 4, 3))
images = random.integers(0, 60, (1500, 16, 16), np.uint8)
for image, top, left, side in zip(images, row * 2, column * 3, size + 2, strict=True):
    image[top : top + side, left : left + side] = 255
np.savez(folder / "data.npz", images=images, row=row, column=np.eye(4)[column], size=size)

result = tapetrain.fit(
    "cnn",
    train=folder / "data.npz",
    output=folder,
    label_keys=["row", "column", "size"],
    loss_weights={"row": 2},
    class_weight={"size": "balanced"},
    validation_split=0.2,
    batch_size=32,
    epochs=4,
)
