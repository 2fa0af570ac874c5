"""Clients for AWS, and which errors are temporary. The usual configuration applies, AWS_ENDPOINT_URL included."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

T = TypeVar("T")
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException", "SlowDown")
_DENIED = ("AccessDenied", "AccessDeniedException", "403")


@functools.cache
def session() -> boto3.Session:
    """The session that all clients share, so that a profile asks for its MFA code once."""
    return boto3.Session()


def region() -> str | None:
    # boto3 reads only AWS_DEFAULT_REGION, while the AWS CLI prefers AWS_REGION.
    return os.environ.get("AWS_REGION") or session().region_name


def client(service: str, connections: int = 10, anonymous: bool = False) -> Any:
    config = Config(retries={"mode": "standard"}, max_pool_connections=connections)
    return session().client(
        service, region(), config=config.merge(Config(signature_version=UNSIGNED)) if anonymous else config
    )


def s3_reader(connections: int = 10) -> Any:
    """A client for reading S3. With no credentials it signs nothing, which a public bucket allows."""
    return client("s3", connections, not has_credentials())


def has_credentials() -> bool:
    return session().get_credentials() is not None


def error_code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def is_denied(error: Exception) -> bool:
    return error_code(error) in _DENIED


def is_transient(error: Exception) -> bool:
    """Whether the same call may well succeed a little later."""
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return error_code(error) in _THROTTLED or status >= 500 or status == 429
    # A body that breaks under TLS raises urllib3's own error.
    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)
    return isinstance(error, broken)


def retried(call: Callable[[], T], pauses: Iterable[float], on: Callable[[Exception], bool] = is_transient) -> T:
    """Repeat a call after each of the pauses, in seconds, for as long as its error is one to retry `on`."""
    for pause in pauses:
        try:
            return call()
        except Exception as error:
            if not on(error):
                raise
        time.sleep(pause)
    return call()
