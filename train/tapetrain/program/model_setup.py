"""From the settings and the checked data to a model that is known to fit them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tapetrain import keras_compat
from tapetrain.backbones import remembering
from tapetrain.backbones.published import DEFAULT, Weights, find_weights
from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.tasks import infer_heads
from tapetrain.kernels import cudnn, tokens
from tapetrain.program.model_source import BuiltModel, ModelSource
from tapetrain.program.network import Network, recurrent_states, stateful_layers
from tapetrain.program.overrides import overrides
from tapetrain.program.program import Program, bind
from tapetrain.program.spec import Spec
from tapetrain.settings import MODEL_PREFIX, Settings


def build_program(
    source: ModelSource, data: Data, settings: Settings, batching: Batching, resumes: bool
) -> tuple[BuiltModel, Program]:
    spec = spec_of(data, settings, needs_weights=not resumes)
    keras.utils.set_random_seed(settings.seed)
    with _computing_in(settings.precision):
        built = source.build(spec, data, settings)
        if not keras_compat.sees_gpu():
            remembering.remember_in(built.model)
        network = _network(built.model, data, settings, batching)
        if cudnn.drop_where_wrong(keras_compat.all_layers(built.model)):  # Only now is every model built.
            network = _network(built.model, data, settings, batching)
    program = bind(built, network, data, settings)
    for name in sorted(spec.params.unread):
        console.warn(f"The model never read the setting {MODEL_PREFIX}{name}.")
    if network:
        for split, statistics in data.statistics.items():
            tokens.check_ranges(network.declared, statistics.ranges, split)
    _check_precision(built.model, settings.precision)
    if program.objective and program.follows_fit:
        program.objective.validate_without_class_weights()
    return built, program


def spec_of(data: Data, settings: Settings, needs_weights: bool) -> Spec:
    """Without `needs_weights`, a backbone is not downloaded, and has random weights."""
    heads = cache(lambda: infer_heads(data.splits, data.statistics, settings)[0])

    def weights(name: str | None) -> Weights:
        return find_weights(name or settings.backbone or DEFAULT, needs_weights)

    return Spec(data.inputs, heads, settings.params, data.column_statistics, weights)


def _network(model: keras.Model, data: Data, settings: Settings, batching: Batching) -> Network | None:
    rows = _stateful_batch_size(model, data, settings, batching)
    own_step = overrides(model, "train_step")
    sample = BatchFormat(data.inputs, {}).of(data.train).sample(data.train, rows)
    if not (own_step or overrides(model, "compute_loss")):
        return Network(model, data.inputs, data.train.labels, sample.inputs, rows)
    try:
        network = Network(model, data.inputs, (), sample.inputs, rows)
    except InputError:
        if not own_step:
            raise
        return None  # Such as a GAN, whose own step calls its parts.
    try:
        network.pair(data.train.labels)
    except InputError:  # The model's own code knows what the labels are for.
        network.pair(())
    return network


def _stateful_batch_size(model: keras.Model, data: Data, settings: Settings, batching: Batching) -> int | None:
    if not (layers := stateful_layers(model)):
        return None
    size, declared = batching.batch_size, recurrent_states(model)
    needs = {
        "shuffle=false": data.order.shuffle == "false",
        "the whole batch as one micro-batch on one device": not (batching.splits or data.train.ragged),
        f"batch_size={declared[0].shape[0] if declared else size}": all(state.shape[0] == size for state in declared),
        "splits of whole batches, or drop_remainder": all(
            len(examples) % size == 0 or (batching.drop_remainder and len(examples) > size)
            for examples in data.splits.values()
        ),
        "no validation_split and no updates_per_batch": not settings.validation_split
        and settings.updates_per_batch == 1,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(
            f"{layers[0].name!r} is stateful: each batch continues the one before. That needs {' and '.join(unmet)}."
        )
    return size


@contextmanager
def _computing_in(precision: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    if precision.startswith("mixed"):
        keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _check_precision(model: keras.Model, precision: str) -> None:
    policies = {layer.dtype_policy.name for layer in keras_compat.all_layers(model)}
    if precision.startswith("mixed") and precision not in policies:
        raise InputError(
            f"precision={precision} applies while a model is built, and no layer of this one uses it. "
            "Pass a function that builds the model."
        )
