"""Find an earlier job's checkpoints, and check that the new job would accept them."""

import json
from typing import Any

from tapetrain.base.errors import InputError
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints import identity, migrations
from tapetrain.cloud.s3 import S3, is_uri
from tapetrain.settings import Settings


def checkpoints(job_or_uri: str, settings: Settings, sagemaker: Any, s3: S3) -> list[str]:
    folder = job_or_uri
    if not is_uri(folder):
        folder = sagemaker.describe_training_job(TrainingJobName=job_or_uri).get("CheckpointConfig", {}).get("S3Uri")
    # SageMaker's upload markers lie beside the real files, and a job may end between the two files of a pair.
    listed = s3.sizes(folder.rstrip("/") + "/checkpoint-") if folder else {}
    manifests = [uri for uri in listed if uri.endswith(".json") and uri.removesuffix("json") + "npz" in listed]
    if not manifests:
        raise InputError(f"{job_or_uri} has no checkpoint to resume from. Leave out --resume-from to start afresh.")
    if differences := _differences(s3.read(max(manifests)), settings):
        raise InputError(
            f"{job_or_uri} has checkpoints of other settings: {differences}. "
            "Repeat that job's settings, or leave out --resume-from. resume=continue allows another schedule."
        )
    return [uri for uri in listed if uri.endswith((".npz", ".json"))]


def _differences(content: bytes, settings: Settings) -> str:
    try:
        manifest = json.loads(content)
        snapshot = migrations.upgraded(Snapshot(manifest["record"], {}), manifest["format_version"])
        saved = identity.DataIdentity(**snapshot.record["run"]["data"])
        chosen = snapshot.record["run"].get("recipe", {})
        chosen["shuffle"] = saved.shuffle  # Only the job knows the default order for its storage.
    except (ValueError, KeyError, TypeError):
        return ""  # The job passes over a torn checkpoint.
    comparisons = saved.compared_with(saved.with_settings(settings.with_choices(chosen)))
    return identity.differences(comparisons, continuing=settings.resume == "continue")
