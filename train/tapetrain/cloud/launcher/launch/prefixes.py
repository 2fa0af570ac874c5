"""What a channel's S3 URI matches. To SageMaker it is a key prefix, so data/train also brings data/train_old/."""

from dataclasses import replace
from functools import partial

from botocore.exceptions import ClientError

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.cloud.launcher.launch.sources import DATA_SUFFIXES, Source
from tapetrain.cloud.s3 import S3
from tapetrain.formats.listing import Entry, data_files
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.recognising import DATA_FILES
from tapetrain.storage import boto
from tapetrain.storage.spans import MOST_THREADS


def resolve(channel: str, source: Source, s3: S3) -> Source:
    """Look a channel's URI up: add the slash if it names a folder, and list the objects that the job will get."""
    folder = source.uri if source.uri.endswith("/") else source.uri + "/"
    try:
        objects = s3.sizes(folder)
        uri = folder if objects else source.uri
        if uri != folder:
            objects = s3.sizes(uri)
    except ClientError as error:
        if not boto.is_denied(error):
            raise
        # The job's role may have permissions that the user lacks.
        console.warn(
            f"You may not list {source.uri}, so it is not counted in the volume's size. --volume-gb sets that."
        )
        warn_if_unclear(source)
        return source
    if not (objects if channel == "code" else _has_data(uri, objects, s3)):
        wanted = "file" if channel == "code" else f"{DATA_FILES} file"
        raise InputError(f"There is no {wanted} under {uri}. Check the URI of the {channel} channel.")
    if uri != folder and list(objects) != [uri]:
        console.warn(
            f"{uri} is a key prefix, so the {channel} channel gets {console.counted(len(objects), 'object')}: "
            f"{console.some(_first_names(uri, objects))}."
        )
    return replace(source, uri=uri, objects=objects)


def warn_if_unclear(source: Source) -> None:
    """Warn if a URI that was not looked up may be a folder. Adding a slash would break a real key prefix."""
    if not source.uri.lower().endswith(("/", ".py", ".keras", ".tar.gz", *DATA_SUFFIXES)):
        console.warn(
            f"{source.uri} was not looked up, so it stays a key prefix, which would also match {source.uri}_old/. "
            "If it is a folder, end it with a slash."
        )


def _has_data(prefix: str, objects: dict[str, int], s3: S3) -> bool:
    """Judge the objects as the job will, which refuses some folders."""
    start = prefix.rindex("/") + 1
    if any(map(is_a_picture, objects)):
        return True
    files = {uri: size for uri, size in objects.items() if not uri.endswith("/")}
    entries = {tuple(uri[start:].split("/")): Entry(partial(s3.file, uri), not size) for uri, size in files.items()}
    try:
        return bool(data_files(prefix, entries, MOST_THREADS))
    except ClientError as error:
        if not boto.is_denied(error):
            raise
        return True  # The job's role may read what the user cannot.


def _first_names(prefix: str, objects: dict[str, int]) -> list[str]:
    """The files and folders that match, as a listing of their parent shows them."""
    start = prefix.rindex("/") + 1
    return list(dict.fromkeys("".join(uri[start:].partition("/")[:2]) for uri in objects))
