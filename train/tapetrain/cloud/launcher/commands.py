"""The commands that talk to SageMaker. Each imports what it needs when it runs."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from tapetrain.base import console
from tapetrain.base.channels import local_path
from tapetrain.base.errors import InputError
from tapetrain.base.masking import masked
from tapetrain.cloud.launcher import options
from tapetrain.cloud.launcher.options import Options
from tapetrain.flags import SettingsCommand
from tapetrain.settings import parse_settings


@contextmanager
def _reporting(as_json: bool = False) -> Iterator[dict[str, Any]]:
    """Explain AWS's errors. With `as_json`, standard output gets the result and nothing else, even on a failure."""
    from tapetrain.cloud import aws

    result: dict[str, Any] = {}
    try:
        with aws.explained(), redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield result
    finally:
        if as_json and result:
            if masked(result) != result:
                console.warn("Passwords and tokens are printed as ***. Put them back if you pass this output on.")
            click.echo(json.dumps(masked(result), indent=2))


def _sagemaker() -> Any:
    from tapetrain.storage import boto

    return boto.client("sagemaker")


@click.command(cls=SettingsCommand)
@options.job_options
@options.keep_warm_option
@click.option("--name", help="The job's name; by default made from the time.")
@click.option("--resume-from", metavar="JOB|URI", help="Continue from a copy of an earlier job's checkpoints.")
@options.dry_run_option
@click.option("--no-wait", is_flag=True, help="Return once the job is created.")
@options.json_option
def launch(
    name: str | None,
    dry_run: bool,
    no_wait: bool,
    as_json: bool,
    given: dict[str, Any],
    **flags: Any,
) -> None:
    """Train as a SageMaker job, and follow it. Ctrl-C leaves the job running."""
    from tapetrain.cloud.launcher.jobs import follow
    from tapetrain.cloud.launcher.launch import request, starting

    with _reporting(as_json or dry_run) as result:
        name = name or starting.new_name()
        job = request.prepare(Options(name=name, **flags), given)
        if job.options.resume_from and job.settings.resume == "never":
            raise InputError("--resume-from continues a job, and resume=never starts afresh. Leave one out.")
        if dry_run:
            job.warn_of_unclear_uris()
            result |= job.request
            return
        sagemaker = _sagemaker()
        starting.start(job, sagemaker)
        result |= follow.result(job.request | {"TrainingJobStatus": "InProgress"})
        if no_wait:
            console.say(follow.how_to_return(name))
        else:
            follow.to_the_end(name, sagemaker, result)


@click.command(cls=SettingsCommand)
@options.job_options
@click.option(
    "--range",
    "ranges",
    multiple=True,
    required=True,
    metavar="NAME=VALUES",
    help="A setting to search: lr=log:1e-4:1e-1, momentum=0:0.9 or batch_size=32,64. Repeatable.",
)
@click.option(
    "--trials", type=click.IntRange(1), metavar="N", help="How many jobs to run; by default 10, or the whole grid."
)
@click.option("--parallel", type=click.IntRange(1), default=1, show_default=True, metavar="N", help="Trials at once.")
@click.option("--strategy", type=click.Choice(["bayesian", "random", "grid"]), default="bayesian", show_default=True)
@click.option("--name", help="The search's name; by default made from the time.")
@options.dry_run_option
@click.option("--no-wait", is_flag=True, help="Return once the search is created.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result, not only the best settings.")
def tune(
    ranges: tuple[str, ...],
    trials: int | None,
    parallel: int,
    strategy: str,
    name: str | None,
    dry_run: bool,
    no_wait: bool,
    as_json: bool,
    given: dict[str, Any],
    **flags: Any,
) -> None:
    """Search for the settings that give the best `monitor` on SageMaker, and print them as a file for --config."""
    from tapetrain.cloud.launcher.jobs import follow, searches
    from tapetrain.cloud.launcher.launch import starting
    from tapetrain.cloud.launcher.tune import search_request
    from tapetrain.cloud.launcher.tune.ranges import parse

    if parse_settings({"gate": given.get("gate")}).gate:
        raise InputError("A search ranks its trials, and takes no gate. Give that to the job that uses its settings.")
    with _reporting(as_json=True) as result:
        name = name or starting.new_name()
        search = search_request.prepare(Options(name=name, **flags), given, parse(ranges), strategy, trials, parallel)
        if dry_run:
            search.job.warn_of_unclear_uris()
            result |= search.request
            return
        sagemaker = _sagemaker()
        search.start(sagemaker)
        if as_json:
            started = {"HyperParameterTuningJobName": name, "HyperParameterTuningJobStatus": "InProgress"}
            result |= searches.result(started, {})
        if no_wait:
            console.say(follow.how_to_return(name))
        else:
            as_given = {place: value for value, place in search.job.places.items()}
            searches.to_the_end(name, sagemaker, result, as_json, as_given)


@click.command()
@click.argument("job")
@options.json_option
def attach(job: str, as_json: bool) -> None:
    """Follow a SageMaker job or a search until it ends, and print its result. A job's log is shown from the start."""
    from botocore.exceptions import ClientError

    from tapetrain.cloud.launcher.jobs import follow, searches

    with _reporting(as_json) as result:
        sagemaker = _sagemaker()
        try:
            return follow.to_the_end(job, sagemaker, result)
        except ClientError as error:
            searches.instead_of_job(error, job, sagemaker)
    with _reporting(as_json=True) as result:
        searches.to_the_end(job, sagemaker, result, as_json, {})


