"""The lines of a job's log. SageMaker reads metrics from the `name=value;` ones."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tapetrain.base import console, gates
from tapetrain.base.folders import Output
from tapetrain.base.heads import Head
from tapetrain.base.job_files import METRICS_FILE, MODEL_VERSION, REPORT_FILE
from tapetrain.baselines import verdict
from tapetrain.baselines.scorecard import Scorecard
from tapetrain.baselines.verdict import Verdict
from tapetrain.metrics.scorer import pairs
from tapetrain.metrics.scores import DEFAULTS

_HIGH_WAIT = 0.2
_SCORES = {
    "binary": ("accuracy", "roc_auc"),
    "multilabel": ("accuracy", "roc_auc"),
    "multiclass": ("accuracy",),
    "regression": ("rmse",),
}
_MOST_PER_EPOCH = 20  # SageMaker reads 40 metrics of a job, and half of them are on the final line.
_DETAILS = ("pr_auc", "precision", "recall", "tp", "fp", "tn", "fn")  # In the order of the launcher's patterns.


@dataclass
class Log:
    heads: dict[str, Head]
    monitor: str | None
    epochs: int
    learning_rate: Callable[[], float | None]
    cure_for_waiting: str | None  # None once it has been said.
    gated: Collection[str] = ()  # The metrics that gates test.
    may_overlap: bool = False  # Whether allow_overlap lets the scored data hold training examples.

    def epoch(self, record: dict[str, Any], speed: float, waiting: float) -> None:
        left_out = {"examples", "seconds", *self._unread(record)}
        values = {name: value for name, value in record.items() if name not in left_out}
        timing = {"examples_per_second": round(speed), "data_wait": round(waiting, 3), "seconds": record["seconds"]}
        rate = self.learning_rate()
        if console.on_terminal():
            pace = f"{speed:,.0f} examples/s, {waiting:.0%} waiting"
            number = f"{record['epoch']:>{len(str(self.epochs))}}/{self.epochs}"
            console.say(f"Epoch {number}  {self._headline(record)}  {'' if rate is None else f'lr {rate:.3g}  '}{pace}")
        else:
            values |= {} if rate is None else {"learning_rate": rate}
            # SageMaker must not take a user's metric named final_* for a figure of the exported weights.
            console.verbatim(self._flagged(pairs(values | timing).replace(" final_", r" final\x5f")))
        if waiting > _HIGH_WAIT and record["seconds"] > 1 and self.cure_for_waiting:
            console.warn(f"{waiting:.0%} of that epoch was spent waiting for data. {self.cure_for_waiting}.")
            self.cure_for_waiting = None

    def end(self, metrics: dict[str, Any], output: Output, how_to_resume: str) -> None:
        final = metrics["final"]
        if final and not console.on_terminal():
            console.verbatim(self._flagged(pairs({f"final_{name}": value for name, value in final.items()})))
        weights = f"epoch {final['epoch']}" if "epoch" in final else f"step {metrics['steps']:,}"
        rows = {"result": self._headline(final)} if final else {}
        weights += ", refitted after the validation" if "before the refit" in metrics["scored_weights"].values() else ""
        rows |= {
            "model": f"{output.model / MODEL_VERSION} (the weights of {weights})",
            "metrics": str(output.data / METRICS_FILE),
            "report": str(output.data / REPORT_FILE),
        }
        steps, stopped = console.counted(metrics["steps"], "step"), metrics["status"] == "stopped"
        console.table(f"Stopped after {steps}; {how_to_resume}" if stopped else f"Completed after {steps}", rows)

    def baselines(self, scorecards: Mapping[str, Scorecard], split: str) -> None:
        for name, scorecard in scorecards.items():
            of_head = f", for {name!r}" if len(self.heads) > 1 else ""
            console.table(self._flagged(f"Beside the baselines, on the {split} data{of_head}"), verdict.rows(scorecard))

    def verdicts(self, verdicts: Iterable[Verdict]) -> None:
        for tone, headline, detail in verdicts:
            if tone == "bad" and not console.is_verbose():
                console.warn(f"{headline} {detail}")
            console.say(f"{headline} {detail}")

    def _unread(self, record: Mapping[str, Any]) -> list[str]:
        """The default metrics of several heads that SageMaker has no room for. metrics.json still has them."""
        heads = [key for key, head in self.heads.items() if all(f"{key}_{it}" in record for it in DEFAULTS[head.task])]
        names = [f"{split}{head}_{score}" for score in _DETAILS for head in sorted(heads) for split in ("", "val_")]
        details = [name for name in names if name in record and name not in (self.monitor, *self.gated)]
        others = record.keys() - {"epoch", "examples", "seconds", *details}
        return details[max(_MOST_PER_EPOCH - len(others), 0) :]

    def passed_gates(self, results: list[gates.Result]) -> None:
        if passed := [result for result in results if result["passed"]]:
            console.say(self._flagged(f"Passed: {gates.describe(passed)}."))

    def _flagged(self, scores: str) -> str:
        return f"{scores} (may include training examples)" if self.may_overlap else scores

    def _headline(self, record: Mapping[str, float | None]) -> str:
        """The figures for one line of a terminal: the losses, the monitored metric and each head's main scores."""
        values = {name: value for name, value in record.items() if name not in ("epoch", "examples", "seconds")}
        split = next((prefix for prefix in ("test_", "val_") if f"{prefix}loss" in values), "")
        scores = [
            f"{split}{name}_{score}" if len(self.heads) > 1 else split + score
            for name, head in self.heads.items()
            for score in _SCORES.get(head.task, ("loss",))
        ]
        known = [name for name, value in values.items() if value is not None]
        main = [name for name in dict.fromkeys(["loss", f"{split}loss", self.monitor or "", *scores]) if name in known]
        # A model's own step may log none of these.
        return self._flagged("  ".join(f"{name} {values[name]:#.4g}" for name in main or known[:4]))
