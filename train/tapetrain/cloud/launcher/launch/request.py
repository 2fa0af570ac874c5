"""From options and settings to a checked CreateTrainingJob request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tapetrain.backbones.published import BACKBONES
from tapetrain.base import console, spelling
from tapetrain.base.channels import Channels, is_function
from tapetrain.base.errors import InputError
from tapetrain.base.names import SPLITS, serving_name, split_of_key
from tapetrain.cloud import conventions
from tapetrain.cloud.launcher import instances, limits, metric_patterns
from tapetrain.cloud.launcher.launch import model_files, prefixes, preflight, volume
from tapetrain.cloud.launcher.launch.pictures import named_in
from tapetrain.cloud.launcher.launch.sources import (
    DATA_SUFFIXES,
    Code,
    Source,
    backbone_source,
    code_file,
    code_of,
    code_source,
    data_source,
)
from tapetrain.cloud.launcher.options import Options, key_values, tag_list, vpc_config
from tapetrain.cloud.s3 import S3, is_uri
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.holding_out import may_hold_out
from tapetrain.data.opening import find_splits
from tapetrain.data.prepared import converted_bytes, plan_staging
from tapetrain.formats.pictures import is_a_picture
from tapetrain.model_sources import model_source
from tapetrain.serving.server.messages import CSV, JSON, JSON_LINES, NPY, PICTURE_TYPES
from tapetrain.settings import LABEL_SETTINGS, Settings, canonical_name, parse_settings


@dataclass(frozen=True)
class Job:
    options: Options
    settings: Settings
    request: dict[str, Any]
    sources: dict[str, Source]
    scratch: volume.Scratch
    heads: list[str]
    content_types: list[str]
    code: Code
    places: dict[str, str]  # Each value of `code`, as the job finds it in the code channel.

    def stage(self) -> None:
        """Look the S3 URIs up, update the request's channels and volume to match, and upload the local files."""
        options, s3 = self.options, S3(self.options.kms_key)
        for name, source in self.sources.items():
            if not source.files:
                self.sources[name] = prefixes.resolve(name, source, s3)
        if any(map(is_a_picture, self.sources["train"].objects)):
            _bring_the_backbone(self.request, self.sources, options, self.settings, has_pictures=True)
            self.content_types[:] = [JSON, JSON_LINES[0], *PICTURE_TYPES]
        if (code := self.sources.get("code")) and code.objects:
            for value, name in self.code.items():
                model_files.check_in_s3(name, code_file(self.places[value]), code.uri, code.objects)
        self.request["InputDataConfig"] = _channels(self.sources, self.settings.sharded == "true", options.input_mode)
        _warn_of_idle_hosts(self.sources["train"])
        space = volume.measure(self.sources, self.scratch, options.input_mode, s3)
        self.request["ResourceConfig"]["VolumeSizeInGB"] = volume.gigabytes(
            space, options.instance_type, options.volume_gb
        )
        volume.warn_if_tight(space, options.instance_type)
        for source in self.sources.values():
            if source.files:
                s3.upload(source.files, source.uri)

    def warn_of_unclear_uris(self) -> None:
        """Warn of URIs that may be folders. Called in place of `stage` when the request is only printed."""
        for source in self.sources.values():
            prefixes.warn_if_unclear(source)


def prepare(
    options: Options, given: dict[str, Any], read: Sequence[str] = (), variants: Sequence[Settings] = ()
) -> Job:
    """Build the job's request, and refuse every mistake that can be found without a call to AWS.

    `read` names metrics that the job must print. The code channel also gets the files of `variants`, a search's trials.
    """
    model_files.refuse_archive("--model", str(spelling.unquoted(given.get("model"))))
    model_files.refuse_archive("--code", options.code or "")
    settings = parse_settings(given)
    preflight.check_options(options)
    if read and not settings.verbose:
        raise InputError("With verbose=0 the job prints no metrics, so the pipeline would have none to test.")
    request = _request(options)
    request["HyperParameters"] = _hyperparameters(given)
    limits.check("CreateTrainingJob", request)  # Before the data is hashed, which may take minutes.
    preflight.check_settings(options, settings)

    if preflight.is_tracked(options, settings):
        request.setdefault("Environment", {})[conventions.OUTPUT_VARIABLE] = options.output.rstrip("/")
    found, request["AlgorithmSpecification"]["MetricDefinitions"] = survey(options, settings, read)
    code = {value: name for trial in (settings, *variants) for value, name in code_of(trial).items()}
    uploads, sharded = options.folder("inputs"), settings.sharded == "true"
    code_channel, places = code_source(code, options.code, uploads)
    sources = {
        name: data_source(place, options.input_mode, uploads, found.scratch.pictures)
        for name, place in options.data.items()
    }
    if sharded:
        sources = {name: replace(source, shards=options.instance_count) for name, source in sources.items()}
    _bring_the_backbone(request, sources, options, settings, bool(found.scratch.pictures))
    if code_channel:
        sources["code"] = code_channel
        if options.network_isolation and any(name.endswith("requirements.txt") for name in code_channel.files):
            console.warn("With --network-isolation, pip finds only the packages in the image and in --code.")
    for name in model_files.FILE_SETTINGS:
        if settings.value_of(name) in places:
            request["HyperParameters"][name] = places[settings.value_of(name)]
    request["InputDataConfig"] = _channels(sources, sharded, options.input_mode)
    space = volume.measure(sources, found.scratch, options.input_mode, None)
    request["ResourceConfig"]["VolumeSizeInGB"] = volume.gigabytes(space, options.instance_type, options.volume_gb)
    limits.check("CreateTrainingJob", request)
    return Job(options, settings, request, sources, found.scratch, found.heads, found.content_types, code, places)


