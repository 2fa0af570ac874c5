"""From a run to all that the first host writes and prints: the plan, the export, the log and the report."""

import math
import platform
import resource
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

import tapetrain
from tapetrain.base import console, earlier_runs, gates
from tapetrain.base.folders import Output
from tapetrain.base.inputs import by_column, column_inputs
from tapetrain.base.job_files import model_id
from tapetrain.base.runtime import keras, tf
from tapetrain.baselines.kinds import Baselines
from tapetrain.checkpoints.identity import ModelIdentity
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.windows import Windows
from tapetrain.metrics import scores
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.plan import plan_of
from tapetrain.report.log import Log
from tapetrain.report.page import write_report
from tapetrain.report.summary import RunSummary, spelt_settings, write_metrics
from tapetrain.report.tensorboard import TensorBoard
from tapetrain.report.thresholds import best_thresholds
from tapetrain.report.tracking import Tracker
from tapetrain.report.verdicts import verdicts
from tapetrain.run import Outcome, Run
from tapetrain.serving.export import Exporter
from tapetrain.serving.losses import stored_losses
from tapetrain.training.hooks import EpochListener, Hook


class Results:
    def __init__(self, run: Run, output: Output, tracker: Tracker) -> None:
        self._run, self._trainer, self._output = run, run.trainer, output
        self._tracker = tracker
        trainer, train = run.trainer, run.data.train
        keys = {name: column.key for name, column in (train.inputs | train.labels).items()}
        with console.progress("Checking the export"):
            self._exporter = Exporter(run.served, keys, output.model, Windows.of(train))
            self._exporter.manifest.note_columns(train)
            self._exporter.check()
        rate = trainer.learner.learning_rate
        cure = trainer.runner.loader.cure_for_waiting
        gated = [gate.metric for gate in run.settings.all_gates]
        self._log = Log(trainer.scorer.heads, trainer.best.monitor, trainer.epochs, rate, cure, gated, run.may_overlap)

    def start(self) -> list[Hook]:
        """Print the plan, and give the hooks that report each epoch."""
        trainer, state = self._trainer, self._trainer.state
        self._make_room()  # Only now, when nothing more can be refused, so that a mistake in a setting moves nothing.
        console.table("Plan", plan_of(self._run))
        if state.steps:
            console.say(f"Resuming from step {state.steps:,}, with {console.counted(state.epoch, 'epoch')} done.")
        if state.position > (trainer.epochs, 0):
            done = console.counted(state.epoch + bool(state.step_in_epoch), "epoch")
            console.warn(
                f"epochs is {trainer.epochs}, but this run is already past that, and its results will be "
                f"those of {done}. For a shorter run, set resume=never or choose another output."
            )
        tensorboard = TensorBoard(self._output.tensorboard, state.history)
        self._tracker.begin(_spelt_settings(self._run), state.history)
        return [
            EpochListener(self._log.epoch),
            EpochListener(lambda record, *_: tensorboard.add(record)),
            EpochListener(lambda *_: self._tracker.show_curves(trainer.state.history)),
        ]

    def _make_room(self) -> None:
        output, state = self._output, self._trainer.state
        in_the_way = output.existing_results() and not earlier_runs.results_are_of(output, state.steps, state.history)
        if in_the_way or self._run.settings.resume == "never":
            had_model = any(path.parent == output.model for path in output.existing_results())
            if aside := earlier_runs.move_aside(output, with_checkpoints=state.position == (0, 0)):
                model = f" Its model is {aside / output.model.name}." if had_model else ""
                console.say(f"The earlier run is now in {aside}.{model}")

    def write(self, summary: RunSummary, baselines: Baselines) -> None:
        """Export the model and report on it, unless a run that had finished was extended and then stopped."""
        finished = earlier_runs.finished_epochs(self._output)
        best, state = self._trainer.best, self._trainer.state
        is_better = best.keep == "best" and state.best_epoch > finished
        if summary.metrics["status"] == "stopped" and finished and not is_better:
            console.say(
                f"Stopped after {console.counted(state.steps, 'step')}; {summary.how_to_resume}. The model and the "
                f"results are still those that the run finished with, after {console.counted(finished, 'epoch')}."
            )
        else:
            self._export(summary, baselines)
            self._report(summary)

    def _export(self, summary: RunSummary, baselines: Baselines) -> None:
        """Export the model. If that fails, the weights, the metrics and the report are still written."""
        try:
            losses = {} if self._run.data.has_weights else stored_losses(self._trainer.learner.program.objective)
            self._exporter.manifest.missed_gates = gates.describe(gates.missed(summary.metrics["gates"]))
            with console.progress("Exporting"):
                version = self._exporter.export(summary.metrics["thresholds"], losses, baselines)
            summary.metrics["model_id"] = model_id(version)
        except Exception:
            failed = replace(summary, metrics=summary.metrics | {"status": "failed"})
            self._exporter.keep_weights()
            with suppress(OSError):  # The export's own error is the one to tell.
                write_metrics(failed, self._output.data)
                write_report(failed, self._output.data)
            raise

    def _report(self, summary: RunSummary) -> None:
        write_metrics(summary, self._output.data)
        write_report(summary, self._output.data)
        self._tracker.show_results(summary.metrics)
        best, state = self._trainer.best, self._trainer.state
        if best.wants_to_stop(state):
            console.say(f"Stopped early: {best.monitor} has not improved since epoch {best.last_gain(state)}.")
        elif state.stop_training:
            console.say("Stopped early: a callback set stop_training.")
        self._log.end(summary.metrics, self._output, summary.how_to_resume)
        self._log.baselines(summary.scorecards_on_new_data, summary.scored_on)
        self._log.verdicts(verdicts(summary))
        self._log.passed_gates(summary.metrics["gates"])


