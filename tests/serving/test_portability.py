"""Exports against the trained models, in a process that has neither XLA nor oneDNN, as TensorFlow Serving may not."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.tensorflow.ops import nn

from simulated_gpu import simulated_gpu
from support import started, trained
from tapetrain import InputError
from tapetrain.kernels import portable
from tapetrain.serving.export import Exporter

FIRST = {"data_format": "channels_first"}
LIKE_SERVING = """
import ctypes, sys, pathlib, numpy as np, tensorflow as tf
# What TensorFlow Serving calls as it starts: tensorflow::DisableXlaCompilation().
library = ctypes.CDLL(str(pathlib.Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
library._ZN10tensorflow21DisableXlaCompilationEv()
for folder in sys.argv[1:]:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], f"{folder}/000000001").signature_def
        inputs, outputs = signature["serving_default"].inputs, signature["serving_default"].outputs
        np.save(folder, session.run(outputs["y"].name, {inputs["X"].name: np.load("x.npy")}))
"""
IMAGES = np.random.default_rng(0).normal(size=(4, 4, 6, 8)).astype(np.float32)
DATA = {"X": IMAGES, "y": np.linspace(0.1, 1, 4)}


def convolutions():
    """Each with the number of axes that it runs along."""
    return [
        (1, layers.Conv1D(8, 3, groups=2, padding="causal", dilation_rate=2)),
        (1, layers.Conv1D(8, 2, groups=4, strides=2, **FIRST)),
        (2, layers.Conv2D(16, 3, groups=8, padding="same", strides=2)),
        (2, layers.Conv2D(8, 2, groups=8, strides=(1, 2))),
        (2, layers.Conv2D(3, 2, **FIRST)),
        (2, layers.Conv2DTranspose(3, 3, strides=2, padding="same")),
        (2, layers.DepthwiseConv2D(2, **FIRST)),
        (2, layers.SeparableConv2D(3, 2, **FIRST)),
        (2, layers.MaxPooling2D(2, **FIRST)),
        (2, layers.AveragePooling2D(2)),
        (3, layers.Conv3D(4, 2, groups=2, **FIRST)),
        (3, layers.Conv3D(4, 2, dilation_rate=2)),
    ]


def every_kind():
    x = keras.Input(IMAGES.shape[1:])
    shaped = {1: layers.Reshape((4, 48))(x), 2: x, 3: layers.Reshape((4, 3, 4, 4))(x)}
    parts = [layers.Flatten()(layer(shaped[axes])) for axes, layer in convolutions()]
    parts.append(layers.GlobalAveragePooling2D()(x))
    return keras.Model(x, layers.Dense(1)(layers.Concatenate()(parts)))


def around(function):
    return lambda: keras.Sequential(
        [keras.Input(IMAGES.shape[1:]), layers.Lambda(function), layers.Flatten(), layers.Dense(1)]
    )


@pytest.mark.processes
def test_exports_answer_without_xla_or_onednn(monkeypatch):
    programs = {
        "float32": (every_kind, "float32"),
        "float16": (every_kind, "mixed_float16"),
        "own": (around(tf.function(tf.nn.gelu, jit_compile=True)), "float32"),
    }
    expected = {}
    for name, (build, precision) in programs.items():
        run = started(build, DATA, precision=precision)
        expected[name] = np.float32(run.trainer.model(IMAGES))
        Exporter(run.served, {}, Path(name)).export()
    np.save("x.npy", IMAGES)
    variables = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(
        [sys.executable, "-c", LIKE_SERVING, *programs], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1000:]
    for name, values in expected.items():
        np.testing.assert_allclose(np.load(f"{name}.npy"), values, atol=0.05 if "16" in name else 1e-5)


def test_with_a_gpu_in_sight_nothing_is_traced_channels_first_or_for_xla(monkeypatch):
    model = every_kind()
    monkeypatch.setattr(nn, "_cpu_only", lambda: False)
    with portable.plain_operations():
        graph = tf.function(model, autograph=False).get_concrete_function(IMAGES).graph.as_graph_def()
    assert not graph.library.function
    assert {node.op for node in graph.node if "data_format" in node.attr and b"NC" in node.attr["data_format"].s} <= {
        "BiasAdd"
    }


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "same", **FIRST},
        {"dilation_rate": (3, 2), "padding": "same"},
        {"dilation_rate": 2, **FIRST},
    ],
)
def test_a_transposed_convolution_that_only_a_gpu_trains_equals_xlas(options):
    layer = layers.Conv2DTranspose(3, (2, 3), **options)
    layer.build(IMAGES.shape)
    with portable.plain_operations():
        found = layer(IMAGES)
    np.testing.assert_allclose(found, tf.function(layer, jit_compile=True)(IMAGES), atol=1e-5)


def test_a_raw_channels_first_operation_is_refused_before_training(tmp_path):
    convolve = tf.function(lambda x: tf.nn.conv2d(x, tf.ones((1, 1, 4, 1)), 1, "SAME", "NCHW"), jit_compile=True)
    with pytest.raises(InputError, match="channels-first Conv2D"):
        Exporter(started(around(convolve), DATA).served, {}, tmp_path).check()


def shifted_tokens():
    """The data's check cannot see which tokens this Embedding gets."""
    ids = keras.Input((2,), dtype="int32")
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(layers.Embedding(5, 2, name="words")(ids + 1))))


def test_a_token_past_the_end_fails_where_a_gpu_would_give_zeros(monkeypatch):
    def gather_as_on_a_gpu(table, ids, axis):
        return tf.tensordot(tf.one_hot(ids, table.shape[0]), tf.convert_to_tensor(table), 1)

    monkeypatch.setattr("keras.src.ops.take", gather_as_on_a_gpu)
    data = {"X": np.arange(400, dtype=np.int32).reshape(-1, 2) % 4, "y": np.linspace(0, 1, 200)}
    data["X"][131, 1] = 4
    with simulated_gpu(), pytest.raises(InputError, match=r"5\W+is not in \[0, 5\), the range of .*words"):
        trained(shifted_tokens, data)
