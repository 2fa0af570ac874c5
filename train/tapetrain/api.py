"""The Python interface. Imports are late, so that `import tapetrain` costs nothing."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from tapetrain.base.channels import Channel, Channels, as_channel, local_path
from tapetrain.base.errors import InputError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from tapetrain.serving.labels import Threshold
    from tapetrain.settings import Settings


class DataFrame(Protocol):
    """A DataFrame or an Arrow table."""

    @property
    def columns(self) -> Any: ...


PathLike = str | os.PathLike[str]
# A file, a folder, an s3:// URI, FILE.py:FUNCTION, a dict of arrays or a table.
Data = PathLike | Mapping[str, Any] | DataFrame


def fit(
    model: keras.Model | Callable[..., keras.Model] | PathLike | None = None,
    *,
    train: Data,
    output: PathLike,
    validation: Data | None = None,
    test: Data | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run the job of `tapetrain train`, and return the contents of its metrics.json.

    `model` is a function that returns a Keras model, a Keras model (trained in place, on one
    device), or any value of the `model` setting. `callbacks` may be a list of Keras callbacks,
    and `augment` a function. The data may be a path, an s3:// URI, a DataFrame or a dict of arrays.
    Wrong settings or data raise `InputError`. A missed `gate` raises `GateError`, after the results are written.
    After a checkpoint, Ctrl-C raises `KeyboardInterrupt`, SIGTERM `SystemExit(143)` and SIGHUP `SystemExit(129)`.
    """
    from tapetrain import job
    from tapetrain.base import signals
    from tapetrain.base.folders import Output
    from tapetrain.cloud.fetching import fetch_model
    from tapetrain.settings import parse_settings

    if isinstance(model, str | os.PathLike):
        settings["model"], model = os.fspath(model), None
    callbacks = None if isinstance(settings.get("callbacks"), str | os.PathLike) else settings.pop("callbacks", None)
    augment = settings.pop("augment") if callable(settings.get("augment")) else None
    channels = Channels(as_channel(train, "train"), _optional(validation, "validation"), _optional(test, "test"))
    try:
        with signals.handled():
            parsed, folders = parse_settings(settings), Output.under(local_path(output))
            return job.run(
                parsed, channels, folders, model=model, callbacks=callbacks, augment=augment, fetch=fetch_model
            )
    except signals.Stopped as stop:
        if stop.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.exit_code) from None


def dataset(path: Data, batch_size: int | str = 64, **settings: Any) -> tf.data.Dataset:
    """Stream the data as `(inputs, labels)` batches that `model.fit` accepts, shuffled anew on each pass.

    Classes become indices into their sorted values. `weight_key` or `class_weight` adds a third
    element, the weights. Examples of different sizes are padded with zeros.
    """
    from tapetrain.data.streaming.keras_dataset import keras_dataset
    from tapetrain.settings import parse_settings

    augment = settings.pop("augment") if callable(settings.get("augment")) else None
    parsed = parse_settings({**settings, "batch_size": batch_size})
    return keras_dataset(Channels(as_channel(path, "path")), parsed, augment)


def predict(
    model: PathLike,
    data: Data,
    *,
    id_key: str | None = None,
    future: bool | None = None,
    split: str | None = None,
    threshold: float | str | None = None,
    **options: Any,
) -> Any:
    """Return what `tapetrain predict` writes: a DataFrame for a DataFrame, and else a dict of arrays.

    `model` is a run's output folder, or its model/. The keywords are the command's options, and `verbose`.
    """
    from tapetrain.serving import collecting
    from tapetrain.serving.prediction import Prediction

    with _using_a_model(model, threshold, options, ()) as (settings, checked):
        prediction = Prediction(local_path(model), as_channel(data), split, settings, checked, id_key, future)
        is_a_frame = hasattr(data, "iloc") or type(data).__name__ == "DataFrame"
        answers = (
            collecting.as_frame(prediction, data, id_key) if is_a_frame else collecting.as_arrays(prediction.table())
        )
        prediction.explain()
    return answers


def evaluate(
    model: PathLike, data: Data, *, split: str | None = None, threshold: float | str | None = None, **options: Any
) -> dict[str, Any]:
    """Return what `tapetrain evaluate --json` prints, with its options as keywords. A missed `gate` raises."""
    from tapetrain.serving.evaluation import Evaluation, enforce

    with _using_a_model(model, threshold, options, ("allow_overlap", "gate")) as (settings, checked):
        evaluation = Evaluation(local_path(model), as_channel(data), split, settings, checked)
        values, scorecards = evaluation.score()
    enforce(settings.all_gates, values)
    return evaluation.as_json(values, scorecards)


@contextmanager
def _using_a_model(
    model: Any, threshold: Any, options: dict[str, Any], others: tuple[str, ...]
) -> Iterator[tuple[Settings, Threshold]]:
    """Check the arguments that `predict` and `evaluate` share. Other settings are a job's, and would change nothing."""
    from tapetrain.base import console
    from tapetrain.serving.commands import threshold_of
    from tapetrain.settings import parse_settings
    from tapetrain.storage import scratch

    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is a {type(model).__name__}. Pass the folder that `fit` was given as its output.")
    known = ("input_keys", "label_keys", "batch_size", "scratch_dir", "verbose", *others)
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"There is no option {console.some(unknown)} here. The others are {console.some(known)}.")
    try:
        checked = None if threshold is None else threshold_of(str(threshold))
    except ValueError as error:
        raise InputError(f"The threshold {error}") from None
    settings = parse_settings(options)
    with scratch.located_in(settings.scratch_dir), console.verbosity(settings.verbose):
        yield settings, checked


def _optional(data: Data | None, argument: str) -> Channel | None:
    return None if data is None or (isinstance(data, str) and not data) else as_channel(data, argument)
