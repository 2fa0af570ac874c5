"""What an export holds: a network, the activations that its heads still need, and perhaps a model's parts."""

import re
from dataclasses import dataclass, field, replace
from itertools import chain, starmap

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input
from tapetrain.base.names import serving_name
from tapetrain.base.runtime import keras, tf
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.prepared import Data
from tapetrain.program.model_card import KnownHead, ModelCard
from tapetrain.program.network import Network
from tapetrain.program.outputs import HeadOutput, as_float32
from tapetrain.program.overrides import overrides
from tapetrain.program.program import Program
from tapetrain.program.quantiles import SUFFIX, Quantiles
from tapetrain.settings import Settings

_SAMPLE_SIZE = 16  # For an axis whose size a model leaves open.


@dataclass(frozen=True)
class ServedModel:
    model: keras.Model  # The whole model, for model.keras.
    network: Network  # What serving_default runs.
    heads: dict[str, HeadOutput] = field(default_factory=dict)
    parts: dict[str, Network] = field(default_factory=dict)  # More signatures, by the model's attribute.
    card: ModelCard = field(default_factory=ModelCard)
    least_values: dict[str, int] = field(default_factory=dict)  # Of each input of integers, in the training data.
    trained: Trained | None = None  # The record of the examples that it was trained on.
    quantiles: dict[str, Quantiles] = field(default_factory=dict)  # By head.

    def with_quantiles(self, inputs: dict[str, tf.Tensor], outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        served = self.served(outputs)
        return served | {name + SUFFIX: layer(inputs, served[name]) for name, layer in self.quantiles.items()}

    def served(self, outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        heads = self.heads
        return {name: heads[name].served(y) if name in heads else as_float32(y) for name, y in outputs.items()}

    def describe(self) -> str | None:
        if not self.parts:
            return None
        names = (name for name, part in self.parts.items() if part.model is self.network.model)
        default = next(names, "the model's call")
        return f"serving_default is {default}; also the signatures {', '.join(self.parts)}"


def served_model(program: Program, card: ModelCard, data: Data, settings: Settings, refits: bool) -> ServedModel:
    """`card` is the one that the model came with. With `refits`, it will also learn from the held-out examples."""
    if network := program.network:
        known = {
            network.output_of[name]: KnownHead(task=head.task, classes=list(head.classes), form=head.form)
            for name, head in program.format.scored_heads.items()
            if name in program.outputs
        }
        inputs = {
            name: described for name, described in data.inputs.items() if described.read_from or described.missing
        }
        card = card.model_copy(update={"heads": known, "inputs": inputs, "layout": data.train.layout})
        ranges = data.statistics["train"].ranges
        least = {name: ranges[name][0] for name in ranges if "int" in data.inputs[name].dtype}
        served = ServedModel(program.model, network, program.outputs, card=card, least_values=least)
    else:
        served = _with_parts(program.model, data.inputs, program.sample.inputs)
    trained = data.findings.trained_with_held_out if refits else data.findings.trained
    return replace(served, trained=trained, quantiles=_quantiles(served, data, settings))


def _quantiles(served: ServedModel, data: Data, settings: Settings) -> dict[str, Quantiles]:
    if not settings.quantiles:
        return {}
    heads = [output.head for output in served.heads.values() if output.head.task == "regression"]
    if not heads:
        raise InputError("quantiles is set, but no head is a regression. Leave it out, or set task=regression.")
    if "validation" not in data.splits:
        console.warn("With no validation data, the quantiles come from the training errors, and may be too narrow.")
    return {head.name: Quantiles(head, settings.quantiles, data.inputs) for head in heads}


def _with_parts(model: keras.Model, inputs: dict[str, Input], sample: dict) -> ServedModel:
    """Export the inner models of one with its own train_step, whose `call` is missing or does not take the data."""
    inner = {serving_name(name): value for name, value in vars(model).items() if isinstance(value, keras.Model)}
    parts = {name: network for name, part in inner.items() if (network := _network(part, *_declared_inputs(part)))}
    candidates = [(model, part.inputs, part.sample) for part in parts.values() if overrides(model, "call")]
    candidates += [(part, inputs, sample) for part in inner.values()]
    for default in chain(starmap(_network, candidates), parts.values()):
        if default:
            return ServedModel(model, default, {}, parts)
    raise InputError("The model cannot be exported: it has no call method that takes the data, and holds no model.")


def _network(model: keras.Model, inputs: dict[str, Input], sample: dict) -> Network | None:
    """Bind the model to these inputs. None if there are none, or if it does not take them."""
    try:
        return Network(model, inputs, (), sample) if inputs else None
    except InputError:
        return None


def _declared_inputs(model: keras.Model) -> tuple[dict[str, Input], dict]:
    inputs, sample = {}, {}
    for index, tensor in enumerate(getattr(model, "inputs", None) or ()):
        # Keras numbers the names that it makes up, by what else the process has built.
        made_up = re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", tensor.name)
        name = ("inputs" if index == 0 else f"inputs_{index}") if made_up else serving_name(tensor.name)
        inputs[name] = Input(tuple(tensor.shape[1:]), "float32" if "float" in tensor.dtype else tensor.dtype)
        sample[name] = np.zeros((2, *(size or _SAMPLE_SIZE for size in inputs[name].shape)), inputs[name].dtype)
    return inputs, sample
