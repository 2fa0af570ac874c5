"""Bounded samples of the past and the future of a forecast's targets, on which its baselines are fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch
from tapetrain.baselines import effects, forecasts, known
from tapetrain.baselines.following import Followed
from tapetrain.baselines.kinds import filled, past_of
from tapetrain.data import sample
from tapetrain.data.examples import Examples
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat

_MOST_WINDOWS, _MOST_VALUES = 50_000, 3 * 2**23
_MOST_FITTED_VALUES = 2**23  # For the effects: the targets' steps ahead, times their features.
_BATCH_BYTES = 2**19  # The features take far more than the inputs.


class Windows(NamedTuple):
    """Standardised, as (windows, steps, targets), in the order of the examples."""

    past: np.ndarray
    future: np.ndarray


@dataclass(frozen=True)
class Targets:
    """The targets of some heads, side by side."""

    data: Data
    heads: Mapping[str, Head]
    followed: Mapping[str, Followed]  # By head.
    mean: np.ndarray  # For each target.
    spread: np.ndarray

    @cached_property
    def readings(self) -> list[known.Reading]:
        return known.readings_of(self.data)

    def windows(self, examples: Examples, without: np.ndarray | None = None) -> Windows:
        """`without` is the kernel of the effects that are taken out."""

        def keep(batch: Batch[np.ndarray]) -> sample.Arrays:
            past, future = self._of(batch)
            if without is not None:
                found = np.concatenate(self._groups(batch, past.shape[1] + future.shape[1]), axis=-1)
                added = effects.of(found, past.mean(axis=1, keepdims=True), without)
                past, future = past - added[:, : past.shape[1]], future - added[:, past.shape[1] :]
            return {"past": past, "future": future}

        most = _MOST_VALUES // sum(map(np.size, self._of(self._first)))
        found = sample.gathered(examples, self._format, min(_MOST_WINDOWS, most), self.data.peers, keep, _BATCH_BYTES)
        return Windows(found["past"], found["future"])

    def fit_effects(self, examples: Examples) -> np.ndarray | None:
        """The kernel of the effects of the inputs that are known in advance. None if there is nothing to fit."""
        if not self.readings:
            return None
        past, future = self._of(self._first)
        span = past.shape[1] + future.shape[1]

        def keep(batch: Batch[np.ndarray]) -> sample.Arrays:
            return self._of(batch)._asdict() | {str(n): group for n, group in enumerate(self._groups(batch, span))}

        widths = [group.shape[-1] for group in self._groups(self._first, span)]
        most = min(_MOST_VALUES // span, _MOST_FITTED_VALUES // future.size) // sum(widths)
        found = sample.gathered(examples, self._format, min(_MOST_WINDOWS, most), self.data.peers, keep, _BATCH_BYTES)
        if len(found["past"]) < forecasts.FEWEST_WINDOWS:
            return None
        groups = [found[str(number)] for number in range(len(widths))]
        return effects.fit(
            found["past"], found["future"], groups, not self.readings[0].periods, -self.mean / self.spread
        )

    @cached_property
    def _format(self) -> BatchFormat:
        return BatchFormat(self.data.inputs, {name: self.heads[name] for name in self.followed})

    @cached_property
    def _first(self) -> Batch[np.ndarray]:
        return self._format.sample(self.data.train, 1)

    def _of(self, batch: Batch[np.ndarray]) -> Windows:
        pasts, futures = [], []
        for head, (name, channels) in self.followed.items():
            pasts.append(past_of(batch.inputs[name][:, -forecasts.MOST_STEPS :], channels))
            futures.append(batch.targets[head].reshape(len(batch.weights), -1, len(channels)))
        past, future = filled(np.concatenate(pasts, axis=-1), self.mean), np.concatenate(futures, axis=-1)
        return Windows((past - self.mean) / self.spread, (future - self.mean) / self.spread)

    def _groups(self, batch: Batch[np.ndarray], span: int) -> list[np.ndarray]:
        """The features of the last `span` steps: those of all columns together, and then those of each cycle."""
        found = [values[:, -span:] for values in known.features(self.readings, batch.inputs)]
        columns = sum(not reading.periods for reading in self.readings)
        return [np.concatenate(found[:columns], axis=-1), *found[columns:]] if columns else found
