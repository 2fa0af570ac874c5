"""The trainer: epochs, validation and hooks around the runner. It never sees a gradient."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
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
from tapetrain.training.fresh_statistics import FreshStatistics
from tapetrain.training.hooks import BestEpoch, DivergenceGuard, Hook
from tapetrain.training.runner import Listener, Runner
from tapetrain.training.steps.learner import Learner


@dataclass
class Trainer:
    learner: Learner
    runner: Runner
    scorer: Scorer
    best: BestEpoch
    hooks: list[Hook]  # Those that the settings ask for.
    validation: Examples | None
    epochs: int
    cluster: Cluster

    def __post_init__(self) -> None:
        self.model, self.state = self.learner.program.model, TrainState(sums=self.scorer.empty())
        self._statistics = FreshStatistics(self.learner, self.runner.loader)
        self._validates_averages = self.learner.program.built_in and self.learner.averages_weights
        self._left_by_callbacks = False  # Whether one of them chose other weights once training had ended.

    def compete_with(self, weights: list[np.ndarray]) -> None:
        """Validate these weights as those of epoch 0. They are exported unless an epoch does better."""
        if not (self.validation and self.best.keep == "best"):
            return
        with variables.preserving(self.model.weights):
            variables.assign(self.model.weights, weights)
            values, sums = self.evaluate("validation", self.validation)
        if values.get(self.best.monitor or "") is not None:
            self.state.start = self.cluster.gather({"epoch": 0, **values})[0]
            self.state.best_sums, self.state.best_weights = sums, weights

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
            self.learner.use_averaged_weights()
            before = variables.values_of(self.model.weights) if self.hooks else []
            for hook in hooks:
                hook.after_training(state)
            after = variables.values_of(self.model.weights) if self.hooks else []
            self._left_by_callbacks = not all(map(np.array_equal, before, after))

    def choose_weights(self, stopped: bool = False) -> tuple[dict[str, Any], MetricSums | None]:
        """Put the weights to export into the model. If they ended an epoch, give its metrics and their sums."""
        state = self.state
        sums: MetricSums | None
        restored = [epoch for hook in self.hooks if not stopped and (epoch := hook.restored_epoch())]
        is_overruled = self._left_by_callbacks and not self.best.is_asked_for and restored != [state.best_epoch]
        if self.best.keep == "best" and state.best_record and not is_overruled:
            variables.assign(self.model.weights, state.best_weights)
            record, sums = state.best_record, state.best_sums
            if not (state.best_epoch or stopped):
                record = {"epoch": 0} | self.evaluate("train", self.runner.loader.examples)[0] | record
        elif state.step_in_epoch or not state.epoch:
            record, sums = {}, None
        else:
            record, sums = state.history[(restored or [state.epoch])[-1] - 1], state.last_sums
        self._statistics.for_export()
        if not stopped and self.cluster.is_first:
            self._statistics.warn_if_stale(state.history[0].get("loss"))
        is_unvalidated_average = self.learner.averages_weights and not self._validates_averages
        changed = is_unvalidated_average or any(hook.changes_weights for hook in self.hooks)
        if changed and self.validation and not stopped:
            values, sums = self.evaluate("validation", self.validation)
            record = record | values
        return record, sums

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
            with (
                self.learner.averaged() if self._validates_averages else nullcontext(),
                self._statistics.for_validation(),
            ):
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
