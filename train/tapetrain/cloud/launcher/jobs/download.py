"""Fetch a job's results into the tree that a local job writes."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.base.folders import Output
from tapetrain.cloud.launcher.jobs import searches
from tapetrain.cloud.s3 import S3, is_uri
from tapetrain.storage import boto, tar


def download(job_or_uri: str, folder: Path) -> None:
    model = (job_or_uri if is_uri(job_or_uri) else _artifact(job_or_uri)).rstrip("/")
    s3, output = S3(), Output.under(folder)
    parent = model.rpartition("/")[0]
    if _objects(model, s3):
        beside = f"{parent}/output.tar.gz"
    elif model.endswith("/model") and _objects(f"{model}/", s3):
        model, beside = f"{model}/", f"{parent}/output/"  # A job with no compression uploads its folders as they are.
    else:
        raise InputError(f"There is no object {model}. Give a job's name, or the URI of its model.tar.gz or model/.")
    found = {uri: _objects(uri, s3) for uri in (beside, model)}
    targets = {uri: target for uri, target in ((beside, output.data), (model, output.model)) if found[uri]}
    for target in targets.values():
        if target.is_symlink() or (target.exists() and not target.is_dir()):
            raise InputError(f"{target} is a file or a link. Choose another --output.")
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} is not empty. Choose another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    # A job that is running here has empty folders now, and would later export over the download.
    lock = output.locked() if output.checkpoints.is_dir() else nullcontext()
    with lock, tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
        for uri, target in targets.items():
            if uri.endswith("/"):
                _copy_folder(uri, found[uri], Path(partial, target.name), s3)
            else:
                s3.download(uri, found[uri][uri], Path(partial, "archive"))
                tar.unpack(Path(partial, "archive"), Path(partial, target.name), uri)
        for target in targets.values():  # Only now, so that a refusal leaves nothing behind.
            target.parent.mkdir(exist_ok=True)
            Path(partial, target.name).replace(target)
    console.table("Downloaded", {target.name: str(target) for target in targets.values()})


def _objects(place: str, s3: S3) -> dict[str, int]:
    """The size of an object, or of each file in a folder, by URI."""
    sizes = s3.sizes(place).items()
    return {uri: size for uri, size in sizes if (place.endswith("/") or uri == place) and not uri.endswith("/")}


def _copy_folder(prefix: str, sizes: dict[str, int], folder: Path, s3: S3) -> None:
    for uri, size in sizes.items():
        name = Path(uri.removeprefix(prefix))
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{prefix} holds {str(name)!r}, which is no plain file inside it. Nothing was kept.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        s3.download(uri, size, folder / name)


def _artifact(name: str) -> str:
    description = searches.job_or_best_trial(name, boto.client("sagemaker"))
    status, uri = description["TrainingJobStatus"], description.get("ModelArtifacts", {}).get("S3ModelArtifacts")
    if status not in ("Completed", "Stopped") or not uri:
        raise JobError(f"The job {name} has no model: its status is {status}. `tapetrain attach {name}` shows its log.")
    return uri
