"""One run in an MLflow store. Each method can be repeated, and adds only what the store lacks."""

import logging
import os
import re
import time
from pathlib import Path

# MLflow reads these as it is imported. The link that it prints to a run would hold the URI's password.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # By default, a wrong URI takes four minutes to fail.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")

from mlflow import MlflowClient, MlflowException, set_tracking_uri
from mlflow.entities import Metric, Param, RunTag

# The first warns of every request that SageMaker's plug-in has no header for, and the second of every retry.
logging.getLogger("mlflow.tracking.request_header.registry").setLevel(logging.ERROR)
logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)

Point = tuple[str, int, float]  # A metric's name, the epoch and the value.
_MOST_NAME, _MOST_VALUE = 240, 5000  # In characters, a little below MLflow's limits.


class MlflowRun:
    def __init__(self, uri: str, id: str = "") -> None:
        if uri.startswith("arn:"):  # SageMaker's plug-in signs for the process's URI, and not for the client's.
            set_tracking_uri(uri)
        self._client, self.id = MlflowClient(uri), id
        self._points: set[Point] | None = None  # Those that the store is known to have.

    def exists(self) -> bool:
        try:
            return self._client.get_run(self.id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def create(self, name: str) -> None:
        self.id = self._client.create_run(self._experiment(), run_name=name).info.run_id

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tapetrain"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # Another trial of a search was quicker.
                return found.experiment_id
            raise

    def set_settings(self, settings: dict[str, str]) -> None:
        """MLflow lets no parameter change, so a value that a resume changed becomes the tag resumed.NAME."""
        known = self._client.get_run(self.id).data
        given = {_name(name): value[:_MOST_VALUE] for name, value in settings.items()}
        self._client.log_batch(self.id, params=[Param(*pair) for pair in given.items() if pair[0] not in known.params])
        tagged = known.params | {name: known.tags[tag] for name in given if (tag := f"resumed.{name}") in known.tags}
        self.set_tags({f"resumed.{name}": value for name, value in given.items() if tagged.get(name, value) != value})

    def set_tags(self, tags: dict[str, str]) -> None:
        self._client.log_batch(self.id, tags=[RunTag(_name(name), text[:_MOST_VALUE]) for name, text in tags.items()])

    def add_curves(self, points: list[Point]) -> None:
        known, self._points = self._points, None  # After a failure, only the store knows what arrived.
        if known is None:
            names = self._client.get_run(self.id).data.metrics
            stored = (point for name in names for point in self._client.get_metric_history(self.id, name))
            known = {(point.key, point.step, point.value) for point in stored}
        new = {(_name(name), epoch, value) for name, epoch, value in points} - known
        self.add_points(sorted(new))
        self._points = known | new

    def add_points(self, points: list[Point]) -> None:
        now = round(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(_name(name), value, now, epoch) for name, epoch, value in points])

    def add_files(self, paths: list[Path]) -> None:
        for path in paths:
            self._client.log_artifact(self.id, str(path))

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)


def _name(name: str) -> str:
    """MLflow takes few characters in a name, and a folder store makes a path of it."""
    return re.sub(r"[^\w.\- ]", "_", name)[:_MOST_NAME]
