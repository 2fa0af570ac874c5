"""From a finished job to the checked requests that make its endpoint."""

from dataclasses import dataclass
from typing import Any

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.cloud.launcher import instances, limits
from tapetrain.cloud.launcher.deploy.endpoint import Endpoint
from tapetrain.cloud.launcher.options import key_values, tag_list, vpc_config

DEFAULT_INSTANCE_TYPE = "ml.m5.large"
_WITH_DRIVER_535 = "al2-ami-sagemaker-inference-gpu-2-1"


@dataclass(frozen=True)
class Hosting:
    """One field for each flag of `deploy` that describes the endpoint. None keeps the job's, or the endpoint's own."""

    serving_image: str | None
    role: str | None
    instance_type: str | None
    instance_count: int | None
    env: tuple[str, ...]
    tags: tuple[str, ...]
    subnets: tuple[str, ...]
    security_groups: tuple[str, ...]


def check_finished(job: dict[str, Any]) -> None:
    name, status = job["TrainingJobName"], job["TrainingJobStatus"]
    if status == "Stopped":
        how = f"with --resume-from {name}" if "CheckpointConfig" in job else "with its settings"
        raise JobError(f"The job {name} was stopped half-way. To finish it, launch again {how}.")
    if status != "Completed":
        raise JobError(f"The job {name} is {status}, not Completed. `tapetrain attach {name}` shows its log.")


def requests(job: dict[str, Any], endpoint: Endpoint, hosting: Hosting) -> dict[str, dict[str, Any]]:
    """The requests that deploy a job, by operation and in calling order. `job` is the training job's description."""
    name, tags = endpoint.new_part_name(), {"Tags": tag_list(hosting.tags)} if hosting.tags else {}
    now = endpoint.machines()
    model = _model(job, endpoint.model() if now else {}, hosting)
    # An update must not shrink an endpoint that was scaled up.
    instance_type, count = now or (DEFAULT_INSTANCE_TYPE, 1)
    instance_type, count = hosting.instance_type or instance_type, hosting.instance_count or count
    instances.check_processor(instance_type, model["PrimaryContainer"]["Image"])
    variant = {"VariantName": "all", "ModelName": name, "InstanceType": instance_type, "InitialInstanceCount": count}
    if instances.serves_with_old_driver(instance_type):  # Else the GPU would be billed, and the CPU would serve.
        variant["InferenceAmiVersion"] = _WITH_DRIVER_535
    config = {"EndpointConfigName": name, "ProductionVariants": [variant]}
    if (key := job.get("OutputDataConfig", {}).get("KmsKeyId")) and instances.uses_ebs(instance_type):
        config["KmsKeyId"] = key
    switch = {"EndpointName": endpoint.name, "EndpointConfigName": name}
    made: dict[str, dict[str, Any]] = {
        "CreateModel": {"ModelName": name} | model | tags,
        "CreateEndpointConfig": config | tags,
        **({"UpdateEndpoint": switch} if now else {"CreateEndpoint": switch | tags}),
    }
    for operation, request in made.items():
        limits.check(operation, request)
    return made


def _model(job: dict[str, Any], current: dict[str, Any], hosting: Hosting) -> dict[str, Any]:
    """`current` is the model that an update replaces. Its variables and its network stay, unless they are given."""
    container = {"Image": hosting.serving_image or job["AlgorithmSpecification"].get("TrainingImage", "")}
    artifact = job["ModelArtifacts"]["S3ModelArtifacts"]
    if job.get("OutputDataConfig", {}).get("CompressionType") == "NONE":
        folder = {"S3Uri": f"{artifact.rstrip('/')}/", "S3DataType": "S3Prefix", "CompressionType": "None"}
        container["ModelDataSource"] = {"S3DataSource": folder}
    else:
        container["ModelDataUrl"] = artifact
    given = key_values("--env", hosting.env)
    variables = (current.get("PrimaryContainer", {}).get("Environment") or {}) | given
    if variables := {name: value for name, value in variables.items() if given.get(name) != ""}:
        container["Environment"] = variables
    model = {"PrimaryContainer": container, "ExecutionRoleArn": hosting.role or job["RoleArn"]}
    if vpc := vpc_config(hosting.subnets, hosting.security_groups) or (current or job).get("VpcConfig"):
        if len(set(vpc["Subnets"])) < 2:
            raise InputError(
                f"An endpoint in a VPC needs two subnets in different zones, but has only {vpc['Subnets'][0]}. "
                "Give --subnet for each, and --security-group."
            )
        model["VpcConfig"] = vpc
    elif job.get("VpcConfig"):
        console.warn("The job ran in a VPC, and the endpoint stays outside any. --subnet moves it into one.")
    if current.get("EnableNetworkIsolation") or job.get("EnableNetworkIsolation"):
        model["EnableNetworkIsolation"] = True
    return model


def result(made: dict[str, dict[str, Any]], endpoint: Endpoint, job: dict[str, Any]) -> dict[str, Any]:
    """The result that --json prints."""
    container, (variant,) = made["CreateModel"]["PrimaryContainer"], made["CreateEndpointConfig"]["ProductionVariants"]
    return {
        "endpoint": endpoint.name,
        "region": endpoint.region,
        "job": job["TrainingJobName"],
        "model": job["ModelArtifacts"]["S3ModelArtifacts"],
        "image": container["Image"],
        "instance_type": variant["InstanceType"],
        "instance_count": variant["InitialInstanceCount"],
    }


def show(outcome: dict[str, Any], endpoint: Endpoint) -> None:
    call = (
        f"aws sagemaker-runtime invoke-endpoint --region {endpoint.region} --endpoint-name {endpoint.name} "
        "--content-type application/json --body fileb://request.json answer.json"
    )
    rows = {
        "model": outcome["model"],
        "to call it": call,
        "request.json": '{"instances": [EXAMPLE, ...]}',
        "billed": f"{outcome['instance_count']} x {outcome['instance_type']}, called or not, until it is deleted",
        "to delete it": endpoint.how_to_delete,
    }
    console.table(f"{endpoint.name}: InService", rows)
