"""What a checkpoint holds, and its names in the files. docs/resuming.md has the format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.base.snapshot import Snapshot
from tapetrain.base.variables import storable
from tapetrain.checkpoints.identity import DataIdentity, ModelIdentity, Stage
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.checksums import Checksums
from tapetrain.data.holdout.holding_out import Findings
from tapetrain.metrics.sums import MetricSums

_SUMS = ("sums", "last_sums", "best_sums")
_LISTS = ("best_weights", "callback_arrays")


class Architecture(BaseModel):
    """A built-in model as its Keras config."""

    config: dict[str, Any]
    padded: bool


class TrackedRun(BaseModel):
    """The MLflow run that a resume continues."""

    uri: str  # Without its credentials.
    id: str


class RunDescription(BaseModel):
    """The part of a checkpoint that training does not change."""

    data: DataIdentity
    model: ModelIdentity
    findings: Findings
    checksums: Checksums = {}
    epochs: int | None = None  # How many the job that saved it was to train.
    recipe: dict[str, Any] = {}  # The settings that the job filled in.
    stage: Stage = Stage()
    # A run keeps the ways that it began with. `DataNeeds` explains the first.
    reads_tables_literally: bool = False
    keeps_the_saved_models_recipe: bool = True
    architecture: Architecture | None = None
    tracked_as: TrackedRun | None = None


@dataclass(frozen=True)
class Checkpoint:
    run: RunDescription
    state: TrainState
    variables: dict[str, list[np.ndarray]]  # By group, such as weights and optimizer.

    def snapshot(self) -> Snapshot:
        arrays = {f"{name}/{key}": sums for name in _SUMS for key, sums in getattr(self.state, name).arrays().items()}
        for name, values in (self.variables | {name: getattr(self.state, name) for name in _LISTS}).items():
            arrays |= {f"{name}/{index}": storable(value) for index, value in enumerate(values)}
        record = {"run": self.run.model_dump(), "state": self.state.model_dump(), "variables": list(self.variables)}
        return Snapshot(record, arrays)

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Checkpoint":
        record, group = snapshot.record, snapshot.group
        sums = {name: MetricSums.from_arrays(group(name)) for name in _SUMS}
        state = TrainState(**record["state"] | sums | {name: list(group(name).values()) for name in _LISTS})
        variables = {name: list(group(name).values()) for name in record["variables"]}
        return cls(RunDescription(**record["run"]), state, variables)
