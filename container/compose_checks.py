"""Run the compose files with the commands of docs/container.md."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path

from checking import (
    NO_AWS,
    Process,
    call,
    completed,
    container_name,
    ends_with,
    expect,
    follow,
    metrics_in,
    run_checks,
    started,
)
from engines import CHECKOUT, Engine

FILES = ("docker-compose.yml", "container/compose.two-hosts.yml", "container/runs/.gitignore")
OWNER = os.getuid() or 4321  # Root acts for a made-up user, to see that the results are not its own.
ON_A_CSV = {"TAPETRAIN_TRAIN": "my orders.csv", "TAPETRAIN_HYPERPARAMETERS": "settings.json"}
WHEEL = "own_network-1-py3-none-any.whl"
OWN_NETWORK = """
import keras
def build():
    image = keras.Input((8, 8, 3))
    colour = keras.layers.GlobalAveragePooling2D()(keras.layers.Rescaling(1 / 255)(image))
    return keras.Model(image, keras.layers.Dense(3, "softmax")(colour))
"""


class Project:
    """A copy of the checkout's compose files, whose services take the image that is already built."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.folder, self.program = engine, engine.scratch / "checkout", compose_program(engine.docker)
        for name in FILES:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, self.folder / name)
        built = f"{{build: !reset null, image: '{engine.image}', pull_policy: never, environment: {NO_AWS}}}"
        (self.folder / "one.yml").write_text(f"services: {{train: {built}, serve: {built}}}")
        (self.folder / "two.yml").write_text(f"services: {{train-2: {built}}}")
        (self.folder / "my orders.csv").write_text(orders())
        (self.folder / "settings.json").write_text('{"label_keys": "returned", "epochs": 10}')
        write_photos(self.folder / "photos")
        write_code(self.folder / "code")
        for path in (self.folder, *self.folder.rglob("*")):
            os.chown(path, OWNER, -1)

    def command(self, words: tuple[str, ...], two_hosts: bool = False) -> list[str]:
        files = [FILES[0], *[FILES[1], "two.yml"] * two_hosts, "one.yml"]
        flags = [
            f"--project-name={container_name()}",
            "--ansi=never",
            *(f"--file={self.folder / file}" for file in files),
        ]
        return [*self.program, *flags, *words]

    def compose(self, *words: str, two_hosts: bool = False, **variables: str) -> AbstractContextManager[Process]:
        inherited = {
            name: value
            for name, value in self.engine.environment.items()
            if not name.startswith(("TAPETRAIN_", "COMPOSE_"))
        }
        return started(self.command(words, two_hosts), inherited | variables)

    def output_of(self, *words: str, two_hosts: bool = False) -> str:
        return self.engine.output_of(*self.command(words, two_hosts))


def compose_program(docker: str) -> list[str]:
    if shutil.which(docker) and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0:
        return [docker, "compose"]
    return [shutil.which("docker-compose") or sys.exit("Install Docker Compose, as a plugin or as docker-compose.")]


def orders() -> str:
    """A table in which the dear orders are returned."""
    draws = random.Random(0)
    rows = [(round(draws.uniform(1, 100), 2), draws.choice(["north", "south"])) for _ in range(400)]
    return "price,region,returned\n" + "".join(
        f"{price},{region},{'yes' if price > 50 else 'no'}\n" for price, region in rows
    )


def write_photos(folder: Path) -> None:
    """Noisy BMP files of 8 x 8 pixels, in a folder for each main colour."""
    draws = random.Random(0)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 192, 54, 40, 8, 8, 1, 24)
    for channel, colour in enumerate(("blue", "green", "red")):
        (folder / colour).mkdir(parents=True)
        for number in range(20):
            pixels = bytes(draws.randrange(100) + 150 * (place % 3 == channel) for place in range(192))
            (folder / colour / f"{number}.bmp").write_bytes(header + pixels)


