"""An exported model, called through the signature that TensorFlow Serving calls."""

import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console, variables
from tapetrain.base.errors import InputError, first_line, is_out_of_memory, message_of_assertion
from tapetrain.base.inputs import Input
from tapetrain.base.runtime import quietly, tf
from tapetrain.data.streaming.batching import automatic_limit
from tapetrain.program.network import changes_variables
from tapetrain.serving.manifest import DEFAULT_SIGNATURE, MASK, MASKS_SIGNATURE, TYPES_SIGNATURE

_BYTES_FOR_TEXT = 2**15  # However short a text is, a model may turn it into a count for each term that it knows.


class Served:
    def __init__(self, version: Path, inputs: dict[str, Input], with_masks: bool = False) -> None:
        """`with_masks` adds the output HEAD/mask for each head whose positions the model masks."""
        self._inputs = inputs
        try:
            with quietly():
                self._loaded = tf.saved_model.load(str(version))  # Kept, because it owns the variables.
        except Exception as error:
            raise InputError(f"Cannot load the model in {version} ({first_line(error)}). Copy it again.") from None
        signatures = self._loaded.signatures
        best_first = [MASKS_SIGNATURE] * with_masks + [TYPES_SIGNATURE, DEFAULT_SIGNATURE]
        self._serve = next(signatures[name] for name in best_first if name in signatures)
        self._specs = self._serve.structured_input_signature[1]
        first_input = next(iter(self._specs.values()))
        self.rows: int | None = first_input.shape[0]  # Fixed for a stateful model.
        self._shapes = {}
        for name, output in sorted(self._serve.structured_outputs.items()):
            if output.shape.rank == 0:
                console.warn(f"The output {name!r} is one number per request, not per example, and is left out.")
            else:
                self._shapes[name] = () if output.shape.rank is None else tuple(output.shape)

    @property
    def outputs(self) -> list[str]:
        return [name for name in self._shapes if not name.endswith(MASK)]

    @cached_property
    def state(self) -> list[tf.Variable]:
        """The variables that a call may change, such as a stateful RNN's. Seeds are not among them."""
        if not changes_variables(self._serve.graph.as_graph_def()):
            return []
        return [variable for variable in self._serve.variables if variable.dtype.is_floating or variable.shape != (2,)]

    def forgetting(self) -> AbstractContextManager[None]:
        """Make the calls in this context leave the model's state as they found it."""
        return variables.preserving(self.state)

    def output_bytes(self, input_shapes: Mapping[str, tuple[int, ...]]) -> int:
        """The size of one example's outputs. An axis that varies is taken to be as long as the inputs' longest."""
        sizes = (zip(self._inputs[name].shape, shape, strict=True) for name, shape in input_shapes.items())
        longest = max((found for pairs in sizes for fixed, found in pairs if fixed is None), default=1)
        return 4 * sum(math.prod(size or longest for size in shape[1:]) for shape in self._shapes.values())

    def most_in_a_call(self, input_shapes: Mapping[str, tuple[int, ...]], input_bytes: int, given: int | None) -> int:
        """How many examples one call takes. Outputs count too, since 100,000 classes outweigh most inputs."""
        if any(column.type == "text" for described in self._inputs.values() for column in described.columns):
            input_bytes += _BYTES_FOR_TEXT
        return self.rows or given or automatic_limit(input_bytes + self.output_bytes(input_shapes))

    def __call__(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = {name: values.astype(self._inputs[name].numpy_dtype, copy=False) for name, values in inputs.items()}
        count = len(next(iter(request.values())))
        if self.rows and count < self.rows:
            filled = self({name: values[np.arange(self.rows) % count] for name, values in request.items()})
            return {name: values[:count] for name, values in filled.items()}
        try:
            tensors = {name: tf.constant(values, self._specs[name].dtype) for name, values in request.items()}
            answer = keras_compat.call_in_order(self._serve, tensors)
        except tf.errors.InvalidArgumentError as error:
            cause = re.sub(r"\{\{.*?\}\}", "", error.message).strip().splitlines()[0]  # Braces name graph nodes.
            cause = message_of_assertion(error.message) or cause
            raise InputError(
                f"The model refuses these examples: {cause}. Check them against its training data."
            ) from None
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(f"{count:,} examples at once do not fit the device. Lower --batch-size.") from None
        outputs = {name: answer[name].numpy() for name in self._shapes}
        for name, values in outputs.items():
            if values.shape[:1] != (count,):
                raise InputError(
                    f"The output {name!r} has the shape {values.shape} for {count:,} examples. "
                    "Export a model whose outputs have one row per example."
                )
        return outputs
