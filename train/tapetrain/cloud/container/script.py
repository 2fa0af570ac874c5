"""Script mode: the user's script replaces the container's process, so it gets the signals and sets the exit code."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from tapetrain.base import spelling
from tapetrain.base.errors import InputError, blaming
from tapetrain.hosts.addresses import Hosts


def program(hyperparameters: dict[str, Any]) -> str | None:
    return spelling.unquoted(os.environ.get("SAGEMAKER_PROGRAM") or hyperparameters.get("sagemaker_program"))


def become(name: str, environment: Any, hosts: Hosts, failure: Path) -> NoReturn:
    """Replace this process with the script. The toolkit's `train` would pass on neither SIGTERM nor its exit code."""
    from sagemaker_training import environment as toolkit

    folder = Path(toolkit.code_dir)
    _fetch(name, folder, environment)
    toolkit.write_env_vars(environment.to_env_vars())
    if hosts.count > 1:
        config = {"cluster": {"worker": hosts.addresses}, "task": {"type": "worker", "index": hosts.index}}
        os.environ["TF_CONFIG"] = os.environ.get("TF_CONFIG") or json.dumps(config)
    if name.endswith(".py"):
        runner = [sys.executable, "-P", "-m", "tapetrain.cloud.container.script_main", str(failure.absolute())]
    else:  # The shell also runs a file that has no #! line.
        runner = ["/bin/sh", "-c", 'exec "$0" "$@"']
    script = str((folder / name).absolute())
    os.chdir(folder)
    sys.stdout.flush()
    os.execv(runner[0], [*runner, script, *environment.to_cmd_args()])


def _fetch(name: str, folder: Path, environment: Any) -> None:
    from sagemaker_training import entry_point, files

    source = environment.module_dir
    if source == str(folder):  # No sagemaker_submit_directory was given.
        source = environment.channel_input_dirs.get("code", source)
    with blaming(f"Cannot fetch the code in {source}"):
        files.download_and_extract(source, str(folder))
    if not (folder / name).is_file():
        raise InputError(f"sagemaker_program is {name!r}, but {source} holds no such file.")
    with blaming(f"Cannot install {name} and its requirements"):
        entry_point.install(name, str(folder))
