"""TensorFlow Serving's REST interface has no uint16."""

import keras
import numpy as np
import tensorflow as tf

from support import started
from tapetrain.serving.export import Exporter


def test_a_uint16_input_is_also_served_as_int32(tmp_path):
    def build():
        return keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(1e-5), keras.layers.Dense(1, "sigmoid")])

    x = np.array([[0, 65535], [40000, 7]], np.uint16)
    run = started(build, {"X": x, "y": [0, 1]})
    loaded = tf.saved_model.load(str(Exporter(run.served, {}, tmp_path).export()))
    for name, dtype in (("serving_default", tf.uint16), ("serving_rest", tf.int32)):
        signature = loaded.signatures[name]
        assert signature.structured_input_signature[1]["X"].dtype == dtype
        np.testing.assert_allclose(
            signature(X=tf.cast(x, dtype))["y"], run.trainer.model(x.astype(np.float32)), atol=1e-6
        )
