"""cuDNN reports a lack of memory with errors of other kinds than TensorFlow's allocator."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from support import metrics_of, save, table, trained
from tapetrain import JobError
from tapetrain.base.errors import first_line, is_out_of_memory
from tapetrain.training.inner_loop import InnerLoop

FORWARD = "Failed to call DoRnnForward with model config: [rnn_mode, rnn_input_mode, rnn_direction_mode]: 2, 0, 0"
BACKWARD = FORWARD.replace("Forward", "Backward")
CONVOLUTION = "No algorithm worked!  Error messages:"


def error_of(kind, words):
    return kind(None, None, f"Graph execution error:\n\nDetected at node lstm\n\n{words}\n\t [[{{{{node lstm}}}}]]")


@pytest.fixture
def failing(monkeypatch):
    def above(limit, error):
        run = InnerLoop._run_pack

        def limited(loop, feed):
            if feed.packs[0].micro_batches.weights.shape[1] > limit:
                raise error
            return run(loop, feed)

        monkeypatch.setattr(InnerLoop, "_run_pack", limited)

    return above


@pytest.mark.parametrize(
    ("kind", "words", "expected"),
    [
        (tf.errors.InternalError, FORWARD, True),
        (tf.errors.InternalError, BACKWARD, True),
        (tf.errors.NotFoundError, CONVOLUTION, True),
        (tf.errors.InternalError, "Failed copying input tensor to GPU:0: Dst tensor is not initialized.", True),
        (tf.errors.InternalError, "Autotuning failed for HLO: %gemm_fusion_dot", True),
        (tf.errors.NotFoundError, "All configs failed during profiling or were excluded from selection.", True),
        (tf.errors.InternalError, "BiasGradGPU: dimensions exceed int32 bounds", True),
        (tf.errors.InternalError, "Blas GEMM launch failed", False),
        (tf.errors.NotFoundError, "Resource localhost/table does not exist", False),
        (tf.errors.UnknownError, FORWARD, False),
    ],
)
def test_which_errors_count(kind, words, expected):
    assert is_out_of_memory(error_of(kind, words)) == expected


def test_the_cause_is_found_in_a_list_of_errors():
    cause = "assertion failed: [the token] [9] [is not in [0, 5)]"
    listed = f"2 root error(s) found.\n  (0) INVALID_ARGUMENT:  {cause}\n\t [[{{{{node a}}}}]]\n  (1) CANCELLED: no\n"
    error = error_of(tf.errors.InvalidArgumentError, listed)
    assert first_line(error) == "InvalidArgumentError: the token 9 is not in [0, 5)"


@pytest.mark.parametrize("words", [BACKWARD, "BiasGradGPU: dimensions exceed int32 bounds"])
def test_the_micro_batch_is_halved(failing, words):
    failing(10, error_of(tf.errors.InternalError, words))
    run = trained(None, table(), batch_size=20)
    assert (run.trainer.runner.batching.micro_batch_size, run.trainer.state.steps) == (10, 2)


def test_a_job_that_cannot_halve_quotes_cudnn(failing):
    failing(0, error_of(tf.errors.NotFoundError, CONVOLUTION))
    with pytest.raises(JobError, match=r"on a single example.*the driver: NotFoundError: No algorithm worked"):
        trained(None, table(), batch_size=1)


def test_another_internal_error_ends_the_job(failing):
    failing(10, error_of(tf.errors.InternalError, "an illegal memory access was encountered"))
    with pytest.raises(tf.errors.InternalError, match="illegal memory access"):
        trained(None, table(), batch_size=20)


ON_ONE_GIGABYTE = """
import sys, tapetrain
from tapetrain.base.runtime import tf
from tapetrain.training import execution
gpu = tf.config.list_physical_devices("GPU")[0]
tf.config.set_visible_devices(gpu, "GPU")
tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(memory_limit=1024)])
if sys.argv[1] == "too hopeful":
    execution._LEAST_KEPT = execution._USUALLY_KEPT = 0
tapetrain.fit(train="train.npz", output="out", model="lstm", model_units=128, batch_size=2048, epochs=1)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("estimate", ["as it is", "too hopeful"])
def test_the_built_in_lstm_finds_its_micro_batch_on_a_small_gpu(estimate):
    """A layer's outputs take 210 MB and fit. What cuDNN keeps for the gradient is several times that."""
    save("train.npz", X=np.random.default_rng(0).standard_normal((2048, 200, 4), np.float32), y=np.arange(2048) % 2)
    job = subprocess.run([sys.executable, "-c", ON_ONE_GIGABYTE, estimate], capture_output=True, text=True, timeout=600)
    assert job.returncode == 0 and len(job.stderr.splitlines()) < 4, job.stderr
    assert ("Out of memory: going on" in job.stdout) == (estimate == "too hopeful")
    assert metrics_of()["steps"] == 1
