"""From options and settings to a checked CreateTrainingJob request."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tapetrain.base import spelling
from tapetrain.base.errors import InputError
from tapetrain.base.folders import Channels
from tapetrain.base.names import SPLITS, serving_name, split_of_key
from tapetrain.cloud import instances, limits, metric_patterns, model_files, prefixes, preflight, shards, volume
from tapetrain.cloud.options import Options
from tapetrain.cloud.s3 import S3, is_uri, split
from tapetrain.cloud.sources import Source, code_file, code_of, code_source, data_source
from tapetrain.data.batching import plan_batching
from tapetrain.data.prepared import columns_of, find_splits
from tapetrain.formats import staging
from tapetrain.settings import Settings, canonical_name, parse_settings

_MOST_HOURS = 28 * 24
_ONE_DEVICE = re.compile(r"ml\.([cmrt]\d.*|.*\.[24]?xlarge)")


@dataclass(frozen=True)
class Job:
    options: Options
    settings: Settings
    request: dict[str, Any]
    sources: dict[str, Source]
    scratch_bytes: int

    def stage(self, s3: S3) -> None:
        """Settle the channels and the volume, now that S3 may be asked, and upload the local files."""
        for name, source in self.sources.items():
            if not source.files:
                self.sources[name] = prefixes.resolve(name, source, s3)
        if (code := self.sources.get("code")) and code.objects:
            for name in code_of(self.settings).values():
                model_files.check_in_s3(name, code_file(self.request["HyperParameters"][name]), code.uri, code.objects)
        self.request["InputDataConfig"] = _channels(self.sources, self.settings, self.options)
        shards.warn_of_idle_hosts(self.sources["train"].sizes(), self.sources["train"].shards)
        space = volume.measure(self.sources, self.scratch_bytes, self.options.input_mode, s3)
        self.request["ResourceConfig"]["VolumeSizeInGB"] = volume.gigabytes(space, self.options)
        volume.warn_if_tight(space, self.options.instance_type)
        for source in self.sources.values():
            if source.files:
                s3.upload(source.files, source.uri)

    def warn_of_unclear_uris(self) -> None:
        """For a request that is printed instead of staged."""
        for source in self.sources.values():
            prefixes.warn_if_unclear(source)


def prepare(options: Options, given: dict[str, Any], gate: str | None = None) -> Job:
    """Find every mistake that can be found without a call to AWS."""
    model_files.refuse_archive("--model", str(spelling.unquoted(given.get("model"))))
    model_files.refuse_archive("--code", options.code or "")
    settings = parse_settings(given)
    _check_together(options, settings)
    if gate and not settings.verbose:
        raise InputError("With verbose=0 the job prints no metrics, so the pipeline would have none to test.")
    request = _request(options)
    request["HyperParameters"] = _hyperparameters(given)
    limits.check("CreateTrainingJob", request)  # Before the data is hashed, which may take minutes.
    preflight.check_settings(options, settings)

    heads, splits, scratch = _survey(options, settings)
    preflight.check_heads(options, settings, heads)
    request["AlgorithmSpecification"]["MetricDefinitions"] = metric_patterns.definitions(settings, heads, splits, gate)
    code, in_the_channel = code_source(code_of(settings), options)
    hosts = options.instance_count if settings.sharded == "true" else 1
    sources = {name: replace(data_source(place, options), shards=hosts) for name, place in options.data.items()}
    if code:
        sources["code"] = code
        request["HyperParameters"] |= {name: in_the_channel[value] for value, name in code_of(settings).items()}
    request["InputDataConfig"] = _channels(sources, settings, options)
    space = volume.measure(sources, scratch, options.input_mode, None)
    request["ResourceConfig"]["VolumeSizeInGB"] = volume.gigabytes(space, options)
    limits.check("CreateTrainingJob", request)
    return Job(options, settings, request, sources, scratch)


def _check_together(options: Options, settings: Settings) -> None:
    if not (is_uri(options.output) and split(options.output)[0]):
        raise InputError(f"--output is {options.output!r}, but a managed job writes to S3. Give s3://BUCKET/FOLDER.")
    if bool(options.subnets) != bool(options.security_groups):
        raise InputError("A job in a VPC needs both --subnet and --security-group.")
    if not 0 < options.max_hours <= _MOST_HOURS:
        raise InputError(f"--max-hours is {options.max_hours:g}. It must be above 0 and at most {_MOST_HOURS}.")
    if options.max_wait_hours is not None and not (options.spot and options.max_hours <= options.max_wait_hours < 1e5):
        raise InputError(f"--max-wait-hours needs --spot, and includes the {options.max_hours:g} of --max-hours.")
    if options.spot and settings.resume == "never":
        raise InputError(
            "With resume=never, a spot job would start from nothing after each interruption. "
            "Set resume=auto: a new job has no checkpoints anyway."
        )
    if "dir" in settings.params:
        raise InputError("model_dir is a name that SageMaker's SDK keeps for itself. Give your setting another.")
    if _ONE_DEVICE.fullmatch(options.instance_type) and settings.batch_size != "full":  # That depends on the data.
        plan_batching(settings, examples=1, replicas=options.instance_count)


def _survey(options: Options, settings: Settings) -> tuple[list[str], list[str], int]:
    """The heads, the splits that the job may have, and the scratch space that local data needs."""
    if is_uri(options.train):
        keys = ("y",) if settings.label_keys is None else settings.label_keys
        named = [head for it in (settings.task, settings.metrics) if isinstance(it, dict) for head in it]
        heads = [serving_name(split_of_key(key)[1]) for key in keys]
        # One head's name is in no metric's name, and only the data could tell it.
        return (named[:1] or heads) if len(heads) == 1 else heads, list(SPLITS), 0
    local = {name: Path(place) for name, place in options.data.items() if not is_uri(place)}
    channels = Channels(local["train"], local.get("validation"), local.get("test"))
    splits = find_splits(channels, settings)
    return list(splits["train"].labels), [*splits, *options.data], staging.scratch_bytes(columns_of(splits))


def _hyperparameters(given: dict[str, Any]) -> dict[str, str]:
    """The settings as they were given, since the container reads them with the same parser."""
    return {
        canonical_name(name): json.dumps(value) if isinstance(value, dict | list) else str(value)
        for name, value in given.items()
        if spelling.unquoted(value) is not None
    }


def _channels(sources: dict[str, Source], settings: Settings, options: Options) -> list[dict[str, Any]]:
    channels = []
    for name, source in sources.items():
        if source.shards > 1:
            shards.refuse_loose_arrays(name, source.sizes())
        is_data = name != "code"
        spread = shards.SHARDED if is_data and settings.sharded == "true" else shards.REPLICATED
        in_s3 = {"S3DataType": "S3Prefix", "S3Uri": source.uri, "S3DataDistributionType": spread}
        mode = options.input_mode if is_data else "File"
        channels.append({"ChannelName": name, "DataSource": {"S3DataSource": in_s3}, "InputMode": mode})
    return channels


def _request(options: Options) -> dict[str, Any]:
    request: dict[str, Any] = {
        "TrainingJobName": options.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {"TrainingImage": options.image, "TrainingInputMode": options.input_mode},
        "ResourceConfig": {"InstanceType": options.instance_type, "InstanceCount": options.instance_count},
        "StoppingCondition": {"MaxRuntimeInSeconds": round(options.max_hours * 3600)},
        "OutputDataConfig": {"S3OutputPath": options.output.rstrip("/")},
        "CheckpointConfig": {"S3Uri": options.folder(options.name, "checkpoints"), "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {
            "S3OutputPath": options.folder(options.name, "tensorboard"),
            "LocalPath": "/opt/ml/output/tensorboard",
        },
    }
    if options.spot:
        request["EnableManagedSpotTraining"] = True
        hours = options.max_wait_hours or 2 * options.max_hours
        request["StoppingCondition"]["MaxWaitTimeInSeconds"] = round(hours * 3600)
    if options.subnets:
        request["VpcConfig"] = {"Subnets": list(options.subnets), "SecurityGroupIds": list(options.security_groups)}
    if options.network_isolation:
        request["EnableNetworkIsolation"] = True
    if options.kms_key:
        request["OutputDataConfig"]["KmsKeyId"] = options.kms_key
        # An instance's own disks are encrypted in hardware, and SageMaker refuses a key for them.
        if instances.uses_ebs(options.instance_type):
            request["ResourceConfig"]["VolumeKmsKeyId"] = options.kms_key
    if options.tags:
        request["Tags"] = _tags(options.tags)
    return request


def _tags(texts: tuple[str, ...]) -> list[dict[str, str]]:
    for text in texts:
        if "=" not in text:
            raise InputError(f"--tag cannot be {text!r}. Write it as KEY=VALUE.")
    return [{"Key": key, "Value": value} for key, value in dict(text.split("=", 1) for text in texts).items()]
