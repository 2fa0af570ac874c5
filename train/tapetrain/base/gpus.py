"""What NVIDIA's driver says of this host's GPU, whether or not TensorFlow can use it."""

import os
import re
import subprocess

from tapetrain.base.errors import JobError

CANNOT_COMPILE_FOR = "which TensorFlow 2.22 cannot compile for"
_TOO_NEW = re.compile(r"\bG?B[123]00\b")  # Its compiler would end the process, with no message in the failure file.


def gpu_of_host() -> str:
    """The first GPU's name and its driver's version. Empty if there is none, or if the user hides it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return ""
    return lines[0].replace(", ", ", driver ") if lines else ""


def refuse_a_gpu_that_is_too_new() -> None:
    if _TOO_NEW.search(gpu := gpu_of_host()):
        raise JobError(f"This host has a GPU ({gpu}) {CANNOT_COMPILE_FOR}. Use another, such as an H100 or an H200.")


def unusable(gpu: str) -> str:
    return (
        f"This host has a GPU ({gpu}) that TensorFlow cannot use: its CUDA libraries are missing, or the driver is "
        "too old for them. Use the GPU image or tensorflow[and-cuda]; TF_CPP_MIN_LOG_LEVEL=0 shows the loader's "
        "messages."
    )
