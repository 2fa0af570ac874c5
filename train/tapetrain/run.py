"""A run that has been put together: it trains, and then scores the weights to export."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tapetrain.base import console, gates, signals
from tapetrain.base.errors import JobError
from tapetrain.baselines.fitting import fit_baselines
from tapetrain.checkpoints.checkpoint import Checkpoint, RunDescription
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import Data
from tapetrain.judging.appraisal import Appraisal
from tapetrain.judging.judge import Judge
from tapetrain.metrics import scores
from tapetrain.metrics.scorer import Values
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.model_source import Solver
from tapetrain.program.served_model import ServedModel
from tapetrain.settings import Settings
from tapetrain.training.checkpointing import Checkpointing
from tapetrain.training.hooks import Hook
from tapetrain.training.monitoring import MonitorUndefined
from tapetrain.training.trainer import Trainer


class Outcome(NamedTuple):
    """What training came to."""

    record: dict[str, Any]  # The metrics of the weights to export. Empty if the job was stopped in mid-epoch.
    sums: MetricSums | None
    test: tuple[Values, MetricSums] | None = None
    stopped: signals.Stopped | None = None
    appraisal: Appraisal = Appraisal()


@dataclass
class Run:
    trainer: Trainer
    data: Data
    settings: Settings
    served: ServedModel
    description: RunDescription
    folder: CheckpointFolder
    solver: Solver
    needs: DataNeeds

    def __post_init__(self) -> None:
        self.resumed_from_step = self.trainer.state.steps

    @property
    def may_overlap(self) -> bool:
        """Whether the data that is scored may hold training examples. A holdout never does."""
        given = [examples for split, examples in self.data.splits.items() if split != "train" and not examples.held_out]
        return bool(given) and self.settings.allow_overlap == "true"

    def checkpoint(self) -> Checkpoint:
        return self.trainer.checkpoint(self.description)

    def check_gates(self) -> None:
        """Refuse a gate on a metric that will not be among the final ones."""
        scorer, splits = self.trainer.scorer, self.data.splits
        measured = list(scorer.directions("validation" in splits))
        if "test" in splits:
            validated = scorer.directions(True).keys() - scorer.directions(False).keys()
            measured += sorted("test_" + name.removeprefix("val_") for name in validated)
        gates.check_measured(self.settings.all_gates, measured, on_request=scores.HIGHER_IS_BETTER)

    def warming_up(self) -> AbstractContextManager[None]:
        return self.trainer.runner.warming_up()

    def train(self, listeners: Sequence[Hook] = ()) -> None:
        trainer, seconds = self.trainer, self.settings.checkpoint_seconds
        saving = Checkpointing(
            self.checkpoint, self.folder, trainer.cluster, seconds, trainer.state, trainer.copies_stay_on_device
        )
        trainer.train(saving, listeners)

    def train_and_score(self, listeners: Sequence[Hook]) -> Outcome:
        """Train, put the weights to export into the model, and score them on the test data."""
        trainer = self.trainer
        try:
            self.train(listeners)
            return self._scored(*trainer.choose_weights())
        except MonitorUndefined as error:
            cause = self.judge.where_not_finite(error.split) or "Its formula may be undefined for this data"
            raise JobError(f"{error} {cause}. Mend that, or set monitor to another metric.") from None
        except signals.Stopped as stopped:
            if not trainer.state.steps:
                raise
            return Outcome(*trainer.exported.assign(trainer.state), stopped=stopped)

    @cached_property
    def judge(self) -> Judge:
        loader = self.trainer.runner.loader
        return Judge(self.served, self.data, loader.format, loader.batching.largest_micro_batch)

    def _scored(self, record: dict[str, Any], sums: MetricSums | None) -> Outcome:
        heads = {name: output.head for name, output in self.served.heads.items()}
        with console.progress("Scoring the baselines"):
            class_weights = self.settings.per_head("class_weight", self.trainer.scorer.heads)
            appraisal = Appraisal(fit_baselines(self.data, heads, class_weights, self.trainer.cluster))
            appraisal.before_the_test(self.judge)
            self.solver.refit()
        if "test" not in self.data.splits:
            return Outcome(record, sums, appraisal=appraisal)
        values, test_sums = self.trainer.evaluate("test")
        if values.get("test_loss", 0) is None and (cause := self.judge.where_not_finite("test")):
            console.warn(f"{cause}, so the test data's metrics are undefined.")
        appraisal.on_the_test(self.judge)
        return Outcome(record, sums, (values, test_sums), appraisal=appraisal)