class DataFacts(NamedTuple):
    heads: list[str]
    splits: list[str]  # Those that the job may have.
    scratch: volume.Scratch  # What local data needs.
    content_types: list[str]  # Of the requests that the trained model is sure to take.


def survey(options: Options, settings: Settings, read: Sequence[str]) -> tuple[DataFacts, list[dict]]:
    """Check the settings against the data. Also gives the metric definitions."""
    found = _look_at_data(options, settings)
    preflight.check_heads(options, settings, found.heads)
    return found, metric_patterns.definitions(settings, found.heads, found.splits, read)


def _look_at_data(options: Options, settings: Settings) -> DataFacts:
    if function := next(filter(is_function, options.data.values()), None):
        raise InputError(f"{function} reads data on this machine, which a managed job cannot reach. Give files or S3.")
    local = {name: Path(place) for name, place in options.data.items() if not is_uri(place)}
    slow = options.input_mode == "FastFile"
    channels = Channels(local.get("train"), local.get("validation"), local.get("test"), slow=slow)
    shuffle = settings.shuffle or ("blocks" if channels.prefers_large_reads else "rows")
    if is_uri(options.train):
        keys = ("y",) if settings.label_keys is None else settings.label_keys
        named = [head for value in (settings.task, settings.metrics) if isinstance(value, dict) for head in value]
        heads = [serving_name(split_of_key(key)[1]) for key in keys]
        # Only the data tells a single head's name, so trust the settings. No metric's name depends on it.
        heads = (named[:1] or heads) if len(heads) == 1 else heads
        return DataFacts(heads, list(SPLITS), volume.Scratch(0, 0, shuffle == "rows"), _content_types(settings, None))
    needs = model_source(settings).needs
    splits = find_splits(channels, settings, needs)
    least, ample = (plan_staging(splits, order).scratch_bytes for order in (settings.shuffle or "blocks", shuffle))
    if splits["train"].table:
        least = ample = converted_bytes(splits)
    pixels = sum(column.nbytes for part in splits.values() for column in part.inputs.values() if column.picture)
    # Decoded pictures need no room, and are kept in up to half of what there is.
    scratch = volume.Scratch(max(least - pixels, 0), ample + pixels, pictures=named_in(splits))
    held_out = ["validation"] if may_hold_out(settings, needs) else []
    train = splits["train"]
    return DataFacts(list(train.labels), [*splits, *held_out, *options.data], scratch, _content_types(settings, train))


def _content_types(settings: Settings, train: Examples | None) -> list[str]:
    """Data in S3 is not read, so it is taken for a table."""
    if train and any(column.picture for column in train.inputs.values()):
        others = [*PICTURE_TYPES] if len(train.inputs) == 1 else []
    elif train is None or train.table:
        others = [] if settings.window else [CSV]
    else:
        is_one_array_of_numbers = [column.dtype.kind in "biuf" for column in train.inputs.values()] == [True]
        others = [CSV, NPY] if is_one_array_of_numbers else []
    return [JSON, JSON_LINES[0], *others]


def _bring_the_backbone(
    request: dict[str, Any], sources: dict[str, Source], options: Options, settings: Settings, has_pictures: bool
) -> None:
    """Its weights go as a channel, since a job may have no network."""
    if backbone := model_source(settings).backbone(settings, has_pictures):
        sources[conventions.BACKBONE] = backbone_source(backbone, options.folder("inputs"))
        if backbone not in BACKBONES:
            request["HyperParameters"]["backbone"] = f"/opt/ml/input/data/{conventions.BACKBONE}"


def _channels(sources: dict[str, Source], sharded: bool, input_mode: str) -> list[dict[str, Any]]:
    channels = []
    for name, source in sources.items():
        if source.shards > 1:
            conventions.refuse_sharded_npy_files(name, source.sizes())
        is_data = name in SPLITS
        spread = conventions.SHARDED if is_data and sharded else conventions.REPLICATED
        in_s3 = {"S3DataType": "S3Prefix", "S3Uri": source.uri, "S3DataDistributionType": spread}
        mode = input_mode if is_data else "File"
        channels.append({"ChannelName": name, "DataSource": {"S3DataSource": in_s3}, "InputMode": mode})
    return channels


def _warn_of_idle_hosts(train: Source) -> None:
    archives = sum(name.lower().endswith(DATA_SUFFIXES) or "." not in Path(name).name for name in train.sizes())
    if 0 < archives < train.shards:
        console.warn(
            f"The train channel has {console.counted(archives, 'archive')} for {train.shards} hosts, so some hosts get "
            "none. Save more shards, or leave out --sharded."
        )


def _hyperparameters(given: dict[str, Any]) -> dict[str, str]:
    """The settings as strings, spelt as they were given, since the container reads them with the same parser."""
    return {
        canonical_name(name): json.dumps(value) if isinstance(value, dict | list) else str(value)
        for name, value in given.items()
        if spelling.unquoted(value) is not None or (isinstance(value, str) and canonical_name(name) in LABEL_SETTINGS)
    }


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
    if options.keep_warm_minutes:
        request["ResourceConfig"]["KeepAlivePeriodInSeconds"] = options.keep_warm_minutes * 60
    if options.env:
        request["Environment"] = key_values("--env", options.env)
    if vpc := vpc_config(options.subnets, options.security_groups):
        request["VpcConfig"] = vpc
    if options.network_isolation:
        request["EnableNetworkIsolation"] = True
    if options.kms_key:
        request["OutputDataConfig"]["KmsKeyId"] = options.kms_key
        # An instance's own disks are encrypted in hardware, and SageMaker refuses a key for them.
        if instances.uses_ebs(options.instance_type):
            request["ResourceConfig"]["VolumeKmsKeyId"] = options.kms_key
    if options.tags:
        request["Tags"] = tag_list(options.tags)
    return request
