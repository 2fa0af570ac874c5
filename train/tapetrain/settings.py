"""The one table of settings. The parser, the flags, --help and the reference page all come from it."""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tapetrain.base import model_places, spelling
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.base.task_names import Task

MODEL_PREFIX = "model_"
OPTIMIZERS = (
    *("adam", "adamw", "sgd", "rmsprop", "adadelta", "adafactor", "adagrad", "adamax", "ftrl", "lamb", "lion", "muon"),
    *("nadam", "schedulefreeadamw"),
)
# What each built-in model reads, for commands that do not import TensorFlow. auto may choose any of the three.
BUILT_IN_SETTINGS: dict[str, tuple[str, ...]] = {
    "auto": (
        *("model_units", "model_filters", "model_dense_units", "model_dropout", "model_batch_norm", "model_layout"),
        *("model_reads", "model_causal"),
    ),
    "tcn": ("model_reads", "model_dropout", "model_causal"),
    "mlp": ("model_units", "model_dropout", "model_batch_norm"),
    "lstm": ("model_units", "model_dense_units", "model_dropout", "model_batch_norm"),
    "cnn": ("model_filters", "model_dense_units", "model_dropout", "model_layout"),
}
LABEL_SETTINGS = ("positive_label", "ignore_label")  # Their value may be the very text None.
_ALIASES = {"lr": "learning_rate"}


def _number(value: Any) -> Any:
    value = spelling.literal(value)  # A tuner may send a count as "64.0" or "1e3".
    if isinstance(value, bool):
        raise ValueError("it is not a number")
    return value


def _word(value: Any) -> Any:
    return str(value).lower() if isinstance(value, str | bool) else value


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


T = TypeVar("T")
Word = Annotated[T, BeforeValidator(_word)]
PerHead = Annotated[T | dict[str, T], BeforeValidator(spelling.mapping)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Names = Annotated[tuple[str, ...], BeforeValidator(spelling.names)]
Label = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, dict | list) else str(value))]
Switch = Word[Literal["auto", "true", "false"]]
ClassWeight = Word[Literal["balanced"]] | dict[str, Amount]


def _setting(default: Any, values: str, description: str) -> Any:
    return Field(default, title=values, description=description)


