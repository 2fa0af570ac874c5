"""The `compare` command."""

from pathlib import Path

import click

from tapetrain.base.local_paths import local_path


@click.command()
@click.argument("runs", nargs=-1, required=True, type=local_path, metavar="RUN...")
@click.option("--by", metavar="METRIC", help="The final metric that orders the runs. Default: the one they monitored.")
def compare(runs: tuple[Path, ...], by: str | None) -> None:
    """Show runs side by side, the best first: the settings that differ, and the final metrics.

    A RUN is a job's output folder, or its metrics.json.
    """
    from tapetrain.report import comparison

    comparison.show(runs, by)
