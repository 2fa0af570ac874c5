"""Find out what splitting a batch would change, by running a few examples whole and in uneven parts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.console import some
from tapetrain.base.errors import first_line
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.base.variables import preserving, values_of
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.metrics.model_metrics import ModelMetrics
from tapetrain.program.objective import Objective, Outputs
from tapetrain.program.overrides import StepCaller, Sums, mean_trackers, weighting_trackers
from tapetrain.program.trials import alike_for_all_examples, as_tensors, differ, is_coarse, trial


@dataclass
class SplitEffects:
    loss_couples: bool = False  # These two are cured by a pass that keeps the batch's outputs.
    metrics_couple: bool = False
    unseeded: list[str] = field(default_factory=list)  # Random numbers that a second pass could not repeat.
    incurable: list[str] = field(default_factory=list)  # The causes, in words.
    summed_penalties: list[tuple[keras.Layer, int]] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)  # In a model's own train_step.


class _Run(NamedTuple):
    batch: Batch
    outputs: Outputs
    added: dict[tuple[keras.Layer, int], tf.Tensor]  # The add_loss terms, by their layer and their place in it.


class _StepRun(NamedTuple):
    gradients: dict[int, np.ndarray]  # By the number of the optimizer's call.
    logs: dict[str, np.floating]
    tracked: dict[int, float]  # By the tracker's id.
    assigned: dict[int, np.ndarray]  # By the number of the watched variable.


def on_as_many_as_fit(check: Callable[[Batch], SplitEffects], format: BatchFormat, examples: Examples) -> SplitEffects:
    """Run the check on a few examples. If it fails, try fewer, since memory may be why the batch is split."""
    for most in (12, 6, 2):
        try:
            return check(format.varied_sample(examples, most))
        except Exception as error:
            failure = first_line(error)
    return SplitEffects(incurable=[f"it may, since a trial on a few examples failed ({failure})"])


def effects_on_loss(objective: Objective, metrics: ModelMetrics, sample: Batch) -> SplitEffects:
    model, size = objective.model, len(sample.weights)
    tolerance, effects = _tolerance(model), SplitEffects()

    def forward(rows: slice) -> _Run:
        batch = as_tensors(sample, rows)
        with preserving(model.weights):
            outputs = objective.forward(batch, training=True)
        terms = {layer: keras_compat.added_losses(layer) for layer in keras_compat.all_layers(model)}
        added = {(layer, place): term for layer in terms for place, term in enumerate(terms[layer])}
        return _Run(batch, outputs, added)

    def losses(parts: list[slice], totals: dict[str, tf.Tensor]) -> tuple[list[Any], list[Any]]:
        metrics.reset()
        value, gradients = 0.0, []
        for rows in parts:
            with weighting_trackers(model, len(sample.weights[rows]) / size):
                batch, outputs, _ = forward(rows)
                outputs = outputs._replace(penalties=[tf.zeros(())] * len(outputs.penalties))
                tensors = [output for output in outputs.tensors.values() if output.dtype.is_floating]
                watched = tensors + [logits for logits in map(keras_compat.logits_of, tensors) if logits is not None]
                with tf.GradientTape() as tape:
                    tape.watch(watched)
                    loss = objective.loss(batch, outputs, size, True, totals)[0]
                objective.measure(batch, outputs, training=True)
            gradients.append(tape.gradient(loss, watched, unconnected_gradients="zero"))
            value += float(loss)
        results = list(metrics.results(metrics.read(), training=True).values())
        return [value, *map(_flattened, zip(*gradients, strict=True))], results

    with trial(model, model.weights) as effects.unseeded, alike_for_all_examples(model):
        _shake(model)
        effects.incurable += _state_changers(model, lambda: objective.forward(as_tensors(sample), training=True))
        whole, parts = forward(slice(None)), [forward(rows) for rows in _uneven(size)]
        for key, term in whole.added.items():
            totals_of_parts = [np.sum(_flattened([run.added[key]]), dtype=np.float64) for run in parts]
            kind = _kind(np.sum(_flattened([term]), dtype=np.float64), totals_of_parts, size, tolerance)
            # A value for each example is summed, even if all of them are 0 here.
            is_per_example = all(run.added[key].shape[:1] == run.batch.weights.shape[:1] for run in parts)
            if kind == "sum" or (kind and is_per_example):
                effects.summed_penalties.append(key)
            elif not kind:
                effects.incurable.append(f"the add_loss of {key[0].name!r} is no mean or sum over the examples")
        for name, output in whole.outputs.tensors.items():
            if differ(_flattened([output]), _flattened(run.outputs.tensors[name] for run in parts), tolerance):
                effects.incurable.append(f"a layer mixes the examples of a batch, which changes the output {name!r}")
        try:
            totals = objective.counts(whole.batch, whole.outputs, training=True)
            of_whole, whole_metrics = losses([slice(None)], totals)
            of_parts, part_metrics = losses(_uneven(size), totals)
        except Exception:  # A loss that is written for one batch size gets whole batches.
            effects.loss_couples = True
            return effects
    pairs = zip(of_whole, of_parts, strict=True)
    effects.loss_couples = not np.isfinite(of_whole[0]) or any(differ(*pair, tolerance) for pair in pairs)
    metric_pairs = zip(whole_metrics, part_metrics, strict=True)
    effects.metrics_couple = any(differ(*pair, 10 * tolerance) for pair in metric_pairs)
    return effects


def effects_on_custom_step(caller: StepCaller, watched: list[tf.Variable], sample: Batch) -> SplitEffects:
    """Try a model's own train_step whole and split. `watched` are the variables that it may assign by itself."""
    model, size, tolerance = caller.model, len(sample.weights), _tolerance(caller.model)
    trackers = mean_trackers(model)

    def run(rows: slice) -> _StepRun:
        gradients: list[np.ndarray] = []
        for tracker in trackers:
            tracker.reset_state()
        batch = as_tensors(sample, rows)
        with preserving(watched):
            logs = caller.train(batch, 1.0, lambda apply: gradients.append(_flattened(apply.gradients)))
            numbers = {name: np.mean(value) for name, value in logs.items() if not isinstance(value, dict)}
            tracked = {id(tracker): float(tracker.result()) for tracker in trackers}
            return _StepRun(dict(enumerate(gradients)), numbers, tracked, dict(enumerate(values_of(watched))))

    with trial(model, [*model.weights, *watched]), alike_for_all_examples(model):
        _shake(model)
        whole, parts = run(slice(None)), list(map(run, _uneven(size)))
    applies, logs, tracked, assigned = (
        {key: _kind(value, [part[key] for part in of_parts], size, tolerance) for key, value in of_whole.items()}
        for of_whole, *of_parts in zip(whole, *parts, strict=True)
    )
    sums = Sums(*({key for key, kind in kinds.items() if kind == "sum"} for kinds in (applies, logs, tracked)))
    causes = [] if all(applies.values()) else ["a loss in its train_step is no mean or sum over the examples"]
    if names := [watched[index].name for index, kind in assigned.items() if kind != "mean"]:
        causes.append(f"its train_step assigns {some(names, 3)} from the whole batch")
    return SplitEffects(incurable=causes, sums=sums)


