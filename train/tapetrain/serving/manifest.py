"""The manifest, which describes an exported model in its assets.extra/. Every later release must be able to read it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tapetrain.base.console import some
from tapetrain.base.errors import InputError, first_line
from tapetrain.base.heads import Head, Label
from tapetrain.base.inputs import Input
from tapetrain.base.schema import MISSING, TableColumn, TableLayout
from tapetrain.data.examples import Examples
from tapetrain.data.windows import Windows

FORMAT = 3  # Raised only for a change that an older reader would misread. Readers ignore unknown fields.

# These names are stored in the SavedModel, so they never change.
DEFAULT_SIGNATURE = "serving_default"
REST_SIGNATURE = "serving_rest"  # Takes int32 in place of uint16.
TYPES_SIGNATURE = "serving_by_type"  # Takes the columns of a table as one array for each type.
MASKS_SIGNATURE = "serving_with_masks"  # Also gives HEAD + MASK: true at the positions that count.
MASK = "/mask"  # No output's own name has a slash.


@dataclass(frozen=True)
class StoredLoss:
    """What `evaluate` needs to compute one head's loss as the job did."""

    name: str  # Of a function in keras.losses.
    weight: float
    smoothing: float
    class_weights: list | None
    target_scale: list | float | None


class Manifest(BaseModel):
    """The keys of each dict are the names of the served inputs and outputs."""

    inputs: dict[str, Input]
    heads: dict[str, Head]
    keys: dict[str, str]  # As the training data spelt them.
    thresholds: dict[str, float] = {}  # With the best F1 on the validation data.
    windows: Windows | None = None  # How the training examples were cut from a series.
    losses: dict[str, StoredLoss] = {}  # Empty unless the job's loss can be computed from the outputs.
    missed_gates: str = ""  # The job's gates that these weights missed, in words.
    other_outputs: list[str] = []  # Those that had no labels, beside others that had.
    quantiles: dict[str, tuple[float, ...]] = {}  # For each output that gives quantiles: those on its last axis.
    shares_calls: bool = False  # Whether trials showed that an example's answer ignores the others in its call.
    ties: dict[str, TableColumn] = {}  # The columns of a table that its windows follow: "group" and "time".
    dates_its_replies: bool = False  # If so, a request needs the time column, and its reply has the times ahead.
    layout: TableLayout | None = None  # Of the table that it was trained on.
    column_names: dict[str, list[str] | str] = {}  # By input and head, if the archive named its array's columns.

    @property
    def last_axes(self) -> dict[str, tuple]:
        """For the outputs that have one: what each entry of the last axis is for, as classes or quantiles."""
        return {name: head.classes for name, head in self.heads.items() if head.task == "multiclass"} | self.quantiles

    @property
    def positive_labels(self) -> dict[str, Label]:
        """For each binary head, the class that its output is the probability of."""
        return {name: head.classes[-1] for name, head in self.heads.items() if head.task == "binary"}

    def describe_binary_outputs(self) -> dict[str, str]:
        return {
            name: f"the {'score' if self.heads[name].raw else 'probability'} of the class {label!r}"
            for name, label in self.positive_labels.items()
        }

    @property
    def read_inputs(self) -> dict[str, Input]:
        """The inputs that are read from the data. A forecast's calendar is made from its times instead."""
        made = self.windows.calendar_input if self.windows else None
        return {name: described for name, described in self.inputs.items() if name != made}

    @cached_property
    def layout_to_answer(self) -> TableLayout | None:
        """The layout, with what it takes to tell a label from the rest of a text in a row with no header."""
        if not self.layout:
            return None
        texts = tuple(column.name for it in self.inputs.values() for column in it.columns if column.type == "text")
        classes = tuple(str(label).lower() for head in self.heads.values() for label in head.classes)
        return replace(self.layout, texts=texts, classes=classes)

    def note_columns(self, train: Examples) -> None:
        """Keep what finding the columns of other data will need."""
        keys = {"group": train.groups, "time": train.times} if train.windowed and train.table else {}
        self.ties = {role: replace(column.table_columns[0], vocabulary=()) for role, column in keys.items() if column}
        self.dates_its_replies = bool("time" in self.ties and self.windows and self.windows.horizon)
        self.column_names = train.column_names
        self.layout = train.layout or _layout_by_names(self, unnamed_columns=0)

    def write(self, version: Path) -> None:
        folder = version / "assets.extra"
        folder.mkdir()
        stored = self.model_dump(exclude={"heads": {"__all__": {"name", "classes", "counts", "total"}}})
        (folder / "tapetrain.json").write_text(json.dumps({"format": FORMAT} | stored))
        (folder / "labels.json").write_text(json.dumps({name: head.classes for name, head in self.heads.items()}))

    @classmethod
    def read(cls, version: Path) -> "Manifest":
        folder = version / "assets.extra"
        try:
            stored = json.loads((folder / "tapetrain.json").read_text())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{version} has the format {stored['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade tapetrain."
                )
            if stored["format"] == 1:
                stored = _from_format_1(stored)
            classes = json.loads((folder / "labels.json").read_text())
            for name, head in stored["heads"].items():
                head.update(name=name, classes=classes[name])
            manifest = cls.model_validate(stored)
            manifest.layout = manifest.layout or _layout_by_names(manifest, stored.get("unnamed_columns", 0))
            return manifest
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read tapetrain.json and labels.json in {folder} ({first_line(error)}). "
                "Give a model that tapetrain exported, with all of its files."
            ) from None


