"""The files that a job writes, and how to tell them from a user's own files of the same names."""

import hashlib
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

MODEL_VERSION = "000000001"  # The folder that TensorFlow Serving looks for.
KERAS_FILE, METRICS_FILE, REPORT_FILE = "model.keras", "metrics.json", "report.html"
CLASS_FILES = tuple(f"{MODEL_VERSION}/assets.extra/{name}" for name in ("tapetrain.json", "labels.json"))
# One fixed name: a resume writes the file again from the history, so that no epoch is missing or there twice.
EVENT_FILES = {run: f"{run}/events.out.tfevents.tapetrain" for run in ("train", "validation")}
CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]{8,})\.(npz|json)")
_SIGNATURE = b"tapetrain"
_IN_EVERY_REPORT = b"<dt>tapetrain<dd>"  # Among the versions.


def is_a_jobs(path: Path) -> bool:
    """Whether a job wrote this path, which has the name of a result."""
    if path.is_symlink():
        return False
    if path.name == MODEL_VERSION:
        return (path / "assets.extra/tapetrain.json").is_file()
    if path.name == KERAS_FILE:
        # An unsigned file counts if a job's export lies beside it.
        return is_signed(path) or (path.is_file() and is_a_jobs(path.with_name(MODEL_VERSION)))
    if path.name == METRICS_FILE:
        return read_metrics(path) is not None
    return path.is_file() and _IN_EVERY_REPORT in path.read_bytes()


def sign(keras_file: Path) -> None:
    with zipfile.ZipFile(keras_file, "a") as archive:
        archive.comment = _SIGNATURE


def is_signed(keras_file: Path) -> bool:
    return zip_comment(keras_file) == _SIGNATURE


def zip_comment(path: Path) -> bytes:
    """A zip archive's comment. Empty for any other path."""
    if path.is_file():
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment
    return b""


def read_metrics(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        metrics = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(metrics, dict) and metrics.keys() >= {"status", "steps", "resumed_from_step", "history"}:
            return metrics
    return None


def model_id(version: Path) -> str:
    """A short name for an export's weights. The index of its variables holds a checksum of each."""
    return checksum(version / "variables/variables.index")


def checksum(file: Path) -> str:
    """A short digest, such as the one by which a checkpoint knows the .keras file that its run started from."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