def _kind(whole: Any, parts: list[Any], size: int, tolerance: float) -> Literal["mean", "sum"] | None:
    """How a value of the whole sample follows from those of its uneven parts, if it does."""
    fractions = [len(range(size)[rows]) / size for rows in _uneven(size)]
    if not differ(whole, sum(part * fraction for part, fraction in zip(parts, fractions, strict=True)), tolerance):
        return "mean"
    return None if differ(whole, sum(parts), tolerance) else "sum"


def _flattened(tensors: Iterable[Any]) -> np.ndarray:
    flat = [np.ravel(tf.cast(tf.convert_to_tensor(tensor), tf.float32)) for tensor in tensors]
    return np.concatenate(flat) if flat else np.zeros(0)


def _state_changers(model: keras.Model, forward: Callable[[], Any]) -> list[str]:
    layers = keras_compat.all_layers(model)
    others = [layer for layer in layers if not isinstance(layer, keras.layers.BatchNormalization)]
    owned = [(layer, variable) for layer in others for variable in keras_compat.own_variables(layer)]
    before = values_of([variable for _, variable in owned])
    with preserving(model.weights):
        forward()
        changed = [pair for pair, old in zip(owned, before, strict=True) if not np.array_equal(pair[1].numpy(), old)]
    # A layer may change the weights of one that it wraps, and then its own state is the better clue.
    culprits = [layer for layer, variable in changed if not variable.trainable] or [layer for layer, _ in changed]
    names = [f"{type(layer).__name__} {layer.name!r}" for layer in dict.fromkeys(culprits)]
    return [f"the {name} changes its state with every call" for name in names]


def _shake(model: keras.Model) -> None:
    """Add noise to the weights, since those that start at zero would hide what later steps do."""
    random = np.random.RandomState(0)
    for weight in model.trainable_weights:
        values = np.asarray(weight.numpy(), np.float32)
        weight.assign((values + random.normal(0, 0.1 * (values.std() or 1), values.shape)).astype(np.float32))


def _uneven(size: int) -> list[slice]:
    """Cut the examples into two unequal parts. Sizes are even where possible, for a model that takes pairs."""
    cut = max(size // 6 * 2, 1)
    return [slice(0, cut), slice(cut, size)]


def _tolerance(model: keras.Model) -> float:
    return 2e-2 if is_coarse(model) else 1e-4
