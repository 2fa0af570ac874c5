"""Gather a model's and the baselines' predictions on the same examples, for the job and for `evaluate`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.baselines.kinds import Baseline, Forecast, Inputs
from tapetrain.baselines.scorecard import MODEL, Scorecard, scorecard_of
from tapetrain.data.examples import Examples
from tapetrain.data.order import scramble
from tapetrain.data.sample import Arrays

_MOST_EXAMPLES, _FEWEST_EXAMPLES, _MOST_VALUES = 100_000, 200, 2**22


def most_examples(examples: Examples, heads: Mapping[str, Head]) -> int:
    """How many examples are compared: all, unless their predictions would take too much memory."""
    values = max(examples.values_per_example(head) for head in heads.values())
    return min(_MOST_EXAMPLES, max(_MOST_VALUES // values, _FEWEST_EXAMPLES))


def entries(
    head: Head,
    baselines: Mapping[str, Baseline],
    numbers: np.ndarray,
    inputs: Inputs,
    targets: np.ndarray,
    predictions: np.ndarray,
    counted: np.ndarray | bool,
) -> Arrays:
    """A row for each label of these examples that counts: its target, the predictions, and `numbers`."""
    predictions = predictions.reshape(-1, head.units)
    targets = targets.reshape(-1) if head.indexed else targets.reshape(-1, head.units)
    labels = len(targets) // len(numbers)
    kept = np.ones(len(targets), bool) & np.ravel(counted) & head.is_label(targets)
    # Of very many labels in one example, such as an image's pixels, some at random will do.
    if (thinning := labels * head.units * _FEWEST_EXAMPLES // _MOST_VALUES) > 1:
        kept &= scramble((numbers[:, None] * labels + np.arange(labels)).ravel(), 0) % thinning == 0
    found = {MODEL: predictions} | {name: baseline.predict(inputs, labels) for name, baseline in baselines.items()}
    rows = {name: values[kept].astype(np.float32) for name, values in found.items()}
    return rows | {"numbers": np.repeat(numbers, labels)[kept], "targets": targets[kept]}


def scorecard(
    head: Head, baselines: Mapping[str, Baseline], found: Arrays, blocks: np.ndarray | None
) -> Scorecard | None:
    """Score the joined `entries` of all batches. `blocks` has, for each example, the id of its correlated group."""
    if not len(found["numbers"]):
        return None
    titles = {name: baseline.title for name, baseline in baselines.items()}
    predictions = {name: found[name] for name in (MODEL, *baselines)}
    blocks = None if blocks is None else blocks[found["numbers"]]
    result = scorecard_of(head, found["targets"], predictions, titles, found["numbers"], blocks)
    if not isinstance(baseline := baselines.get("last_value"), Forecast):
        return result
    shape = (-1, baseline.kernel.shape[1], len(baseline.channels))
    if found["targets"].size != result.examples * shape[1] * shape[2]:  # Only some of the steps were kept.
        return result
    misses = {name: (values - found["targets"]).reshape(shape)[..., 0] for name, values in predictions.items()}
    return replace(
        result, by_step={name: np.sqrt(np.mean(np.square(it, dtype=float), 0)) for name, it in misses.items()}
    )