@click.command()
@click.argument("job")
def stop(job: str) -> None:
    """Stop a SageMaker job or a search, or release a job's warm instances. A job has two minutes to save its work."""
    from tapetrain.cloud.launcher.jobs import stopping

    with _reporting():
        stopping.stop(job, _sagemaker())


@click.command()
@click.argument("job")
@click.option("--name", help="The endpoint's name; by default JOB. An endpoint of that name is updated.")
@click.option("--instance-type", metavar="TYPE", help="By default ml.m5.large; an update keeps the type.")
@click.option("--instance-count", type=click.IntRange(1), metavar="N", help="By default 1; an update keeps the count.")
@click.option("--serving-image", metavar="URI", help="The image that serves; by default the training image.")
@click.option("--role", metavar="ARN", help="The endpoint's IAM role; by default the job's.")
@options.container_options
@click.option("--delete", is_flag=True, help="Delete the endpoint, with its model and its configuration.")
@click.option("--dry-run", is_flag=True, help="Print the requests as JSON, and change nothing.")
@options.json_option
def deploy(job: str, name: str | None, delete: bool, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Serve a finished job, or a search's best trial, on a SageMaker endpoint. It is billed until --delete."""
    from tapetrain.cloud.launcher.deploy import hosting
    from tapetrain.cloud.launcher.deploy.endpoint import Endpoint
    from tapetrain.cloud.launcher.jobs import searches

    if "/" in job:
        raise InputError(f"deploy takes a SageMaker job's name, not {job}. `tapetrain serve` serves a local model.")
    with _reporting(as_json or dry_run) as result:
        sagemaker = _sagemaker()
        endpoint = Endpoint(name or job, sagemaker)
        if delete and dry_run:
            result |= endpoint.deletions()
        elif delete:
            endpoint.delete()
            result |= {"deleted": endpoint.name}
            console.say(f"Deleted the endpoint {endpoint.name}, which is no longer billed. The model stays in S3.")
        else:
            trained = searches.job_or_best_trial(job, sagemaker)
            hosting.check_finished(trained)
            if not dry_run:
                endpoint.wait()
            requests = hosting.requests(trained, endpoint, hosting.Hosting(**flags))
            if dry_run:
                result |= requests
                return
            endpoint.deploy(requests)
            result |= hosting.result(requests, endpoint, trained)
            hosting.show(result, endpoint)


@click.command()
@click.argument("job", metavar="JOB|URI")
@click.option("--output", type=local_path, required=True, metavar="DIR", help="Where model/ and output/data/ go.")
def download(job: str, output: Path) -> None:
    """Fetch and unpack the model, metrics and report of a SageMaker job, or of a search's best trial."""
    from tapetrain.cloud.launcher.jobs import download

    with _reporting():
        download.download(job, output)


@click.command(cls=SettingsCommand)
@options.job_options
@options.keep_warm_option
@click.option("--name", default="tapetrain", show_default=True, help="The pipeline's name.")
@click.option("--register", metavar="GROUP", help="Add a model that passes to this model package group.")
@click.option("--serving-image", metavar="URI", help="The registered model's image; by default the training image.")
@click.option("--create", is_flag=True, help="Upload local files, and create or update the pipeline.")
@click.option("--start", is_flag=True, help="Do what --create does, and then start the pipeline.")
@click.option("--step-functions", is_flag=True, help="Print a Step Functions definition of the job instead.")
def pipeline(
    register: str | None,
    serving_image: str | None,
    create: bool,
    start: bool,
    step_functions: bool,
    given: dict[str, Any],
    **flags: Any,
) -> None:
    """Print a SageMaker Pipeline that runs the job of `launch`, or create and start it. The output is JSON."""
    from tapetrain.cloud.launcher.launch import request
    from tapetrain.cloud.launcher.pipeline import sagemaker_pipeline
    from tapetrain.cloud.launcher.pipeline.step_functions import state_machine

    if serving_image and not register:
        raise InputError("--serving-image is for the registered model. Add --register GROUP, or leave it out.")
    if step_functions and (register or create or start):
        raise InputError("--step-functions prints the job alone. Leave out --register, --create and --start.")
    # A pipeline tests the gates in a step of its own. A state machine has only the job, which then does.
    gates = [] if step_functions else sagemaker_pipeline.parse_gates(given.pop("gate", None))
    with _reporting(as_json=True) as result:
        job = request.prepare(Options(**flags), given, [gate.metric for gate in gates])
        if job.settings.resume == "never":
            raise InputError(
                "With resume=never, a retry would start from nothing. Each execution starts afresh anyway."
            )
        if step_functions:
            definition = state_machine(job.request, job.options)
        else:
            definition = sagemaker_pipeline.definition(job, gates, register, serving_image)
        if not (create or start):
            if local := [channel for channel, source in job.sources.items() if source.files]:
                console.warn(f"Printing uploads nothing, so S3 may lack the local files of {console.some(local)}.")
            job.warn_of_unclear_uris()
            result |= definition
            return
        sagemaker = _sagemaker()
        job.stage()
        # Staging has settled the channels and the volume, so the definition is made again.
        definition = sagemaker_pipeline.definition(job, gates, register, serving_image)
        arn = sagemaker_pipeline.create_or_update(definition, job.options, sagemaker)
        result |= {"pipeline": arn, "execution": None}
        if start:
            started = sagemaker.start_pipeline_execution(PipelineName=job.options.name)
            result["execution"] = started["PipelineExecutionArn"]


COMMANDS: list[click.Command] = [launch, tune, attach, stop, download, deploy, pipeline]
