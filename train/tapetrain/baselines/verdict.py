"""Say in words how a head compares with the baselines."""

from dataclasses import replace
from typing import Literal, NamedTuple

from tapetrain.base.console import counted, some
from tapetrain.baselines.scorecard import MODEL, Scorecard

_MEASURES = {"accuracy": "accuracy", "roc_auc": "ROC AUC", "mean_recall": "mean recall", "rmse": "RMSE"}
_GOOD_AUC = 0.8
_FORMATS = {"accuracy": ".1%", "mean_recall": ".1%", "roc_auc": ".3f"}


class Verdict(NamedTuple):
    tone: Literal["good", "note", "bad"]
    headline: str
    detail: str


def subject_of(head: str, heads: int) -> str:
    return f"The head {head!r}" if heads > 1 else "The model"


def judge(scorecard: Scorecard, subject: str, data: str, was_trained_on: bool = False) -> Verdict:
    """Compare with the best baseline. `data` names the examples, such as validation."""
    constant, *others = scorecard.titles
    if was_trained_on:  # A fitted baseline may merely remember those.
        scorecard = replace(scorecard, best=constant, titles={constant: scorecard.titles[constant]})
    best, leads, detail = scorecard.titles[scorecard.best], scorecard.leads, _detail(scorecard, data)
    if scorecard.figures[MODEL][scorecard.measure] is None:
        return Verdict("bad", f"{subject} has no finite error on the {data} data.", "Check the data and the rate.")
    if scorecard.unlearned:
        detail += f" It is no better than the mean for the target {some(scorecard.unlearned)}, counted from 0."
    if all(lead.is_clear for lead in (leads[scorecard.best], leads[constant])):
        headline = f"{subject} does better than {best}, the best baseline."
        return Verdict("note" if scorecard.unlearned else "good", headline, detail)
    if others and scorecard.best != constant and leads[scorecard.best].is_clearly_behind:
        return Verdict("bad", f"{subject} does worse than {best}.", detail)
    if leads[constant].is_clear:
        detail += " Chance could explain the difference."
        return Verdict("note", f"{subject} is about as good as {best}.", detail)
    if scorecard.ranks_above_chance:
        auc = scorecard.figures[MODEL]["roc_auc"]
        detail += f" Yet its ROC AUC is {auc:.3f}, against 0.5 for guessing: judge it by precision and recall."
        how = "well" if (auc or 0) >= _GOOD_AUC else "somewhat better than chance"
        return Verdict(
            "note", f"{subject} ranks examples {how}, but its accuracy is no clear gain on guessing.", detail
        )
    if leads[constant].size > 0:
        return Verdict("bad", f"{subject} is not clearly better than guessing.", f"{detail} Chance could explain that.")
    return Verdict("bad", f"{subject} does no better than guessing by {scorecard.titles[constant]}.", detail)


def _detail(scorecard: Scorecard, data: str) -> str:
    measures = [scorecard.measure]
    if scorecard.head.classifies and scorecard.measure != "accuracy":
        measures = list(dict.fromkeys([scorecard.measure, "mean_recall"]))

    def figures(name: str) -> dict[str, str]:
        return {measure: figure(measure, scorecard.figures[name][measure]) for measure in measures}

    ours = " and ".join(f"its {_MEASURES[measure]} is {value}" for measure, value in figures(MODEL).items())
    theirs = [
        f"{' and '.join(figures(name).values())} for {title}" for name, title in reversed(scorecard.titles.items())
    ]
    scale = " Each target is judged by its own scale." if len(scorecard.errors) > 1 else ""
    return f"On {counted(scorecard.examples, f'{data} example')} {ours}, against {'; '.join(theirs)}.{scale}"


def figure(measure: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return format(value, _FORMATS.get(measure, ".4g"))


def rows(scorecard: Scorecard) -> dict[str, str]:
    """The model and each baseline with its figures, for the console."""
    titles = {MODEL: "the model"} | scorecard.titles
    return {
        title: "  ".join(f"{name} {figure(name, value)}" for name, value in scorecard.figures[key].items())
        for key, title in titles.items()
    }