class Settings(BaseModel):
    """Each field's title lists its values, the default first. None leaves the choice to the job."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Annotated[str, BeforeValidator(_model)] = _setting(
        "auto",
        "auto, mlp, lstm, cnn, tcn, FILE.py:FUNCTION, FILE.keras, a run's folder, model.tar.gz",
        "The model. auto chooses it from the data. auto and tcn also choose training settings that you leave unset.",
    )
    input_keys: Names | None = _setting(None, "found by name, or a list", "The arrays that the model reads.")
    label_keys: Names | None = _setting(
        None, "found by name, or a list", "The arrays that the model predicts, one per head; [] for none."
    )
    weight_key: str | None = _setting(None, "found by name, or a key", "The array of one weight per example.")
    window: Count | None = _setting(
        None, "off, or a whole number from 1", "Each example is this many consecutive rows of a series."
    )
    stride: Count = _setting(1, "1, or a whole number from 1", "The rows from one window's start to the next one's.")
    horizon: Whole = _setting(
        0, "0, or a whole number", "A window's label: its last row (0), the next row (1), or that many next rows."
    )
    augment: Annotated[str, BeforeValidator(_function)] | None = _setting(
        None, "none, FILE.py:FUNCTION", "function(example, rng) changes each training example, in NumPy."
    )
    sharded: Annotated[Literal["false", "true"], BeforeValidator(_word)] = _setting(
        "false", "false, true", "Whether each host has its own files. True under ShardedByS3Key."
    )
    objective: str | None = _setting(
        None, "none, or an output's name", "With no labels: the output whose mean is minimised."
    )
    task: PerHead[Word[Literal["auto"] | Task]] = _setting(
        "auto",
        "auto, binary, multiclass, multilabel, regression",
        "What a head predicts. auto follows the model, its loss and the labels. Per head.",
    )
    positive_label: PerHead[Label] | None = _setting(
        None, "the last sorted value, or a label", "The class whose probability a binary head gives. Per head."
    )
    ignore_label: PerHead[Label] | None = _setting(
        None,
        "none, or a label",
        "A label that counts in no loss, metric or class list. A loss's ignore_class sets it. Per head.",
    )
    outputs: PerHead[Word[Literal["auto", "logits", "probabilities", "raw"]]] = _setting(
        "auto",
        "auto, logits, probabilities, raw",
        "What a head's output is. Only logits get an activation in the export. Per head.",
    )
    loss: PerHead[str] | None = _setting(None, "by task, or a Keras name", "The loss. Per head.")
    loss_scope: Word[Literal["auto", "example", "batch"]] = _setting(
        "auto", "auto, example, batch", "Whether the loss needs the whole batch's outputs. auto finds out by trial."
    )
    label_smoothing: Fraction | None = _setting(None, "off, or from 0 to below 1", "As in Keras's cross-entropies.")
    metrics: PerHead[Names] | None = _setting(
        None, "by task, or a list of built-in or Keras names", "What is measured beside the loss. Per head."
    )
    loss_weights: PerHead[Amount] | None = _setting(None, "1, or a number from 0", "A head's weight. Per head.")
    class_weight: Annotated[ClassWeight | dict[str, ClassWeight], BeforeValidator(_class_weight)] | None = _setting(
        None, "none, balanced, or a mapping of label to weight", "Classes' weights in the loss. Per head."
    )
    epochs: Count = _setting(10, "10, or a whole number from 1", "Passes over the training data.")
    batch_size: Count | Word[Literal["full"]] | None = _setting(
        None, "64, a whole number from 1, or full", "The examples of one step, over all devices."
    )
    micro_batch_size: Count | Word[Literal["auto"]] = _setting(
        "auto", "auto, or a whole number from 1", "The most examples on a device at once. auto halves it until it fits."
    )
    accumulation_steps: Count | None = _setting(
        None, "derived, or a whole number from 1", "Micro-batches per step and device. Give any two of the three."
    )
    updates_per_batch: Count = _setting(1, "1, or a whole number", "Steps taken on each batch, each with a fresh tape.")
    batch_norm: Word[Literal["micro", "exact"]] = _setting(
        "micro", "micro, exact", "Whether BatchNormalization sees each micro-batch alone, or the whole batch."
    )
    optimizer: Annotated[str, BeforeValidator(_optimizer)] | None = _setting(
        None, ", ".join(OPTIMIZERS), "The optimizer. A compiled model's own is the default."
    )
    learning_rate: Amount | None = _setting(None, "0.001, or a number from 0", "The learning rate. Also spelt lr.")
    momentum: Fraction | None = _setting(None, "off, or from 0 to below 1", "Momentum, for sgd and rmsprop.")
    weight_decay: Amount | None = _setting(None, "off, or a number from 0", "Decoupled weight decay, per step.")
    clip_norm: Positive | None = _setting(
        None, "off, or a number above 0", "The largest global norm of a batch's gradient."
    )
    ema_momentum: Fraction | None = _setting(
        None, "off, or from 0 to below 1", "Export a moving average of the weights, as Keras's use_ema does."
    )
    lr_schedule: Word[Literal["constant", "cosine", "plateau"]] = _setting(
        "constant",
        "constant, cosine, plateau",
        "The rate after the warm-up. cosine reaches 0 at step decay_steps. "
        "plateau halves it after 3 epochs with no better monitor.",
    )
    warmup_steps: Whole = _setting(0, "0, or a whole number", "Steps over which the rate rises in a line from 0.")
    decay_steps: Count | None = _setting(
        None, "the run's length at its first start, or a whole number", "The step at which cosine ends."
    )
    decay: Amount = _setting(0.0, "0, or a number from 0", "The rate is divided by 1 + decay x step.")
    shuffle: Annotated[Literal["rows", "blocks", "false"], BeforeValidator(_shuffle)] | None = _setting(
        None, "rows (or true), blocks, false", "The order of examples. blocks is the default in S3 and FastFile."
    )
    seed: Whole = _setting(0, "0, or a whole number below 2^32", "Fixes the weights, the order and dropout.")
    normalize: Switch = _setting(
        "auto", "auto, true, false", "Whether a built-in model standardises its input, inside the exported graph."
    )
    validation_split: Fraction = _setting(
        0.0, "0, or a fraction below 1", "The fraction of the training data that is held out for validation."
    )
    monitor: str | None = _setting(None, "val_loss, or a metric's name", "What patience and keep=best watch.")
    monitor_mode: Word[Literal["auto", "min", "max"]] = _setting(
        "auto",
        "auto, min, max",
        "Which way is better. auto knows Keras's metrics, "
        "and reads whole words such as error or score in the name of yours.",
    )
    patience: Whole | None = _setting(
        None, "off, or a whole number", "Stop after this many epochs in a row with no better value."
    )
    keep: Word[Literal["best", "last"]] | None = _setting(
        None,
        "best, last",
        "Which epoch's weights are exported. The default is last with no validation data, "
        "with callbacks, with a moving average or with a train_step of your own.",
    )
    callbacks: Annotated[str, BeforeValidator(_function)] | None = _setting(
        None, "none, FILE.py:FUNCTION", "A function that returns a list of Keras callbacks."
    )
    precision: Word[Literal["float32", "mixed_float16", "mixed_bfloat16"]] = _setting(
        "float32", "float32, mixed_float16, mixed_bfloat16", "The type that layers compute in. Sums stay float32."
    )
    xla: Switch = _setting("auto", "auto, true, false", "Whether XLA compiles the step. auto decides by rule.")
    check: Word[Literal["full", "quick"]] | None = _setting(
        None, "full, quick", "quick reads headers, labels and a sample of rows. It is the default in S3 and FastFile."
    )
    resume: Word[Literal["auto", "never", "continue"]] = _setting(
        "auto",
        "auto, never, continue",
        "auto goes on from the newest checkpoint; never moves the earlier run aside; "
        "continue goes on at another rate, schedule or batch size.",
    )
    verbose: Annotated[Literal[0, 1], BeforeValidator(spelling.literal)] = _setting(
        1, "1, 0", "0 prints only warnings and errors."
    )
    checkpoint_seconds: Amount = _setting(300.0, "300, or a number from 0", "The time between checkpoints.")
    scratch_dir: str | None = _setting(
        None, "the system's temporary folder, or a path", "Where deflated and Fortran-order arrays are rewritten."
    )
    params: dict[str, Any] = Field(default_factory=dict)  # The model_* settings, without their prefix.
    # Text such as None means "not set", unless the data turns out to have that very label.
    labels_if_present: dict[str, str] = Field(default_factory=dict, exclude=True)

    def value_of(self, name: str) -> Any:
        """Of any setting, model_* ones included."""
        return getattr(self, name) if name in TABLE else self.params.get(name.removeprefix(MODEL_PREFIX))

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


def canonical_name(name: str) -> str:
    name = name.replace("-", "_")
    return _ALIASES.get(name, name)


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Check names and values, whether they come as text or as real types."""
    values: dict[str, Any] = {}
    params: dict[str, Any] = {}
    labels_if_present: dict[str, str] = {}
    for spelt, raw in given.items():
        name, value = canonical_name(spelt), spelling.unquoted(raw)
        if name not in TABLE and not name.startswith(MODEL_PREFIX):
            raise InputError(f"There is no setting {spelt!r}. {_suggestion(name)}")
        if name in values:
            raise InputError(f"{name} is given twice, once as {spelt!r}. Keep one.")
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
        raise InputError(
            f"{name} cannot be {str(values[name])[:200]!r}. Its values, the default first: {TABLE[name].title}."
        ) from None
    _check_together(settings)
    return settings


def _suggestion(name: str) -> str:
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
    if settings.momentum and settings.optimizer in ("adam", "adamw"):
        raise InputError(f"momentum does not apply to {settings.optimizer}. Use optimizer=sgd or rmsprop.")
    if settings.decay_steps and settings.lr_schedule != "cosine":
        raise InputError("decay_steps is the end of the cosine schedule. Add lr_schedule=cosine, or leave it out.")
