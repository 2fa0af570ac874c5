"""Which columns of a table matter: how much the error grows on held-out rows when one column is shuffled."""

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.data import sample
from tapetrain.judging.judge import Judge

_MOST_ROWS, _FEWEST_ROWS, _MOST_COLUMNS = 2000, 100, 500
_MOST_PREDICTIONS, _MOST_BYTES, _AT_ONCE = 60_000, 2**26, 256  # Over all columns; a batch.


def importance(judge: Judge, split: str) -> dict[str, float]:
    """By column, the greatest first: the growth of the squared error, as a share of it. Each head counts alike."""
    examples, inputs = judge.data.splits[split], judge.data.inputs
    columns = [(key, place, column.name) for key in inputs for place, column in enumerate(inputs[key].columns)]
    heads = [output.head for output in judge.served.heads.values() if output.head.task != "other"]
    if not heads or not 1 < len(columns) <= _MOST_COLUMNS or judge.served.network.rows:
        return {}
    affordable = min(_MOST_PREDICTIONS, _MOST_BYTES // examples.example_bytes) // len(columns)
    numbers = sample.sampled(examples, min(max(affordable, _FEWEST_ROWS), _MOST_ROWS))
    errors = np.zeros((1 + len(columns), len(heads)))
    if parts := [batch for _, batch in sample.batches(examples, judge.format, numbers)]:
        batch = map_batches(lambda *arrays: np.concatenate(arrays), *parts)
        errors[0], order = _errors(judge, heads, batch), np.random.default_rng(0).permutation(len(batch.weights))
        for number, (key, place, _) in enumerate(columns, 1):
            shuffled = batch.inputs[key].copy()
            shuffled[..., place] = shuffled[order][..., place]
            errors[number] = _errors(judge, heads, batch._replace(inputs=batch.inputs | {key: shuffled}))
    if examples.shards:
        errors = np.sum(judge.peers.gather(errors.tolist()), axis=0)
    growth = np.nan_to_num(np.mean(errors[1:] / np.maximum(errors[0], 1e-30) - 1, axis=1))
    return {columns[number][2]: float(growth[number]) for number in np.argsort(-growth, kind="stable")}


def _errors(judge: Judge, heads: list[Head], batch: Batch) -> np.ndarray:
    """Each head's summed squared error. For classes it is that of the probabilities, as in the Brier score."""
    errors = np.zeros(len(heads))
    for start in range(0, len(batch.weights), _AT_ONCE):
        part = map_batches(lambda values, start=start: values[start : start + _AT_ONCE], batch)
        answers = judge.answers(part)
        for number, head in enumerate(heads):
            (predictions, counted), targets = answers[head.name], part.targets[head.name]
            truth = targets[..., None] == np.arange(head.units) if head.indexed else targets
            errors[number] += np.square(predictions - truth, dtype=np.float64)[counted & head.is_label(targets)].sum()
    return errors
