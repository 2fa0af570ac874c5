"""Listing, uploading, copying and reading S3 objects."""

from pathlib import Path

from boto3.s3.transfer import ProgressCallbackInvoker
from s3transfer.manager import TransferManager

from tapetrain.base import console
from tapetrain.storage import boto
from tapetrain.storage.s3 import S3File, split


def is_uri(text: str) -> bool:
    return text.startswith("s3://")


class S3:
    def __init__(self, kms_key: str | None = None) -> None:
        self.client = boto.client("s3")
        self._encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}

    def sizes(self, prefix: str) -> dict[str, int]:
        """The size of every object whose URI starts so, by URI."""
        bucket, key = split(prefix)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        return {f"s3://{bucket}/{it['Key']}": it["Size"] for page in pages for it in page.get("Contents", ())}

    def upload(self, files: dict[str, Path], prefix: str) -> None:
        """Send the files that are not there yet, large ones in parts. The prefix must name their content."""
        there = self.sizes(prefix)
        missing = {name: path for name, path in files.items() if there.get(prefix + name) != path.stat().st_size}
        total = sum(path.stat().st_size for path in missing.values())
        console.say(f"Uploading {console.size(total)} to {prefix}" if missing else f"Already uploaded: {prefix}")
        with console.progress("Uploading", total) as progress, TransferManager(self.client) as manager:
            watchers = [ProgressCallbackInvoker(progress.advance)]
            for transfer in [
                manager.upload(str(path), *split(prefix + name), dict(self._encryption), watchers)
                for name, path in missing.items()
            ]:
                transfer.result()

    def copy(self, source: str, target: str) -> None:
        bucket, key = split(source)
        self.client.copy({"Bucket": bucket, "Key": key}, *split(target), dict(self._encryption))

    def read(self, uri: str) -> bytes:
        bucket, key = split(uri)
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def file(self, uri: str) -> S3File:
        """For reading parts of an object, such as a zip's directory."""
        bucket, key = split(uri)
        head = self.client.head_object(Bucket=bucket, Key=key)
        return S3File(self.client, uri, head["ContentLength"], head["ETag"])

    def download(self, uri: str, size: int, path: Path) -> None:
        with console.progress("Downloading", size) as progress:
            self.client.download_file(*split(uri), str(path), Callback=progress.advance)
