"""Decide which archives, or which of their members, serve training, validation and the test."""

from dataclasses import dataclass, replace
from pathlib import PurePath

from tapetrain.base.channels import Channel, Channels
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.names import WEIGHT_NAMES, split_of_key
from tapetrain.data.archives import Archive, parts_by_split
from tapetrain.data.keys import Keys, MissingKey, choose_keys, find_array, find_key
from tapetrain.settings import Settings

Parts = dict[str | None, list[Archive]]
# For a channel that lacks its own split's part, what stands in, best first. None is the unnamed part.
_STAND_INS: dict[str, tuple[str | None, ...]] = {
    "train": ("train", None),
    "validation": ("validation", None, "test", "train"),
    "test": ("test", None, "validation", "train"),
}
_WAY_OUT = "To use them, put train, val or test in their names, or give them as a channel of their own."


@dataclass(frozen=True)
class SplitFiles:
    archives: list[Archive]
    keys: Keys


@dataclass(frozen=True)
class FoundFiles:
    by_split: dict[str, SplitFiles]
    warnings: list[str]


def find_sources(channels: Channels, listed: dict[Channel, list[Archive]], settings: Settings) -> FoundFiles:
    """The training channel also serves the splits that have no channel of their own."""
    given = channels.given()
    found = {channel: parts_by_split(archives, settings.input_keys) for channel, archives in listed.items()}
    warnings: list[str] = []
    archives = {split: part_for(split, path, found[path], warnings) for split, path in given.items()}
    train = archives["train"]
    keys = choose_keys(train[0], settings)
    _refuse_held_out_keys(train[0], settings)
    _check_shards(train, keys, settings, warnings)
    sources = {"train": SplitFiles(train, keys)}
    for split in ("validation", "test"):
        beside = found[given["train"]].get(split)
        if split in archives:
            sources[split] = SplitFiles(archives[split], _keys_like(keys, archives[split][0], settings))
        elif beside and not any(beside is part for part in archives.values()):
            try:
                sources[split] = SplitFiles(beside, _keys_like(keys, beside[0], settings))
            except MissingKey as error:
                warnings.append(f"The {split} part is not used. {error}")
    if settings.validation_split and "validation" in sources:
        path = sources["validation"].archives[0].path
        raise InputError(f"validation_split is set, but {path} already holds validation data. Leave one out.")
    return FoundFiles(sources, warnings)


def part_for(split: str, channel: Channel, parts: Parts, warnings: list[str]) -> list[Archive]:
    """Pick the part of a channel that serves a split."""
    for name in _STAND_INS[split]:
        if name in parts:
            if name == split and None in parts:
                unnamed = f"{some(parts[None][0].arrays, 4)} in {some(PurePath(it.path).name for it in parts[None])}"
                warnings.append(
                    f"{channel} has a part named for {split}, so the keys {unnamed} are passed over. {_WAY_OUT}"
                )
            elif name not in (split, None) and len(parts) > 1:
                warnings.append(f"{channel} has no {split} part, so its {name} part stands in.")
            return parts[name]
    (name, archives), *others = parts.items()
    if others or any(archive.split_by_key for archive in archives):
        raise InputError(
            f"{channel} holds only {' and '.join(map(str, parts))} data, which is never trained on "
            f"({archives[0].path} has {archives[0].listing()}). Point train at the training data."
        )
    warnings.append(f"{archives[0].path} is named like {name} data, but is all there is to train on.")
    return archives


def _check_shards(train: list[Archive], keys: Keys, settings: Settings, warnings: list[str]) -> None:
    for archive in train if keys.weights is None and settings.weight_key is None else ():
        if found := [key for key in archive.arrays if key.lower() in WEIGHT_NAMES and key not in keys.all]:
            raise InputError(
                f"Archives disagree: {archive.path} has the weights {found[0]!r}, but {train[0].path} has none. "
                "Save them alike, or set weight_key=[]."
            )
    if keys.labels and all(find_array(train[0], key).numbers for key in keys.all):
        warnings.append(
            f"Each numbered member of {train[0].path} is read as one example. If they are shards, save each as an "
            ".npz file of its own."
        )


def _refuse_held_out_keys(archive: Archive, settings: Settings) -> None:
    for key in settings.input_keys or ():
        split, bare = split_of_key(key)
        if archive.split_by_key and split in ("validation", "test"):
            raise InputError(f"input_keys names {key!r}, but {split} data is never trained on. Name {bare!r}.")


def _keys_like(train: Keys, archive: Archive, settings: Settings) -> Keys:
    """Another split may use other usual names than the training data, and may lack weights."""
    try:
        keys = Keys(*(tuple(find_key(archive, key) for key in group) for group in (train.inputs, train.labels)))  # type: ignore[arg-type]
    except MissingKey:
        keys = choose_keys(archive, settings.model_copy(update={"weight_key": None}))
    try:
        return replace(keys, weights=train.weights and find_key(archive, train.weights))
    except MissingKey:
        return replace(keys, weights=None)
