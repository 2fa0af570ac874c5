"""Run the heads of Keras's MultiHeadAttention through attention.h. dense.py runs its projections."""

from collections.abc import Callable
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import library
from tapetrain.kernels.gradients import second_gradients, shaped_like

_MOST_SIZE = 64  # Of a head. For larger ones, TensorFlow's matrix products are as fast.


def eligible(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.MultiHeadAttention or layer.compute_dtype != "float32":
        return False
    return layer.built and keras_compat.attention_axes(layer) == (1,) and layer.key_dim <= _MOST_SIZE


def attend(
    layer: keras.layers.MultiHeadAttention,
    stock: Callable,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    attention_mask: Any = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    mask = None if attention_mask is None else tf.convert_to_tensor(attention_mask)
    is_one_mask_for_all_heads = mask is None or (mask.dtype == tf.bool and mask.shape.rank in (2, 3))
    # Keras would broadcast a batch of one, which the sizes show only if they are known.
    batches = {tensor.shape[0] for tensor in (query, key, value)}
    if query.shape.rank != 4 or not is_one_mask_for_all_heads or len(batches) > 1 or return_attention_scores:
        return stock(query, key, value, attention_mask, training, return_attention_scores, use_causal_mask)
    shape = tf.stack([tf.shape(query)[0], tf.shape(query)[1], tf.shape(key)[1]])
    if use_causal_mask:
        causal = tf.range(shape[1])[:, None] >= tf.range(shape[2])
        mask = causal if mask is None else mask & causal
    mask = tf.zeros(0, tf.bool) if mask is None else tf.broadcast_to(mask, shape)
    kept = tf.zeros(0)
    if layer.dropout:
        ones = tf.ones((shape[0], query.shape[2], shape[1], shape[2]))
        kept = keras_compat.attention_dropout(layer)(ones, training=training)
    # Where every key is masked, Keras weights all alike, but none on its path with dropout.
    outputs = library.operations().tapetrain_attention(query, key, value, mask, kept, float(not layer.dropout)).outputs
    return tf.ensure_shape(outputs, (*query.shape[:3], value.shape[3])), None


@tf.RegisterGradient("TapetrainAttention")
def _gradient(operation: tf.Operation, of_outputs: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor | None]:
    found = library.operations().tapetrain_attention_gradient(*operation.inputs, operation.outputs[1], of_outputs)
    return [*shaped_like(found, operation.inputs[:3]), None, None, None]


@tf.RegisterGradient("TapetrainAttentionGradient")
def _second_gradient(operation: tf.Operation, *of_gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    *inputs, mask, kept, if_all_masked, _, of_outputs = operation.inputs

    def standard(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        weights = tf.einsum("bqhi,bkhi->bhqk", queries, keys) * queries.shape[-1] ** -0.5
        if mask.shape.rank == 1:
            weights = tf.nn.softmax(weights)
        else:
            weights = tf.nn.softmax(tf.where(mask[:, None], weights, weights.dtype.min))
            weights *= tf.where(tf.reduce_any(mask[:, None], -1, keepdims=True), 1.0, if_all_masked)
        return [tf.einsum("bhqk,bkhi->bqhi", weights if kept.shape.rank == 1 else weights * kept, values)]

    of_inputs, of_given = second_gradients(standard, inputs, [of_outputs], of_gradients)
    return [*of_inputs, None, None, None, None, *of_given]
