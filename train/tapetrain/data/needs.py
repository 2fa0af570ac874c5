"""What a model needs of its data. The defaults suit a model that the job knows nothing about."""

from collections.abc import Mapping
from typing import NamedTuple

from tapetrain.base.inputs import Input


class DataNeeds(NamedTuple):
    needs_labels: bool = False
    takes_nan: bool = False
    takes_arrays_of_text: bool = True  # Any model may take the text in a table.
    may_read_its_labels: bool = True  # As an input of their own, for a loss that is one of its layers.
    sorts_columns: bool = False  # So that the order of a table's columns changes nothing.
    fills_short_gaps: bool = False  # In a series, by repeating the row before.
    measures_inputs: bool = False  # Their mean and variance.
    # If so, the statistics cover every token, even under check=quick, and no example with the weight 0.
    is_built_from_statistics: bool = False
    holds_out_by_default: bool = False
    inputs: Mapping[str, Input] = {}  # Those that an earlier job trained it on.
