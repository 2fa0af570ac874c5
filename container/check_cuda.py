"""Run inside the GPU image: check, with no GPU or driver, that TensorFlow will find its CUDA libraries."""

import ctypes
import subprocess
import sys
import sysconfig
from pathlib import Path

# TensorFlow opens these by name. When one is missing, it only warns, and trains on the CPU.
LIBRARIES = [
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudart.so.12",
    "libcudnn.so.9",
    "libcudnn_adv.so.9",
    "libcudnn_cnn.so.9",
    "libcudnn_ops.so.9",
    "libcufft.so.11",
    "libcupti.so.12",
    "libcurand.so.10",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libnccl.so.2",
    "libnvJitLink.so.12",
    "libnvrtc.so.12",
]
FIRST_CUDNN_WITHOUT_V100 = 91100


def main() -> None:
    for name in LIBRARIES:
        # A process each, because a library that is already loaded would hide a wrong search path.
        subprocess.run([sys.executable, "-c", f"import ctypes; ctypes.CDLL({name!r})"], check=True)

    version = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    if version >= FIRST_CUDNN_WITHOUT_V100:
        sys.exit(f"cuDNN {version} does not support the V100.")

    compiler = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc")
    subprocess.run([compiler / "bin" / "ptxas", "--version"], check=True, stdout=subprocess.DEVNULL)
    if not (compiler / "nvvm" / "libdevice" / "libdevice.10.bc").exists():
        sys.exit("libdevice is missing, and XLA needs it.")

    import tensorflow as tf

    if not tf.test.is_built_with_cuda():
        sys.exit("This TensorFlow was built without CUDA.")
    print(f"{len(LIBRARIES)} CUDA libraries load; cuDNN is {version}.")


if __name__ == "__main__":
    main()
