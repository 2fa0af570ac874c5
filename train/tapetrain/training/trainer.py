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
from tapetrain.data.examples import Splits
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import cudnn
from tapetrain.metrics.scorer import Scorer, Values
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.network import recurrent_states
from tapetrain.training.callbacks import KerasCallbacks
from tapetrain.training.checkpointing import Checkpointing
from tapetrain.training.exported_weights import Chosen, ExportedWeights
from tapetrain.training.hooks import BestEpoch, DivergenceGuard, Hook, Plateau
from tapetrain.training.runner import Runner
from tapetrain.training.steps.learner import Learner


@dataclass
class Trainer:
    learner: Learner
    runner: Runner
    scorer: Scorer
    best: BestEpoch
    exported: ExportedWeights
    plateau: Plateau | None
    callbacks: KerasCallbacks | None
    splits: Splits
    epochs: int
    cluster: Cluster
    copies_stay_on_device: bool

    def __post_init__(self) -> None:
        self.model, self.state = self.learner.program.model, TrainState(sums=self.scorer.empty())

    def compete_with(self, weights: list[np.ndarray] | None) -> None:
        if weights:
            self.exported.compete_with(weights, self.state, self.evaluate, self.best.monitor or "")
            self.state.start = self.cluster.gather(self.state.start)[0]  # The first host's, so that all choose alike.

    @cudnn.with_any_mask()
    def train(self, saving: Checkpointing, listeners: Sequence[Hook] = ()) -> None:
        """Train to the end, or raise `Stopped`. However it ends, the last good state is saved."""
        state = self.state
        guard = DivergenceGuard(self.learner.update, self.runner.batching)
        hooks = [hook for hook in (guard, self.best, self.plateau, self.callbacks, *listeners, saving) if hook]
        with closing(self.runner), self.learner.optimizer_attached(), self.learner.resetting_optimizers():
            try:
                with saving.on_failure(state):
                    if self.callbacks:
                        self.callbacks.on_train_begin(state)
                    while not self.is_finished:
                        self._epoch(hooks, saving)
                    for hook in hooks:
                        hook.on_end(state)
            except signals.Stopped:
                self.learner.use_averaged_weights()
                raise
            self.exported.end_training(state, self.callbacks)

    def choose_weights(self) -> Chosen:
        """Put the weights to export into the model, and give their metrics and the sums of those."""
        chosen = self.exported.choose(self.state, self.callbacks, self.evaluate)
        if self.cluster.is_first:
            self.exported.warn_if_statistics_are_stale(self.state)
        return chosen

    @cudnn.with_any_mask()
    def evaluate(self, split: str) -> tuple[Values, MetricSums]:
        """Score a split outside an epoch, with no callbacks."""
        states = recurrent_states(self.model)
        with closing(self.runner), self.learner.optimizer_attached(), variables.preserving(states):
            sums = self.runner.evaluate(split, self.splits[split])
        return self.scorer.values(sums, PREFIXES[split]), sums

    def checkpoint(self, description: RunDescription) -> Checkpoint:
        if self.callbacks:
            self.callbacks.save(self.state)
        state = self.state.with_sums(self.runner.added_up(self.state.sums))
        values = {name: variables.snapshot(group) for name, group in self.learner.update.saved_variables().items()}
        return Checkpoint(description, state, values)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.learner.restore(checkpoint.variables)
        # The saved sums are those of all hosts together.
        sums = self.scorer.empty()
        if self.cluster.is_first:
            sums = sums.filled_from(checkpoint.state.sums)
        if sums.model_metrics:
            self.scorer.own.assign(sums.model_metrics)
        else:
            self.scorer.own.reset()
        vars(self.state).update(vars(checkpoint.state.with_sums(sums)))

    @property
    def is_finished(self) -> bool:
        state = self.state
        wants_to_stop = self.best.wants_to_stop(state) or bool(self.callbacks and state.stop_training and state.epoch)
        return not state.step_in_epoch and (state.epoch >= self.epochs or wants_to_stop)

    def _epoch(self, hooks: list[Hook], saving: Checkpointing) -> None:
        state = self.state
        if not state.step_in_epoch:
            self.scorer.own.reset()
        for hook in hooks:
            hook.on_epoch_begin(state)
        self._train_steps(hooks, saving)
        logs = self._measure()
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
                if self.callbacks:
                    self.callbacks.on_steps_begin(state)
                next(steps)
                bar.done = batching.examples_before(state.step_in_epoch)
                bar.note = f"loss {state.sums.loss / state.sums.examples:.4g}" if state.sums.examples else ""
                for hook in hooks:
                    hook.on_steps(state)
                self.runner.stop_if_signalled()

    def _measure(self) -> dict[str, Any]:
        """Add the epoch to the history. Return its logs by Keras's names, if there are callbacks to read them."""
        began = time.monotonic()
        state = self.state
        sums = self.runner.added_up(state.sums)
        values = self.scorer.values(sums)
        logs = self.scorer.logs(sums, training=True) if self.callbacks else {}
        if "validation" in self.splits:
            sums, validation_logs = self._validate()
            values |= self.scorer.values(sums, "val_")
            logs |= {f"val_{name}": value for name, value in validation_logs.items()}
        seconds = round(state.epoch_seconds + time.monotonic() - began, 3)
        examples = self.runner.batching.examples_before(state.step_in_epoch)
        record = {"epoch": state.epoch + 1, "examples": examples, "seconds": seconds, **values}
        state.history.append(self.cluster.gather(record)[0])  # The first host's, so that all stop alike.
        state.last_sums = sums
        return logs

    def _validate(self) -> tuple[MetricSums, dict[str, Any]]:
        """Run an epoch's validation. Return its sums, and its logs for the callbacks."""
        evaluate = partial(self.runner.evaluate, examples=self.splits["validation"])
        if not (callbacks := self.callbacks):
            with self.exported.for_validation():
                return evaluate("validation"), {}
        objective = self.learner.program.objective
        listeners = [(partial(callbacks.on_test_step_begin, self.state), partial(callbacks.on_test_step, self.state))]
        callbacks.on_test_begin(self.state)
        with self.exported.for_validation():
            # Under `fit`, val_loss has no class weights. If the job's has them, the callbacks get a second pass.
            if objective and objective.validates_with_class_weights:
                sums = evaluate("validation")
                with objective.without_class_weights():
                    as_under_fit = evaluate("validation for callbacks", listeners=listeners)
            else:
                sums = as_under_fit = evaluate("validation", listeners=listeners)
        callbacks.on_test_end(self.state, as_under_fit)
        return sums, self.scorer.logs(as_under_fit, training=False)
