"""The job inside a container: SageMaker's folders become settings, channels and hosts."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapetrain import job
from tapetrain.backbones.published import FOLDER_VARIABLE
from tapetrain.base import spelling
from tapetrain.base.channels import Channels
from tapetrain.base.console import some, warn
from tapetrain.base.errors import InputError
from tapetrain.base.folders import Output, Sync
from tapetrain.cloud.container import requirements, script
from tapetrain.cloud.container.checkpoint_sync import SageMakerSync
from tapetrain.cloud.conventions import (
    BACKBONE,
    OUTPUT_VARIABLE,
    SHARDED,
    is_setting,
    refuse_sharded_npy_files,
    requirement_files,
)
from tapetrain.cloud.fetching import fetch_model
from tapetrain.hosts.addresses import Hosts
from tapetrain.settings import parse_settings, with_flags

WORKER_PORT = 8890
MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre")
_CHANNEL_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid"),
    "test": ("test",),
    "code": ("code",),
}


def train(flags: dict[str, Any]) -> None:
    base = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
    config = base / "input" / "config"
    if not config.is_dir():
        raise InputError(f"There is no job under {base}. To train on local files, pass --train PATH and --output DIR.")
    synced = _checkpoint_folder(config)
    # Only the service sets this variable. Under docker compose or the SDK's local mode, nothing copies checkpoints.
    sync = SageMakerSync() if synced and os.environ.get("TRAINING_JOB_ARN") else Sync()
    output = replace(Output.under(base, synced), sync=sync, model_elsewhere=_where_the_model_goes())
    with job.recording_failure(output):
        # The toolkit's own parsing loses types: it makes 1.1 of "1.10" and leaves "False" truthy.
        hyperparameters = spelling.read_file(config / "hyperparameters.json")
        program = script.program(hyperparameters)
        environment = _environment(config, _as_scripts_expect(hyperparameters | flags) if program else {})
        hosts = Hosts.from_tf_config() or _hosts(environment.hosts, environment.current_host)
        if program:
            script.become(program, environment, hosts, output.failure)
        sharded = _sharded(environment.input_data_config) if hosts.count > 1 else []  # A lone host gets every file.
        channels = _channels(environment.input_data_config, environment.channel_input_dirs, sharded)
        settings = parse_settings(_given(hyperparameters, flags) | ({"sharded": "true"} if sharded else {}))
        if channels.code:
            functions = (settings.model, settings.callbacks, settings.augment)
            files = [channels.code / function.rpartition(":")[0] for function in functions if function]
            requirements.install(requirement_files(channels.code, files))
    job.run(settings, channels, output, hosts=hosts, fetch=fetch_model)


def _where_the_model_goes() -> str | None:
    folder, name = os.environ.get(OUTPUT_VARIABLE), os.environ.get("TRAINING_JOB_NAME")
    if name:
        return f"{folder}/{name}/output/model.tar.gz" if folder else os.environ.get("TRAINING_JOB_ARN")
    return folder and f"{folder}/model"


def _checkpoint_folder(config: Path) -> Path | None:
    file = config / "checkpointconfig.json"
    path = spelling.read_file(file).get("LocalPath") if file.exists() else None
    return Path(path) if path else None


def _as_scripts_expect(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Parse values as the toolkit does, since scripts are written against that."""
    parsed = dict(hyperparameters)
    for name, value in hyperparameters.items():
        with suppress(ValueError, TypeError):
            parsed[name] = json.loads(value)
    return parsed


def _environment(config: Path, hyperparameters: dict[str, Any]) -> Any:
    if sys.platform != "linux":
        raise InputError("The container's job needs Linux. Pass --train PATH and --output DIR instead.")
    resources, inputs = (spelling.read_file(config / f"{name}config.json") for name in ("resource", "inputdata"))
    if resources.get("current_host") not in resources.get("hosts", ()):
        raise InputError(f"{config / 'resourceconfig.json'} must list its current_host among its hosts.")
    if interface := resources.get("network_interface_name"):  # Left to choose, NCCL may pick one that reaches no host.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # Importing this module fixes its paths and makes folders, so it waits until there is a job.
    from sagemaker_training.environment import Environment

    # Given no hyperparameters, the toolkit would read the file itself, and fail on a byte-order mark.
    return Environment(resources, inputs, {"sagemaker_container_log_level": 30} | hyperparameters)


def _hosts(names: list[str], current: str) -> Hosts:
    return Hosts(tuple(f"{name}:{WORKER_PORT}" for name in names), names.index(current))


def _channels(described: dict[str, Any], folders: dict[str, str], sharded: list[str]) -> Channels:
    paths: dict[str, Path] = {}
    slow = False
    for role, names in _CHANNEL_NAMES.items():
        found = [name for name in names if name in described]
        if len(found) > 1:
            raise InputError(f"The channels {some(found)} mean the same. Keep one.")
        for name in found:
            mode, paths[role] = described[name].get("TrainingInputMode"), Path(folders[name])
            if mode == "Pipe":
                raise InputError(
                    f"The channel {name!r} uses Pipe mode, but an .npz is a zip file and needs seeking. "
                    "Use File or FastFile."
                )
            if name in sharded:
                _check_shard(name, paths[role])
            slow |= role != "code" and mode == "FastFile"
    if BACKBONE in described:
        os.environ[FOLDER_VARIABLE] = folders[BACKBONE]
    if "train" not in paths:
        raise InputError(f"The job has no channel named train or training; it has {some(described) or 'none'}.")
    if unused := set(described).difference(*_CHANNEL_NAMES.values(), ["sm_drivers", BACKBONE]):
        warn(f"The channel {some(sorted(unused))} is not read. A job reads {some(_CHANNEL_NAMES)}.")
    return Channels(**paths, slow=slow, on_network=_file_system_of(paths["train"]) in _NETWORK_FILE_SYSTEMS)


def _file_system_of(folder: Path) -> str | None:
    """SageMaker describes an EFS or FSx channel as it does a copied one, so only its mount tells."""
    mounts = [line.split()[1:3] for line in MOUNTS.read_text().splitlines()] if MOUNTS.exists() else []
    types = {Path(place): kind for place, kind in mounts}
    return next((types[place] for place in (folder.resolve(), *folder.resolve().parents) if place in types), None)


def _sharded(described: dict[str, Any]) -> list[str]:
    """The names of the sharded channels, among those that the job reads."""
    read = (name for names in _CHANNEL_NAMES.values() for name in names if name in described)
    return [name for name in read if described[name].get("S3DistributionType") == SHARDED]


def _check_shard(channel: str, folder: Path) -> None:
    if channel == "code":
        raise InputError("The channel 'code' is ShardedByS3Key, but every host needs it all. Use FullyReplicated.")
    folder.mkdir(parents=True, exist_ok=True)  # A host may have got no file.
    refuse_sharded_npy_files(channel, (path.name for path in folder.rglob("*")))


def _given(hyperparameters: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that the job was given. A flag overrides a hyperparameter, however that is spelt."""
    return with_flags({name: value for name, value in hyperparameters.items() if is_setting(name)}, flags)
