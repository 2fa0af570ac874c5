"""What layers need under XLA: a check of an Embedding's tokens, and random numbers that are fast on a CPU."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import tokens


class CompiledLayers:
    """XLA reads a token past a table's end as another, and drops assertions. So the graph notes it in a variable."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self._embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        self._unknown_tokens = tf.Variable(tf.zeros(len(self._embeddings)), trainable=False)  # For each layer.
        self._is_in_use = False

    @contextmanager
    def traced(self) -> Iterator[None]:
        self._is_in_use = bool(self._embeddings)
        with ExitStack() as stack:
            stack.enter_context(tokens.checked(self._note))
            if not keras_compat.sees_gpu():
                stack.enter_context(keras_compat.compiling_threefry())
            yield

    def check_tokens(self) -> None:
        """Raise if a step since the last check has looked up a token that its table lacks."""
        for copy in getattr(self._unknown_tokens, "values", [self._unknown_tokens]) if self._is_in_use else ():
            for layer, count in zip(self._embeddings, copy.numpy(), strict=True):
                if count:
                    raise InputError(tokens.complaint(layer))

    def _note(self, layer: keras.layers.Embedding, are_known: tf.Tensor) -> tf.Operation:
        if keras_compat.in_nested_function():  # The export could reuse such a trace, and lacks the variable.
            return tf.no_op()
        counts = tf.where(are_known, 0.0, [float(embedding is layer) for embedding in self._embeddings])
        return self._unknown_tokens.assign_add(counts, read_value=False)
