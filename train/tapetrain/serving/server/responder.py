"""The model's side of the server: from the bodies of the waiting requests to their replies."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError, first_line
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.drift import Drift
from tapetrain.serving.labels import Thresholds, rows_with_nan, with_labels
from tapetrain.serving.manifest import Manifest
from tapetrain.serving.server.decoding import Question, decode
from tapetrain.serving.server.encoding import encode
from tapetrain.serving.server.messages import Invocation, Refusal, Reply
from tapetrain.serving.sharing import joined, row_count

if TYPE_CHECKING:
    from tapetrain.serving.served import Served

MOST_VALUES_IN_A_REPLY = 2 * 10**7
SECONDS_BETWEEN_WARNINGS = 60
_FEWEST_TELLING_ROWS = 20
_WARM_UP_LENGTH = 16  # For an axis whose size the model leaves open.


@dataclass
class Responder:
    model: Served
    manifest: Manifest
    thresholds: Thresholds
    batch_size: int | None
    one_client: bool = False  # If so, a stateful model carries its state from each request to the next.

    def __post_init__(self) -> None:
        self._inputs = self.manifest.inputs
        self._drift = Drift(self._inputs)
        self._unjudged: list[Arrays] = []
        self._quiet_until = 0.0

    def warm_up(self) -> None:
        """Call the model once, because the first call is slow."""
        shapes = {name: [size or _WARM_UP_LENGTH for size in spec.shape] for name, spec in self._inputs.items()}
        types = {name: str if spec.dtype == "string" else float for name, spec in self._inputs.items()}
        with suppress(Exception), self.model.forgetting():  # A model may refuse made-up values.
            self.model({name: np.ones((1, *shape), types[name]) for name, shape in shapes.items()})

    def batch_bytes(self) -> int:
        """The size up to which no body of several examples is refused. Each value in it takes at least a byte."""
        shapes = {name: tuple(size or 0 for size in spec.shape) for name, spec in self._inputs.items()}
        # Examples of different shapes cannot share a request, and a picture's bytes set no bound on its pixels.
        if any(0 in shapes[name] or spec.picture for name, spec in self._inputs.items()):
            return 0
        examples = MOST_VALUES_IN_A_REPLY // max(self.model.output_bytes(shapes) // 4, 1)
        return examples * sum(map(math.prod, shapes.values()))

    def __call__(self, invocations: list[Invocation]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        questions: dict[int, Question] = {}
        for number, invocation in enumerate(invocations):
            with _replying_to_errors(replies, number):
                series = self.manifest if self.manifest.windows else None
                questions[number] = self._within_limit(
                    decode(invocation, self._inputs, self.manifest.layout_to_answer, series)
                )
                self._watch_for_drift(questions[number].arrays)
        for group in self._groups(questions):
            merged = self._in_one_call([questions[number].arrays for number in group])
            for place, number in enumerate(group):
                with _replying_to_errors(replies, number):
                    question = questions[number]
                    outputs = merged[place] if merged else self._in_parts(question.arrays)
                    if question.labels:
                        outputs = self._with_labels(outputs)
                    replies[number] = encode(
                        (question.times or {}) | outputs, invocations[number].accept, question.by_column
                    )
        return [replies[number] for number in range(len(invocations))]

    def _watch_for_drift(self, arrays: Arrays) -> None:
        """Small requests are judged together. After a warning, none is judged for a while."""
        if not self._drift.has_columns or time.monotonic() < self._quiet_until:
            return
        self._unjudged.append(arrays)
        if sum(map(row_count, self._unjudged)) >= _FEWEST_TELLING_ROWS:
            self._drift.add(joined(self._unjudged))
            self._unjudged = []
            if warning := self._drift.finish(_FEWEST_TELLING_ROWS):
                console.warn(warning)
                self._quiet_until = time.monotonic() + SECONDS_BETWEEN_WARNINGS

    def _with_labels(self, outputs: Arrays) -> Arrays:
        if (is_nan := rows_with_nan(outputs)).any():
            raise Refusal(f"The model gives NaN for example {is_nan.argmax()}, so it has no label. Check its values.")
        return with_labels(outputs, self.manifest.heads, self.thresholds)

    def _within_limit(self, question: Question) -> Question:
        """Refuse a request whose reply would be too large. With many classes, even a small one can fill memory."""
        values = row_count(question.arrays) * self.model.output_bytes(_shapes(question.arrays)) // 4
        if values > MOST_VALUES_IN_A_REPLY:
            limit = f"the limit is {MOST_VALUES_IN_A_REPLY:,}"
            raise Refusal(f"The reply would hold {values:,} values, and {limit}. Send fewer examples at once.", 413)
        return question

    def _groups(self, questions: dict[int, Question]) -> Iterator[list[int]]:
        """Group the requests that can share a call."""
        if len(questions) == 1:
            yield list(questions)
            return
        by_shape: dict[tuple, list[int]] = {}
        for number, question in questions.items():
            by_shape.setdefault(tuple(values.shape[1:] for values in question.arrays.values()), []).append(number)
        for numbers in by_shape.values():
            largest = max(row_count(questions[number].arrays) for number in numbers)
            fitting = self._most_in_a_call(questions[numbers[0]].arrays) // largest
            most = max(fitting, 1) if self.manifest.shares_calls else 1
            yield from (numbers[start : start + most] for start in range(0, len(numbers), most))

    def _in_one_call(self, requests: list[Arrays]) -> list[Arrays] | None:
        """Answer requests of one shape together. None if each needs a call of its own, as when one of them fails."""
        if len(requests) > 1:
            with suppress(Exception):
                outputs = self.model(joined(requests))
                edges = pairwise(accumulate(map(row_count, requests), initial=0))
                return [{name: values[start:stop] for name, values in outputs.items()} for start, stop in edges]
        return None

    def _in_parts(self, arrays: Arrays) -> Arrays:
        most = self._most_in_a_call(arrays)
        starts = range(0, row_count(arrays), most)
        parts = ({name: rows[start : start + most] for name, rows in arrays.items()} for start in starts)
        with nullcontext() if self.one_client or not self.model.state else self.model.forgetting():
            return self.model(arrays) if len(starts) == 1 else joined([self.model(part) for part in parts])

    def _most_in_a_call(self, arrays: Arrays) -> int:
        input_bytes = 4 * sum(values[0].size for values in arrays.values())
        return self.model.most_in_a_call(_shapes(arrays), input_bytes, self.batch_size)


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[1:] for name, values in arrays.items()}


@contextmanager
def _replying_to_errors(replies: dict[int, Reply], number: int) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        replies[number] = refusal.reply
    except InputError as error:
        replies[number] = Refusal(str(error)).reply
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            console.aside(line)
        replies[number] = Refusal(f"The request could not be answered ({first_line(error)}).", 500).reply
