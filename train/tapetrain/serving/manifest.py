"""What an exported model says about itself in assets.extra/. A stored format: every later release must open it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from tapetrain.base.errors import InputError, first_line
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input
from tapetrain.data.windows import Windows

FORMAT = 1  # Raised only for a change that an older reader would misread. Readers pass over fields that they lack.


@dataclass(frozen=True)
class StoredLoss:
    """One head's."""

    name: str  # Of a function in keras.losses.
    weight: float
    smoothing: float
    class_weights: list | None
    target_scale: list | float | None


@dataclass(frozen=True)
class Manifest:
    """Each mapping is by the name that the model is served with."""

    inputs: dict[str, Input]
    heads: dict[str, Head]
    keys: Mapping[str, str]  # As the training data spelt them. A name that is missing is its own key.
    thresholds: Mapping[str, float] = field(default_factory=dict)  # With the best F1 on the validation data.
    windows: Windows | None = None  # How the training examples were cut from a series.
    losses: Mapping[str, StoredLoss] = field(default_factory=dict)  # Empty unless the outputs give the job's loss.

    def write(self, version: Path) -> None:
        inputs = {name: self._entry(name, it, "shape", "dtype") for name, it in self.inputs.items()}
        heads = {
            name: self._entry(name, it, "task", "units", "positions", "form", "ignored")
            for name, it in self.heads.items()
        }
        # Apart from the others, so that an older reader does not take their scores for probabilities.
        raw = {name: heads.pop(name) for name, head in self.heads.items() if head.raw}
        folder = version / "assets.extra"
        folder.mkdir()
        (folder / "labels.json").write_text(json.dumps({name: head.classes for name, head in self.heads.items()}))
        stored = {"format": FORMAT, "inputs": inputs, "heads": heads, "raw_heads": raw, "thresholds": self.thresholds}
        stored |= {"windows": asdict(self.windows)} if self.windows else {}
        stored |= {"losses": {name: asdict(loss) for name, loss in self.losses.items()}}
        (folder / "tapetrain.json").write_text(json.dumps(stored))

    def _entry(self, name: str, described: Input | Head, *names: str) -> dict:
        return {"key": self.keys.get(name, name)} | {it: getattr(described, it) for it in names}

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
            classes = json.loads((folder / "labels.json").read_text())
            heads = stored["heads"] | stored.get("raw_heads", {})
            return cls(
                {name: Input(tuple(it["shape"]), it["dtype"]) for name, it in stored["inputs"].items()},
                {name: _head(name, it, classes[name], name not in stored["heads"]) for name, it in heads.items()},
                {name: it["key"] for name, it in (stored["inputs"] | heads).items()},
                stored.get("thresholds", {}),
                Windows(**stored["windows"]) if "windows" in stored else None,
                {name: _loss(it) for name, it in stored.get("losses", {}).items()},
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read tapetrain.json and labels.json in {folder} ({first_line(error)}). "
                "Give a model that tapetrain exported, with all of its files."
            ) from None


def _head(name: str, stored: dict, classes: list, raw: bool) -> Head:
    positions = tuple(stored["positions"])
    return Head(
        name,
        stored["task"],
        stored["units"],
        tuple(classes),
        positions=positions,
        form=stored["form"],
        ignored=stored.get("ignored"),
        raw=raw,
    )


def _loss(stored: dict) -> StoredLoss:
    return StoredLoss(*(stored[it.name] for it in fields(StoredLoss)))


def find_version(path: Path) -> Path:
    """Take a version's folder as it is. In a run's folder or its model/, take the highest version, as Serving does."""
    numbered = [folder for folder in (*path.glob("*"), *path.glob("model/*")) if folder.name.isdecimal()]
    for folder in (path, *sorted(numbered, key=lambda folder: -int(folder.name))):
        if (folder / "saved_model.pb").is_file():
            return folder
    raise InputError(
        f"There is no exported model in {path}. Give a run's output folder, its model/ folder or model/000000001."
    )
