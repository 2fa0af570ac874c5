"""Install the requirements.txt beside the user's code, before anything imports that code."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.masking import masked_message

_INSTALLED = "TAPETRAIN_REQUIREMENTS_INSTALLED"


def install(files: Collection[Path]) -> None:
    """Install, and start this process again, since pip may have replaced packages that it has imported."""
    if not files or os.environ.pop(_INSTALLED, ""):
        return
    for file in files:
        _run_pip(file)
    sys.stdout.flush()
    os.execve(sys.executable, sys.orig_argv, os.environ | {_INSTALLED: "true"})


def _run_pip(file: Path) -> None:
    console.say(f"Installing {file}.")
    # Otherwise a package that wants another TensorFlow would replace the one that the job is built for.
    own = [text for text in metadata.requires("tapetrain") or () if "extra ==" not in text]
    with tempfile.NamedTemporaryFile("w") as constraints:
        print(*own, sep="\n", file=constraints, flush=True)
        command = [sys.executable, "-P", "-m", "pip", "install", "--no-input", "-r", file.name, "-c", constraints.name]
        with console.progress("Installing"):
            done = subprocess.run(command, cwd=file.parent, capture_output=True, text=True, errors="replace")
    for line in masked_message(done.stdout + done.stderr).splitlines():
        console.aside(line)
    if done.returncode:
        causes = [line for line in masked_message(done.stderr).splitlines() if line.startswith("ERROR")]
        raise InputError(f"Cannot install {file}. {' '.join(causes)} The log has all of pip's output.")
