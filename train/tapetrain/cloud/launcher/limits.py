"""Check a request against the API's own description. boto3 sends it on without looking at most of the limits."""

import difflib
import functools
import re
from typing import Any

import botocore.session

from tapetrain.base.errors import InputError
from tapetrain.storage import boto

_FLAGS = {
    "TrainingJobName": "--name",
    "PipelineName": "--name",
    "HyperParameterTuningJobName": "--name",
    "EndpointName": "--name",
    "ParameterRanges": "--range",
    "Environment": "--env",
    "ExecutionRoleArn": "--role",
    "TrainingImage": "--image",
    "RoleArn": "--role",
    "S3OutputPath": "--output",
    "InstanceType": "--instance-type",
    "KmsKeyId": "--kms-key",
    "Subnets": "--subnet",
    "SecurityGroupIds": "--security-group",
    "Tags": "--tag",
    "ModelPackageGroupName": "--register",
    "Image": "--serving-image",
}
# Python's patterns lack these classes. The API uses them only inside brackets.
_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " "}


def check(operation: str, request: dict[str, Any]) -> None:
    _check(request, _api().operation_model(operation).input_shape, "")


@functools.cache
def _api() -> Any:
    return botocore.session.get_session().get_service_model("sagemaker")


def _check(value: Any, shape: Any, where: str) -> None:
    if isinstance(value, dict) and shape.type_name == "structure":
        for name, inner in value.items():
            _check(inner, shape.members[name], _FLAGS.get(name) or (where if where.startswith("--") else name))
    elif isinstance(value, str):
        _check_size(len(value), " characters", shape, where)
        _check_text(value, shape, where)
        if shape.name in ("AlgorithmImage", "ContainerImage"):
            _check_region(value)
    elif isinstance(value, list):
        _check_size(len(value), " entries", shape, where)
        for inner in value:
            _check(inner, shape.member, where)
    elif isinstance(value, dict):
        _check_size(len(value), " entries", shape, where)
        for name, inner in value.items():
            _check(name, shape.key, f"A name in {where}")
            _check(inner, shape.value, name)
    else:
        _check_size(value, "", shape, where)


def _check_region(image: str) -> None:
    found, region = re.search(r"\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.", image), boto.region()
    if found and region and found[1] != region:
        raise InputError(
            f"The image {image} is in {found[1]}, but SageMaker in {region} pulls only from its own region. "
            f"Push it there, or set AWS_REGION={found[1]}."
        )


def _check_size(size: int, unit: str, shape: Any, where: str) -> None:
    least, most = shape.metadata.get("min", 0), shape.metadata.get("max", size)
    if not least <= size <= most:
        limit = f"at least {least:,}" if size < least else f"at most {most:,}"
        raise InputError(f"{where} has {size:,}{unit}, but SageMaker takes {limit}.")


def _check_text(text: str, shape: Any, where: str) -> None:
    if shape.enum and text not in shape.enum:
        # The user may have given an EC2 type, which lacks only the prefix ml.
        candidates = [choice for choice in shape.enum if choice.endswith(text)] or shape.enum
        nearest = difflib.get_close_matches(text, candidates, n=1, cutoff=0)[0]
        raise InputError(f"{where} cannot be {text!r}. Did you mean {nearest!r}? If it is new, upgrade boto3.")
    pattern = shape.metadata.get("pattern", ".*")
    for theirs, ours in _CLASSES.items():
        pattern = pattern.replace(theirs, ours)
    if not re.fullmatch(pattern, text, re.DOTALL):
        raise InputError(f"{where} cannot be {text[:200]!r}. SageMaker wants it to match {pattern}")
