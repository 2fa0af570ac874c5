"""Collect predictions in memory, for `tapetrain.predict`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tapetrain.metrics.sums import Arrays
from tapetrain.serving.prediction import Prediction
from tapetrain.serving.writing import as_columns


def as_arrays(table: Iterable[Arrays]) -> Arrays:
    """The arrays of an .npz. Where outputs differ in size, an array holds one array for each example."""
    parts, arrays = list(table), {}
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            arrays[name] = np.fromiter((row for piece in pieces for row in piece), object)
        else:
            whole = np.concatenate(pieces)
            arrays[name] = np.char.decode(whole, "utf-8", "surrogateescape") if whole.dtype.kind == "S" else whole
    return arrays


def as_frame(prediction: Prediction, given: Any, id_key: str | None) -> Any:
    """The columns of a CSV, in a DataFrame like `given`. Where each row has an answer, it keeps its index and id."""
    frame = type(given)(as_arrays(as_columns(prediction.table(), prediction.manifest.last_axes)))
    if hasattr(given, "iloc"):
        import pandas  # The caller has it.

        for name, zone in prediction.zones.items():
            frame[name] = pandas.to_datetime(frame[name], utc=True).dt.tz_convert(zone)
        if not prediction.examples.windowed and len(frame) == len(given):
            frame.index = given.index
            if id_key in given.columns:
                frame[frame.columns[0]] = given[id_key].array
    return frame
