"""One training job, stage by stage."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tapetrain.backbones.published import find_weights
from tapetrain.base import console, gates, gpus, signals, streams
from tapetrain.base.channels import Channels
from tapetrain.base.errors import JobError, first_line, holding_the_model
from tapetrain.base.folders import FailureFile, Output, OutputBusy
from tapetrain.base.user_code import UsersCode
from tapetrain.checkpoints import identity
from tapetrain.checkpoints.starting_point import Fetch, starting_point
from tapetrain.data.prepared import open_data
from tapetrain.hosts.addresses import Hosts
from tapetrain.hosts.cluster import Cluster
from tapetrain.model_sources import model_source
from tapetrain.report.tracking import Tracker
from tapetrain.serving.drift import warn_before_fine_tuning
from tapetrain.settings import Settings

if TYPE_CHECKING:
    from tapetrain.run import Run


def run(
    settings: Settings,
    channels: Channels,
    output: Output,
    *,
    model: Any = None,
    callbacks: Any = None,
    augment: Any = None,
    hosts: Hosts | None = None,
    fetch: Fetch | None = None,
) -> dict[str, Any]:
    """Train and export, and give the contents of metrics.json. After a signal, save and raise `Stopped`."""
    code = UsersCode(model, callbacks, augment, channels.code)
    with streams.never_failing(), console.verbosity(settings.verbose), Tracker(output) as tracker:
        metrics = _with_the_other_hosts(settings, channels, output, code, hosts, fetch, tracker)
        # After the hosts have parted, or they would take a miss for a lost host.
        with recording_failure(output, has_trained=True):
            gates.enforce(metrics["gates"])
    return metrics


def _with_the_other_hosts(
    settings: Settings,
    channels: Channels,
    output: Output,
    code: UsersCode,
    hosts: Hosts | None,
    fetch: Fetch | None,
    tracker: Tracker,
) -> dict[str, Any]:
    def record_failure(text: str) -> None:
        failure.write(text)
        tracker.end(JobError(text))

    with (
        ExitStack() as at_the_end,
        recording_failure(output) as failure,
        Cluster(hosts or Hosts.from_tf_config() or Hosts()).joined(record_failure) as cluster,
        output.claimed() if cluster.is_first else nullcontext(),
    ):
        gpus.refuse_a_gpu_that_is_too_new()
        if settings.deterministic == "true":
            from tapetrain.keras_compat import op_determinism

            at_the_end.enter_context(op_determinism())
        prepared = prepare(settings, channels, output, cluster, code, fetch, tracker)
        at_the_end.callback(prepared.folder.wait_for_upload)  # Also after a failure.
        return _train_and_export(prepared, output, cluster, failure, tracker)


def prepare(
    settings: Settings,
    channels: Channels,
    output: Output,
    cluster: Cluster,
    code: UsersCode,
    fetch: Fetch | None = None,
    tracker: Tracker | None = None,
) -> Run:
    """Find the data and the starting point, check the data, choose what is unset, and build the model."""
    identity.check_same_settings(settings, cluster)  # Before the hosts read their data together.
    with starting_point(settings, code, output, cluster, fetch) as start:
        if tracker and cluster.is_first:
            tracker.connect(settings.tracking_uri(os.environ), start.tracked_as)
        tracked_as = (tracker and tracker.run) or start.tracked_as
        settings = settings.with_choices(start.windows(settings))
        source = model_source(settings, code, start)
        source.check_settings(settings, resumes=bool(start.checkpoint))
        needs = source.needs._replace(reads_tables_literally=start.reads_tables_literally)
        open_with = partial(open_data, channels.called(code), needs=needs, peers=cluster, earlier_shuffle=start.shuffle)
        choices = start.choices(settings)
        opened = open_with(settings.with_choices({name: choices[name] for name in choices.keys() & {"image_size"}}))
        if not start.checkpoint and (backbone := source.backbone(settings, opened.has_pictures)):
            find_weights(backbone)  # Now, so that a job with no network ends before it decodes a picture.
        if not start.checkpoint and opened.has_pictures and source.may_declare_a_picture_size:
            from tapetrain.picture_size import declared_size  # Late, since it imports TensorFlow.

            if choices := declared_size(source, opened, code, cluster):
                opened = open_with(settings.with_choices(choices))
        identity.check_same_data(opened.splits, cluster)
        choices |= opened.resolved_horizon()
        settings = opened.settings.with_choices(choices)
        identity.check_same_settings(settings, cluster)  # Some defaults follow a host's storage.
        current = identity.DataIdentity.of(settings, opened.splits, code, source.name)
        data = start.load(replace(opened, settings=settings), current)
        del opened  # It holds the columns as they were before staging.
        if not start.checkpoint:
            choices |= source.choose_settings(data, settings)
        if needs.inputs and not start.checkpoint:
            warn_before_fine_tuning(data)
        with holding_the_model(), console.progress("Building the model"):
            # TensorFlow takes seconds to import, so mistakes in the settings and the data are found first.
            from tapetrain.assembly import Assembly

            settings = settings.with_choices(choices)
            return Assembly(source, code, data, settings, choices, cluster, start, tracked_as).assemble()


def _train_and_export(
    prepared: Run, output: Output, cluster: Cluster, failure: FailureFile, tracker: Tracker
) -> dict[str, Any]:
    from tapetrain.results import Results, summarise

    prepared.check_gates()
    with holding_the_model(), prepared.warming_up():
        # This proves that the model can be exported.
        results = Results(prepared, output, tracker) if cluster.is_first else None
    failure.training_begins()
    with holding_the_model(), signals.deferred():
        outcome = prepared.train_and_score(results.start() if results else ())
        summary = summarise(prepared, outcome)
        if results:
            results.write(summary, outcome.appraisal.baselines)
            prepared.folder.wait_for_upload()
        cluster.gather(None)  # No host leaves while the first may still fail to export.
    if outcome.stopped:
        raise outcome.stopped
    return summary.metrics


@contextmanager
def recording_failure(output: Output, has_trained: bool = False) -> Iterator[FailureFile]:
    """Write the failure file, cause first: SageMaker shows only its first 1024 characters."""
    failure = FailureFile(output, has_trained)
    try:
        try:
            yield failure
        except OSError as error:
            where = f"Cannot use {error.filename}" if error.filename else "A file operation failed"
            raise JobError(f"{where}: {error.strerror or error}.") from error
    except OutputBusy:
        raise
    except JobError as error:
        failure.write(str(error))
        raise
    except Exception as error:
        signals.check()  # A library may have wrapped the signal's exception in one of its own.
        failure.write(f"{first_line(error)}\n\n{traceback.format_exc()}")
        raise
