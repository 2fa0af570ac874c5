"""All that is measured once the weights are chosen, split by split."""

from dataclasses import dataclass, field

from tapetrain.baselines.kinds import Baselines
from tapetrain.judging import calibration
from tapetrain.judging.importance import importance
from tapetrain.judging.judge import Judge, Scorecards
from tapetrain.judging.mistakes import Mistake, worst_pictures
from tapetrain.judging.traces import Trace, traces


@dataclass
class Appraisal:
    baselines: Baselines = field(default_factory=dict)
    scorecards: Scorecards = field(default_factory=dict)
    coverage: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # By split, head and quantile.
    importance: dict[str, float] = field(default_factory=dict)
    # These two are by head, and of the split that the report shows.
    mistakes: dict[str, list[Mistake]] = field(default_factory=dict)
    traces: dict[str, list[Trace]] = field(default_factory=dict)

    def before_the_test(self, judge: Judge) -> None:
        """Measure on the validation data. With no held-out data at all, judge some of the training data."""
        splits = judge.data.splits
        if "validation" in splits or "test" not in splits:
            split = "validation" if "validation" in splits else "train"
            self.scorecards[split] = judge.scorecards(self.baselines, split)
        if "validation" in splits:
            self.importance = importance(judge, "validation")
        for name, layer in judge.served.quantiles.items():
            if covered := calibration.calibrate(judge, layer):
                self.coverage.setdefault("validation", {})[name] = covered
        if "test" not in splits:
            self._illustrate(judge, split)

    def on_the_test(self, judge: Judge) -> None:
        self.scorecards["test"] = judge.scorecards(self.baselines, "test")
        self._illustrate(judge, "test")
        self.importance = self.importance or importance(judge, "test")
        for name, layer in judge.served.quantiles.items():
            self.coverage.setdefault("test", {})[name] = calibration.coverage(judge, layer, "test")

    def _illustrate(self, judge: Judge, split: str) -> None:
        self.mistakes, self.traces = worst_pictures(judge, split), traces(judge, self.baselines, split)
