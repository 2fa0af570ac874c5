"""A Keras model seen as a mapping of named inputs to named outputs, whatever structure it was written with."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.console import counted, some
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.inputs import Input, by_column, column_inputs
from tapetrain.base.names import serving_name, split_of_key
from tapetrain.base.runtime import keras, tf
from tapetrain.base.variables import preserving
from tapetrain.program.activations import final_activation


@dataclass(frozen=True)
class Compiled:
    """What the model's `compile` call said about one output."""

    loss: Any = None
    weight: float | None = None
    metrics: tuple[Any, ...] = ()


class Network:
    def __init__(
        self,
        model: keras.Model,
        inputs: dict[str, Input],
        labels: Collection[str],
        sample: dict[str, np.ndarray],
        rows: int | None = None,
    ) -> None:
        """`rows` is the one batch size that a model with stateful layers takes."""
        self.model, self.inputs, self.sample, self.rows = model, inputs, sample, rows
        self.signature = {name: tf.TensorSpec((rows, *spec.shape), spec.dtype, name) for name, spec in inputs.items()}
        shapes = ", ".join(f"{name!r} of shape {spec.shape} and type {spec.dtype}" for name, spec in inputs.items())
        with blaming(f"The model cannot take examples of {shapes}"):
            self._bind_inputs(sample)
            infer = tf.function(self._infer, autograph=False)
            self.infer = infer.get_concrete_function(self.signature)
            with self.keeping_states():
                by_name = self.infer(sample)
        self._values = {name: values.numpy() for name, values in by_name.items()}
        self.output_size = sum(math.prod(values.shape[1:]) for values in self._values.values())  # Per example.
        traced = self.infer.structured_outputs.values()
        self.outputs_vary = not all(output.shape[1:].is_fully_defined() for output in traced)
        self.pair(labels)

    def _infer(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Call the model outside training, and note whether it has penalties and which outputs have logits."""
        outputs = self.outputs(inputs, training=False)
        self.has_penalties = bool(self.model.losses)
        self.with_logits = {name for name, output in outputs.items() if keras_compat.logits_of(output) is not None}
        return outputs

    def pair(self, labels: Collection[str]) -> None:
        """Give each head an output. With no labels, each output is a head, under the name that it is served with."""
        names = self._output_names
        compiled = {name: _compiled_for(self.model, name, self._keras_order) for name in names}
        with_loss = [name for name in names if compiled[name].loss is not None]
        candidates = with_loss if len(with_loss) == len(labels) else names
        self.output_of = _pair("output", candidates, list(labels)) if labels else {serving_name(n): n for n in names}
        self.heads = tuple(labels)
        rows = len(next(iter(self.sample.values())))
        self.other_outputs = {}  # Those with a row per example that are no head, by their served names.
        for name in names:
            if name not in self.output_of.values() and self._values[name].shape[:1] == (rows,):
                served = serving_name(name)
                self.other_outputs[f"{served}_output" if served in labels else served] = name
        self.sample_shapes = {head: self._values[name].shape for head, name in self.output_of.items()}
        self.compiled = {head: compiled[name] for head, name in self.output_of.items()}
        traced = self.infer.structured_outputs
        activations = {name: final_activation(traced[name], self._values[name]) for name in self.output_of.values()}
        self.activations = {head: activations[name] for head, name in self.output_of.items()}
        per_output = isinstance(keras_compat.compile_arguments(self.model).get("loss"), dict | list | tuple)
        if per_output and (unlabelled := [name for name in with_loss if name not in self.output_of.values()]):
            raise InputError(
                f"The model is compiled with a loss for {some(unlabelled)}, which has no labels. Set label_keys."
            )

    def __call__(self, inputs: dict[str, tf.Tensor], training: bool) -> dict[str, tf.Tensor]:
        return self.by_head(self.outputs(inputs, training))

    def by_head(self, outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {head: outputs[name] for head, name in self.output_of.items()}

    def to_serve(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Run the model outside training, and give the heads' outputs and then the others."""
        outputs = self.outputs(inputs, training=False)
        return self.by_head(outputs) | {served: outputs[name] for served, name in self.other_outputs.items()}

    def packed_outputs(self, by_name: dict[str, Any]) -> Any:
        """Arrange values in the structure that the model returns, with None for an output that has no value."""
        return keras.tree.map_structure(by_name.get, self._structure)

    def packed_labels(self, labels: dict[str, tf.Tensor]) -> Any:
        """Arrange the labels as `fit` would be given them."""
        if len(labels) <= 1 and not (isinstance(self._structure, dict) and len(self._structure) == 1):
            return next(iter(labels.values()), None)
        if not self.heads:
            return labels or None
        packed = self.packed_outputs({self.output_of[head]: values for head, values in labels.items()})
        return {name: y for name, y in packed.items() if y is not None} if isinstance(packed, dict) else packed

    def keeping_states(self) -> AbstractContextManager[None]:
        """Restore the states of stateful layers on leaving, since every call changes them."""
        return preserving(recurrent_states(self.model))

    def predict(self, inputs: dict[str, np.ndarray]) -> dict[str, tf.Tensor]:
        """Run the model outside training, through a graph that is traced once."""
        with self.keeping_states():
            return self.by_head(self.infer(inputs))

    def mask_of(self, head: str, inputs: dict[str, np.ndarray]) -> np.ndarray | None:
        """The Keras mask on a head's output. TensorFlow drops the rest of the model from this graph."""
        masked = tf.function(lambda given: keras_compat.mask_of(self(given, training=False)[head]), autograph=False)
        mask = masked(inputs)
        return None if mask is None else mask.numpy().astype(bool)

    @property
    def layers(self) -> list[keras.Layer]:
        """All the model's layers, however deeply nested."""
        return keras_compat.all_layers(self.model)

    @cached_property
    def is_random(self) -> bool:
        """Whether the model draws random numbers outside training too, as a VAE does."""
        used = operations(self.infer.graph.as_graph_def())
        return any("Random" in name or "TruncatedNormal" in name for name in used)

    @property
    def has_state(self) -> bool:
        """Whether a call outside training changes a variable, as a stateful RNN's does."""
        return changes_variables(self.infer.graph.as_graph_def())

    def outputs(self, inputs: dict[str, tf.Tensor], training: bool) -> dict[str, tf.Tensor]:
        outputs = self.model(self.packed_inputs(inputs), training=training)
        if isinstance(outputs, dict):
            declared = getattr(self.model, "output", None)
            named = {key: outputs[key] for key in (declared if isinstance(declared, dict) else outputs)}
        else:
            flat = keras.tree.flatten(outputs)
            names = getattr(self.model, "output_names", None) or [f"output_{index}" for index in range(len(flat))]
            unique = [f"{name}_{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]
            named = dict(zip(unique, flat, strict=True))
        if not all(map(tf.is_tensor, named.values())):
            raise InputError("The model's outputs are nested. Return one tensor, a list or a flat dict of them.")
        self._output_names = list(named)
        if isinstance(outputs, dict):
            self._structure, self._keras_order = {key: key for key in named}, sorted(named)
        else:
            self._structure, self._keras_order = keras.tree.pack_sequence_as(outputs, list(named)), list(named)
        return named

    def _bind_inputs(self, sample: dict[str, np.ndarray]) -> None:
        model, names = self.model, list(self.inputs)
        if isinstance(model, keras.Sequential) and not model.built and len(names) == 1:
            model.build((self.rows, *self.inputs[names[0]].shape))
        declared = getattr(model, "inputs", None)
        if not declared:
            self._bind_subclassed(sample)
            return
        structure = declared[0] if isinstance(model, keras.Sequential) else model.input
        tensors = dict(structure) if isinstance(structure, dict) else {tensor.name: tensor for tensor in declared}
        takes_columns = self._takes_columns(list(tensors))
        given = column_inputs(self.inputs) if takes_columns else self.inputs
        self.declared = {key: tensors[name] for key, name in _pair("input", list(tensors), list(given)).items()}
        for key, tensor in self.declared.items():
            _check_shape(key, given[key].shape, tensor)
        key_of = {id(tensor): key for key, tensor in self.declared.items()}
        keys = keras.tree.map_structure(lambda tensor: key_of[id(tensor)], structure)
        arranged = partial(by_column, self.inputs) if takes_columns else dict
        self.packed_inputs = lambda inputs: keras.tree.map_structure(arranged(inputs).__getitem__, keys)

    def _takes_columns(self, names: list[str]) -> bool:
        """Whether a model has an input for each column of a table, as opposed to one for each type of column."""
        columns = {name.lower() for name in column_inputs(self.inputs)}
        if not columns or set(names) == set(self.inputs):
            return False
        is_named = any(serving_name(name).lower() in columns for name in names)
        return is_named or len(names) == len(columns) != len(self.inputs)

    def _by_name(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The inputs, and each column of a table under its own name too."""
        return inputs | by_column(self.inputs, inputs)

    def _bind_subclassed(self, sample: dict[str, np.ndarray]) -> None:
        """Find by trial how a model that declares no inputs takes them: several by name first, then as a list."""
        self.declared = {}
        names = list(self.inputs)
        tensors = {name: tf.constant(array) for name, array in sample.items()}
        if len(names) > 1:
            with suppress(KeyError, TypeError, ValueError), keras_compat.unbuilt_if_failing(self.model):
                self.model(self._by_name(tensors))
                self.packed_inputs = self._by_name
                return
        self.packed_inputs = lambda inputs: [inputs[name] for name in names] if len(names) > 1 else inputs[names[0]]
        try:
            with keras_compat.unbuilt_if_failing(self.model):
                self.model(self.packed_inputs(tensors))
        except (KeyError, TypeError, ValueError) as error:
            if not column_inputs(self.inputs):
                raise
            self.packed_inputs = self._by_name  # It may look a table's columns up by name.
            try:
                self.model(self.packed_inputs(tensors))
            except (KeyError, TypeError, ValueError):
                raise error from None
        for layer in stateful_layers(self.model):
            layer.reset_state()


def stateful_layers(model: keras.Model) -> list[keras.layers.RNN]:
    return [layer for layer in keras_compat.all_layers(model) if isinstance(layer, keras.layers.RNN) and layer.stateful]


def recurrent_states(model: keras.Model) -> list[keras.Variable]:
    """The states of the stateful layers. They are not among a model's weights."""
    return keras.tree.flatten([layer.states for layer in stateful_layers(model) if layer.built])


def operations(graph: tf.compat.v1.GraphDef) -> set[str]:
    bodies = (graph.node, *(function.node_def for function in graph.library.function))
    return {node.op for nodes in bodies for node in nodes}


def changes_variables(graph: tf.compat.v1.GraphDef) -> bool:
    return any(name.startswith(("Assign", "ResourceScatter")) for name in operations(graph))


def _compiled_for(model: keras.Model, output: str, outputs: list[str]) -> Compiled:
    """Pick one output's part of the arguments. `outputs` are in Keras's order, which for a dict is sorted."""
    config = keras_compat.compile_arguments(model)

    def of_output(key: str) -> Any:
        value = config.get(key)
        if isinstance(value, dict):
            if unknown := [name for name in value if name not in outputs]:
                raise InputError(
                    f"The model is compiled with {key} for {some(unknown)}, but its outputs are {some(outputs)}."
                )
            return value.get(output)
        if isinstance(value, list | tuple) and len(value) == len(outputs):
            return value[outputs.index(output)]
        return value

    metrics = keras.tree.flatten([of_output("metrics"), of_output("weighted_metrics")])
    return Compiled(of_output("loss"), of_output("loss_weights"), tuple(m for m in metrics if m is not None))


def _pair(side: str, names: list[str], keys: list[str]) -> dict[str, str]:
    """Give each key one of the model's names: the same name where there is one, else the next in order."""
    by_plain = {serving_name(split_of_key(name)[1]).lower(): name for name in names}
    matched = {key: key if key in names else by_plain.get(key.lower()) for key in keys}
    # Outputs that no label names may be left over, once every label has found its own.
    if len(names) != len(keys) and not (side == "output" and all(matched.values())):
        setting = "input_keys" if side == "input" else "label_keys"
        raise InputError(
            f"The model has {counted(len(names), side)} ({some(names)}), but the data gives "
            f"{len(keys)} ({some(keys)}). Set {setting} to one key for each."
        )
    rest = (name for name in names if name not in matched.values())
    return {key: name or next(rest) for key, name in matched.items()}


def _check_shape(key: str, shape: tuple[int | None, ...], tensor: Any) -> None:
    expected = tuple(tensor.shape[1:])
    # Keras adds or drops a last axis of one by itself.
    fits = any(
        len(ours) == len(expected) and all(size in (None, own) for size, own in zip(expected, ours, strict=True))
        for ours in (shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape)
    )
    if not fits:
        raise InputError(
            f"The model's input {tensor.name!r} expects examples of shape {expected}, but {key!r} has {shape}. "
            f"spec.inputs[{key!r}].shape gives the data's shape."
        )
