"""The backbones in Keras layers, with downloaded weights, against their publishers' own code.

reference.npz holds the features of `pattern` from transformers 5.27.1 (DINOv2) and timm 1.0.32, under PyTorch 2.14.1.
"""

from pathlib import Path

import numpy as np
import pytest

from tapetrain.backbones import networks, published, remembering
from tapetrain.base.runtime import tf

REFERENCE = np.load(Path(__file__).with_name("reference.npz"))


def pattern(height, width):
    y, x = np.mgrid[:height, :width]
    return np.stack([(x * 3 + y * 5 + 40 * c + (x * y) % (17 + c) * 7) % 256 for c in range(3)], -1)[None] * 1.0


@pytest.mark.processes
@pytest.mark.parametrize("name", published.BACKBONES)
@pytest.mark.parametrize("size", [(224, 224), (137, 236)])
def test_features_equal_the_publishers(name, size):
    weights = published.find_weights(name)
    assert published.find_weights(str(weights.file.parent)).name == name
    found = networks.build(weights, size, trainable=False)(pattern(*size))
    np.testing.assert_allclose(found[0], REFERENCE[f"{name} {size[0]}x{size[1]}"], atol=1e-3, rtol=0)


def test_remembered_features_are_computed_once_and_follow_the_weights():
    backbone = networks.build(published.Weights("resnet18", None), (16, 16), trainable=False)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3)).astype(np.float32)
    expected, stock, calls = backbone(pixels), backbone.call, tf.Variable(0)

    def counted(x, **options):
        calls.assign_add(1)
        return stock(x, **options)

    backbone.call = counted
    remembering.remember_features(backbone)
    call = tf.function(backbone)
    call(pixels[:2])
    np.testing.assert_allclose(call(pixels[::-1]), expected[::-1], rtol=1e-4, atol=1e-5)
    assert calls.numpy() == 4
    backbone.weights[0].assign(2 * backbone.weights[0])
    np.testing.assert_allclose(call(pixels), 2 * expected, rtol=1e-4, atol=1e-5)
