"""Score an exported model's outputs against the true labels, with the sums that the job's own metrics come from."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.baselines import comparing
from tapetrain.baselines.kinds import Baselines
from tapetrain.baselines.scorecard import Scorecard
from tapetrain.data.examples import Examples
from tapetrain.metrics import scores
from tapetrain.metrics.scorer import Scorer, Values
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.answers import Answer
from tapetrain.serving.labels import Thresholds, comparable_scores, is_positive


class LabelScorer:
    def __init__(
        self,
        heads: Mapping[str, Head],
        outputs: Collection[str],
        labelled: Collection[str],
        thresholds: Thresholds,
        strict: bool,
    ) -> None:
        """Labels that do not suit their head are an error if `strict`. Otherwise it is skipped, with a warning."""
        self._thresholds, self._strict = thresholds, strict
        self._chosen = {name: scores.AVAILABLE[heads[name].task] for name in labelled}
        # Metrics get a head's name in front if there are several outputs, so those that are not scored count too.
        all_heads = {name: heads.get(name) or Head(name, "other", 0) for name in outputs}
        self._scorer = Scorer(all_heads, self._chosen)
        self.sums, self.decided = self._scorer.empty(), self._scorer.empty()

    def add(self, answer: Answer) -> None:
        for name in list(self._chosen):
            try:
                self._add(name, answer.labels[name], answer.outputs[name], answer.masks.get(name))
            except InputError as error:
                if self._strict:
                    raise InputError(f"The head {name!r} cannot be scored. {error}") from None
                console.warn(f"The head {name!r} is not scored. {error}")
                del self._chosen[name]

    def _add(self, name: str, labels: np.ndarray, outputs: np.ndarray, mask: np.ndarray | None) -> None:
        head = self._scorer.heads[name]
        predictions = comparable_scores(head, outputs).reshape(-1, head.units)
        targets = _targets(head, labels, len(predictions))
        if mask is not None:
            targets, predictions = targets[mask.ravel()], predictions[mask.ravel()]
        self._scorer.add_predictions(self.sums, name, targets, predictions)
        if name in self._thresholds:
            decisions = is_positive(predictions, self._thresholds[name]).astype(np.float32)
            self._scorer.add_predictions(self.decided, name, targets, decisions)

    def absorb(self, other: "LabelScorer") -> None:
        for ours, theirs in ((self.sums, other.sums), (self.decided, other.decided)):
            for total, part in zip(ours.arrays().values(), theirs.arrays().values(), strict=True):
                total += part

    def values(self) -> Values:
        for name in self._thresholds.keys() & self._chosen.keys():
            # The counts follow the threshold. The areas under the curves depend on none.
            self.sums.scores[name]["outcomes"] = self.decided.scores[name]["outcomes"]
        return {name: value for name, value in self._scorer.values(self.sums).items() if not name.endswith("loss")}


def _targets(head: Head, labels: np.ndarray, count: int) -> np.ndarray:
    by_value = head.form == "values" and head.task != "regression"
    width = 1 if by_value else len(head.classes) or head.units
    if labels.size != count * width or (width > 1 and labels.shape[-1] != width):
        expected = count * width // len(labels)
        raise InputError(
            f"Its labels have {math.prod(labels.shape[1:]):,} values per example, and the model needs {expected:,}."
        )
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError("Some of its labels are NaN or infinite.")
    if labels.dtype.kind in "SU" and not by_value:
        raise InputError("Its labels are text, and the model was trained on numbers.")
    if (head.task == "multilabel" or head.form == "one_hot") and not np.isin(labels, (0, 1)).all():
        raise InputError("Its labels hold other values than 0 and 1.")
    if head.form == "one_hot" and (labels.sum(axis=-1) != 1).any():
        raise InputError("Some of its one-hot rows do not hold exactly one 1.")
    targets = head.encode(labels)
    return targets.reshape(count) if head.indexed else targets.reshape(count, head.units)


class BaselineScorer:
    """Scores the baselines that an export holds beside its model, on evenly spaced examples."""

    def __init__(self, heads: Mapping[str, Head], baselines: Baselines, examples: Examples) -> None:
        self._heads = {name: heads[name] for name in baselines if name in examples.labels}
        self._baselines, self._parts = baselines, {name: list[Arrays]() for name in self._heads}
        self._every = math.ceil(len(examples) / comparing.most_examples(examples, self._heads)) if self._heads else 1

    def add(self, answer: Answer) -> None:
        taken = answer.rows % self._every == 0
        inputs = {name: values[taken] for name, values in answer.inputs.items()}
        for name, head in self._heads.items() if taken.any() else ():
            predictions = comparable_scores(head, answer.outputs[name][taken]).reshape(-1, head.units)
            targets = _targets(head, answer.labels[name][taken], len(predictions))
            counted = answer.masks[name][taken] if name in answer.masks else True
            baselines, rows = self._baselines[name], answer.rows[taken]
            self._parts[name].append(comparing.entries(head, baselines, rows, inputs, targets, predictions, counted))

    def scorecards(self) -> dict[str, Scorecard]:
        found = {}
        for name, parts in self._parts.items():
            entries = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            if scorecard := comparing.scorecard(self._heads[name], self._baselines[name], entries, None):
                found[name] = scorecard
        return found
