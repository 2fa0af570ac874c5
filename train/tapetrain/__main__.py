"""The entry point: turns signals and failures into exit codes."""

import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from tapetrain.base import console, signals, streams
from tapetrain.base.errors import JobError
from tapetrain.base.exiting import exit_with


def run(arguments: Sequence[str]) -> int:
    """Run one command and give its exit code."""
    import click

    from tapetrain.cli import cli

    try:
        return cli.main(arguments, prog_name="tapetrain", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except JobError as error:
        console.error(str(error))
        return error.exit_code
    except Exception:
        signals.check()  # A library may have wrapped the signal's exception in one of its own.
        for line in traceback.format_exc().splitlines():
            console.aside(line)
        return 1


def main() -> NoReturn:
    streams.open_missing()
    with signals.handled():
        try:
            code = run(sys.argv[1:])
        except signals.Stopped as stop:
            console.aside(str(stop))
            code = stop.exit_code
        exit_with(code)


if __name__ == "__main__":
    main()
