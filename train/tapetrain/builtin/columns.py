"""What model=auto builds for a table: the ensemble of tabular.py, on the encoded columns."""

from typing import Any

from tapetrain.builtin.column_encoding import Encoded, embedded, flags_for_common
from tapetrain.builtin.family import Features, Request
from tapetrain.builtin.tabular import TabularEnsemble, embedded_numbers


class ColumnsNetwork(TabularEnsemble):
    name, suits = "table", ("columns",)

    def features(self, x: Encoded, request: Request) -> Features:
        categories, words = flags_for_common(x.categories, x.words)
        # Categories need an embedding only where some of them have no flag.
        many = x.categories if x.categories and x.categories.size > len(x.categories.common[0]) else None
        network: list[Any] = [*categories, *embedded(x.cycles, many, x.words)]
        baseline: list[Any] = [*categories, *words, *embedded(x.cycles, None, ())]
        if x.bins is not None:
            network, baseline = [embedded_numbers(x), *network], [x.standardised, x.tails, x.missing, *baseline]
        return self.ensemble(network, baseline, request)