def summarise(run: Run, outcome: Outcome) -> RunSummary:
    trainer, splits, network, sums = run.trainer, run.data.splits, run.served.network, outcome.sums
    state, best, request = trainer.state, trainer.best, by_column(network.inputs, network.sample) or network.sample
    final = {name: value for name, value in outcome.record.items() if name not in ("examples", "seconds")}
    scored_on = "validation" if "validation" in splits else "train"
    settings = run.settings.model_dump(mode="json")
    is_refitted, thresholds = run.solver.refits and not outcome.stopped, {}
    if sums and scored_on == "validation":
        thresholds = best_thresholds(sums.scores)
        final |= _brier_scores(trainer.scorer, sums, "val_")
    if outcome.test:
        final, sums, scored_on = final | outcome.test[0], outcome.test[1], "test"
        final |= _brier_scores(trainer.scorer, sums, "test_")
    metrics = {
        "status": "stopped" if outcome.stopped else "completed",
        "steps": state.steps,
        "resumed_from_step": run.resumed_from_step,
        "skipped_steps": state.skipped,
        "history": state.history,
        "final": final,
        "gates": [] if outcome.stopped else gates.results(run.settings.all_gates, final),
        "baselines": {
            split: {head: scorecard.as_json() for head, scorecard in by_head.items()}
            for split, by_head in outcome.appraisal.scorecards.items()
        },
        "left_out": {split: count for split in splits if (count := run.data.left_out(split))},
        "scored_weights": {
            split: "before the refit" if split != "test" and is_refitted else "exported" for split in splits
        },
        "coverage": outcome.appraisal.coverage,
        "importance": outcome.appraisal.importance,
        "thresholds": thresholds,
        "performance": _performance(state, trainer.runner.batching),
        "monitor": {"name": best.monitor, "higher_is_better": best.higher_is_better},
        "settings": _spelt_settings(run),
        "fingerprints": _fingerprints(run.data),
        "heads": _head_facts(run.description.model),
    }
    class_weights = run.settings.per_head("class_weight", trainer.scorer.heads)
    summary = RunSummary(
        metrics=metrics,
        plan=plan_of(run),
        monitor=best.monitor,
        higher_is_better=trainer.scorer.directions(validates=False),
        heads=trainer.scorer.heads,
        inputs=column_inputs(network.inputs) or network.inputs,
        request={name: values[: network.rows or 1] for name, values in request.items()},
        scored_on=scored_on,
        sums=sums.scores if sums and sums.examples else {},
        variables=trainer.learner.update.norms_by_variable(),
        settings=settings,
        versions={
            "tapetrain": tapetrain.__version__,
            "Python": platform.python_version(),
            "TensorFlow": tf.__version__,
            "Keras": keras.__version__,
            "NumPy": np.__version__,
        },
        how_to_resume="resume=auto continues" if run.settings.resume == "never" else run.folder.sync.how_to_resume,
        scorecards=outcome.appraisal.scorecards,
        traces=outcome.appraisal.traces,
        mistakes=outcome.appraisal.mistakes,
        class_weighted=tuple(head for head, weights in class_weights.items() if weights),
        has_fitted=not state.history or _has_fitted(state.history[-1], trainer.scorer, run.data),
        learned_from_held_out=run.solver.refits,
        may_overlap=run.may_overlap,
        stopped_early=best.wants_to_stop(state) or state.stop_training,
        too_small_to_spare=run.settings.validation_split is None and run.needs.holds_out_by_default,
    )
    metrics["verdicts"] = [verdict._asdict() for verdict in verdicts(summary)]
    return summary


