"""The `predict` command."""

from pathlib import Path

import click

from tapetrain.base.names import SPLITS


@click.command()
@click.argument("model_dir", type=Path)
@click.argument("path", type=Path)
@click.option("--output", type=Path, required=True, metavar="FILE.npz", help="Where the predictions go.")
@click.option("--split", type=click.Choice(SPLITS), help="The part to read, where PATH holds several. Default: test.")
@click.option("--input-keys", metavar="KEYS", help="The arrays for the model's inputs, if not named as in training.")
@click.option("--label-keys", metavar="KEYS", help="The arrays to score against, one per head; [] for none.")
@click.option("--batch-size", type=click.IntRange(1), help="The most examples in one call. Default: by their size.")
@click.option("--scratch-dir", metavar="DIR", help="Where arrays both deflated and in Fortran order are inflated.")
def predict(
    model_dir: Path, path: Path, output: Path, split: str | None, batch_size: int | None, **given: str | None
) -> None:
    """Stream the archives at PATH through an exported model, and score it if they hold labels.

    MODEL_DIR is a run's output folder, its model/ folder, or model/000000001.
    """
    from tapetrain.serving import prediction
    from tapetrain.settings import parse_settings

    prediction.run(model_dir, path, output, split, parse_settings({**given, "batch_size": batch_size}))


COMMANDS: list[click.Command] = [predict]
