"""The one table of settings. The parser, the flags, --help and the reference page all come from it."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError
from pydantic.fields import FieldInfo

from tapetrain.base import fit_arguments, gates, model_places, spelling
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.masking import masked
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.base.names import Task
from tapetrain.base.schema import PictureShape

MODEL_PREFIX = "model_"
OPTIMIZERS = (
    *("adam", "adamw", "sgd", "rmsprop", "adadelta", "adafactor", "adagrad", "adamax", "ftrl", "lamb", "lion", "muon"),
    *("nadam", "schedulefreeadamw"),
)
LABEL_SETTINGS = ("positive_label", "ignore_label")  # Their value may be the very text None.
AUTO_IS_UNSET = ("horizon", "validation_split")
NO_KEY = "[]"
ORIGINAL_SIZE = "original"
_IMAGE_SIZE = rf"^([1-9]\d{{0,3}}|([1-9]\d{{0,3}}x[1-9]\d{{0,3}}|{ORIGINAL_SIZE})(x1)?)$"
Choices = dict[str, Any]  # Values for settings that the user left unset, by name.
_ALIASES = {"lr": "learning_rate"}
_HOST_WITH_NO_SCHEME = re.compile(r"(?!arn:|file:|[\w+]+://)\w[^/]*[.:@]")
_UNPARSABLE_PASSWORD = re.compile(r"[\w+]+://[^/:]*:.*[/?#\s\[\]].*@")


def _number(value: Any) -> Any:
    value = spelling.literal(value)  # A tuner may send a count as "64.0" or "1e3".
    if isinstance(value, bool):
        raise ValueError("it is not a number")
    return value


def _word(value: Any) -> Any:
    return str(value).lower() if isinstance(value, str | bool) else value


def _verbosity(value: Any) -> Any:
    value = spelling.literal(value)
    return 1 if str(value) in ("2", "auto") else value  # As `fit` takes them.


def _shuffle(value: Any) -> Any:
    return "rows" if _word(value) == "true" else _word(value)


def _class_weight(value: Any) -> Any:
    return {} if _word(value) == "none" else spelling.mapping(value)


def _model(value: Any) -> Any:
    if _word(value) in BUILT_IN_MODELS:
        return _word(value)
    if not (isinstance(value, str) and (model_places.is_saved_model(value) or ".py:" in value)):
        raise ValueError("it is no built-in model, function or saved model")
    return value


def _optimizer(value: Any) -> Any:
    if _word(value) not in OPTIMIZERS:
        raise ValueError("it is none of Keras's optimizers")
    return _word(value)


def _function(value: Any) -> Any:
    if not (isinstance(value, str) and ".py:" in value):
        raise ValueError("it is not FILE.py:FUNCTION")
    return value


def _column_types(value: Any) -> Any:
    """Besides a mapping, take pairs such as zip=category,notes=text."""
    if isinstance(value, str) and not value.startswith("{"):
        return {name.strip(): type.strip() for name, _, type in (pair.rpartition("=") for pair in value.split(","))}
    return spelling.mapping(value)


def _quantiles(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else str(value).strip("[]() ").split(",")
    return sorted({float(str(share)) for share in listed})


T = TypeVar("T")
Word = Annotated[T, BeforeValidator(_word)]
PerHead = Annotated[T | dict[str, T], BeforeValidator(spelling.mapping)]
# A title ends the sentence "It must be ...".
Count = Annotated[int, Field(ge=1, lt=2**31, title="a whole number of at least 1"), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**32, title="a whole number from 0 to below 2^32"), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, title="a number of at least 0"), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1, title="a number from 0 to below 1"), BeforeValidator(_number)]
Share = Annotated[float, Field(gt=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(spelling.names)]
Label = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, dict | list) else str(value))]
Function = Annotated[str, BeforeValidator(_function)]
ColumnType = Word[Literal["number", "category", "date", "text", "image"]] | Annotated[str, Field(pattern="%[a-zA-Z]")]
Key = Annotated[str, BeforeValidator(lambda value: NO_KEY if value in ([], ()) else value)]
Switch = Word[Literal["auto", "true", "false"]]
ClassWeight = Word[Literal["balanced"]] | dict[str, Amount]
_COUNT, _WHOLE, _AMOUNT, _FRACTION = (get_args(kind)[1].title for kind in (Count, Whole, Amount, Fraction))
# model=auto and model=tcn choose these from the data, where they are left unset.
CHOSEN_BY_AUTO = (*("epochs", "batch_size", "optimizer", "learning_rate", "weight_decay", "ema_momentum", "patience"),)


def _setting(default: Any, values: str, description: str, unset: str = "none") -> Any:
    """`unset` says what a default of None comes to."""
    shown = unset if default is None else f"{default:g}" if isinstance(default, float) else str(default)
    return Field(default, title=values, description=description, examples=[shown])


class Settings(BaseModel):
    """None leaves the choice to the job."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Annotated[str, BeforeValidator(_model)] = _setting(
        "auto",
        f"{', '.join(BUILT_IN_MODELS)}, FILE.py:FUNCTION, FILE.keras, a run's folder or a model.tar.gz",
        "The model. auto chooses it from the data. auto and tcn also choose training settings that you leave unset.",
    )
    input_keys: Names | None = _setting(
        None, "a list of keys", "The arrays or columns that the model reads.", "found by name"
    )
    label_keys: Names | None = _setting(
        None,
        "a list of keys",
        "The arrays or columns that the model predicts, one per head; [] for none.",
        "found by name",
    )
    ignore_keys: Names | None = _setting(
        None,
        "a list of keys",
        "Columns of a table that are no input. By default, each column with no other role is one.",
    )
    column_types: Annotated[dict[str, ColumnType], BeforeValidator(_column_types)] | None = _setting(
        None,
        "a mapping of column to number, category, date, text, image or a date's format such as %d/%m/%Y",
        "The types of a table's columns.",
        "found from the values",
    )
    image_size: Annotated[str, BeforeValidator(str), Field(pattern=_IMAGE_SIZE)] | None = _setting(
        None,
        f"auto, a side such as 224, HEIGHTxWIDTH up to 9999, or {ORIGINAL_SIZE}; with x1 after the last two for grey",
        "What pictures are resized to.",
        "auto: 224 for a backbone, else 64; or the size that your own model declares",
    )
    backbone: str | None = _setting(
        None,
        "auto, none, dinov2-small, resnet18, resnet50, or a folder with such weights",
        "The pretrained network that model=auto reads pictures with.",
        "auto: dinov2-small for picture files, and none for arrays",
    )
    freeze_backbone: Word[Literal["false", "true"]] | None = _setting(
        None,
        "auto, true or false",
        "Whether the backbone keeps its weights.",
        "auto: false on a GPU, with validation data",
    )
    allow_nan: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether your own model takes NaN for a missing input. Built-in models always do."
    )
    weight_key: Key | None = _setting(None, "a key", "The array of one weight per example.", "found by name")
    group_key: Key | None = _setting(
        None,
        "a key, auto, or [] for none",
        "Examples with one value are held out together. With window, each value is a series. "
        "[] says that the same ids come back in use.",
        "auto: with no window, a table's column of repeating ids",
    )
    time_key: Key | None = _setting(
        None,
        "a key, or [] for none",
        "The holdout is the latest examples. Windows follow this order.",
        "a table's column of dates; with no window, only if it is sorted",
    )
    window: Count | None = _setting(None, _COUNT, "Each example is this many consecutive rows of a series.")
    stride: Count = _setting(1, _COUNT, "The rows from one window's start to the next one's.")
    horizon: Whole | None = _setting(
        None,
        f"auto or {_WHOLE}",
        "A window's label: its last row (0), the next row (1), or that many next rows.",
        "auto: 1 where the label is among the inputs, else 0",
    )
    future_keys: Names | None = _setting(
        None,
        "a list of keys",
        "With window: inputs that are known in advance, which a forecast reads over its horizon.",
    )
    augment: Function | None = _setting(
        None, "FILE.py:FUNCTION", "function(example, rng) changes each training example, in NumPy."
    )
    sharded: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether each host has its own files. True under ShardedByS3Key."
    )
    objective: str | None = _setting(None, "an output's name", "With no labels: the output whose mean is minimised.")
    task: PerHead[Word[Literal["auto"] | Task]] = _setting(
        "auto",
        "auto, binary, multiclass, multilabel or regression",
        "What a head predicts. auto follows the model, its loss and the labels. Per head.",
    )
    positive_label: PerHead[Label] | None = _setting(
        None, "a label", "The class whose probability a binary head gives. Per head.", "the last in sorted order"
    )
    ignore_label: PerHead[Label] | None = _setting(
        None,
        "a label",
        "A label that counts in no loss, metric or class list. A loss's ignore_class sets it. Per head.",
    )
    outputs: PerHead[Word[Literal["auto", "logits", "probabilities", "raw"]]] = _setting(
        "auto",
        "auto, logits, probabilities or raw",
        "What a head's output is. Only logits get an activation in the export. Per head.",
    )
    quantiles: Annotated[tuple[Share, ...], BeforeValidator(_quantiles)] | None = _setting(
        None,
        "a list of numbers between 0 and 1, such as 0.1,0.5,0.9",
        "A regression also gives these quantiles, as the output HEAD_quantiles.",
    )
    loss: PerHead[str] | None = _setting(None, "the name of a Keras loss", "The loss. Per head.", "by task")
    loss_scope: Word[Literal["auto", "example", "batch"]] = _setting(
        "auto", "auto, example or batch", "Whether the loss needs the whole batch's outputs. auto finds out by trial."
    )
    label_smoothing: Fraction | None = _setting(None, _FRACTION, "As in Keras's cross-entropies.")
    metrics: PerHead[Names] | None = _setting(
        None, "a list of built-in or Keras names", "What is measured beside the loss. Per head.", "by task"
    )
    loss_weights: PerHead[Amount] | None = _setting(None, _AMOUNT, "A head's weight in the loss. Per head.", "1")
    class_weight: Annotated[ClassWeight | dict[str, ClassWeight], BeforeValidator(_class_weight)] | None = _setting(
        None, "none, balanced or a mapping of label to weight", "Each class's weight in the loss. Per head."
    )
    epochs: Count = _setting(10, _COUNT, "Passes over the training data.")
    batch_size: Count | Word[Literal["full"]] | None = _setting(
        None, f"full or {_COUNT}", "The examples of one step, over all devices.", "64"
    )
    micro_batch_size: Count | Word[Literal["auto"]] = _setting(
        "auto", f"auto or {_COUNT}", "The most examples on a device at once. auto halves it until it fits."
    )
    accumulation_steps: Count | None = _setting(
        None, _COUNT, "Micro-batches per step and device.", "follows from the two sizes"
    )
    updates_per_batch: Count = _setting(1, _COUNT, "Steps taken on each batch, each with a fresh tape.")
    drop_remainder: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether an epoch's last, shorter batch is left out."
    )
    batch_norm: Word[Literal["auto", "micro", "exact"]] = _setting(
        "auto",
        "auto, micro or exact",
        "Whether BatchNormalization sees each micro-batch alone, or the whole batch. "
        "auto is exact for up to four such layers, and else needs well-mixed micro-batches of 8 or more.",
    )
    allow_inexact_split: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether a batch may be split where the model's code then gives another update."
    )
    optimizer: Annotated[str, BeforeValidator(_optimizer)] | None = _setting(
        None, f"one of {', '.join(OPTIMIZERS)}", "The optimizer.", "a compiled model's own, else adam"
    )
    learning_rate: Amount | None = _setting(None, _AMOUNT, "The learning rate. Also spelt lr.", "0.001")
    momentum: Fraction | None = _setting(None, _FRACTION, "Momentum, for sgd and rmsprop.")
    weight_decay: Amount | None = _setting(None, _AMOUNT, "Decoupled weight decay, per step.")
    clip_norm: Positive | None = _setting(None, "a number above 0", "The largest global norm of a batch's gradient.")
    ema_momentum: Fraction | None = _setting(
        None, _FRACTION, "Export a moving average of the weights, as Keras's use_ema does."
    )
    lr_schedule: Word[Literal["constant", "cosine", "plateau"]] = _setting(
        "constant",
        "constant, cosine or plateau",
        "The rate after the warm-up. cosine reaches 0 at step decay_steps. "
        "plateau halves the rate after 3 epochs in which the monitor did not improve.",
    )
    warmup_steps: Whole = _setting(0, _WHOLE, "Steps over which the rate rises in a line from 0.")
    decay_steps: Count | None = _setting(
        None, _COUNT, "The step at which cosine ends.", "the run's length at its first start"
    )
    decay: Amount = _setting(0.0, _AMOUNT, "The rate is divided by 1 + decay x step.")
    shuffle: Annotated[Literal["rows", "blocks", "false"], BeforeValidator(_shuffle)] | None = _setting(
        None, "rows (or true), blocks or false", "The order of examples.", "rows; blocks in S3, FastFile, EFS and FSx"
    )
    seed: Whole = _setting(0, _WHOLE, "Fixes the first weights, the order of examples and dropout.")
    normalize: Switch = _setting(
        "auto", "auto, true or false", "Whether a built-in model standardises its input, inside the exported graph."
    )
    validation_split: Fraction | None = _setting(
        None,
        f"auto or {_FRACTION}",
        "The fraction of the training data that is held out for validation.",
        "auto: 0.1 for model=auto and tcn, if there is no validation data and enough to spare; else 0",
    )
    allow_overlap: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether validation and test data may hold training examples. The scores then say so."
    )
    monitor: str | None = _setting(None, "a metric's name", "What patience and keep=best watch.", "val_loss, else loss")
    monitor_mode: Word[Literal["auto", "min", "max"]] = _setting(
        "auto",
        "auto, min or max",
        "Whether a lower or a higher monitor is better. auto knows Keras's metrics. "
        "For one of your own, it looks for a word such as error or score in the name.",
    )
    patience: Whole | None = _setting(
        None, _WHOLE, "Stop after this many epochs in a row in which the monitor did not improve."
    )
    keep: Word[Literal["best", "last"]] | None = _setting(
        None,
        "best or last",
        "Which epoch's weights are exported.",
        "best; last with no validation data, or for your own model with callbacks, a moving average or a train_step",
    )
    gate: Annotated[tuple[str, ...], BeforeValidator(gates.conditions)] | None = _setting(
        None,
        "conditions such as val_roc_auc>=0.8",
        "All must hold for the exported weights. Else the job writes its results and exits with 3. Repeatable.",
    )
    callbacks: Function | None = _setting(
        None, "FILE.py:FUNCTION", "A function that returns a list of Keras callbacks."
    )
    precision: Word[Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"]] = _setting(
        "auto",
        "auto, float32, mixed_float16 or mixed_bfloat16",
        "The type that layers compute in. Sums stay float32. "
        "auto is float32, but trains a built-in model's convolutions in bfloat16 on a GPU that has it.",
    )
    xla: Switch = _setting(
        "auto", "auto, true or false", "Whether XLA compiles the step. auto compiles where that pays."
    )
    deterministic: Word[Literal["false", "true"]] = _setting(
        "false", "true or false", "Whether runs and resumes are bit for bit on a GPU too, which is slower."
    )
    check: Word[Literal["full", "quick"]] | None = _setting(
        None,
        "full or quick",
        "How much data is checked before training. quick reads headers, labels and a sample of rows.",
        "full; quick in S3 and FastFile",
    )
    resume: Word[Literal["auto", "never", "continue"]] = _setting(
        "auto",
        "auto, never or continue",
        "auto goes on from the newest checkpoint; never moves the earlier run aside; "
        "continue goes on at another rate, schedule or batch size.",
    )
    verbose: Annotated[Literal[0, 1], BeforeValidator(_verbosity)] = _setting(
        1, "0 or 1", "0 prints only warnings and errors."
    )
    checkpoint_seconds: Amount = _setting(300.0, _AMOUNT, "The time between checkpoints.")
    scratch_dir: str | None = _setting(
        None,
        "a path",
        "Where tables, and deflated or Fortran-order arrays, are rewritten.",
        "the system's temporary folder",
    )
    mlflow_uri: Annotated[str, PlainSerializer(masked)] | None = _setting(
        None,
        "a server's URL, a sqlite:/// file, a folder, the ARN of SageMaker's MLflow, or off",
        "Where the run is tracked.",
        "the variable MLFLOW_TRACKING_URI",
    )
    params: dict[str, Any] = Field(default_factory=dict)  # The model_* settings, without their prefix.
    # Text such as None means "not set", unless the data turns out to have that very label.
    labels_if_present: dict[str, str] = Field(default_factory=dict, exclude=True)

    @property
    def all_gates(self) -> list[gates.Gate]:
        return [gates.Gate.parse(condition) for condition in self.gate or ()]

    @property
    def batch_of_micro_batches(self) -> int | None:
        """The batch on one device, if the user gave it as micro-batches."""
        micro, steps = self.micro_batch_size, self.accumulation_steps
        return micro * steps if isinstance(micro, int) and steps else None

    def tracking_uri(self, variables: Mapping[str, str]) -> str | None:
        """Where a job with these environment variables is tracked, if anywhere."""
        uri = self.mlflow_uri or variables.get("MLFLOW_TRACKING_URI", "").strip()
        if uri.lower() in ("", "off"):
            return None
        # MLflow would take a host with no scheme for a folder, and quote a password that it cannot parse.
        if _HOST_WITH_NO_SCHEME.match(uri) and not os.path.isdir(uri):
            raise InputError("The tracking URI has no scheme. Start it with http://, sqlite:///, or ./ for a folder.")
        if _UNPARSABLE_PASSWORD.match(uri):
            raise InputError("The tracking URI's password holds a sign such as / or #. Percent-encode it.")
        return uri

    def value_of(self, name: str) -> Any:
        """The value of any setting, model_* ones included."""
        return getattr(self, name) if name in TABLE else self.params.get(name.removeprefix(MODEL_PREFIX))

    def with_choices(self, choices: Mapping[str, Any]) -> "Settings":
        """A copy in which `choices` fill the settings that the user left unset."""
        params = {name.removeprefix(MODEL_PREFIX): value for name, value in choices.items() if name not in TABLE}
        unset = {name: value for name, value in choices.items() if name in TABLE.keys() - self.model_fields_set}
        return self.model_copy(update=unset | {"params": params | self.params})

    def picture_shape(self, default_side: int) -> PictureShape:
        height, *rest = (self.image_size or str(default_side)).split("x")
        if height == ORIGINAL_SIZE:
            return None, None, 1 if rest else 3
        return int(height), int(rest[0] if rest else height), 1 if rest[1:] else 3

    def per_head(self, name: str, heads: Collection[str]) -> dict[str, Any]:
        """Spread a per-head setting over the heads; None where a head has no value."""
        value = getattr(self, name)
        by_head = isinstance(value, dict)
        if by_head and name == "class_weight":
            by_head = any(not isinstance(inner, float) for inner in value.values())
        if not by_head:
            return dict.fromkeys(heads, value)
        if unknown := [head for head in value if head not in heads]:
            raise InputError(f"{name} names the head {some(unknown)}, but the heads are {some(heads)}.")
        return {head: value.get(head) for head in heads}


