"""Which metrics a job has: those of the `metrics` setting, else the model's own, else the task's."""

from contextlib import suppress
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.console import some
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras
from tapetrain.metrics.choosing import choose_metrics
from tapetrain.metrics.model_metrics import ModelMetrics
from tapetrain.metrics.scorer import Scorer
from tapetrain.program.network import Compiled
from tapetrain.program.objective import ModelsOwnLoss, Outputs
from tapetrain.program.overrides import overrides
from tapetrain.program.program import Program, sample_outputs
from tapetrain.program.trials import trial
from tapetrain.settings import Settings


def scorer_for(program: Program, settings: Settings) -> Scorer:
    """Make the scorer of a model that has no train_step of its own."""
    model, network, objective, heads = program.model, program.network, program.objective, program.format.heads
    assert network and objective
    own = model_metrics_of(program)
    compiled: dict[str, Any] = {head: network.compiled.get(head, Compiled()).metrics for head in heads}
    has_own = any(keras_compat.compile_arguments(model).get(name) for name in ("metrics", "weighted_metrics"))
    if program.follows_fit and settings.metrics is None and (has_own or overrides(model, "compute_metrics")):
        _use_compiled_metrics(program, own)
        compiled = dict.fromkeys(heads, None) if has_own else compiled
    elif not program.handling.has_known_code:
        _use_trackers(program, own)
    logits = {name: output.missing_activation is not None for name, output in program.outputs.items()}
    named, shared = settings.per_head("metrics", heads), isinstance(settings.metrics, tuple)
    chosen = choose_metrics(heads, logits, compiled, named, shared)
    # Keras names a head's loss after its output.
    aliases = {f"{network.output_of[name]}_loss": f"{name}_loss" for name in program.outputs}
    return Scorer(heads, chosen, own, aliases, bool(objective.losses))


def model_metrics_of(program: Program) -> ModelMetrics:
    paired = {name: program.network.output_of[name] for name in program.outputs if program.network}
    several = len(program.format.heads) > 1
    return ModelMetrics(program.model, {output: f"{name}_" if several else "" for name, output in paired.items()})


def _use_compiled_metrics(program: Program, own: ModelMetrics) -> None:
    model, objective = program.model, program.objective
    assert objective
    batch, outputs = sample_outputs(program)
    with trial(model, model.weights), blaming("The model's metrics cannot run on a batch"):
        arguments = objective.keras_arguments(batch, outputs, training=True)
        _build_loss_trackers(program, batch, outputs)
        model.compute_metrics(*arguments)  # Builds them.
        own.metrics = _measured(program, keras_compat.metrics_of(model))
        own.train, others = own.logs_of(lambda: model.compute_metrics(*arguments))
    if unknown := others.keys() - {metric.name for metric in keras_compat.loss_trackers(model)}:
        raise InputError(
            f"compute_metrics returns {some(sorted(unknown))}, which is no metric's result. Track it with a Mean."
        )
    own.test, objective.update_metrics = own.train, model.compute_metrics


def _use_trackers(program: Program, own: ModelMetrics) -> None:
    model, objective = program.model, program.objective
    assert objective
    if isinstance(objective, ModelsOwnLoss):
        with trial(model, model.weights):
            _build_loss_trackers(program, *sample_outputs(program))
    own.metrics = _measured(program, keras_compat.metrics_of(model, compiled=False))
    own.train = own.test = own.logs_of(lambda: {metric.name: metric.result() for metric in own.metrics})[0]


def _build_loss_trackers(program: Program, batch: Batch, outputs: Outputs) -> None:
    """A model's own compute_loss may call the compiled losses, which make their trackers on the first call."""
    if isinstance(program.objective, ModelsOwnLoss):
        with suppress(Exception):  # A real fault shows when the loss is traced.
            program.objective.loss(batch, outputs, len(batch.weights), True)


def _measured(program: Program, metrics: list[keras.Metric]) -> list[Any]:
    """The metrics, without the trackers of losses that the job itself sums."""
    assert program.objective
    trackers = keras_compat.loss_trackers(program.model)
    ours = trackers if program.objective.losses else trackers[:1]
    return [metric for metric in metrics if not any(metric is tracker for tracker in ours)]
