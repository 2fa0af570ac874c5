import gc
import os
from contextlib import nullcontext

import hypothesis
import pytest

from described import CPU, planning_for

# No test may reach AWS or an instance-metadata address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "TF_CONFIG", *(it for it in os.environ if it.startswith("MLFLOW_"))):
    os.environ.pop(name, None)
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")

# The models are tiny, and two workers share the cores: more threads would only spin.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# On a GPU, several processes share the memory, and references need float32's precision.
os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", NVIDIA_TF32_OVERRIDE="0")
gc.set_threshold(100_000, 20, 20)  # Tracing makes many objects, and each collection walks all that earlier tests left.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from tapetrain.base.runtime import tf

        if not tf.config.list_physical_devices("GPU"):
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder of its own, so relative paths are safe."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def short_rows_are_streamed(monkeypatch):
    """All test data has short rows. A test that lowers MEMORY_BYTES wants it read from its file."""
    monkeypatch.setattr("tapetrain.formats.staging.MEMORY_SHARE_FOR_SHORT_ROWS", 0)


@pytest.fixture
def many_readers(monkeypatch):
    """Let even tiny reads take all the threads that a loader has."""
    monkeypatch.setattr("tapetrain.data.streaming.reader.LEAST_BYTES_PER_READ", 1)
    monkeypatch.setattr("tapetrain.data.streaming.augmentation.LEAST_BYTES_FOR_THREADS", 1)


@pytest.fixture
def equal_bits():
    """For tests that compare runs bit for bit. A GPU needs what `deterministic=true` does, and a CPU nothing."""
    from tapetrain import keras_compat

    with keras_compat.op_determinism() if keras_compat.sees_gpu() else nullcontext():
        yield


@pytest.fixture
def cpu_plan():
    """For tests of what a CPU gets. On a machine with a GPU, that plan runs there."""
    with planning_for(CPU):
        yield


@pytest.fixture
def from_disk(monkeypatch):
    """Treat tiny data as if it were huge: nothing is held in memory, and every read takes several chunks."""
    monkeypatch.setattr("tapetrain.formats.staging.MEMORY_BYTES", 0)
    monkeypatch.setattr("tapetrain.formats.npy._TRANSPOSE_BYTES", 100)
    monkeypatch.setattr("tapetrain.formats.members.CHUNK_BYTES", 64)


@pytest.fixture(params=["in memory", "from disk"])
def either_way(request):
    if request.param == "from disk":
        request.getfixturevalue("from_disk")


@pytest.fixture
def small_blocks(from_disk, monkeypatch):
    """Tiny data then fills several shuffle buffers, and a deflated member has many places to start from."""
    monkeypatch.setattr("tapetrain.data.order.BLOCK_BYTES", 200)
    monkeypatch.setattr("tapetrain.data.order.BUFFER_BLOCKS", 4)
    monkeypatch.setattr("tapetrain.data.order._UNSHUFFLED_BUFFER_BLOCKS", 2)
    monkeypatch.setattr("tapetrain.formats.inflating.LEAST_SPACING", 300)
