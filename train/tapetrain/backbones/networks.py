"""DINOv2 and ResNet in plain Keras layers, which take the publishers' PyTorch weights.

See Oquab et al., "DINOv2", 2023, and He et al., "Deep Residual Learning for Image Recognition", 2015.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from tapetrain.backbones.published import LAYER_PREFIX, Weights
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras

layers, ops = keras.layers, keras.ops
_MEAN, _SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # Of ImageNet.
_PATCH, _WIDTH, _HEADS = 14, 384, 6


class _Loader:
    """Calls layers, and gives them their weights."""

    def __init__(self, weights: Weights) -> None:
        self._tensors = load_file(weights.file) if weights.file else {}
        self.unused = {key for key in self._tensors if not key.startswith("fc.") and "num_batches" not in key}
        self.unused.discard("embeddings.mask_token")

    def __call__(
        self, layer: Any, inputs: list[Any], keys: list[str], arrange: Callable[..., Any] | None = None
    ) -> Any:
        outputs = layer(*inputs)
        if self._tensors:
            values = [self._tensors[key].astype(np.float32) for key in keys]
            self.unused -= set(keys)
            # PyTorch has a kernel's outputs first, and then its inputs.
            values = (
                arrange(*values) if arrange else [it.transpose(2, 3, 1, 0) if it.ndim == 4 else it.T for it in values]
            )
            layer.set_weights([it.reshape(weight.shape) for it, weight in zip(values, layer.weights, strict=True)])
        return outputs

    def with_bias(self, layer: Any, x: Any, name: str) -> Any:
        return self(layer, [x], [f"{name}.weight", f"{name}.bias"])


def build(weights: Weights, size: tuple[int, int], trainable: bool) -> keras.Model:
    """A model from pixels of 0 to 255, of this height and width, to a row of features."""
    pixels, load = keras.Input((*size, 3)), _Loader(weights)
    x = layers.Rescaling((1 / 255 / _SPREAD).tolist(), (-_MEAN / _SPREAD).tolist())(pixels)
    features = _dinov2(x, load) if weights.name == "dinov2-small" else _resnet(x, load, weights.name == "resnet50")
    if load.unused:
        raise InputError(f"{weights.file} holds more than {weights.name} has, such as {min(load.unused)!r}.")
    model = keras.Model(pixels, features, name=LAYER_PREFIX + weights.name)
    set_trainable(model, trainable)
    return model


def set_trainable(backbone: keras.Model, trainable: bool) -> None:
    backbone.trainable = trainable
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):  # Small batches of new pictures would spoil its statistics.
            layer.trainable = False


def _resnet(x: Any, load: _Loader, has_bottlenecks: bool) -> Any:
    def convolved(x: Any, convolution: str, norm: str, filters: int, size: int, stride: int) -> Any:
        # At a stride of 2, PyTorch pads both sides, and Keras's "same" only one.
        x = layers.ZeroPadding2D(size // 2)(x) if stride > 1 and size > 1 else x
        layer = layers.Conv2D(filters, size, stride, "valid" if stride > 1 else "same", use_bias=False)
        x = load(layer, [x], [f"{convolution}.weight"])
        keys = [f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        return load(layers.BatchNormalization(epsilon=1e-5), [x], keys)

    x = layers.ReLU()(convolved(x, "conv1", "bn1", 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate((3, 4, 6, 3) if has_bottlenecks else (2, 2, 2, 2)):
        for block in range(blocks):
            name, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            plain = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            inner = x
            for number, shape in enumerate(bottleneck if has_bottlenecks else plain, 1):
                inner = layers.ReLU()(inner) if number > 1 else inner
                inner = convolved(inner, f"{name}.conv{number}", f"{name}.bn{number}", *shape)
            if stride > 1 or inner.shape[-1] != x.shape[-1]:
                x = convolved(x, f"{name}.downsample.0", f"{name}.downsample.1", inner.shape[-1], 1, stride)
            x = layers.ReLU()(layers.Add()([x, inner]))
    return layers.GlobalAveragePooling2D()(x)


def _dinov2(x: Any, load: _Loader) -> Any:
    """The features are those of the class token."""
    if min(x.shape[1:3]) < _PATCH:
        raise InputError(f"DINOv2 needs an image_size of at least {_PATCH}.")
    x = load.with_bias(layers.Conv2D(_WIDTH, _PATCH, _PATCH), x, "embeddings.patch_embeddings.projection")
    _, rows, columns, _ = x.shape
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((rows * columns, _WIDTH))(x))

    def resized(positions: np.ndarray, token: np.ndarray) -> list[np.ndarray]:
        side = int(np.sqrt(positions.shape[1] - 1))
        grid = positions[0, 1:].reshape(side, side, -1)
        grid = np.einsum("ra,cb,abw->rcw", _bicubic(side, rows), _bicubic(side, columns), grid, optimize=True)
        return [np.concatenate([positions[0, :1] + token[0], grid.reshape(-1, _WIDTH)])]

    # A Dense layer on a constant is the stock layer that holds a plain table of weights.
    table = layers.Dense(x.shape[1] * _WIDTH, use_bias=False)
    keys = ["embeddings.position_embeddings", "embeddings.cls_token"]
    x = layers.Add()([x, layers.Reshape(x.shape[1:])(load(table, [ops.ones_like(x[:, 0, :1])], keys, resized))])
    for number in range(12):
        x = _transformer_block(x, load, f"encoder.layer.{number}")
    return load.with_bias(layers.LayerNormalization(epsilon=1e-6), x[:, 0], "layernorm")


def _transformer_block(x: Any, load: _Loader, name: str) -> Any:
    def added(x: Any, change: Any, scale: str) -> Any:
        return layers.Add()([x, load(layers.EinsumDense("btw,w->btw", x.shape[1:]), [change], [f"{name}.{scale}"])])

    inner = load.with_bias(layers.LayerNormalization(epsilon=1e-6), x, f"{name}.norm1")
    x = added(x, _attention(inner, load, f"{name}.attention"), "layer_scale1.lambda1")
    inner = load.with_bias(layers.LayerNormalization(epsilon=1e-6), x, f"{name}.norm2")
    inner = load.with_bias(layers.Dense(4 * _WIDTH, "gelu"), inner, f"{name}.mlp.fc1")
    return added(x, load.with_bias(layers.Dense(_WIDTH), inner, f"{name}.mlp.fc2"), "layer_scale2.lambda1")


def _attention(x: Any, load: _Loader, name: str) -> Any:
    """This avoids MultiHeadAttention, whose frozen weights are trainable again once a model is loaded."""
    parts = (load.with_bias(layers.Dense(_WIDTH), x, f"{name}.attention.{part}") for part in ("query", "key", "value"))
    query, key, value = (layers.Reshape((x.shape[1], _HEADS, _WIDTH // _HEADS))(part) for part in parts)
    attended = layers.Reshape(x.shape[1:])(ops.dot_product_attention(query, key, value))
    return load.with_bias(layers.Dense(_WIDTH), attended, f"{name}.output.dense")


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix that resizes an axis as PyTorch does. Its cubic has the coefficient -0.75, and TensorFlow's -0.5."""
    centres, matrix = (np.arange(new) + 0.5) * old / new - 0.5, np.zeros((new, old))
    for offset in range(-1, 3):
        places = np.floor(centres).astype(int) + offset
        d = np.abs(centres - places)
        shares = np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d**3 - 5 * d**2 + 8 * d - 4))
        np.add.at(matrix, (np.arange(new), places.clip(0, old - 1)), shares)
    return matrix
