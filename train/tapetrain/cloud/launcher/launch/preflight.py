"""Mistakes in the options and the settings that a job would find only once its instance is billed."""

import re
from collections.abc import Sequence

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.gpus import CANNOT_COMPILE_FOR
from tapetrain.base.heads import check_loss_weights
from tapetrain.base.masking import masked
from tapetrain.cloud.launcher import instances
from tapetrain.cloud.launcher.options import Options, key_values
from tapetrain.cloud.s3 import is_uri
from tapetrain.data.streaming.batching import plan_batching
from tapetrain.metrics import scores
from tapetrain.model_sources import model_source
from tapetrain.settings import Settings
from tapetrain.storage.s3 import split

_MOST_HOURS = 28 * 24
_ONE_DEVICE = re.compile(r"ml\.([cmrt]\d.*|.*\.[24]?xlarge)")
_ON_THIS_MACHINE = re.compile(r"file:|sqlite:|(?!databricks)[^:]*$|[^/]*//(.*@)?(localhost|127[.\d]+|\[::1])([:/]|$)")


def check_options(options: Options) -> None:
    if not (is_uri(options.output) and split(options.output)[0]):
        raise InputError(f"--output is {options.output!r}, but a managed job writes to S3. Give s3://BUCKET/FOLDER.")
    if not 0 < options.max_hours <= _MOST_HOURS:
        raise InputError(f"--max-hours is {options.max_hours:g}. It must be above 0 and at most {_MOST_HOURS}.")
    if options.max_wait_hours is not None and not (options.spot and options.max_hours <= options.max_wait_hours < 1e5):
        raise InputError(f"--max-wait-hours needs --spot, and includes the {options.max_hours:g} of --max-hours.")
    if options.spot and options.keep_warm_minutes:
        raise InputError("SageMaker keeps no spot instance warm. Leave out --spot or --keep-warm-minutes.")
    if options.instance_type.startswith("ml.p2."):
        raise InputError(f"{options.instance_type} has a K80, which is too old for TensorFlow. Use ml.g4dn.xlarge.")
    if options.instance_type.startswith("ml.p6"):
        raise InputError(f"{options.instance_type} has B200 or B300 cards, {CANNOT_COMPILE_FOR}. Use ml.p5.48xlarge.")
    instances.check_processor(options.instance_type, options.image)
    if options.image.endswith(":cpu") and instances.has_gpu(options.instance_type):
        console.warn(
            f"{options.instance_type} has a GPU, and a job that cannot use its host's GPU fails. "
            "If this is the cpu image, add --instance-type ml.m5.xlarge."
        )


def check_settings(options: Options, settings: Settings) -> None:
    if options.spot and settings.resume == "never":
        raise InputError(
            "With resume=never, a spot job would start from nothing after each interruption. "
            "Set resume=auto: a new job has no checkpoints anyway."
        )
    if "dir" in settings.params:
        raise InputError("model_dir is a name that SageMaker's SDK keeps for itself. Give your setting another.")
    if _ONE_DEVICE.fullmatch(options.instance_type) and settings.batch_size != "full":  # That depends on the data.
        plan_batching(settings, examples=1, replicas=options.instance_count)
    model_source(settings).check_settings(settings, resumes=bool(options.resume_from))
    if settings.validation_split and options.validation:
        raise InputError("validation_split is set, but --validation gives validation data. Leave one out.")
    scored_last = [f"test_{name}" for name in scores.HIGHER_IS_BETTER]
    # Of several heads, one may be named test.
    if settings.monitor in scored_last and len(settings.label_keys or ()) < 2:
        raise InputError(f"monitor is {settings.monitor!r}, but test data is scored only once. Watch a val_ metric.")


def is_tracked(options: Options, settings: Settings) -> bool:
    """Whether the job logs to MLflow. A store that it could not reach, or that would go with it, is refused."""
    uri = settings.tracking_uri(key_values("--env", options.env))
    if uri and options.network_isolation:
        raise InputError("With --network-isolation, a job reaches no MLflow server. Leave out that, or the tracking.")
    if uri and _ON_THIS_MACHINE.match(uri):
        raise InputError(f"{masked(uri)} is on this machine, so the job cannot track there. Give a server, or an ARN.")
    return bool(uri)


def check_heads(options: Options, settings: Settings, heads: Sequence[str]) -> None:
    if len(heads) > 1 or (heads and not is_uri(options.train)):  # Only the data can tell a single head's name.
        for name in ("positive_label", "loss", "loss_weights", "class_weight"):
            settings.per_head(name, heads)
    weights = settings.loss_weights
    check_loss_weights([weights.get(head) if isinstance(weights, dict) else weights for head in heads])
    tasks = settings.per_head("task", heads)
    for head, named in settings.per_head("metrics", heads).items():
        if named and tasks[head] in scores.AVAILABLE:
            scores.named_for(head, tasks, named, shared=isinstance(settings.metrics, tuple))
