"""Computes the job's loss from an exported model's outputs, for `evaluate`, where the outputs are enough."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.metrics.scorer import Values
from tapetrain.program import stock_losses
from tapetrain.program.losses import CompiledLoss, ExampleLoss, HeadLoss, named_loss
from tapetrain.program.objective import Objective
from tapetrain.program.outputs import HeadOutput
from tapetrain.program.overrides import overrides
from tapetrain.serving.answers import Answer
from tapetrain.serving.manifest import StoredLoss

Sums = dict[str | None, float]  # By head, and under None the total.
_ACTIVATIONS = {"binary_crossentropy": "sigmoid", "categorical_crossentropy": "softmax", stock_losses.SPARSE: "softmax"}
# A float32 probability only bounds its logit. For each bound: the value taken for 0, and the rounding near 1.
_ENDS = ((2.0**-126, 2.0**-23), (1e-300, -(2.0**-23)))


def stored_losses(objective: Objective | None) -> dict[str, StoredLoss]:
    """Describe each head's loss for the manifest. Empty unless all of them can be computed from the outputs."""
    if not objective or objective.minimised:
        return {}
    network, stored = objective.network, {}
    if network.has_penalties or overrides(network.model, "test_step"):
        return {}
    for name, loss in objective.validation_losses.items():
        if not _follows_from_output(loss, network.output_of[name] in network.with_logits):
            return {}
        smoothing = loss.smoothing if isinstance(loss, ExampleLoss) else 0.0
        class_weights = None if loss.class_weights is None else loss.class_weights.tolist()
        scale = None if loss.output.target_scale is None else loss.output.target_scale.tolist()
        stored[name] = StoredLoss(str(loss.stock), float(loss.weight), smoothing, class_weights, scale)
    return stored


def _follows_from_output(loss: HeadLoss, has_logits: bool) -> bool:
    head, output = loss.head, loss.output
    is_regression = stock_losses.FAMILIES.get(loss.stock or "") == "regression"
    if not ((is_regression or loss.stock in _ACTIVATIONS) and _has_default_arguments(loss.keras_loss)):
        return False
    if isinstance(loss, CompiledLoss):  # Keras has its own ways to average over weights and masks.
        is_mean = loss.keras_loss.reduction in ("sum_over_batch_size", "mean")
        if not is_mean or head.positions or head.ignored is not None or loss.class_weights is not None:
            return False
    if head.task == "regression":
        return is_regression and not output.missing_activation
    # Keras clips probabilities whose logits it cannot find.
    activation = output.missing_activation or (output.activation if has_logits else None)
    return head.classifies and not head.raw and bool(activation) and _ACTIVATIONS.get(loss.stock or "") == activation


def _has_default_arguments(loss: object) -> bool:
    if not isinstance(loss, keras.losses.Loss):
        return True
    defaults = inspect.signature(loss.fn).parameters
    given = keras_compat.loss_arguments(loss).items()
    return all(name == "from_logits" or value == defaults[name].default for name, value in given)


class LossSums:
    """Adds up the job's own losses twice, once for each bound on the logits. The loss is known if both agree."""

    def __init__(self, heads: Mapping[str, Head], stored: Mapping[str, StoredLoss]) -> None:
        self._losses = {name: _rebuilt(heads[name], loss) for name, loss in stored.items()}
        self.sums: list[Sums] = [defaultdict(float) for _ in _ENDS]
        self.examples = 0

    def add(self, answer: Answer) -> None:
        self.examples += len(answer.rows)
        for name in self._losses.keys() & answer.labels.keys():
            loss, head = self._losses[name], self._losses[name].head
            outputs = answer.outputs[name].astype(np.float64)
            outputs = outputs.reshape(*outputs.shape[: 1 + len(head.positions)], head.units)
            targets = head.encode(answer.labels[name].reshape(*outputs.shape[:-1], -1))
            batch = Batch({}, {name: tf.constant(targets)}, tf.ones(len(targets)), {})
            for sums, end in zip(self.sums, _ENDS, strict=True):
                output = tf.constant(_logits(outputs, loss.output.missing_activation, *end), tf.float32)
                if name in answer.masks:
                    output = keras_compat.with_mask(output, tf.constant(answer.masks[name]))
                self._add(sums, loss, batch, output)

    def _add(self, sums: Sums, loss: ExampleLoss, batch: Batch, output: tf.Tensor) -> None:
        """Add one head's loss. As in the job, the total of several heads uses their standardised errors."""
        one = tf.constant(1.0)
        value = float(loss(batch, output, one, None))
        sums[loss.head.name] += value
        standardised = loss.standardised(batch, output, one) if len(self._losses) > 1 else None
        sums[None] += loss.weight * (value if standardised is None else float(standardised))

    def absorb(self, other: "LossSums") -> None:
        self.examples += other.examples
        for ours, theirs in zip(self.sums, other.sums, strict=True):
            for name, part in theirs.items():
                ours[name] += part

    def values(self, name_heads: bool, warns: bool = True) -> Values:
        scored = [name for name in self._losses if name in self.sums[0]]
        keys: dict[str, str | None] = {"loss": None} if scored and len(scored) == len(self._losses) else {}
        keys |= {f"{name}_loss": name for name in scored if name_heads}
        ends = {name: [sums[key] / self.examples for sums in self.sums] for name, key in keys.items()}
        known = {name: sum(pair) / 2 for name, pair in ends.items() if math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-6)}
        unknown = [name for name in ends if name not in known and math.isfinite(sum(ends[name]))]
        if unknown and warns:
            console.warn(
                f"The model is so sure of some wrong answers that its probabilities round to 0 or 1. So "
                f"{unknown[0]} is not known, except that it is at least {min(ends[unknown[0]]):.4g}."
            )
        return {name: known[name] if math.isfinite(known.get(name, math.nan)) else None for name in ends}


def _rebuilt(head: Head, stored: StoredLoss) -> ExampleLoss:
    class_weights = None if stored.class_weights is None else np.array(stored.class_weights, np.float32)
    scale = None if stored.target_scale is None else np.array(stored.target_scale, np.float32)
    output = HeadOutput(head, None, _ACTIVATIONS.get(stored.name), scale)
    return ExampleLoss(output, named_loss(stored.name), stored.weight, class_weights, stored.smoothing)


def _logits(outputs: np.ndarray, activation: str | None, least: float, rounding: float) -> np.ndarray:
    """Undo the activation, since Keras would clip probabilities and so cap the loss of a bad mistake."""
    if not activation:
        return outputs
    logits = np.log(np.maximum(outputs, least))
    return logits if activation == "softmax" else logits - np.log(np.maximum(1 - outputs + rounding, least))
