"""Whether XLA compiles the training step. Neither a timing nor the epochs decide, so a resume chooses alike."""

import math

from tapetrain.base.runtime import keras
from tapetrain.data.streaming.loader import Loader
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.step import Step

_MICRO_BATCHES_THAT_REPAY_COMPILING = 100
_UPDATED_VALUES_THAT_REPAY_COMPILING = 4 * 10**7  # Parameters times micro-batches.
_FASTER_WITHOUT_ON_A_CPU = (
    *("Conv", "SeparableConv", "DepthwiseConv", "MultiHeadAttention"),
    *("MaxPooling", "UpSampling", "Resizing"),
)


def repays(learner: Learner, loader: Loader, step: Step) -> bool:
    batching = loader.batching
    micro_batches = batching.steps_per_epoch * batching.accumulation_steps
    parameters = sum(math.prod(variable.shape) for variable in learner.program.model.trainable_variables)
    is_long = (
        micro_batches >= _MICRO_BATCHES_THAT_REPAY_COMPILING
        or micro_batches * parameters >= _UPDATED_VALUES_THAT_REPAY_COMPILING
    )
    reads_text = any(described.dtype == "string" for described in loader.format.inputs.values())
    return is_long and has_one_shape(loader, step) and not reads_text and _suits_the_layers(learner)


def has_one_shape(loader: Loader, step: Step) -> bool:
    """Whether a full batch is one pass over micro-batches that are all alike, on one device."""
    return not loader.examples.ragged and loader.batching.even and loader.batching.replicas == 1 and step.passes == 1


def _suits_the_layers(learner: Learner) -> bool:
    layers = learner.layers
    if not learner.may_use_xla or any(isinstance(layer, keras.layers.RNN) for layer in layers):
        return False
    if not learner.devices.on_gpu and any(
        type(layer).__name__.startswith(_FASTER_WITHOUT_ON_A_CPU) for layer in layers
    ):
        return False
    if not any(isinstance(layer, keras.layers.Embedding) for layer in layers):
        return True
    # A user's own code may look tokens up where they are not checked, or in numbers that would make a gradient dense.
    # On a GPU, XLA's deterministic scatters may be slow, and have not been measured.
    return not learner.devices.on_gpu and (learner.program.built_in or all(map(_is_stock, layers)))


def _is_stock(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.layers.Lambda)
