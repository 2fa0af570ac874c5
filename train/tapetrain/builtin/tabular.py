"""What model=auto builds for a table or a row of numbers: an ensemble of MLPs that share most weights, after TabM.

See Gorishniy, Kotelnikov and Babenko, "TabM", ICLR 2025.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.builtin.column_encoding import Encoded, embedded, encode_array, flags_for_common, joined
from tapetrain.builtin.family import BaselineInputs, Family, Features, Request, Sizes, Text, initializers, layers, ops
from tapetrain.data.column_statistics import of_numbers
from tapetrain.settings import Fraction

MOST_EMBEDDED_NUMBERS = 256
_MOST_MEMBERS, _WORK_FOR_ALL_MEMBERS = 8, 2**12


class TabularEnsemble(Family):
    name, suits = "mlp", ("table",)

    class Settings(BaseModel):
        units: Sizes = []
        dropout: Fraction = 0.1

    def features(self, x: Any, request: Request) -> Features:
        if None in self.shape:
            raise self.unfit("examples that can be read as table")
        is_a_short_row = len(self.shape) == 1 and x.shape[-1] <= MOST_EMBEDDED_NUMBERS
        if not (self.facts.statistics and self.facts.sample and is_a_short_row):
            x = layers.Flatten(dtype="float32")(self.standardised(x, per_feature=bool(self.shape)))
            return self.ensemble([x], [x], request)
        means, variances = self.facts.statistics.per_entry()
        sample = np.array(self.facts.sample, np.float32).T
        # Columns beyond the sample's are the flags of missing values.
        columns = [*sample, *[np.arange(2.0)] * (x.shape[-1] - len(sample))]
        statistics = [
            replace(of_numbers(values), mean=mean, spread=math.sqrt(variance), missing=0.0)
            for values, mean, variance in zip(columns, means, variances, strict=True)
        ]
        encoded = encode_array(x, statistics)
        return self.ensemble([_embedded_numbers(encoded)], [encoded.standardised, encoded.tails], request)

    def ensemble(
        self, for_the_network: list[Any], baseline_inputs: list[Any], request: Request, text: Text | None = None
    ) -> Features:
        """Build the MLPs. The members differ only in a scale for each input, and in their last layer."""
        x = joined(for_the_network)
        width, most = x.shape[-1], _MOST_MEMBERS if self.facts.examples < 100_000 else _MOST_MEMBERS // 2
        members = min(most, max(2 * _WORK_FOR_ALL_MEMBERS // (width + 4 * request.outputs), 1))
        # A Dense layer on a constant is the stock layer that holds a plain table of weights.
        scales = layers.Dense(members * width, use_bias=False, kernel_initializer=initializers.RandomNormal(0, 1))
        scales = layers.Reshape((members, width))(scales(ops.ones_like(x[:, :1])))
        hidden = ops.reshape(layers.Multiply()([ops.expand_dims(x, 1), scales]), (-1, width))
        for units in self.settings.units or [256, 256]:
            start = initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
            hidden = layers.Dense(units, "relu", kernel_initializer=start)(hidden)
            hidden = layers.Dropout(self.settings.dropout)(hidden)
        hidden = ops.reshape(hidden, (-1, members, hidden.shape[-1]))
        # A baseline's confident mistakes are hard to undo, so a classifier starts afresh if validation can choose.
        # So does a regression on text, whose baseline has learned much of the training rows by heart.
        starts_afresh = self.facts.validates and (text is not None or not request.regression)
        baseline = BaselineInputs(joined(baseline_inputs), "replaced" if starts_afresh else "corrected", text=text)
        return Features(hidden, has_members=True, baseline_inputs=baseline)


class ColumnsNetwork(TabularEnsemble):
    """The same ensemble for a table, on its encoded columns."""

    name, suits = "table", ("columns",)

    def features(self, x: Encoded, request: Request) -> Features:
        categories = flags_for_common(x.categories)
        # Categories need an embedding only where some of them have no flag.
        many = x.categories if x.categories and x.categories.size > len(x.categories.common[0]) else None
        network: list[Any] = [*categories, *embedded(x.cycles, many, x.text, self.facts.examples)]
        baseline: list[Any] = [*categories, *embedded(x.cycles, None, None)]
        if x.bins is not None:
            network, baseline = [_embedded_numbers(x), *network], [x.standardised, x.tails, x.missing, *baseline]
        if x.text:
            baseline.append(x.text.is_empty)
        return self.ensemble(network, baseline, request, x.text)


def _embedded_numbers(encoded: Encoded) -> Any:
    """Each number becomes a few values, by a piecewise linear map of its own that starts as a straight line."""
    count = encoded.standardised.shape[-1]
    if count > MOST_EMBEDDED_NUMBERS:
        return joined([encoded.standardised, encoded.missing])
    width = 8 if count <= 64 else 4
    pieces = ops.concatenate([encoded.bins, ops.expand_dims(encoded.missing, -1)], axis=-1)
    bent = layers.EinsumDense("bnp,npw->bnw", (count, width), kernel_initializer="zeros")(pieces)
    start = initializers.RandomUniform(-1, 1)
    value = ops.expand_dims(encoded.standardised, -1)
    straight = layers.EinsumDense("bnp,npw->bnw", (count, width), kernel_initializer=start)(value)
    return layers.Flatten()(layers.Add()([bent, straight]))
