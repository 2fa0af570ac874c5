"""The commands that use an exported model."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import click

from tapetrain.base.channels import Channel, as_channel, local_path
from tapetrain.base.names import SPLITS
from tapetrain.settings import parse_settings


def threshold_of(text: str) -> float | Literal["best"]:
    if text == "best":
        return "best"
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(f"{text!r} is neither a number from 0 to 1 nor best.")


_THRESHOLD: dict[str, Any] = {
    "type": threshold_of,
    "metavar": "T|best",
    "help": "A probability above T is a positive. best takes the job's threshold with the best F1. Default: 0.5.",
}
_BATCH_SIZE = click.option(
    "--batch-size", type=click.IntRange(1), help="The most examples in one model call. Default: chosen from their size."
)
ALLOW_OVERLAP = click.option(
    "--allow-overlap",
    is_flag=False,
    flag_value="true",
    metavar="[true|false]",
    help="Also score the examples that the model was trained on. Default: they are left out.",
)
_DATA_OPTIONS = [
    click.option("--split", type=click.Choice(SPLITS), help="The split to read, if PATH has several. Default: test."),
    click.option("--input-keys", metavar="KEYS", help="The model's input arrays, if not named as in training."),
    click.option(
        "--label-keys", metavar="KEYS", help="The columns or arrays to score against, one per head; [] for none."
    ),
    click.option("--threshold", **_THRESHOLD),
    _BATCH_SIZE,
    click.option(
        "--scratch-dir", metavar="DIR", help="A folder for converting tables, and compressed arrays in Fortran order."
    ),
]


def with_data_options(command: Callable) -> Callable:
    for option in reversed(_DATA_OPTIONS):
        command = option(command)
    return command


def _taking_model_and_data(command: Callable) -> Callable:
    command = click.argument("path", type=as_channel)(with_data_options(command))
    return click.argument("model_dir", type=local_path, metavar="MODEL")(command)


@click.command()
@click.option(
    "--output", type=local_path, required=True, metavar="FILE", help="Where the predictions go: .csv, .parquet or .npz."
)
@click.option("--id-key", metavar="KEY", help="A column or an array of ids, which is written beside the predictions.")
@click.option(
    "--future/--every-window",
    default=None,
    help="For a forecast: a row for each step after each series' end, or a row for each window. "
    "Default: the future, if the model was trained on a table or with time_key or group_key.",
)
@_taking_model_and_data
def predict(
    model_dir: Path,
    path: Channel,
    output: Path,
    split: str | None,
    threshold: Any,
    id_key: str | None,
    future: bool | None,
    **given: Any,
) -> None:
    """Stream the data at PATH through an exported model, and score it if the data has labels.

    MODEL is a run's output folder, its model/ folder, or model/000000001.
    """
    from tapetrain.serving import prediction
    from tapetrain.storage import scratch

    with scratch.located_in(given["scratch_dir"]):
        prediction.run(model_dir, path, output, split, parse_settings(given), threshold, id_key, future)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON, by name.")
@ALLOW_OVERLAP
@click.option("--gate", multiple=True, metavar="CONDITION", help="Exit with 3 unless, say, 'f1>=0.8'. Repeatable.")
@_taking_model_and_data
def evaluate(model_dir: Path, path: Channel, split: str | None, threshold: Any, as_json: bool, **given: Any) -> None:
    """Score an exported model on the labelled data at PATH. No file is written.

    MODEL is a run's output folder, its model/ folder, or model/000000001.
    """
    from tapetrain.serving import evaluation
    from tapetrain.storage import scratch

    with scratch.located_in(given["scratch_dir"]):
        evaluation.run(model_dir, path, split, parse_settings(given), threshold, as_json)


@click.command()
@click.argument("model_dir", type=local_path, required=False, metavar="[MODEL]")
@click.option("--host", metavar="H", help="The address to listen on. Default: 127.0.0.1, or 0.0.0.0 with no MODEL.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    envvar="SAGEMAKER_BIND_TO_PORT",
    metavar="P",
    help="The port to listen on; 0 takes any free one. Default: 8080.",
)
@click.option("--labels", is_flag=True, envvar="TAPETRAIN_LABELS", help="Add the predicted labels to every reply.")
@click.option("--threshold", envvar="TAPETRAIN_THRESHOLD", **_THRESHOLD)
@click.option(
    "--max-payload-mb",
    type=click.IntRange(0, 100),
    default=6,
    envvar="SAGEMAKER_MAX_PAYLOAD_IN_MB",
    metavar="MB",
    help="The largest request body that is accepted. Default: 6.",
)
@click.option(
    "--one-client",
    is_flag=True,
    envvar="TAPETRAIN_ONE_CLIENT",
    help="A stateful model carries its state from each request to the next.",
)
@_BATCH_SIZE
def serve(**options: Any) -> None:
    """Answer GET /ping and POST /invocations with an exported model.

    MODEL is a run's output folder, its model/ folder, or model/000000001. With no MODEL, this is the container's
    server for SageMaker: it reads /opt/ml/model and listens on every address.
    """
    from tapetrain.serving.server import running

    running.run(running.Options(**options))


COMMANDS: list[click.Command] = [predict, evaluate, serve]
