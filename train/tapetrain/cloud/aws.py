"""Clients, and AWS's errors in plain words."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from tapetrain.base.errors import InputError, JobError

_DENIED = ("AccessDenied", "AccessDeniedException", "403")
_NOT_VALID = ("ValidationException", "ValidationError")
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException", "SlowDown")
_BAD_CREDENTIALS = (
    *("ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidClientTokenId"),
    *("InvalidSignatureException", "SignatureDoesNotMatch", "UnrecognizedClientException"),
)


@functools.cache
def session() -> boto3.Session:
    """One for all clients, so that a profile asks for its MFA code once."""
    return boto3.Session()


def client(service: str) -> Any:
    # boto3 reads only AWS_DEFAULT_REGION, while the AWS CLI prefers AWS_REGION.
    region = os.environ.get("AWS_REGION") or None
    return session().client(service, region, config=Config(retries={"mode": "standard"}))


def is_denied(error: Exception) -> bool:
    return _code(error) in _DENIED


def is_missing(error: Exception) -> bool:
    """For most resources SageMaker has no code of its own for this, so only the words tell."""
    said_so = re.search("not found|could not find|does not exist", str(error), re.IGNORECASE)
    return _code(error) == "ResourceNotFound" or bool(said_so and _code(error) in _NOT_VALID)


@contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        if not is_missing(error):
            raise


def is_passing(error: Exception) -> bool:
    """Whether the same call may well succeed a little later."""
    if isinstance(error, exceptions.ClientError):
        return _code(error) in _THROTTLED or error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except exceptions.NoRegionError:
        raise JobError("No AWS region is set. Set AWS_REGION, or run `aws configure`.") from None
    except exceptions.NoCredentialsError:
        raise JobError("No AWS credentials were found. Set AWS_PROFILE, or run `aws configure`.") from None
    except exceptions.ClientError as error:
        raise _refusal(error) from None
    except exceptions.BotoCoreError as error:
        raise JobError(f"Cannot call AWS: {str(error).rstrip('.')}. Check the network and your AWS profile.") from None
    except OSError as error:
        raise JobError(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.") from None


def _refusal(error: exceptions.ClientError) -> JobError:
    code, details = _code(error), error.response.get("Error", {})
    said = f"AWS refused {error.operation_name}: {(details.get('Message') or code).rstrip('.')}."
    if code in _BAD_CREDENTIALS:
        return JobError(f"{said} Your credentials are wrong or have expired. Sign in again.")
    if code in _DENIED:
        return JobError(f"{said} You lack a permission; docs/sagemaker.md lists those that are needed.")
    if code == "ResourceLimitExceeded":
        return JobError(f"{said} Ask for more under Service Quotas, Amazon SageMaker, or change --instance-type.")
    if code == "ResourceInUse":
        return InputError(f"{said} Choose another --name, or follow that job with `tapetrain attach`.")
    if code == "NoSuchBucket":
        return InputError(f"There is no bucket {details.get('BucketName', 'of that name')}. Check the S3 URIs.")
    if code in ("ValidationException", "ResourceNotFound"):
        return InputError(f"{said} Check that value, and that the region is the one you mean.")
    return JobError(said)