def write_code(folder: Path) -> None:
    """A model that imports a package which only its requirements.txt brings."""
    folder.mkdir()
    (folder / "net.py").write_text("from own_network import build")
    (folder / "requirements.txt").write_text(f"./{WHEEL}")
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("own_network.py", OWN_NETWORK)
        wheel.writestr("own_network-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own-network\nVersion: 1")
        wheel.writestr("own_network-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("own_network-1.dist-info/RECORD", "")


def expect_the_users(results: Path) -> None:
    expect("the results' owners", {path.lstat().st_uid for path in (results, *results.rglob("*"))}, {OWNER})


def stops_the_demo_and_resumes_it(project: Project) -> None:
    results, engine = project.folder / "container/runs/job", project.engine
    with project.compose("run", "--rm", f"--name={container_name()}", "train", "--epochs", "1000") as process:
        follow(process, until="val_loss=")
        engine.output_of(engine.docker, "stop", container_name())
        ends_with(process, 143)
    stopped = metrics_in(results)
    expect("the status", stopped["status"], "stopped")
    with project.compose("up", "--exit-code-from", "train") as process:
        ends_with(process, 0)
    metrics = completed(results)
    expect("the step resumed from", metrics["resumed_from_step"], stopped["steps"])
    expect("the demo having learned", metrics["final"]["val_roc_auc"] > 0.9, True)
    expect_the_users(results)


def trains_on_a_csv_and_exits_with_3_for_a_missed_gate(project: Project) -> None:
    results = project.folder / "container/runs/job-own-data"
    with project.compose("run", "--rm", "train", "--gate", "accuracy>1", "--gate", "loss<9", **ON_A_CSV) as process:
        ends_with(process, 3)
    expect("the gates that passed", [gate["passed"] for gate in completed(results)["gates"]], [False, True])
    expect_the_users(results)


def serves_that_model_and_not_as_root(project: Project) -> None:
    engine = project.engine
    with project.compose("up", "--exit-code-from", "serve", "serve", TAPETRAIN_PORT="0", **ON_A_CSV) as process:
        follow(process, until="Serving")
        port = int(project.output_of("port", "serve", "8080").rpartition(":")[2])
        records = [{"region": "south", "price": price} for price in (5, 95)]
        request = json.dumps({"instances": records, "labels": True})
        status, text = call(engine, [*engine.on_its_network, sys.executable], port, "POST", "/invocations", request)
        expect(f"the status of the reply {text}", status, 200)
        expect("the labels", [answer["returned_label"] for answer in json.loads(text)["predictions"]], ["no", "yes"])
        expect("the server's user", project.output_of("exec", "-T", "serve", "stat", "--format=%u", "/proc/1"), "65534")
        project.output_of("stop", "serve")
        ends_with(process, 0)


def trains_on_two_hosts(project: Project) -> None:
    results, variables = project.folder / "two hosts", ON_A_CSV | {"TAPETRAIN_OUTPUT": "two hosts"}
    with project.compose("up", "--abort-on-container-failure", two_hosts=True, **variables) as process:
        follow(process, until="on each of 2 hosts")
        ends_with(process, 0)
    one_host = completed(project.folder / "container/runs/job-own-data")
    expect("the examples of an epoch", completed(results)["history"][0]["examples"], one_host["history"][0]["examples"])
    expect_the_users(results)


def installs_requirements_and_trains_on_pictures(project: Project) -> None:
    variables = {"TAPETRAIN_TRAIN": "photos", "TAPETRAIN_CODE": "code", "TAPETRAIN_OUTPUT": "colours"}
    with project.compose("run", "--rm", "train", "--model=net.py:build", "--epochs=50", "--lr=0.1", **variables) as job:
        ends_with(job, 0)
    expect("the accuracy", completed(project.folder / "colours")["final"]["accuracy"], 1)


def check(engine: Engine) -> None:
    project = Project(engine)
    checks = [
        stops_the_demo_and_resumes_it,
        trains_on_a_csv_and_exits_with_3_for_a_missed_gate,
        serves_that_model_and_not_as_root,
        trains_on_two_hosts,
        installs_requirements_and_trains_on_pictures,
    ]
    try:
        run_checks("compose", checks, project)
    finally:
        project.output_of("--profile=serve", "down", "--remove-orphans", "--timeout=5", two_hosts=True)
