"""The trainer: epochs, validation and hooks around the runner. It never sees a gradient."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tapetrain.base import console, signals, variables
from tapetrain.base.names import PREFIXES
from tapetrain.checkpoints.checkpoint import Checkpoint, RunDescription
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.examples import Examples
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import cudnn
from tapetrain.metrics.scorer import Scorer, Values
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.network import recurrent_states
from tapetrain.training.checkpointing import Checkpointing
from tapetrain.training.exported_weights import ExportedWeights
from tapetrain.training.hooks import BestEpoch, DivergenceGuard, Hook
from tapetrain.training.runner import Listener, Runner
from tapetrain.training.steps.learner import Learner


@dataclass
class Trainer:
    learner: Learner
    runner: Runner
    scorer: Scorer
    best: BestEpoch
    exported: ExportedWeights
    hooks: list[Hook]  # Those that the settings ask for.
    validation: Examples | None
    epochs: int
    cluster: Cluster
    copies_stay_on_device: bool

    def __post_init__(self) -> None:
        self.model, self.state = self.learner.program.model, TrainState(sums=self.scorer.empty())

    def compete_with(self, weights: list[np.ndarray] | None) -> None:
        if weights:
            self.exported.compete_with(weights, self.state, self._evaluate_split, self.best.monitor or "")
            self.state.start = self.cluster.gather(self.state.start)[0]  # The first host's, so that all choose alike.

    @cudnn.with_any_mask()
    def train(self, saving: Checkpointing, listeners: Sequence[Hook] = ()) -> None:
        """Train to the end, or raise `Stopped`. However it ends, the last good state is saved."""
        state = self.state
        hooks = [DivergenceGuard(self.learner.update, self.runner.batching), self.best, *self.hooks, *listeners, saving]
        with closing(self.runner), self.learner.optimizer_attached(), self.learner.resetting_optimizers():
            try:
                with saving.on_failure(state):
                    for hook in hooks:
                        hook.on_train_begin(state)
                    while not self.is_finished:
                        self._epoch(hooks, saving)
                    for hook in hooks:
                        hook.on_end(state)
            except signals.Stopped:
                self.learner.use_averaged_weights()
                raise
            self.exported.end_training(state, self.hooks)

    def choose_weights(self) -> tuple[dict[str, Any], MetricSums | None]:
        """Put the weights to export into the model, and give their metrics and the sums of those."""
        chosen = self.exported.choose(self.state, self.hooks, self._evaluate_split)
        if self.cluster.is_first:
            self.exported.warn_if_statistics_are_stale(self.state)
        return chosen

    def _evaluate_split(self, split: str) -> tuple[Values, MetricSums]:
        return self.evaluate(
            split, self.validation if split == "validation" and self.validation else self.runner.loader.examples
        )

    @cudnn.with_any_mask()
    def evaluate(self, split: str, examples: Examples) -> tuple[Values, MetricSums]:
        """Score a split outside an epoch, with no hooks."""
        with (
            closing(self.runner),
            self.learner.optimizer_attached(),
            variables.preserving(recurrent_states(self.model)),
        ):
            sums = self.runner.evaluate(split, examples)
        return self.scorer.values(sums, PREFIXES[split]), sums

    def checkpoint(self, description: RunDescription) -> Checkpoint:
        for hook in self.hooks:
            hook.before_saving(self.state)
        state = self.state.with_sums(self.runner.added_up(self.state.sums))
        values = {name: variables.snapshot(group) for name, group in self.learner.update.saved_variables().items()}
        return Checkpoint(description, state, values)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.learner.restore(checkpoint.variables)
        # The saved sums are those of all hosts together.
        sums = self.scorer.empty()
        if self.cluster.is_first:
            sums = sums.filled_from(checkpoint.state.sums)
        self.scorer.own.assign(sums.model_metrics) if sums.model_metrics else self.scorer.own.reset()
        vars(self.state).update(vars(checkpoint.state.with_sums(sums)))

    @property
    def is_finished(self) -> bool:
        state = self.state
        wants_to_stop = any(hook.wants_to_stop(state) for hook in (self.best, *self.hooks))
        return not state.step_in_epoch and (state.epoch >= self.epochs or wants_to_stop)

    def _epoch(self, hooks: list[Hook], saving: Checkpointing) -> None:
        state = self.state
        if not state.step_in_epoch:
            self.scorer.own.reset()
        for hook in hooks:
            hook.on_epoch_begin(state)
        self._train_steps(hooks, saving)
        logs = self._measure(hooks)
        try:
            for hook in hooks:
                hook.on_epoch_end(state, logs)
        finally:
            state.start_next_epoch(self.scorer.empty())
        self.runner.stop_if_signalled()
        saving.on_steps(state)

    def _train_steps(self, hooks: list[Hook], saving: Checkpointing) -> None:
        state, batching = self.state, self.runner.batching
        steps = self.runner.train(state, roll_back=lambda: self.restore(saving.backup))
        label, done = f"Epoch {state.epoch + 1}/{self.epochs}", batching.examples_before(state.step_in_epoch)
        with console.progress(label, batching.examples, "examples", done) as bar:
            # As under `fit`, stop_training ends an epoch after a step, and never before its first.
            while state.step_in_epoch < batching.steps_per_epoch and not (state.stop_training and state.step_in_epoch):
                for hook in hooks:
                    hook.on_steps_begin(state)
                next(steps)
                bar.done = batching.examples_before(state.step_in_epoch)
                bar.note = f"loss {state.sums.loss / state.sums.examples:.4g}" if state.sums.examples else ""
                for hook in hooks:
                    hook.on_steps(state)
                self.runner.stop_if_signalled()

    def _measure(self, hooks: list[Hook]) -> dict[str, Any]:
        """Add the epoch to the history, and give its logs by Keras's names."""
        state, began = self.state, time.monotonic()
        sums = self.runner.added_up(state.sums)
        values, logs = self.scorer.values(sums), self.scorer.logs(sums, training=True) if self.hooks else {}
        if self.validation:
            for hook in hooks:
                hook.on_test_begin(state)
            listeners = [
                (partial(hook.on_test_step_begin, state), partial(hook.on_test_step, state)) for hook in self.hooks
            ]
            with self.exported.for_validation():
                sums, as_under_fit = self._validated(self.validation, listeners)
            for hook in hooks:
                hook.on_test_end(state, as_under_fit)
            values |= self.scorer.values(sums, "val_")
            if self.hooks:
                logs |= {f"val_{name}": value for name, value in self.scorer.logs(as_under_fit, training=False).items()}
        seconds = round(state.epoch_seconds + time.monotonic() - began, 3)
        examples = self.runner.batching.examples_before(state.step_in_epoch)
        record = {"epoch": state.epoch + 1, "examples": examples, "seconds": seconds, **values}
        state.history.append(self.cluster.gather(record)[0])  # The first host's, so that all stop alike.
        state.last_sums = sums
        return logs

    def _validated(self, validation: Examples, listeners: Sequence[Listener]) -> tuple[MetricSums, MetricSums]:
        """The job's sums, and those for callbacks. Only the job's loss has class weights, which takes a second pass."""
        objective = self.learner.program.objective
        if not (objective and objective.validates_with_class_weights and any(hook.reads_logs for hook in self.hooks)):
            sums = self.runner.evaluate("validation", validation, listeners)
            return sums, sums
        sums = self.runner.evaluate("validation", validation)
        with objective.without_class_weights():
            return sums, self.runner.evaluate("validation for callbacks", validation, listeners)
