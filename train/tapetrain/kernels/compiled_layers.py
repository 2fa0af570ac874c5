"""What layers need under XLA: a check of an Embedding's tokens, a loop over time, and fast random numbers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import tokens
from tapetrain.kernels.fused_layers import recurrent_for_xla


class CompiledLayers:
    """XLA reads a token past a table's end as another, and drops assertions. So the graph notes it in a variable."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._layers = layers
        self._embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        self._unknown_tokens = tf.Variable(tf.zeros(len(self._embeddings), tf.int64), trainable=False)  # 0 for none.
        self._is_in_use = False

    @contextmanager
    def traced(self) -> Iterator[None]:
        self._is_in_use = bool(self._embeddings)
        with ExitStack() as stack:
            stack.enter_context(tokens.checked(self._note))
            stack.enter_context(recurrent_for_xla(self._layers))
            if not keras_compat.sees_gpu():
                stack.enter_context(keras_compat.compiling_threefry())
            yield

    def check_tokens(self) -> None:
        """Raise if a step has looked up a token that its table lacks."""
        for copy in getattr(self._unknown_tokens, "values", [self._unknown_tokens]) if self._is_in_use else ():
            for layer, token in zip(self._embeddings, copy.numpy(), strict=True):
                if token:
                    cause = f"the token {token} is not in [0, {layer.input_dim}), the range of {layer.name!r}"
                    # As the assertion that XLA dropped would have, this marks the steps of the last call as spoilt.
                    failure = tf.errors.InvalidArgumentError(None, None, cause)
                    raise InputError(f"The model or its loss failed on a batch: {cause}.") from failure

    def _note(self, layer: keras.layers.Embedding, unknown: tf.Tensor) -> tf.Operation:
        if keras_compat.in_nested_function():  # The export could reuse such a trace, and lacks the variable.
            return tokens.asserted(layer, unknown)
        is_new = tf.constant([embedding is layer for embedding in self._embeddings]) & (unknown != 0)
        return self._unknown_tokens.assign(tf.where(is_new, unknown, self._unknown_tokens), read_value=False)
