"""Do for docker compose what SageMaker does before a job: lay out /opt/ml/input. Then become the job, as the user."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tapetrain.__main__ import run
from tapetrain.base import console, signals
from tapetrain.base.errors import InputError

MOUNTS = Path("/mnt")
BASE = Path("/opt/ml")
CHANNELS = ("train", "validation", "test", "code")
RESULTS = ("model", "output", "checkpoints")


def lay_out(folder: Path, mounts: Path, variables: Mapping[str, str]) -> None:
    """Fill `folder` from the TAPETRAIN_* variables, whose paths on the host are mounted under `mounts`."""
    names = {
        role: Path(value).name
        for role in (*CHANNELS, "hyperparameters")
        if (value := variables.get(f"TAPETRAIN_{role.upper()}"))
    }
    sources = {role: mounts / role for role in names}
    shutil.rmtree(folder, ignore_errors=True)  # A stopped container keeps its files.
    (folder / "config").mkdir(parents=True)
    (folder / "data").mkdir()

    if "train" not in sources:
        if sources.keys() & {"validation", "test"}:
            raise InputError("TAPETRAIN_TRAIN is missing. Give the file or the folder to train on.")
        demo = _write_demo(folder / "demo")
        sources = demo | sources
        names |= {role: path.name for role, path in demo.items()}

    hyperparameters = sources.pop("hyperparameters", None)
    if hyperparameters and not hyperparameters.is_file():
        raise InputError("TAPETRAIN_HYPERPARAMETERS must name a JSON file, not a folder.")
    settings = hyperparameters.read_bytes() if hyperparameters else b"{}"
    (folder / "config" / "hyperparameters.json").write_bytes(settings)

    for role, source in sources.items():
        channel = folder / "data" / role
        if source.is_dir():
            channel.symlink_to(source)
        else:  # A channel is always a folder, and a file's own name may say which split it is.
            channel.mkdir()
            (channel / names[role]).symlink_to(source)

    description = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated"}
    resources = {
        "current_host": variables["CURRENT_HOST"],
        "hosts": variables["HOSTS"].split(","),
        "network_interface_name": "eth0",
    }
    (folder / "config" / "inputdataconfig.json").write_text(json.dumps(dict.fromkeys(sources, description)))
    (folder / "config" / "resourceconfig.json").write_text(json.dumps(resources))


def _write_demo(folder: Path) -> dict[str, Path]:
    console.say("TAPETRAIN_TRAIN is not set, so this job trains on the demo's data.")
    if code := run(["demo", "--data-only", "--output", str(folder)]):
        sys.exit(code)
    files = {"train": "train.npz", "validation": "val.npz", "hyperparameters": "hyperparameters.json"}
    return {role: folder / "data" / name for role, name in files.items()}


def the_user(mounts: Path, variables: Mapping[str, str]) -> tuple[int, int]:
    """The ids of the user and the group that ran compose. Compose does not tell, so take the checkout's owner."""
    if not (given := variables.get("TAPETRAIN_USER")):
        checkout = (mounts / "checkout").stat()
        return checkout.st_uid, checkout.st_gid
    if not (match := re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10})", given)):
        raise InputError(f"TAPETRAIN_USER cannot be {given!r}. Set it to $(id -u):$(id -g).")
    return int(match[1]), int(match[2])


def hand_over(base: Path, output: Path, user: tuple[int, int]) -> None:
    """Give the user what root made for the job: Docker its missing folders, and perhaps an earlier job its files."""
    paths = [base, *(path for name in RESULTS for path in (base / name, *(base / name).rglob("*")))]
    if set(os.listdir(output)) <= set(RESULTS):  # A folder that holds anything else is not the job's alone.
        paths.append(output)
    for path in paths:
        if path.lstat().st_uid == 0:
            with suppress(PermissionError):  # Some shared disks have no owners, and let everyone write.
                os.lchown(path, *user)


def become(user: tuple[int, int]) -> None:
    is_script = b"sagemaker_program" in (BASE / "input/config/hyperparameters.json").read_bytes()
    if is_script or any((BASE / "input/data/code").rglob("requirements.txt")):
        for folder, _, _ in os.walk(sys.prefix):  # The user's requirements are installed there.
            os.chown(folder, *user)
    # The user may have the right to read the data through a further group.
    os.setgroups(list({mount.stat().st_gid for mount in MOUNTS.iterdir()} - {0}))
    os.setgid(user[1])
    os.setuid(user[0])
    os.environ.update(HOME=tempfile.mkdtemp(), USER="tapetrain")  # The image lists no such user.


def main() -> int:
    try:
        with signals.handled():
            user = the_user(MOUNTS, os.environ)
            lay_out(BASE / "input", MOUNTS, os.environ)
            hand_over(BASE, MOUNTS / "output", user)
            become(user)
    except InputError as error:
        console.error(str(error))
        return error.exit_code
    except signals.Stopped as stop:
        return stop.exit_code
    if output := os.environ.get("TAPETRAIN_OUTPUT"):
        console.say(f"On your machine, the results go to {output}.")
    os.execvp("tapetrain", ["tapetrain", "train", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
