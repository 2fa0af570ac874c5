"""Train on image files, with one folder for each class. Each file is decoded when its row is needed.

From a shell: tapetrain train --train examples/image_folder.py:images --output runs/images
"""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

import tapetrain

FOLDER = Path("runs/photos")


class ImageFiles:
    """An array object: it has a shape, a dtype, and indexing by row."""

    dtype = np.dtype("uint8")
    thread_safe = True  # Optional: several threads then decode at once.

    def __init__(self, paths: list[Path], side: int) -> None:
        self.paths, self.shape = paths, (len(paths), side, side, 3)
        # This is optional. Without it, every start decodes the images to see whether they have changed.
        listing = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        self.fingerprint = hashlib.sha256(repr(listing).encode()).hexdigest()

    def __getitem__(self, row: int) -> np.ndarray:
        with Image.open(self.paths[row]) as image:
            return np.asarray(image.convert("RGB").resize(self.shape[1:3]))


def write_files() -> None:
    random = np.random.default_rng(0)
    for channel, colour in enumerate(("red", "green", "blue")):
        (FOLDER / colour).mkdir(parents=True)
        for number in range(40):
            pixels = random.integers(0, 160, (*random.integers(20, 40, 2), 3)) + 90 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype("uint8")).save(FOLDER / colour / f"{number}.png")


def images() -> dict[str, object]:
    if not FOLDER.exists():
        write_files()
    paths = sorted(FOLDER.glob("*/*.png"))
    return {"images": ImageFiles(paths, side=16), "labels": [path.parent.name for path in paths]}


if __name__ == "__main__":
    result = tapetrain.fit("mlp", train=images(), output="runs/images", validation_split=0.2, batch_size=16, epochs=3)
