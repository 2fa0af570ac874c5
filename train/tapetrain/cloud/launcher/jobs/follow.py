"""Follow a managed job: show its status and its log while it runs, and then its result."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from tapetrain.base import console, gates
from tapetrain.base.errors import GateError, JobError
from tapetrain.cloud.launcher.jobs.cloudwatch import Log
from tapetrain.cloud.launcher.metric_patterns import FINAL
from tapetrain.storage import boto

POLL_SECONDS = 5.0
_MOST_MISSES = 60  # Polls in a row: a laptop's network may be away for minutes.
RUNNING = ("InProgress", "Stopping")
T = TypeVar("T")


def how_to_return(name: str) -> str:
    return f"`tapetrain attach {name}` follows it, and `tapetrain stop {name}` stops it."


@contextmanager
def starting(name: str) -> Iterator[None]:
    """Wrap the call that creates a job or a search. If it ends with no clear refusal, say that it may have started."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) or boto.is_transient(error):
            console.say(f"{name} may have started. {how_to_return(name)}")
        raise


def patiently(call: Callable[[], T]) -> T:
    """Repeat a call through throttling and a network that comes and goes."""
    return boto.retried(call, [POLL_SECONDS] * _MOST_MISSES)


def to_the_end(name: str, sagemaker: Any, report: dict[str, Any]) -> None:
    """Follow a job, show its result and add that to `report`. Then raise, unless the job completed."""
    description = _wait(name, sagemaker)
    report |= result(description)
    _show(report, is_warm(description))
    if report["status"] == "Stopped":
        why = "" if report["reason"] in ("Stopped", None) else f" ({report['reason']})"
        raise JobError(f"The job {name} was stopped{why}. To continue it, launch again with --resume-from {name}.")
    if report["status"] != "Completed":
        kind = GateError if gates.MISSED in (report["reason"] or "") else JobError
        raise kind(f"The job {name} failed: {cause(report['reason'] or report['status'])}")


def _wait(name: str, sagemaker: Any) -> dict[str, Any]:
    """Wait for the job to end, and return its description. An interruption leaves the job running."""
    log = Log(boto.client("logs"), name)
    shown = set()
    description: dict[str, Any] = {}
    seen_running = False

    def is_over() -> bool:
        nonlocal description, seen_running
        description = sagemaker.describe_training_job(TrainingJobName=name)
        for change in description.get("SecondaryStatusTransitions", ()):
            line = f"{change['Status']}: {change.get('StatusMessage', '')}".rstrip(": ")
            if (key := (change["StartTime"], line)) not in shown:
                shown.add(key)
                console.say(line)
        running = description["TrainingJobStatus"] in RUNNING
        last_poll = not (running or seen_running)  # One more after the end, since the last lines come late.
        log.show_new(description["ResourceConfig"].get("InstanceCount") != 1, last_poll)
        seen_running = running
        return last_poll

    try:
        while not patiently(is_over):
            time.sleep(POLL_SECONDS)
    except BaseException as error:
        if description or not isinstance(error, ClientError):
            console.say(f"Detached; the job is left as it is. {how_to_return(name)}")
        raise
    return description


def result(description: dict[str, Any]) -> dict[str, Any]:
    """The result that --json prints. Values that are not known yet are None."""
    values = {metric["MetricName"]: metric["Value"] for metric in description.get("FinalMetricDataList", ())}
    status = description["TrainingJobStatus"]
    reason = description.get("FailureReason") or description.get("SecondaryStatus")
    billed = description.get("BillableTimeInSeconds")  # Of one host.
    hosts = description["ResourceConfig"].get("InstanceCount", 1)
    return {
        "name": description["TrainingJobName"],
        "status": status,
        "reason": reason if status in ("Failed", "Stopped") else None,
        "final": {
            name.removeprefix(FINAL): float(f"{value:.6g}") if math.isfinite(value) else None
            for name, value in values.items()
            if name.startswith(FINAL)
        },
        "billed_seconds": None if billed is None else billed * hosts,
        "model": description.get("ModelArtifacts", {}).get("S3ModelArtifacts") or None,
        "checkpoints": description.get("CheckpointConfig", {}).get("S3Uri"),
    }


def is_warm(description: dict[str, Any]) -> bool:
    """Whether a job that has ended keeps its instances."""
    return description.get("WarmPoolStatus", {}).get("Status") == "Available"


def _show(outcome: dict[str, Any], is_warm: bool) -> None:
    rows = {name: str(value) for name, value in outcome["final"].items()}
    if outcome["billed_seconds"] is not None:
        rows["billed"] = f"{outcome['billed_seconds']:,} instance-seconds"
    if is_warm:
        rows["still billed"] = f"its warm instances, until their time is up or `tapetrain stop {outcome['name']}`"
    if outcome["model"] and outcome["status"] != "Failed":
        rows["model"] = outcome["model"]
        rows["to fetch it"] = f"tapetrain download {outcome['name']} --output DIR"
    console.table(f"{outcome['name']}: {outcome['status']}", rows)


def cause(reason: str) -> str:
    """A failure reason without its traceback, which the log has too."""
    return reason.partition("\n\nTraceback")[0].strip()
