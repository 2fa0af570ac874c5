"""The record of trained examples, in model.keras for fine-tuning and in the export for `evaluate`."""

import zipfile
from contextlib import suppress
from pathlib import Path

from tapetrain.checkpoints import migrations
from tapetrain.data.holdout.trained import Trained

_MEMBER = "tapetrain-trained-2.json"  # Keras passes over members that it does not know.
_ASSET = f"assets.extra/{_MEMBER}"


def add_to(keras_file: Path, record: Trained) -> None:
    with zipfile.ZipFile(keras_file, "a") as archive:
        archive.writestr(_MEMBER, record.model_dump_json())


def read_from(keras_file: Path) -> Trained | None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(keras_file) as archive:
        if _MEMBER in archive.namelist():
            return Trained.model_validate_json(archive.read(_MEMBER))
        return migrations.trained_in(archive)
    return None


def add_to_export(version: Path, record: Trained) -> None:
    (version / _ASSET).write_text(record.model_dump_json())


def read_from_export(version: Path) -> Trained | None:
    path = version / _ASSET
    return Trained.model_validate_json(path.read_bytes()) if path.is_file() else None