def _brier_scores(scorer: Scorer, sums: MetricSums, prefix: str) -> dict[str, float]:
    heads = {name: head for name, head in scorer.heads.items() if head.classifies and not head.raw}
    found = {name: scores.values(sums.scores[name], heads[name])["brier"] for name in heads if name in sums.scores}
    return {f"{prefix}{scorer.prefix(name)}brier": value for name, value in found.items() if math.isfinite(value)}


def _fingerprints(data: Data) -> dict[str, str]:
    found = {split: examples.fingerprint for split, examples in data.splits.items()}
    # The end of a series is the same data whatever the window's length.
    if (holdout := data.findings.holdout) and not data.train.windowed:
        found["validation"] += f"-{holdout.fingerprint}"
    return {split: f"{it}-{data.left_out(split)}" if data.left_out(split) else it for split, it in found.items()}


def _head_facts(model: ModelIdentity) -> dict[str, dict[str, Any]]:
    """What gives each head's metrics their meaning, for `compare`."""
    return {
        name: {
            "task": head.task,
            "loss": [head.loss, model.loss_configs.get(name, {})],
            "positive_label": head.classes[-1] if head.task == "binary" else None,
        }
        for name, head in model.heads.items()
    }


def _has_fitted(record: dict[str, Any], scorer: Scorer, data: Data) -> bool:
    """Whether some head did better than guessing in this epoch of training. True if its metrics do not tell."""
    found = []
    for name, head in scorer.heads.items():
        auc, accuracy, rmse = (record.get(scorer.prefix(name) + key) for key in ("roc_auc", "accuracy", "rmse"))
        moments = data.statistics["train"].labels[name].moments
        if auc is not None:
            found.append(auc > 0.6)
        elif accuracy is not None and head.task != "multilabel" and head.total:
            found.append(abs(accuracy - max(head.counts) / head.total) > 0.02 and accuracy > 1.1 / len(head.counts))
        elif rmse is not None and moments:
            found.append(rmse < 0.97 * math.sqrt(np.mean(moments.variance)))
    return any(found) or not found


def _spelt_settings(run: Run) -> dict[str, str]:
    return spelt_settings(run.settings.model_dump(mode="json"), _derived_settings(run))


def _derived_settings(run: Run) -> dict[str, Any]:
    """What the settings that leave the choice to the job came to."""
    train, model, program = run.data.train, run.description.model, run.trainer.learner.program
    derived: dict[str, Any] = {
        "input_keys": train.input_keys,
        "label_keys": [column.key for column in train.labels.values()],
        "weight_key": train.weights.key if train.weights else None,
        "group_key": train.groups.key if train.groups else None,
        "time_key": train.times.key if train.times else None,
        "horizon": 0,
        "validation_split": 0.0,
        "batch_size": model.batch_size,
        "monitor": model.monitor,
        "keep": model.keep,
        "decay_steps": model.decay_steps if run.settings.lr_schedule == "cosine" else None,
    }
    if not program.follows_fit:  # What `compile` decided is no setting.
        losses = {name: head.loss for name, head in model.heads.items()}
        derived["loss"] = next(iter(losses.values())) if len(losses) == 1 else losses or None
        derived |= {"optimizer": model.optimizer["class"].lower(), "learning_rate": model.optimizer["learning_rate"]}
    return derived


def _performance(state: TrainState, batching: Batching) -> dict[str, float | None]:
    seconds = state.train_seconds + state.epoch_seconds
    examples = state.epoch * batching.examples_before(batching.steps_per_epoch)
    examples += batching.examples_before(state.step_in_epoch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "examples_per_second": round(examples / seconds, 1) if seconds else None,
        "data_wait": round((state.train_waited + state.epoch_waited) / seconds, 4) if seconds else None,
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
    }
