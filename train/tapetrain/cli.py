"""The commands. Each imports what it needs when it runs, so that --help and mistakes answer at once."""

import json
from pathlib import Path
from typing import Any

import click

import tapetrain
from tapetrain.base.channels import Channel, Channels, as_channel, local_path
from tapetrain.base.errors import InputError
from tapetrain.base.folders import Output
from tapetrain.cloud.launcher.commands import COMMANDS as CLOUD_COMMANDS
from tapetrain.comparison.command import compare
from tapetrain.flags import SettingsCommand
from tapetrain.serving.commands import COMMANDS as SERVING_COMMANDS
from tapetrain.settings import parse_settings


@click.group(
    commands=[*SERVING_COMMANDS, compare, *CLOUD_COMMANDS],
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
@click.version_option(tapetrain.__version__)
def cli() -> None:
    """Train TensorFlow models on tables and arrays of any size."""


@cli.command(cls=SettingsCommand)
@click.option(
    "--train",
    type=as_channel,
    metavar="PATH",
    help="A CSV, Parquet or .npz file or a folder of them, local or in S3; or FILE.py:FUNCTION.",
)
@click.option("--validation", type=as_channel, metavar="PATH", help="Data that is scored after each epoch.")
@click.option("--test", type=as_channel, metavar="PATH", help="Data that is scored once, with the exported weights.")
@click.option("--output", type=local_path, metavar="DIR", help="Where the model, the results and the checkpoints go.")
def train(
    train: Channel | None, validation: Channel | None, test: Channel | None, output: Path | None, given: dict[str, Any]
) -> None:
    """Train a model and export it. With no --train, run the container's job under /opt/ml."""
    from tapetrain import job
    from tapetrain.cloud.fetching import fetch_model

    if train is None:
        if validation or test or output:
            raise InputError("--train is missing. Give the file or the folder to train on.")
        from tapetrain.cloud.container import entry

        entry.train(given)
    elif output is None:
        raise InputError("--output is missing. Give a folder for the model and the results.")
    else:
        with job.recording_failure(Output.under(output)):
            settings = parse_settings(given)
        job.run(settings, Channels(train, validation, test), Output.under(output), fetch=fetch_model)


@cli.command(cls=SettingsCommand)
@click.option("--size", default="40MB", show_default=True, help="The size of the training archive, such as 20GB.")
@click.option(
    "--output", type=local_path, default="runs/demo", show_default=True, metavar="DIR", help="Where it all goes."
)
@click.option("--data-only", is_flag=True, help="Write DIR/data with its hyperparameters.json, and do not train.")
def demo(size: str, output: Path, data_only: bool, given: dict[str, Any]) -> None:
    """Write seeded, synthetic sequences with rare labels, and train an LSTM on them."""
    from tapetrain import demo, job

    settings = parse_settings(demo.settings_with(given))
    channels = demo.write_data(output / "data", demo.parse_size(size))
    if not data_only:
        job.run(settings, channels, Output.under(output))


@cli.command(cls=SettingsCommand)
@click.argument("path", type=as_channel)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def inspect(path: Channel, as_json: bool, given: dict[str, Any]) -> int:
    """Show what the data holds, and how a job with these settings would read it."""
    from tapetrain import inspection

    result = inspection.inspect(path, parse_settings(given))
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        inspection.show(result)
    return InputError.exit_code if result["faults"] else 0
