"""Where each backbone's weights are published, and how a job gets them."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from tapetrain.base import console
from tapetrain.base.errors import InputError, first_line

FILE = "model.safetensors"
LAYER_PREFIX = "pretrained_"  # A backbone's name in a model starts with this.


class Published(NamedTuple):
    repository: str  # On the Hugging Face Hub.
    revision: str
    sha256: str
    mark: tuple[str, list[int]]  # A tensor by whose name and shape its file is known.
    licence: str = "Apache-2.0"


BACKBONES = {
    "dinov2-small": Published(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ("embeddings.patch_embeddings.projection.weight", [384, 3, 14, 14]),
    ),
    "resnet18": Published(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ("layer4.1.conv2.weight", [512, 512, 3, 3]),
    ),
    "resnet50": Published(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ("layer4.2.conv3.weight", [2048, 512, 1, 1]),
    ),
}
DEFAULT = "dinov2-small"
FOLDER_VARIABLE = "TAPETRAIN_BACKBONE"  # A folder that is looked into before any download.


class Weights(NamedTuple):
    name: str  # One of BACKBONES.
    file: Path | None  # None where a checkpoint is about to bring them.


def find_weights(backbone: str, is_needed: bool = True) -> Weights:
    """`backbone` is a name or a folder."""
    if backbone in BACKBONES:
        return Weights(backbone, _downloaded(backbone) if is_needed else None)
    if not (file := Path(backbone, FILE)).is_file():
        raise InputError(f"backbone is {backbone!r}. Give auto, none, {', '.join(BACKBONES)}, or a folder with {FILE}.")
    return Weights(_name_of(file), file)


def describe(name: str, setting: str | None) -> str:
    """For the plan: where the weights of this backbone come from."""
    published = BACKBONES[name]
    is_published = setting is None or setting in BACKBONES
    return f"{name} from {published.repository} ({published.licence})" if is_published else f"{name} from {setting}"


def _downloaded(name: str) -> Path:
    published = BACKBONES[name]
    if (folder := os.environ.get(FOLDER_VARIABLE)) and _checksum(Path(folder, FILE)) == published.sha256:
        return Path(folder, FILE)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download  # Late, since few jobs need it.

    try:
        with console.progress(f"Fetching {published.repository}"):
            file = Path(hf_hub_download(published.repository, FILE, revision=published.revision, etag_timeout=10))
    except Exception as error:
        raise InputError(
            f"Cannot fetch the weights of {name} ({first_line(error)[:200]}). On a machine with a network, run "
            f"`hf download {published.repository} {FILE} --local-dir FOLDER`, and set backbone to that folder. "
            "To train with no pretrained weights, set backbone=none."
        ) from None
    if _checksum(file) != published.sha256:
        raise InputError(f"{file} is not the file that {published.repository} published. Delete it, and try again.")
    return file


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _name_of(file: Path) -> str:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as stored:
            shapes = [(key, stored.get_slice(key).get_shape()) for key in stored.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{file} cannot be read ({first_line(error)}). Download it again.") from None
    for name, published in reversed(BACKBONES.items()):
        if published.mark in shapes:
            return name
    raise InputError(f"{file} holds none of {', '.join(BACKBONES)}, as their publishers name the tensors.")
