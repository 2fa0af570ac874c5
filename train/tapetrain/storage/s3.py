"""Objects in S3, read by byte range with no local copy."""

import errno
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from botocore import exceptions
from urllib3.exceptions import HTTPError

from tapetrain.base.errors import InputError, JobError
from tapetrain.storage import boto
from tapetrain.storage.file import Numbers
from tapetrain.storage.spans import read_in_spans

PAUSES = (0.2, 0.5, 1, 2, 4, 8, 15, 30)  # Seconds between tries, beyond boto3's own: a long job outlasts a hiccup.
_PAUSES_AT_FIRST_CONTACT = 2  # A wrong address should be told soon.
_MOST_REQUESTS = 64  # A link of 10 Gbit/s holds 37.5 MB in 30 ms, and a shuffled block is 1 MB.
_WIDEST_GAP = 2**16  # Fetching this much for nothing is quicker than another request.
_SPAN_BYTES = 2**22
_HEADER_BUFFER = _TAIL_BYTES = 2**15
_STREAM_BUFFER = 2**25
_ACCESS_POINT = re.compile(r"arn:[^/]*:accesspoint/[^/]+")
_requests = threading.BoundedSemaphore(_MOST_REQUESTS)


def split(uri: str) -> tuple[str, str]:
    """Give a URI's bucket and key. An access point's ARN, which has a slash of its own, may stand for the bucket."""
    path = uri.removeprefix("s3://")
    access_point = _ACCESS_POINT.match(path)
    bucket = access_point[0] if access_point else path.partition("/")[0]
    return bucket, path[len(bucket) + 1 :]


