"""How large a job's disk must be."""

import math
import zipfile
from collections.abc import Collection
from pathlib import PurePath
from typing import NamedTuple

from botocore.exceptions import ClientError

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.cloud.launcher import instances
from tapetrain.cloud.launcher.launch.pictures import Named
from tapetrain.cloud.launcher.launch.sources import Source
from tapetrain.cloud.s3 import S3
from tapetrain.formats.recognising import suffix_by_name

_SPARE_GB = 30  # For the model, its checkpoints and the results.
_MARGIN = 1.1
_WAYS_OUT = "Change --instance-type, use --sharded, or read the data on demand with --input-mode FastFile."


class Space(NamedTuple):
    least_bytes: int  # With less, the job is sure to fail.
    ample_gb: int


class Scratch(NamedTuple):
    least_bytes: int  # Of all the local data. With shuffle unset, a job that lacks room reads in blocks instead.
    ample_bytes: int
    by_rows: bool = True  # Only then is deflated training data inflated to the disk.
    pictures: tuple[Named, ...] = ()  # The job keeps as many of these in scratch space as it has room for.


def measure(sources: dict[str, Source], scratch: Scratch, input_mode: str, s3: S3 | None) -> Space:
    """The disk space that each host needs. With no `s3`, data that is already in S3 is not counted."""
    least = ample = 0
    for channel, source in sources.items():
        if input_mode == "File" or channel == "code":
            at_least, at_most = fullest_host(source.sizes().values(), source.shards)
            least, ample = least + at_least, ample + at_most
    train = sources["train"]
    sizes = train.sizes().values()
    share = fullest_host(sizes, train.shards)[1] / max(sum(sizes), 1)
    # Only the train channel's figure is used, but reading the others finds a torn archive.
    inflated = {name: _inflated(source.objects, s3) for name, source in sources.items() if s3 and name != "code"}
    in_s3 = inflated.get("train", 0) if scratch.by_rows else 0
    in_s3 += sum(_converted(source.objects) for name, source in sources.items() if name != "code")
    ample_bytes = ample + share * (scratch.ample_bytes + in_s3)
    return Space(least + scratch.least_bytes // train.shards, _SPARE_GB + math.floor(ample_bytes * _MARGIN / 1e9))


def fullest_host(sizes: Collection[int], hosts: int) -> tuple[int, int]:
    """The least and the most bytes that the fullest host may get. SageMaker does not say which files go together."""
    most = sum(sorted(sizes, reverse=True)[: math.ceil(len(sizes) / hosts)])
    return max([math.ceil(sum(sizes) / hosts), *sizes]), most


def gigabytes(space: Space, instance_type: str, volume_gb: int | None) -> int:
    """The size to ask for. A job gets the whole of an instance's own disk, and AWS refuses to be asked for more."""
    own = instances.own_disk_gb(instance_type)
    needs = f"The data needs {console.size(space.least_bytes)} on each host"
    if own and (volume_gb or 0) > own:
        raise InputError(
            f"--volume-gb is {volume_gb:,}, but {instance_type} has a fixed disk of {own:,} GB. "
            "Leave it out, or change --instance-type."
        )
    if own and space.least_bytes > own * 10**9:
        raise InputError(f"{needs}, but {instance_type} has a fixed disk of {own:,} GB. {_WAYS_OUT}")
    # EBS counts in binary gigabytes.
    if volume_gb and instances.uses_ebs(instance_type) and space.least_bytes > volume_gb * 2**30:
        raise InputError(f"{needs}, but --volume-gb is {volume_gb:,}. Raise it, or leave it out.")
    return volume_gb or min(space.ample_gb, own or space.ample_gb)


def warn_if_tight(space: Space, instance_type: str) -> None:
    if (own := instances.own_disk_gb(instance_type)) and space.ample_gb > own:
        console.warn(
            f"The job may need {space.ample_gb:,} GB, but {instance_type} has a fixed disk of {own:,} GB. {_WAYS_OUT}"
        )


def _converted(objects: dict[str, int]) -> int:
    """A generous guess at the scratch space that the tables among these objects will need."""
    tables = {uri.lower(): size for uri, size in objects.items() if not uri.lower().endswith((".npz", ".npy"))}
    tables = {uri: size for uri, size in tables.items() if suffix_by_name(uri) or not PurePath(uri).suffix}
    return sum(size * (2 if uri.endswith((".csv", ".tsv")) else 10) for uri, size in tables.items())


def _inflated(objects: dict[str, int], s3: S3) -> int:
    """The bytes that inflating adds, if all archives are like the largest."""
    archives = {uri: size for uri, size in objects.items() if uri.lower().endswith(".npz")}
    if not archives:
        return 0
    largest = max(archives, key=archives.__getitem__)
    try:
        with s3.file(largest).open() as file, zipfile.ZipFile(file) as archive:
            deflated = [member for member in archive.infolist() if member.compress_type != zipfile.ZIP_STORED]
    except zipfile.BadZipFile:
        raise InputError(f"{largest} is not a whole .npz file. Upload it again.") from None
    except (ClientError, JobError):  # The job's role may have permissions that the user lacks.
        console.warn(f"You cannot read {largest}, so the volume has no room for inflating it. --volume-gb sets that.")
        return 0
    return sum(member.file_size for member in deflated) * sum(archives.values()) // archives[largest]
