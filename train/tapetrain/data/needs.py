"""What a model needs of its data. The defaults suit a model that the job knows nothing about."""

from collections.abc import Mapping
from typing import NamedTuple

from tapetrain.base.inputs import Input
from tapetrain.base.schema import TableColumn, TableLayout


class DataNeeds(NamedTuple):
    needs_labels: bool = False
    needs_every_label: bool = False  # Or else a row of a table may lack some of several labels.
    takes_nan: bool = False
    takes_arrays_of_text: bool = True  # Any model may take the text in a table.
    may_read_its_labels: bool = True  # As an input of their own, for a loss that is one of its layers.
    sorts_columns: bool = False  # So that the order of a table's columns changes nothing.
    fills_short_gaps: bool = False  # In a series, by repeating the row before.
    reads_the_calendar: bool = False  # Of a dated forecast, even if future_keys does not name its time.
    measures_inputs: bool = False  # Their mean and variance.
    # If so, the statistics cover every token, even under check=quick, and no example with the weight 0.
    is_built_from_statistics: bool = False
    holds_out_by_default: bool = False
    picture_side: int = 224  # Unless image_size is set.
    inputs: Mapping[str, Input] = {}  # Those that an earlier job trained it on,
    layout: TableLayout | None = None  # and how its table was written.
    # If so, no column is known by its spelling or its metadata, or taken from a later file, and a row needs all labels.
    # Nor are files joined into a series, repeated times left out, or a forecast given its calendar.
    reads_tables_literally: bool = False

    @property
    def input_columns(self) -> list[TableColumn]:
        return [column for described in self.inputs.values() for column in described.read_from]
