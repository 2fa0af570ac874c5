"""The demo's data: noisy sensor traces, of which about one in twenty drifts up or down on half its channels."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tapetrain.base import console
from tapetrain.base.channels import Channels
from tapetrain.base.errors import InputError
from tapetrain.base.folders import replacing
from tapetrain.base.job_files import zip_comment
from tapetrain.settings import canonical_name

STEPS, FEATURES = 100, 16
SETTINGS = {
    "model": "lstm",
    "epochs": 8,
    "batch_size": 64,
    "micro_batch_size": 32,
    "decay": 1e-6,
    "class_weight": "balanced",
}
_EXAMPLE_BYTES = STEPS * FEATURES * 4
_FEWEST, _MOST_FOR_VALIDATION, _CHUNK = 100, 10_000, 1024
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def settings_with(given: dict[str, Any]) -> dict[str, Any]:
    names = set(map(canonical_name, given))
    names |= {"micro_batch_size"} if "accumulation_steps" in names else set()
    return {name: value for name, value in SETTINGS.items() if name not in names} | given


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]?)B?", text.strip().upper())
    size = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if size < _FEWEST * _EXAMPLE_BYTES:
        raise InputError(f"--size cannot be {text!r}. Give a size from 640kB, such as 200MB or 20GB.")
    return size


def write_data(folder: Path, size: int) -> Channels:
    """Write train.npz, val.npz and hyperparameters.json; archives from an earlier demo of this size are kept."""
    examples = size // _EXAMPLE_BYTES
    counts = {"train.npz": examples, "val.npz": min(max(examples // 4, _FEWEST), _MOST_FOR_VALIDATION)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for seed, (name, count) in enumerate(counts.items()):
            if not _is_written(folder / name, count):
                _write_archive(folder / name, count, seed)
        _write_settings(folder / "hyperparameters.json")
    except OSError as error:
        raise InputError(f"Cannot write the demo's data to {folder}: {error.strerror}.") from None
    return Channels(folder / "train.npz", folder / "val.npz")


def _write_settings(path: Path) -> None:
    text = json.dumps({name: str(value) for name, value in SETTINGS.items()}, indent=2)
    if not path.exists():
        with replacing(path) as partial:
            partial.write_text(text)
    elif path.read_bytes() != text.encode():
        console.warn(f"{path} differs from the demo's, and is left as it is.")


def _is_written(path: Path, count: int) -> bool:
    if not path.exists():
        return False
    comment = zip_comment(path)
    if not comment.startswith(b"tapetrain demo"):
        raise InputError(f"{path} exists and is not the demo's. Choose another --output.")
    return comment == _comment(count)


def _comment(count: int) -> bytes:
    return b"tapetrain demo, %d examples" % count


def _write_archive(path: Path, count: int, seed: int) -> None:
    """Write the file that np.savez would, without ever holding the whole array."""
    needed, free = count * (_EXAMPLE_BYTES + 1), shutil.disk_usage(path.parent).free
    if free < needed:
        raise InputError(f"{path} needs {console.size(needed)}, but only {console.size(free)} is free.")
    random = np.random.default_rng(seed)
    labels = np.zeros(count, np.int8)
    labels[random.choice(count, count // 20, replace=False)] = 1
    with (
        replacing(path) as partial,
        zipfile.ZipFile(partial, "w") as archive,
        console.progress(f"Writing {path.name}", count * _EXAMPLE_BYTES) as progress,
    ):
        archive.comment = _comment(count)
        with archive.open("X.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, STEPS, FEATURES)}
            np.lib.format.write_array_header_1_0(member, header)
            for start in range(0, count, _CHUNK):
                progress.advance(member.write(_traces(labels[start : start + _CHUNK], random).tobytes()))
        with archive.open("y.npy", "w", force_zip64=True) as member:
            np.save(member, labels)


def _traces(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    traces = random.standard_normal((len(labels), STEPS, FEATURES), np.float32)
    onsets = random.uniform(0.3 * STEPS, 0.8 * STEPS, (len(labels), 1))
    sizes = random.choice([-2, 2], len(labels)) * labels  # No linear model can detect a drift of either sign.
    drifts = sizes[:, None] * np.clip((np.arange(STEPS) - onsets) / 20, 0, 1)
    traces[:, :, : FEATURES // 2] += drifts[:, :, None].astype(np.float32)
    return traces.astype("<f4", copy=False)