TABLE = {name: field for name, field in Settings.model_fields.items() if field.title}


def default_of(name: str) -> str:
    """A setting's default in words, for --help and the reference page."""
    shown = (TABLE[name].examples or [""])[0]
    return f"chosen by model=auto; for other models {shown}" if name in CHOSEN_BY_AUTO else shown


def wrong_value(name: str, value: Any, field: FieldInfo) -> InputError:
    return InputError(f"{name} cannot be {str(value)[:200]!r}. It must be {field.title}.")


def canonical_name(name: str) -> str:
    name = name.replace("-", "_")
    return _ALIASES.get(name, name)


def with_flags(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Put flags on top of a file's settings, however those are spelt. Gates add up, so that none is lost unnoticed."""
    given = {name: value for name, value in from_file.items() if canonical_name(name) not in flags} | dict(flags)
    if "gate" in flags:
        given["gate"] = ",".join(gates.conditions([from_file.get("gate"), flags["gate"]]))
    return given


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Check names and values, whether they come as text or as real types."""
    values: dict[str, Any] = {}
    params: dict[str, Any] = {}
    labels_if_present: dict[str, str] = {}
    for spelt, raw in given.items():
        name, value = canonical_name(spelt), spelling.unquoted(raw)
        if fit_arguments.changes_nothing(name, value):
            continue
        if name not in TABLE and not name.startswith(MODEL_PREFIX):
            raise InputError(f"There is no setting {spelt!r}. {_suggestion(name)}")
        if name in values:
            raise InputError(f"{name} is given twice, once as {spelt!r}. Keep one.")
        if (
            name in (*AUTO_IS_UNSET, "group_key", "image_size", "backbone", "freeze_backbone")
            and _word(value) == "auto"
        ):
            continue
        if value is not None and name in TABLE:
            values[name] = value
        elif value is not None:
            params[name.removeprefix(MODEL_PREFIX)] = spelling.literal(value)
        elif name in LABEL_SETTINGS and isinstance(raw, str) and raw.strip():
            labels_if_present[name] = raw.strip().strip("'\"")
    try:
        settings = Settings(**values, params=params, labels_if_present=labels_if_present)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise wrong_value(name, values[name], TABLE[name]) from None
    _check_together(settings)
    return settings


def _suggestion(name: str) -> str:
    if name in fit_arguments.COUNTERPARTS:
        return fit_arguments.COUNTERPARTS[name]
    nearest = difflib.get_close_matches(name.lower(), [*TABLE, *_ALIASES], n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"`tapetrain train --help` lists them; a model's own settings start with {MODEL_PREFIX}."


def _check_together(settings: Settings) -> None:
    if settings.input_keys == ():
        raise InputError("input_keys is empty. Name at least one array, or leave it out.")
    if settings.objective and settings.label_keys != ():
        raise InputError("objective is for training with no labels. Add label_keys=[], or leave it out.")
    if not settings.window and (settings.stride != 1 or settings.horizon):
        raise InputError("stride and horizon describe sliding windows. Add window, or leave them out.")
    if settings.future_keys and (not settings.window or settings.horizon == 0):
        raise InputError("future_keys are read over a forecast's horizon. Set window and horizon, or leave it out.")
    if settings.momentum and settings.optimizer in ("adam", "adamw"):
        raise InputError(f"momentum does not apply to {settings.optimizer}. Use optimizer=sgd or rmsprop.")
    if settings.decay_steps and settings.lr_schedule != "cosine":
        raise InputError("decay_steps is the end of the cosine schedule. Add lr_schedule=cosine, or leave it out.")
