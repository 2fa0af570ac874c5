"""Track a job in MLflow. A thread does the sending, so a server that is slow or gone never holds the job up."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tapetrain.base import console, gates, signals
from tapetrain.base.errors import InputError, JobError, first_line
from tapetrain.base.folders import Output
from tapetrain.base.job_files import METRICS_FILE, REPORT_FILE
from tapetrain.base.masking import masked, masked_message
from tapetrain.checkpoints.checkpoint import TrackedRun

if TYPE_CHECKING:
    from tapetrain.report.mlflow_run import MlflowRun

SECONDS_BETWEEN_TRIES = 5.0
LAST_SECONDS = 15.0  # How long the end of a job waits. After SIGTERM, the checkpoint may take 100 of its 120.


class Tracker:
    """Until `connect` finds a URI, it does nothing."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.run: TrackedRun | None = None
        self._is_open = False  # Whether this job sets the run's status. A refused resume leaves it as it was.
        self._unsent: dict[str, Callable[[MlflowRun], None]] = {}  # The newest state of each part of the run.
        self._changed = threading.Condition()
        self._fault = ""

    def connect(self, uri: str | None, earlier: TrackedRun | None) -> None:
        """Find the run that a checkpoint names, or make one. Refuse a URI that has never worked for this run."""
        if not uri:
            return
        from tapetrain.report.mlflow_run import MlflowRun  # Late, since it imports MLflow.

        try:
            store = MlflowRun(uri, earlier.id if earlier else "")
            if not (earlier and store.exists()):
                store.create(os.environ.get("TRAINING_JOB_NAME") or self._output.model.resolve().parent.name)
                self._is_open = True
            self.run = TrackedRun(uri=masked(uri), id=store.id)
        except Exception as error:
            if not (earlier and earlier.uri == masked(uri)):
                raise InputError(
                    f"Cannot track the run at {masked(uri)} ({_cause(error)}). "
                    "Correct mlflow_uri or MLFLOW_TRACKING_URI, or set mlflow_uri=off."
                ) from None
            self.run = earlier
        console.say(f"Tracking as the MLflow run {self.run.id} at {self.run.uri}.")
        threading.Thread(target=self._keep_sending, args=(uri, self.run.id), daemon=True).start()

    def begin(self, settings: dict[str, str], history: list[dict[str, Any]]) -> None:
        self._is_open = bool(self.run)
        self._send("status", lambda run: run.set_status("RUNNING"))
        self._send("settings", lambda run: run.set_settings(settings))
        self.show_curves(history)

    def show_curves(self, history: list[dict[str, Any]]) -> None:
        records = list(history)
        self._send("curves", lambda run: run.add_curves([it for record in records for it in _points(record)]))

    def show_results(self, metrics: dict[str, Any]) -> None:
        """Call it once metrics.json and the report are written."""
        figures = {f"final_{name}": value for name, value in metrics["final"].items()}
        for split, by_head in metrics["baselines"].items():
            for head, scorecard in by_head.items():
                for baseline, scores in scorecard["scores"].items():
                    figures |= {f"baselines.{split}.{head}.{baseline}.{name}": it for name, it in scores.items()}
        # At the last epoch, not the exported one, since MLflow shows the value with the highest step.
        points = _points(figures | {"epoch": len(metrics["history"])})
        tags = {
            "model": self._output.model_elsewhere or str(self._output.model.resolve()),
            "model_id": metrics["model_id"],
            "gates": "missed" if gates.missed(metrics["gates"]) else "passed" if metrics["gates"] else "none",
            "gate_values": gates.describe(metrics["gates"]),
        }
        files = [self._output.data / name for name in (METRICS_FILE, REPORT_FILE)]
        self._send("results", lambda run: run.add_points(points))
        self._send("tags", lambda run: run.set_tags(tags))
        self._send("report", lambda run: run.add_files(files))

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Give the run the job's status, and wait a bounded time for what is unsent."""
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        cause = str(error) if isinstance(error, JobError) else first_line(error) if status == "FAILED" and error else ""
        self._send("failure", lambda run: run.set_tags({"failure": masked_message(cause)}))
        self._send("status", lambda run: run.set_status(status))
        with self._changed, suppress(signals.Stopped):  # A signal ends only the waiting.
            self._changed.wait_for(lambda: not self._unsent, LAST_SECONDS)
        with self._changed:
            unsent, self._unsent, self._is_open, self.run = self._unsent, {}, False, None
            self._changed.notify_all()
        if unsent:
            console.warn(
                f"The MLflow run lacks its {', '.join(unsent)} ({self._fault or 'the server is slow'}). "
                "The job's own files are complete, and repeating its command sends the rest."
            )

    def _send(self, part: str, action: Callable[[MlflowRun], None]) -> None:
        with self._changed:
            if self._is_open:
                self._unsent.pop(part, None)  # It goes to the back, so that the status is set last.
                self._unsent[part] = action
                self._changed.notify_all()

    def _keep_sending(self, uri: str, id: str) -> None:
        from tapetrain.report.mlflow_run import MlflowRun

        store = None
        while self.run:
            for part, action in self._unsent.copy().items():
                try:
                    action(store := store or MlflowRun(uri, id))
                except Exception as error:
                    if not self._fault:
                        console.warn(f"MLflow did not take the {part} ({_cause(error)}). The job goes on, and retries.")
                    self._fault = _cause(error)
                else:
                    with self._changed:
                        if self._unsent.get(part) is action:
                            del self._unsent[part]
                        self._changed.notify_all()
            with self._changed:
                if not self._unsent or self._fault:
                    self._changed.wait(SECONDS_BETWEEN_TRIES)


def _points(record: dict[str, Any]) -> list[tuple[str, int, float]]:
    return [(name, record["epoch"], value) for name, value in record.items() if name != "epoch" and value is not None]


def _cause(error: Exception) -> str:
    """Mask first: cutting a message could part a password from the @ that marks it."""
    return first_line(Exception(masked_message(str(error)))).removeprefix("Exception: ")
