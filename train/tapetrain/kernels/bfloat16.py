"""Train a float32 model's convolutions in bfloat16. Its weights, its validation and its export stay float32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from tapetrain import keras_compat
from tapetrain.base.runtime import keras

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
# These stand between convolutions, and have no weights.
_TAKING_ANY_TYPE = ("Add", "ReLU", "MaxPooling", "SpatialDropout", "UpSampling", "ZeroPadding")


@contextmanager
def convolutions(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """A frozen convolution keeps float32: its outputs were fitted to as they are."""
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, _CONVOLUTIONS) and layer.trainable:
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "mixed_bfloat16"
            elif type(layer).__name__.startswith(_TAKING_ANY_TYPE):
                stack.enter_context(keras_compat.patched(layer, "autocast", False))
        yield
