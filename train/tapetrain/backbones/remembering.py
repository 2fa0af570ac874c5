"""On a CPU, a frozen backbone is nearly all of a job's work. So each picture's features are computed only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tapetrain import keras_compat
from tapetrain.backbones.published import BACKBONES, LAYER_PREFIX
from tapetrain.base.hardware import host_memory_bytes
from tapetrain.base.runtime import keras, tf

_MEMORY_SHARE = 0.05
_is_on = ContextVar("remembering", default=True)


def _is_a_backbone(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and layer.name in [LAYER_PREFIX + name for name in BACKBONES]


def backbones_in(model: keras.Model) -> list[keras.Model]:
    return [layer for layer in keras_compat.all_layers(model) if _is_a_backbone(layer)]


def remember_in(model: keras.Model) -> None:
    for backbone in backbones_in(model):
        if not backbone.trainable_weights and "call" not in vars(backbone):
            remember_features(backbone)


@contextmanager
def switched_off() -> Iterator[None]:
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def remember_features(backbone: keras.Model) -> None:
    """Keep the features in a table, by a hash of the pixels. Each picture runs alone, so its batch changes no bit."""
    stock, (_, *shape), (_, width) = backbone.call, backbone.input.shape, backbone.output.shape
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, tf.fill([width], float("nan")))
    most = int(_MEMORY_SHARE * host_memory_bytes()) // (4 * width)

    @tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
    def of_one(pixels: tf.Tensor) -> tf.Tensor:
        return tf.cast(stock(pixels[None], training=False)[0], tf.float32)

    def call(pixels: Any, *others: Any, **options: Any) -> tf.Tensor:
        if not _is_on.get() or backbone.trainable_weights or not tf.is_tensor(pixels):
            return stock(pixels, *others, **options)
        pixels = tf.cast(pixels, tf.float32)
        # A resume and the trials of a model replace its weights.
        keys = tf.bitwise.bitwise_xor(_hashes(pixels), _hashes(tf.convert_to_tensor(backbone.weights[0])[None]))
        known = table.lookup(keys)
        new = tf.where(tf.math.is_nan(known[:, 0]))
        found = tf.map_fn(of_one, tf.gather_nd(pixels, new), fn_output_signature=tf.TensorSpec([width]))
        room = tf.maximum(most - table.size(), 0)
        with tf.control_dependencies([] if tf.executing_eagerly() else [found]):
            table.insert(tf.gather_nd(keys, new)[:room], found[:room])
        features = tf.ensure_shape(tf.tensor_scatter_nd_update(known, new, found), (None, width))
        return tf.cast(tf.stop_gradient(features), backbone.output.dtype)

    backbone.call = call


def _hashes(rows: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(rows), tf.int64)
