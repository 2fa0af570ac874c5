"""The command's process ends as Python's would, for the user's code."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

from support import TAPETRAIN

LEFT_OPEN = """
import atexit, gzip, os, pathlib, signal, sys

FILES = [open("plain", "w"), gzip.open("packed", "wt"), open(__file__)]
atexit.register(lambda: print("closed", file=FILES[0]))
atexit.register(lambda: sys.exit(7))

def data():
    for file in FILES[:2]:
        print("written", file=file)
    {ending}
"""


@pytest.mark.parametrize(("ending", "code"), [("return 1", 2), ("signal.raise_signal(signal.SIGTERM)", 143)])
def test_exit_handlers_run_and_open_files_are_whole(ending, code):
    Path("own.py").write_text(LEFT_OPEN.format(ending=ending))
    assert subprocess.run([*TAPETRAIN, "train", "--train", "own.py:data", "--output", "out"]).returncode == code
    assert Path("plain").read_text() == "written\nclosed\n"
    assert gzip.decompress(Path("packed").read_bytes()) == b"written\n"


def test_a_handler_that_hangs_is_cut_off_and_the_code_stays():
    program = (
        "import atexit, time; from tapetrain.base import exiting;"
        "atexit.register(time.sleep, 600); exiting.MOST_SECONDS = 0.1; exiting.exit_with(3)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.returncode == 3 and "cut off" in done.stderr
