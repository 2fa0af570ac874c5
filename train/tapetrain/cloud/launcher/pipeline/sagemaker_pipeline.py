"""A SageMaker Pipeline around a training request: train, test the final metrics, and register the model or fail."""

import copy
import json
import re
from dataclasses import replace
from typing import Any

from botocore.exceptions import ClientError

from tapetrain.base import console
from tapetrain.base.gates import Gate, conditions
from tapetrain.cloud.launcher import limits
from tapetrain.cloud.launcher.launch.request import Job
from tapetrain.cloud.launcher.metric_patterns import FINAL
from tapetrain.cloud.launcher.options import Options, tag_list
from tapetrain.serving.server.messages import CSV, JSON, JSON_LINES, NPY
from tapetrain.storage import boto

_COMPARISONS = {">=": "GreaterThanOrEqualTo", "<=": "LessThanOrEqualTo", ">": "GreaterThan", "<": "LessThan"}
_PARAMETER_NAME = re.compile(r"[A-Za-z0-9_]{1,64}")
_PARAMETER_TYPES = {str: "String", int: "Integer", float: "Float"}
# Only AWS's failures are retried. A job that failed by itself would fail the same way again.
_RETRIED = (
    ("Step.SERVICE_FAULT", "Step.THROTTLING"),
    ("SageMaker.JOB_INTERNAL_ERROR", "SageMaker.CAPACITY_ERROR", "SageMaker.RESOURCE_LIMIT"),
)


def parse_gates(given: Any) -> list[Gate]:
    """A metric may be spelt as SageMaker shows it, with final_ in front."""
    gates = map(Gate.parse, conditions(given))
    return [replace(gate, metric=gate.metric.removeprefix(FINAL)) for gate in gates]


class _Parameters(list[dict[str, Any]]):
    def add(self, name: str, default: Any) -> dict[str, str]:
        self.append({"Name": name, "Type": _PARAMETER_TYPES[type(default)], "DefaultValue": default})
        return {"Get": f"Parameters.{name}"}

    def replace(self, name: str, holder: dict[str, Any], key: str) -> None:
        holder[key] = self.add(name, holder[key])


def definition(job: Job, gates: list[Gate], group: str | None, image: str | None) -> dict:
    parameters = _Parameters()
    train = _train(job.request, job.options.folder(job.options.name), parameters)
    after = [_register(group, image, job.content_types)] if group else []
    if gates:
        after = [_gate(gates, after, parameters)]
    return {"Version": "2020-12-01", "Metadata": {}, "Parameters": parameters, "Steps": [train, *after]}


def _train(request: dict[str, Any], folder: str, parameters: _Parameters) -> dict[str, Any]:
    request = copy.deepcopy(request)
    del request["TrainingJobName"]  # Each execution makes one up.
    parameters.replace("Image", request["AlgorithmSpecification"], "TrainingImage")
    for key in ("InstanceType", "InstanceCount", "VolumeSizeInGB"):
        parameters.replace(key, request["ResourceConfig"], key)
    for channel in request["InputDataConfig"]:
        parameters.replace(f"{channel['ChannelName'].title()}Uri", channel["DataSource"]["S3DataSource"], "S3Uri")
    for name in filter(_PARAMETER_NAME.fullmatch, request["HyperParameters"]):
        parameters.replace(name, request["HyperParameters"], name)
    # A retry finds its execution's checkpoints, and the next execution does not.
    execution = [folder, {"Get": "Execution.PipelineExecutionId"}]
    request["CheckpointConfig"]["S3Uri"] = _joined(*execution, "/checkpoints/")
    request["TensorBoardOutputConfig"]["S3OutputPath"] = _joined(*execution, "/tensorboard/")
    retries = [
        {"ExceptionType": list(types), "IntervalSeconds": 60, "BackoffRate": 2.0, "MaxAttempts": 5}
        for types in _RETRIED
    ]
    return {"Name": "Train", "Type": "Training", "Arguments": request, "RetryPolicies": retries}


def _gate(gates: list[Gate], passed: list[dict[str, Any]], parameters: _Parameters) -> dict[str, Any]:
    """The step that goes on to `passed` if all of its conditions hold."""
    tests: list[dict[str, Any]] = []
    message: list[Any] = []
    for number, gate in enumerate(gates, 1):
        value = {"Get": f"Steps.Train.FinalMetricDataList['{FINAL}{gate.metric}'].Value"}
        threshold = parameters.add("Threshold" if number == 1 else f"Threshold{number}", gate.threshold)
        tests.append({"Type": _COMPARISONS[gate.comparison], "LeftValue": value, "RightValue": threshold})
        message += [
            f"{'; ' if message else ''}{gate.metric} is ",
            value,
            f", and must be {gate.comparison} ",
            threshold,
        ]
    arguments = {
        "Conditions": tests,
        "IfSteps": passed,
        "ElseSteps": [{"Name": "Reject", "Type": "Fail", "Arguments": {"ErrorMessage": _joined(*message)}}],
    }
    return {"Name": "Gate", "Type": "Condition", "Arguments": arguments}


def _register(group: str, serving_image: str | None, content_types: list[str]) -> dict[str, Any]:
    """The step that registers the model. With no `serving_image`, the execution's training image serves it."""
    container: dict[str, Any] = {"Image": serving_image} if serving_image else {}
    arguments = {
        "ModelPackageGroupName": group,
        "ModelApprovalStatus": "PendingManualApproval",
        "InferenceSpecification": {
            "Containers": [container],
            "SupportedContentTypes": [JSON] if serving_image else content_types,
            "SupportedResponseMIMETypes": [JSON] if serving_image else [JSON, JSON_LINES[0], CSV, NPY],
        },
    }
    limits.check("CreateModelPackage", arguments)
    container.setdefault("Image", {"Get": "Parameters.Image"})
    container["ModelDataUrl"] = {"Get": "Steps.Train.ModelArtifacts.S3ModelArtifacts"}
    return {"Name": "Register", "Type": "RegisterModel", "Arguments": arguments}


def _joined(*values: Any) -> dict[str, Any]:
    return {"Std:Join": {"On": "", "Values": list(values)}}


def create_or_update(definition: dict[str, Any], options: Options, sagemaker: Any) -> str:
    name = options.name
    request = {"PipelineName": name, "RoleArn": options.role, "PipelineDefinition": json.dumps(definition)}
    try:
        sagemaker.describe_pipeline(PipelineName=name)
    except ClientError as error:
        if boto.error_code(error) not in ("ResourceNotFound", "ValidationException"):
            raise
        answer, done = sagemaker.create_pipeline(**request, Tags=tag_list(options.tags)), "Created"
    else:
        answer, done = sagemaker.update_pipeline(**request), "Updated"
    console.say(f"{done} the pipeline {name}.")
    return answer["PipelineArn"]
