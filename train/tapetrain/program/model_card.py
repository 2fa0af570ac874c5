"""What a job's model.keras says about itself, for fine-tuning. A stored format: every later release must open it."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from tapetrain.base.heads import Label
from tapetrain.base.inputs import PADDING, Input
from tapetrain.base.job_files import CLASS_FILES, KERAS_FILE
from tapetrain.base.runtime import keras
from tapetrain.base.schema import TableLayout

_MEMBER = "tapetrain.json"  # Keras passes over members that it does not know.


class KnownHead(BaseModel):
    task: str
    classes: list[Label]  # In column order.
    form: str


class ModelCard(BaseModel):
    built_in: bool = False
    padded: bool = False  # Whether the model takes examples of different lengths padded with PADDING.
    heads: dict[str, KnownHead] = {}  # By the model's output.
    inputs: dict[str, Input] = {}  # Those that come from a table, or that may have missing values.
    layout: TableLayout | None = None  # Of that table.

    def head_of(self, output: str, outputs: int) -> KnownHead | None:
        return next(iter(self.heads.values())) if len(self.heads) == outputs == 1 else self.heads.get(output)

    def add_to(self, file: Path) -> None:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_MEMBER, self.model_dump_json())

    @classmethod
    def inside(cls, file: Path) -> "ModelCard | None":
        with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            return cls.model_validate_json(archive.read(_MEMBER))
        return None

    @classmethod
    def of(cls, file: Path, model: keras.Model) -> "ModelCard":
        if stored := cls.inside(file):
            return stored
        # A file with no card may still lie in the run's folder, beside the export that has its classes.
        maskings = [layer for layer in model.layers if isinstance(layer, keras.layers.Masking)]
        card = cls(padded=any(layer.mask_value == PADDING for layer in maskings))
        with suppress(OSError, ValueError, KeyError):
            heads, classes = (json.loads((file.parent / name).read_text()) for name in CLASS_FILES)
            known = {
                name: KnownHead(task=head["task"], classes=classes[name], form=head["form"])
                for name, head in heads["heads"].items()
            }
            card.heads = known if file.name == KERAS_FILE else {}
        return card