def _from_format_1(stored: dict) -> dict:
    """Format 1 lists the heads with raw scores apart, and has each key inside its input or head."""
    heads = stored["heads"] | {name: head | {"raw": True} for name, head in stored.get("raw_heads", {}).items()}
    keys = {name: entry["key"] for name, entry in (stored["inputs"] | heads).items()}
    return stored | {"heads": heads, "keys": keys}


def _layout_by_names(manifest: Manifest, unnamed_columns: int) -> TableLayout | None:
    """The layout of an export that stores none, as far as the names of its columns tell it."""
    inputs = [column.name for described in manifest.inputs.values() for column in described.columns]
    for names in map(manifest.column_names.get, manifest.inputs):
        inputs += names if isinstance(names, list) else []
    labels = [
        _label_column(str(manifest.column_names.get(name, manifest.keys[name])), head)
        for name, head in manifest.heads.items()
    ]
    numbers = tuple(map(str, range(unnamed_columns)))
    return TableLayout(numbers, tuple(inputs), tuple(labels), has_header=not numbers) if inputs else None


def _label_column(name: str, head: Head) -> TableColumn:
    if head.classes and isinstance(head.classes[0], str):
        type: Literal["text", "category"] = "text" if MISSING.intersection(head.classes) else "category"
        return TableColumn(name, type, "string", vocabulary=tuple(map(str, head.classes)))
    return TableColumn(name, "number", "float64")


def keys_by_name(
    names: Collection[str], trained: Mapping[str, str], given: Sequence[str] | None, flag: str
) -> dict[str, str]:
    """For each of a model's inputs or heads, the key to look for: the one that `flag` gives, or else training's."""
    if given is None:
        return {name: trained[name] for name in names}
    if given and len(given) != len(names):
        raise InputError(
            f"{flag} names {some(given)}, but the model has {some(names) or 'none'}. "
            "Give one key for each, in that order."
        )
    return dict(zip(names, given, strict=False))


def find_version(path: Path) -> Path:
    """Find the SavedModel's folder: `path` itself, or else the highest version in it or in its model/."""
    numbered = [folder for folder in (*path.glob("*"), *path.glob("model/*")) if folder.name.isdecimal()]
    for folder in (path, *sorted(numbered, key=lambda folder: -int(folder.name))):
        if (folder / "saved_model.pb").is_file():
            return folder
    raise InputError(
        f"There is no exported model in {path}. Give a run's output folder, its model/ folder or model/000000001."
    )
