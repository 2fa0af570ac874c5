"""Send Keras down its cuDNN branch on a CPU, with plain operations in the place of cuDNN's."""

from contextlib import contextmanager
from unittest import mock

import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from described import H100, planning_for

SCOPE = "simulated_cudnn"


@contextmanager
def simulated_gpu():
    with (
        mock.patch.object(rnn, "_is_gpu_available", lambda: True),
        mock.patch.object(tf.raw_ops, "CudnnRNNV3", cudnn_rnn),
        planning_for(H100),
    ):
        yield


def uses_cudnn(graph):
    """The real one or the simulated."""
    definition = graph.as_graph_def()
    bodies = (definition.node, *(function.node_def for function in definition.library.function))
    return any(node.op == "CudnnRNNV3" or SCOPE in node.name for nodes in bodies for node in nodes)


def cudnn_rnn(*, input, input_h, input_c, params, is_training, rnn_mode, sequence_lengths, time_major):
    """Past a row's length the outputs are zero and the state stands still. An empty row is refused."""
    assert is_training and not time_major
    with tf.name_scope(SCOPE):
        fits = tf.reduce_all((sequence_lengths > 0) & (sequence_lengths <= tf.shape(input)[1]))
        with tf.control_dependencies([tf.Assert(fits, ["CUDNN_STATUS_BAD_PARAM"])]):
            steps = tf.transpose(input, [1, 0, 2])
        gates, cell = {"lstm": (4, _lstm), "gru": (3, _gru)}[rnn_mode]
        features, units = input.shape[-1], input_h.shape[-1]
        width = gates * units
        kernel, recurrent, bias, recurrent_bias = tf.split(params, [width * features, width * units, width, width])
        kernel, recurrent = tf.reshape(kernel, [width, features]), tf.reshape(recurrent, [width, units])
        real = tf.transpose(tf.sequence_mask(sequence_lengths, tf.shape(input)[1]))[..., None]

        def step(state, given):
            from_input = tf.matmul(given[0], kernel, transpose_b=True) + bias
            from_state = tf.matmul(state[0], recurrent, transpose_b=True) + recurrent_bias
            new = cell(tf.split(from_input, gates, 1), tf.split(from_state, gates, 1), *state)
            return tuple(
                tf.ensure_shape(tf.where(given[1], it, old), old.shape) for it, old in zip(new, state, strict=True)
            )

        hidden, carry = tf.scan(step, (steps, real), (input_h[:, 0], (input_c if gates == 4 else input_h)[:, 0]))
        outputs = tf.transpose(tf.where(real, hidden, tf.zeros_like(hidden)), [1, 0, 2])
        return outputs, hidden[-1][:, None], carry[-1][:, None], None, None


def _lstm(x, h, _, carry):
    keep_new, keep_old, new, show = (a + b for a, b in zip(x, h, strict=True))
    carry = tf.sigmoid(keep_old) * carry + tf.sigmoid(keep_new) * tf.tanh(new)
    return tf.sigmoid(show) * tf.tanh(carry), carry


def _gru(x, h, hidden, unused):
    # Keras puts the gates in cuDNN's order only for a TensorFlow that was built with CUDA.
    reset, update = (0, 1) if tf.sysconfig.get_build_info()["is_cuda_build"] else (1, 0)
    new, keep = tf.tanh(x[2] + tf.sigmoid(x[reset] + h[reset]) * h[2]), tf.sigmoid(x[update] + h[update])
    return keep * hidden + (1 - keep) * new, unused
