"""group_key=auto: find a table's column of repeating ids, such as patient_id."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base.errors import InputError
from tapetrain.formats.sources import Source
from tapetrain.formats.tables.column_types import ID_NAME, are_paths, first_values

_PEOPLE = "patient|subject|participant|person|customer|client|user|member|student|employee|speaker|household|account"
_OF_A_PERSON = re.compile(rf"({_PEOPLE})[^a-z]?(id|uuid|key|no|nr|nbr|num|number|code|name)?|mrn", re.IGNORECASE)
_OF_A_KIND = re.compile("type|kind|categor|class|status|country|region|source|disposition", re.IGNORECASE)


def find_repeating_ids(sources: Sequence[Source], names: Sequence[str], labels: Sequence[str]) -> str | None:
    """Of several such columns among `names`, choose the one whose rows have the most similar labels."""
    names = [name for name in names if _fewest_values(name)]
    cells: dict[str, pa.Array] = {}
    with suppress(InputError):  # An input that cannot be read is refused later, and any other column is never read.
        cells = first_values(sources, [*labels, *names]) if names else {}
    present = {name: cells[name].drop_null() for name in names if cells}
    present = {name: values for name, values in present.items() if not are_paths(values)}
    found = [name for name, values in present.items() if _fewest_values(name) <= len(values.unique()) < len(values)]
    return min(found, key=lambda name: _spread_within(name, cells, labels), default=None)


def _fewest_values(name: str) -> int:
    """With fewer values than this, a column of this name is a category. 0 if it always is."""
    if _OF_A_PERSON.fullmatch(name):
        return 5
    return 20 if ID_NAME.fullmatch(name) and not _OF_A_KIND.search(name) else 0


def _spread_within(name: str, cells: Mapping[str, pa.Array], labels: Sequence[str]) -> float:
    """The mean distance between the labels' ranks in two rows that have the same id."""
    ids = pc.rank(cells[name], tiebreaker="dense").to_numpy()
    order = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
    is_same, spread = np.diff(ids[order]) == 0, 0.0
    for label in labels:
        values = cells[label]
        with suppress(pa.ArrowInvalid):
            values = values.cast(pa.float64())
        ranks = pc.rank(values, tiebreaker="min").to_numpy().astype(np.int64)
        spread += np.abs(np.diff(ranks[order]))[is_same].mean()
    return spread
