"""What `make gpu-check` runs: the tests that need a GPU, and the job's speed on one GPU beside its peers."""

import argparse
import importlib.util
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpu_cases import CASES, data_of

HERE = Path(__file__).parent
# The contenders of a group prepare at the same time. Each group fits in an H100's memory.
GROUPS = (
    ("lstm_256", "transformer", "transformer_bfloat16", "numbers", "categories"),
    ("resnet", "lstm", "mlp"),
    ("resnet_bfloat16", "cnn", "cnn_bfloat16", "embedding"),
    ("long_rows",),
)
COLUMNS = {
    **{"job": "{:,.0f}", "fit": "{:,.0f}", "over fit": "{:.2f}", "tuned": "{:,.0f}", "pytorch": "{:,.0f}"},
    **{"cuda_graph": "{:,.0f}", "busy": "{:.0%}", "waiting": "{:.1%}"},
    **{"first_step": "{:.0f} s", "first_step_of_fit": "{:.0f} s"},
}
Figures = dict[str, float]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Only time these: {', '.join(CASES)}")
    has_torch = importlib.util.find_spec("torch")
    parser.add_argument("--torch", default=has_torch and sys.executable, help="The command of a Python with PyTorch")
    options = parser.parse_args()
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if not tensorflow_finds_a_gpu():
        sys.exit(
            "TensorFlow finds no GPU, so nothing was checked. If this host has one: `make gpu-check` installs the CUDA "
            "libraries, docs/container.md names the driver, and TF_CPP_MIN_LOG_LEVEL=0 shows the loader's messages."
        )
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"], check=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--numprocesses", "6"]
    failed = 0 if options.cases else subprocess.run(tests, cwd=HERE.parent).returncode
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # As `fit` would.
    print("\nExamples per second, over whole epochs by the wall clock\n" + row("", {name: name for name in COLUMNS}))
    with tempfile.TemporaryDirectory() as folder:
        for group in GROUPS:
            names = [name for name in group if name in (options.cases or CASES)]
            commands = [(name, it) for name in names for it in contenders(name, Path(folder), options.torch)]
            for name, figures in measured(commands).items():
                failed = failed or int("job" not in figures)
                if {"job", "fit"} <= figures.keys():
                    figures["over fit"] = figures["job"] / figures["fit"]
                print(row(name, {key: COLUMNS[key].format(value) for key, value in figures.items()}), flush=True)
    print("\nThe check failed." if failed else "\nThe check passed.")
    return failed


def tensorflow_finds_a_gpu() -> bool:
    from tapetrain.base.runtime import tf

    return bool(tf.config.list_physical_devices("GPU"))


def row(name: str, cells: dict[str, str]) -> str:
    return f"{name:<21}" + "".join(f"{cells.get(key, ''):>{max(len(key), 9) + 2}}" for key in COLUMNS)


def contenders(name: str, folder: Path, torch: str | None) -> list[list[str]]:
    path = str(data_of(CASES[name], folder))
    job, fit = ([sys.executable, str(HERE / "gpu_keras.py"), way, name, path] for way in ("job", "fit"))
    pytorch = [[*shlex.split(torch), str(HERE / "gpu_torch.py"), name, path]] if torch else []
    return [job] if CASES[name].model == "auto" else [job, fit, *pytorch]


def measured(commands: list[tuple[str, list[str]]]) -> dict[str, Figures]:
    """Start all contenders, wait until each is ready, and then give them their turns. One that fails has no figure."""
    figures: dict[str, Figures] = defaultdict(dict)
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started = [(name, stack.enter_context(subprocess.Popen(command, **pipes))) for name, command in commands]
        for name, process in started:
            figures[name] |= reports(process, until="ready")
        for name, process in started:
            with utilisation() as samples:
                process.stdin.close()
                found = reports(process, until="waiting")
            if "job" in found and samples:  # The last samples are those of the timed epochs.
                found["busy"] = statistics.mean(samples[-15:]) / 100
            figures[name] |= found
            process.wait()
    return figures


def reports(process: subprocess.Popen, until: str) -> Figures:
    found = {}
    for line in process.stdout:
        if line.startswith("@ "):
            _, name, value = line.split()
            found[name] = float(value)
            if name == until:
                break
    return {name: value for name, value in found.items() if name in COLUMNS}


@contextmanager
def utilisation() -> Iterator[list[int]]:
    """Collect, ten times a second, the percentage of time in which the GPU runs a kernel."""
    samples: list[int] = []
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    command.append(f"--id={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        reader = threading.Thread(target=lambda: samples.extend(int(it) for it in watcher.stdout if it[0].isdigit()))
        reader.start()
        try:
            yield samples
        finally:
            watcher.terminate()
            reader.join()


if __name__ == "__main__":
    began = time.monotonic()
    code = main()
    print(f"It took {time.monotonic() - began:.0f} s.")
    sys.exit(code)
