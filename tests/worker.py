"""One job in a process of its own, for tests of devices and hosts: `python worker.py OUTPUT SETTINGS_AS_JSON`."""

import json
import os
import signal
import sys
from contextlib import nullcontext

import numpy as np

import tapetrain
from described import long_job_on_a_gpu
from parity.programs import PROGRAMS
from tapetrain import JobError
from tapetrain.base.runtime import keras, tf

layers = keras.layers
BUILT = []


class Tripwire(layers.Layer):
    """Does what MISHAP names, in this process only, from its MISHAP_AT-th training call on."""

    calls = 0

    def call(self, x, training=False):
        if training and "MISHAP" in os.environ and not tf.executing_eagerly():
            return x + tf.reshape(tf.numpy_function(self.trip, [tf.shape(x)[0]], tf.float32), [])
        return x

    def trip(self, rows):
        Tripwire.calls += 1
        mishap, late = os.environ["MISHAP"], Tripwire.calls - int(os.environ.get("MISHAP_AT", 1))
        if mishap == "memory" and rows > 2:
            np.zeros(2**58)
        if mishap.startswith("SIG") and late == 0:
            os.kill(os.getpid(), getattr(signal, mishap))
        return np.float32("nan" if mishap == "nan" and late == 0 else 0)


def words():
    """With a table that is large enough for sparse gradients, and labels for each word."""
    return [keras.Input((6,), dtype="int32"), layers.Embedding(2**15, 4), layers.Dense(3, "softmax")]


def build(spec):
    if spec.params.get("words"):
        BUILT.append(keras.Sequential(words()))
        return BUILT[-1]
    extra = [layers.Dropout(0.5), layers.BatchNormalization(momentum=0.5)] if spec.params.get("noisy") else []
    if spec.params.get("normalised"):
        extra = [
            layers.Dense(4, "tanh"),
            layers.BatchNormalization(momentum=0.5),
            layers.Dense(4, "tanh"),
            layers.BatchNormalization(synchronized=True),
        ]
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2")
    BUILT.append(
        keras.Sequential(
            [
                keras.Input((5,)),
                *([] if spec.params.get("stock") else [Tripwire()]),
                *extra,
                hidden,
                layers.Dense(3, "softmax"),
            ]
        )
    )
    return BUILT[-1]


def arguments(settings):
    """`program` names one of the parity programs, in place of `build` and the data."""
    if not (name := settings.pop("program", None)):
        return {"model": build, **settings}

    def noted():
        BUILT.append(PROGRAMS[name].build())
        return BUILT[-1]

    return {"model": noted, **settings}


def main(output, jobs):
    if devices := int(os.environ.get("LOGICAL_DEVICES", 0)):
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * devices)
    for index, settings in enumerate(jobs):
        try:
            with long_job_on_a_gpu() if settings.pop("gpu_plan", False) else nullcontext():
                result = tapetrain.fit(**arguments(settings), output=f"{output}{index or ''}")
        except JobError as error:
            print(f"Error: {error}", file=sys.stderr)
            return error.exit_code
        except SystemExit as stop:
            return stop.code
        copies = [getattr(weight.value, "values", [weight.value]) for weight in BUILT[-1].weights]
        weights = [[copy.numpy().tolist() for copy in weight] for weight in copies]
        with open(f"{output}{index or ''}.json", "w") as file:
            json.dump({"weights": weights, **result}, file)
    return 0


if __name__ == "__main__":
    code = main(sys.argv[1], json.loads(sys.argv[2]))
    sys.stdout.flush()
    os._exit(code)