def _without_folder_markers(listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out the empty objects by which the console, Hadoop and mounts of a bucket mark a folder."""
    parents = {item["Key"].rpartition("/")[0] for item in listed}
    empty = {item["Key"] for item in listed if not item["Size"]}
    markers = {key for key in empty if key in parents or key.endswith("_$folder$")}
    return [item for item in listed if item["Key"] not in markers and not item["Key"].endswith("/")]


@dataclass(eq=False)
class S3File:
    """An object as it was when it was listed: every request names its ETag."""

    client: Any
    path: str
    size: int
    version: str
    slow = True

    def read_ranges(self, offsets: Numbers, lengths: Numbers, out: np.ndarray) -> None:
        read_in_spans(
            self._span, offsets, lengths, out, widest_gap=_WIDEST_GAP, span_bytes=_SPAN_BYTES, threads=_MOST_REQUESTS
        )

    @contextmanager
    def open(self, start: int = 0, prefetch: int = 0) -> Iterator[BinaryIO]:
        yield io.BufferedReader(_Stream(self, start, start + prefetch), min(prefetch, _STREAM_BUFFER) or _HEADER_BUFFER)

    def _span(self, start: int, stop: int) -> bytes:
        bucket, key = split(self.path)

        def get() -> bytes:
            with _requests:
                answer = self.client.get_object(
                    Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", IfMatch=self.version
                )
                with answer["Body"]:
                    if answer["ETag"].strip('"') != self.version.strip('"'):  # Not every server heeds IfMatch.
                        raise _changed(self.path)
                    return answer["Body"].read()

        with _naming(self.path):
            content = boto.retried(get, PAUSES)
        if len(content) != stop - start:
            raise JobError(f"Cannot read {self.path}: asked for {stop - start:,} bytes, and got {len(content):,}.")
        return content


class _Stream(io.RawIOBase):
    def __init__(self, file: S3File, position: int, expected_end: int) -> None:
        self._file = file
        self._position = position
        self._expected_end = expected_end

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._file.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._expected_end if self._position < self._expected_end else self._file.size
        count = max(min(len(buffer), end - self._position), 0)
        out = np.frombuffer(buffer, np.uint8)[:count]
        from_end = self._file.size - self._position
        if count and from_end <= _TAIL_BYTES and self._position >= self._expected_end:
            out[:] = self._tail[-from_end:][:count]
        else:
            self._file.read_ranges([self._position], [count], out)
        self._position += count
        return count

    @cached_property
    def _tail(self) -> np.ndarray:
        """The object's last bytes, fetched once: an archive's index lies there, and zipfile seeks to and fro in it."""
        tail = np.empty(min(self._file.size, _TAIL_BYTES), np.uint8)
        self._file.read_ranges([self._file.size - len(tail)], [len(tail)], tail)
        return tail


def find_objects(uri: str) -> S3File | dict[str, S3File]:
    """Give the object that a URI names. If it names a folder, give every object below it, by the rest of its key."""
    bucket, key = split(uri)
    prefix = key.removesuffix("/") + "/" if key else ""
    pauses = PAUSES[:_PAUSES_AT_FIRST_CONTACT]
    with _naming(uri):
        client = reader()
        head = boto.retried(lambda: _head(client, bucket, key), pauses) if key != prefix else None
        if head and head["ContentLength"]:  # An empty one may mark a folder of the same name.
            return S3File(client, uri, head["ContentLength"], head["ETag"])
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        listed = boto.retried(lambda: [item for page in pages for item in page.get("Contents", ())], pauses)
    if head and not listed:
        return S3File(client, uri, 0, head["ETag"])
    return {
        item["Key"].removeprefix(prefix): S3File(client, f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"])
        for item in _without_folder_markers(listed)
    }


def reader() -> Any:
    return boto.s3_reader(_MOST_REQUESTS)


def read_object(client: Any, uri: str, most: int) -> bytes:
    """Up to so many bytes of an object, in one request. Raise FileNotFoundError if there is none."""
    bucket, key = split(uri)

    def get() -> bytes:
        with _requests:
            answer = client.get_object(Bucket=bucket, Key=key)
            with answer["Body"]:
                return answer["Body"].read(None if answer["ContentLength"] <= most else most)

    with _naming(uri):
        try:
            return boto.retried(get, PAUSES)
        except exceptions.ClientError as error:
            if boto.error_code(error) == "NoSuchKey":
                raise FileNotFoundError(errno.ENOENT, "there is no such object") from None
            raise


def _head(client: Any, bucket: str, key: str) -> dict[str, Any] | None:
    try:
        return client.head_object(Bucket=bucket, Key=key)
    except exceptions.ClientError as error:
        if boto.is_transient(error):
            raise
        return None  # This answer has no body. If something is wrong, the listing says what.


@contextmanager
def _naming(uri: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = boto.error_code(error)
        if code in ("PreconditionFailed", "InvalidRange"):
            raise _changed(uri) from None
        if code == "NoSuchBucket":
            raise InputError(f"Cannot read {uri}: there is no such bucket.") from None
        if boto.is_denied(error) and not boto.has_credentials():
            raise _no_credentials(uri) from None
        said = (error.response.get("Error", {}).get("Message") or code).rstrip(".")
        advice = " Reading needs s3:GetObject, and a folder also s3:ListBucket." if boto.is_denied(error) else ""
        raise JobError(f"Cannot read {uri}: {said} ({code}).{advice}") from None
    except exceptions.NoCredentialsError:
        raise _no_credentials(uri) from None
    except exceptions.ParamValidationError:
        raise InputError(f"{uri} is no valid S3 URI. Write s3://BUCKET/KEY.") from None
    except (exceptions.BotoCoreError, HTTPError) as error:
        raise JobError(f"Cannot read {uri}: {str(error).rstrip('.')}.") from None


def _no_credentials(uri: str) -> JobError:
    return JobError(f"Cannot read {uri}: it is not public, and no AWS credentials were found. Run `aws configure`.")


def _changed(uri: str) -> JobError:
    return JobError(f"{uri} changed while the job was reading it. Keep data unchanged during a run.")
