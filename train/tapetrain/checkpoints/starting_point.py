"""Where a run starts from: nothing, a checkpoint, or a saved model to fine-tune."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tapetrain.base import console, earlier_runs, model_places
from tapetrain.base.errors import InputError
from tapetrain.base.folders import Output
from tapetrain.base.job_files import CLASS_FILES, KERAS_FILE, MODEL_VERSION, checksum
from tapetrain.base.user_code import UsersCode
from tapetrain.checkpoints import identity, migrations, trained_file
from tapetrain.checkpoints.checkpoint import Checkpoint, TrackedRun
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.data.checksums import checksums_of
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.prepared import Data, OpenedData
from tapetrain.hosts.cluster import Cluster
from tapetrain.settings import Choices, Settings
from tapetrain.storage import tar

Fetch = Callable[[str, Path], Path]  # Copies a model from S3 into a folder.
_OF_WINDOWS = ("window", "stride", "horizon", "group_key", "time_key")


@dataclass(frozen=True)
class StartingPoint:
    """A resumed run that fine-tunes has both a checkpoint and the file that its model comes from."""

    folder: CheckpointFolder
    checkpoint: Checkpoint | None
    keras_file: Path | None

    @property
    def shuffle(self) -> str | None:
        return self.checkpoint.run.data.shuffle if self.checkpoint else None

    @property
    def micro_batch_limit(self) -> int | None:
        return self.checkpoint.state.micro_batch_limit if self.checkpoint else None

    @property
    def reads_tables_literally(self) -> bool:
        return self.checkpoint.run.reads_tables_literally if self.checkpoint else False

    @property
    def keeps_the_saved_models_recipe(self) -> bool:
        return self.checkpoint.run.keeps_the_saved_models_recipe if self.checkpoint else True

    @property
    def tracked_as(self) -> TrackedRun | None:
        return self.checkpoint.run.tracked_as if self.checkpoint else None

    def choices(self, settings: Settings) -> Choices:
        """The settings that the job filled in when the run began, as far as they still hold."""
        choices = dict(self.checkpoint.run.recipe) if self.checkpoint else {}
        if "epochs" in settings.model_fields_set:  # Those epochs are meant to be trained.
            choices.pop("patience", None)
        if settings.resume == "continue" and settings.batch_of_micro_batches:
            choices.pop("batch_size", None)
        return choices

    def windows(self, settings: Settings) -> Choices:
        """How the table of the model that is fine-tuned was cut. Arrays are left alone: they may come ready cut."""
        if not self.keras_file or self.keras_file.name != KERAS_FILE or settings.window:
            return {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((self.keras_file.parent / CLASS_FILES[0]).read_text())
            if any(described["columns"] for described in manifest["inputs"].values()):
                return {name: manifest["windows"][name] for name in _OF_WINDOWS}
        return {}

    def load(self, opened: OpenedData, current: identity.DataIdentity) -> Data:
        """Load the data. A checkpoint of other data or settings is refused first, since loading may take long."""
        run, settings, folder = self.checkpoint and self.checkpoint.run, opened.settings, self.folder.path
        if run:
            identity.check_same_run(run.data.compared_with(current), folder, continuing=settings.resume == "continue")
        checksums = checksums_of(opened.splits, settings.check == "quick", opened.peers, run.checksums if run else {})
        if not run:
            return replace(opened.load(trained=self._trained_before(settings)), checksums=checksums)
        comparisons = [
            (f"the checksum of {column}", saved.content, checksums[column].content)
            for column, saved in run.checksums.items()
            if column in checksums
        ]
        identity.check_same_run(comparisons, folder, continuing=False)
        return replace(opened.load(migrations.findings_of(run, opened.splits["train"], settings)), checksums=checksums)

    def _trained_before(self, settings: Settings) -> Trained | None:
        """The record of what a model that is fine-tuned has been trained on."""
        if not self.keras_file:
            return None
        record = trained_file.read_from(self.keras_file)
        if record is None and settings.validation_split:
            console.warn(
                f"{self.keras_file.name} does not record what it was trained on. If that includes some of this data, "
                "the held-out examples are not new to it. Give new examples as validation data."
            )
        return record


@contextmanager
def starting_point(
    settings: Settings, code: UsersCode, output: Output, cluster: Cluster, fetch: Fetch | None
) -> Iterator[StartingPoint]:
    """A model that was fetched or unpacked is deleted when the block ends."""
    folder = CheckpointFolder(output.checkpoints, output.sync)
    snapshot = cluster.from_first(folder.newest() if cluster.is_first and settings.resume != "never" else None)
    checkpoint, file = Checkpoint.of(snapshot) if snapshot else None, None
    with tempfile.TemporaryDirectory(prefix="tapetrain-") as scratch:
        if code.model is None and model_places.is_saved_model(settings.model):
            file = _keras_file(settings.model, code.folder, output, Path(scratch), fetch)
            if _is_own(file, output):
                file, checkpoint = _own_file_and_checkpoint(file, output, checkpoint)
        yield StartingPoint(folder, checkpoint, file)


def _keras_file(model: str, code: Path | None, output: Output, scratch: Path, fetch: Fetch | None) -> Path:
    if fetch and model.startswith("s3://"):
        path = fetch(model, scratch)
    else:
        places = [*([code / model] if code else []), Path(model)]
        path = next((place for place in places if place.exists() or _is_own(place, output)), places[0])
    if not model_places.is_one_file(path.name) and path.is_dir():
        path = _in_folder(path.parent if path.name == MODEL_VERSION else path, output)
    if not path.is_file() and not _is_own(path, output):
        raise InputError(f"The model is not at {path}. In a container, use a code channel.")
    if not model_places.is_one_file(path.name):
        raise InputError(f"{path} is no .keras file or model.tar.gz. For Python code, set model=FILE.py:FUNCTION.")
    return path if path.suffix == ".keras" else _unpacked(path, scratch / "unpacked")


def _own_file_and_checkpoint(file: Path, output: Output, saved: Checkpoint | None) -> tuple[Path, Checkpoint | None]:
    """Fine-tuning an output's own model.keras moves that file aside. Find it, and a checkpoint that began from it."""
    files = [path for path in (file, *earlier_runs.keras_files(output)) if path.is_file()]
    if not files:
        raise InputError(f"The model is not at {file}.")
    # With no checkpoint and no file, the last start ended between moving the file and its first save.
    start = next((path for path in files if not saved or checksum(path) == saved.run.model.file), None)
    if start is None:  # The checkpoint is of the run that made the file.
        return file, None
    if start != file:
        console.say(f"This run starts from the earlier {file}, which is now {start}.")
    return start, saved


def _is_own(path: Path, output: Output) -> bool:
    return path.resolve() == (output.model / KERAS_FILE).resolve()


def _in_folder(folder: Path, output: Output) -> Path:
    for path in (folder / name for name in model_places.IN_A_FOLDER):
        if path.is_file() or _is_own(path, output):
            return path
    raise InputError(f"{folder} is no run's folder: it holds none of {console.some(model_places.IN_A_FOLDER)}.")


def _unpacked(archive: Path, folder: Path) -> Path:
    tar.unpack(archive, folder, str(archive), only=(KERAS_FILE, *CLASS_FILES))
    if not (folder / KERAS_FILE).is_file():
        raise InputError(f"{archive} holds no {KERAS_FILE}, so there is nothing to fine-tune.")
    return folder / KERAS_FILE
