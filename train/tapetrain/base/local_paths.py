"""Arguments that must be on this machine. A Path would take s3://bucket/run for the folder s3:/bucket/run."""

import os
from pathlib import Path

from tapetrain.base.errors import InputError


def local_path(given: str | os.PathLike) -> Path:
    if isinstance(given, str) and given.startswith("s3://"):
        raise InputError(
            f"{given} is in S3, but a local path is needed here. `tapetrain download` fetches a job's model, "
            "and `aws s3 cp` copies files either way."
        )
    return Path(given)
