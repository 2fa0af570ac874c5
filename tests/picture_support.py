"""Small picture files of mixed sizes and formats, whose colour tells their class."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def photos(folder, count, classes=("red", "green"), seed=0):
    """Write the files, and give a table of their paths from `folder` and three labels."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        channel, light = number % len(classes), random.integers(0, 60)
        coarse = random.integers(0, 60, (3, 3, 3)) + light + 130 * (np.arange(3) == channel)
        name = Path(classes[channel], f"{number}{['.jpg', '.PNG', '.webp', '.bmp', '.JPEG'][number % 5]}")
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse.astype(np.uint8)).resize(random.integers(20, 40, 2).tolist()).save(Path(folder, name))
        rows.append({"file": name.as_posix(), "kind": classes[channel], "size": coarse.mean(), "bright": light > 30})
    return pd.DataFrame(rows)


def pixels_of(path, height=None, width=None):
    image = Image.open(path).convert("RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR) if height else image)
