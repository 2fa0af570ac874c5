"""Turn a checkpoint of format version 3 into one of version 4, and the first record of trained examples likewise."""

from copy import deepcopy
from zipfile import ZipFile

import numpy as np

from tapetrain.base.snapshot import Snapshot
from tapetrain.data.holdout.assignment import from_text
from tapetrain.data.holdout.trained import HashSet, Trained

_MEMBER = "tapetrain-trained.txt"


def upgraded(old: Snapshot) -> Snapshot:
    record = deepcopy(old.record)
    run = record["run"]
    run |= {"reads_tables_literally": True, "keeps_the_saved_models_recipe": False}
    for name in ("trained", "trained_with_held_out"):
        if text := run["findings"].get(name):
            run["findings"][name] = _trained(text).model_dump()
    return Snapshot(record, old.arrays)


def trained_in(keras_file: ZipFile) -> Trained | None:
    return _trained(keras_file.read(_MEMBER).decode()) if _MEMBER in keras_file.namelist() else None


def _trained(text: str) -> Trained:
    """The first record had one bit for each value of a hash's first 22 bits."""
    values = np.flatnonzero(np.unpackbits(from_text(text)))
    return Trained(coarse=HashSet.of([values], len(values), bits=22))
