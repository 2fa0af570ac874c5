"""Count the graph's results into the metrics' sums, on the host, and take back those of a step that is dropped."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Place
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import Arrays, MetricSums
from tapetrain.training.measuring import Measures


class CallResults(NamedTuple):
    """The results of one call into the graph. The last three fields have an entry for each local replica."""

    rows: slice  # Those of the schedule that ran. The next two arrays have an entry for each.
    ends_step: np.ndarray
    applied: np.ndarray  # False where a step ended and was skipped.
    tables: tuple[Measures, ...]  # Still on the devices.
    schedules: list[np.ndarray]
    targets: list[Arrays]


class Counter:
    """In the background, it counts in order and at most one call behind. Call `wait` before reading the sums."""

    def __init__(self, scorer: Scorer, scored_pass: int, in_background: bool) -> None:
        self._scorer = scorer
        self._scored_pass = scored_pass
        self._in_background = in_background
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None
        self._sums_before_step: MetricSums | None = None  # Set while a step spans several calls.

    def add(self, sums: MetricSums, call: CallResults) -> None:
        """Count a call. Either its last row ends a step, or all its rows belong to the step that is still open."""
        self._submit(self._add, sums, call)

    def close_step(self, sums: MetricSums, applied: bool) -> None:
        self._submit(self._close_step, sums, applied)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def _submit(self, work: Callable[..., None], *arguments: Any) -> None:
        if not self._in_background:
            return work(*arguments)
        self.wait()
        self._thread = self._thread or ThreadPoolExecutor(1, "count")
        self._pending = self._thread.submit(work, *arguments)

    def _close_step(self, sums: MetricSums, applied: bool) -> None:
        if self._sums_before_step and not applied:
            sums.assign(self._sums_before_step)
        self._sums_before_step = None

    def _add(self, sums: MetricSums, call: CallResults) -> None:
        if self._scored_pass < 0:  # The model's own code measures.
            return
        if call.ends_step[-1]:
            by_step = call.applied[call.ends_step]
            self._close_step(sums, by_step[0])
            applied = by_step[np.cumsum(call.ends_step) - call.ends_step]
        else:
            self._sums_before_step = self._sums_before_step or sums.copy()
            applied = np.ones_like(call.applied)
        replicas = [(*_on_the_host(call, replica), applied) for replica in range(len(call.tables))]
        for places, measures, targets, is_applied in _in_order(replicas):
            counted = is_applied & (places.last_update > 0) & (places.pass_index == self._scored_pass)
            head_losses = {name: (losses * places.batch_size)[counted] for name, losses in measures.head_losses.items()}
            losses = (measures.loss * places.batch_size)[counted]
            self._scorer.add_losses(sums, places.size[counted], losses, head_losses)
            for name, predictions in measures.predictions.items():
                self._scorer.add_predictions(sums, name, targets[name][counted], predictions[counted])
            for name, parts in measures.sums.items():
                self._scorer.add_sums(sums, name, {key: rows[counted] for key, rows in parts.items()})


def _on_the_host(call: CallResults, replica: int) -> tuple[Place, Measures, Arrays]:
    """Copy a replica's results. Every array has a row for each micro-batch that it ran in the call."""
    places = Place(*call.schedules[replica][call.rows].T)
    measures = tf.nest.map_structure(lambda table: np.asarray(table)[call.rows], call.tables[replica])
    targets = {name: call.targets[replica][name][places.index_in_pack] for name in measures.predictions}
    for name, values in measures.predictions.items():  # The graph may have been given longer rows.
        measures.predictions[name] = values[tuple(map(slice, targets[name].shape[: values.ndim - 1]))]
    return places, measures, targets


def _in_order(replicas: list[tuple]) -> Iterator[tuple]:
    """Yield by row, then by replica, so that no bit of a sum depends on where the calls ended."""
    arrays = [tf.nest.flatten(replica) for replica in replicas]
    if len(replicas) == 1:
        yield replicas[0]
    elif len({tuple(array.shape for array in leaves) for leaves in arrays}) == 1:
        interleaved = [np.stack(alike, 1).reshape(-1, *alike[0].shape[1:]) for alike in zip(*arrays, strict=True)]
        yield tf.nest.pack_sequence_as(replicas[0], interleaved)
    else:
        for row in range(len(arrays[0][0])):
            for leaves in arrays:
                yield tf.nest.pack_sequence_as(replicas[0], [array[row : row + 1] for array in leaves])
