"""Stand-ins for the Keras operations that a CPU runs only with XLA or oneDNN. TensorFlow Serving may have neither."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf

Operation = Callable[..., tf.Tensor]


def plain_operations() -> AbstractContextManager[None]:
    """Trace convolutions with their channels last and one group at a time, and float16 means in float32."""
    return keras_compat.replacing_operations(
        conv=partial(_channels_last, _by_groups),
        conv_transpose=partial(_channels_last, _with_spread_kernel),
        depthwise_conv=partial(_channels_last, operator.call),
        separable_conv=partial(_channels_last, operator.call),
        mean=_mean,
    )


def _channels_last(convolve: Operation, stock: Operation, inputs: Any, data_format: str | None, **rest: Any) -> Any:
    inputs = keras.ops.convert_to_tensor(inputs)
    if (data_format or keras.config.image_data_format()) == "channels_last":
        return convolve(stock, inputs, data_format="channels_last", **rest)
    outputs = convolve(stock, keras.ops.moveaxis(inputs, 1, -1), data_format="channels_last", **rest)
    return keras.ops.moveaxis(outputs, -1, 1)


def _by_groups(stock: Operation, inputs: tf.Tensor, kernel: Any, **rest: Any) -> tf.Tensor:
    kernel = keras.ops.convert_to_tensor(kernel)
    channels = inputs.shape[-1]
    per_group = kernel.shape[-2]
    if channels in (None, per_group):
        return stock(inputs, kernel, **rest)
    if per_group == 1 and inputs.shape.rank <= 4 and len(set(tf.nest.flatten(rest["strides"]))) == 1:
        # One operation in place of hundreds.
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in rest.items()}
        return keras.ops.depthwise_conv(inputs, tf.reshape(kernel, [*kernel.shape[:-2], channels, -1]), **options)
    groups = zip(*(tf.split(tensor, channels // per_group, -1) for tensor in (inputs, kernel)), strict=True)
    return tf.concat([stock(*group, **rest) for group in groups], -1)


def _with_spread_kernel(stock: Operation, inputs: tf.Tensor, kernel: Any, dilation_rate: Any, **rest: Any) -> tf.Tensor:
    """Dilate a transposed convolution by putting zeros between its kernel's values."""
    kernel = keras.ops.convert_to_tensor(kernel)
    rates = [dilation_rate] * (kernel.shape.rank - 2) if isinstance(dilation_rate, int) else dilation_rate
    for axis, rate in enumerate(rates):
        if rate > 1:
            steps = tf.range((kernel.shape[axis] - 1) * rate + 1)
            padded = tf.concat([kernel, tf.zeros_like(kernel)], axis)
            kernel = tf.gather(padded, tf.where(steps % rate == 0, steps // rate, kernel.shape[axis]), axis=axis)
    return stock(inputs, kernel, dilation_rate=1, **rest)


def _mean(stock: Operation, x: Any, **rest: Any) -> tf.Tensor:
    if getattr(x, "dtype", None) != "float16":
        return stock(x, **rest)
    return tf.cast(stock(keras.ops.cast(x, "float32"), **rest), tf.float16)
