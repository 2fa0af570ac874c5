"""What a reader should know first about a run, in plain words."""

import math
from collections.abc import Iterator

import numpy as np

from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.baselines.scorecard import MODEL, Scorecard
from tapetrain.baselines.verdict import Verdict, figure, judge, subject_of
from tapetrain.report.summary import RunSummary

DATA_NAMES = {"train": "training", "validation": "validation", "test": "test"}
_FAR_BELOW, _FAR_ABOVE = 0.05, 1.3  # A drop in a classifier's score, and a factor on the RMSE.


def verdicts(summary: RunSummary) -> list[Verdict]:
    history, final, split = summary.metrics["history"], summary.metrics["final"], summary.scored_on
    found = list(_on_the_run(summary))
    for name, scorecard in summary.scorecards.get(split, {}).items():
        subject = subject_of(name, len(summary.heads))
        was_trained_on = split == "train" or summary.may_overlap
        verdict = judge(scorecard, subject, DATA_NAMES[split], was_trained_on)
        # Doing well on training examples is no reason for praise.
        if verdict.tone == "bad" or not was_trained_on:
            found.append(verdict)
        if split == "test" and (validated := summary.scorecards.get("validation", {}).get(name)):
            found += _on_the_test(subject, validated, scorecard)
        if name in summary.class_weighted:
            found += _on_class_weights(scorecard, name in summary.metrics["thresholds"])
    found += _on_the_weights(summary)
    found += _on_coverage(summary)
    if summary.has_fitted:
        is_good = any(verdict.tone == "good" for verdict in found)
        found += _on_overfitting(history, final.get("epoch", math.inf), is_good, summary)
    if summary.metrics["status"] == "completed" and not summary.stopped_early:
        found += _on_the_length(history)
    return found


def _on_the_run(summary: RunSummary) -> Iterator[Verdict]:
    metrics, how_to_resume = summary.metrics, summary.how_to_resume
    if metrics["status"] == "stopped":
        unscored = "" if metrics["final"] else " The exported weights are from within an epoch, and were not scored."
        advice = how_to_resume[0].upper() + how_to_resume[1:]
        yield Verdict("note", "The run was stopped before its end.", f"{advice} it.{unscored}")
    if metrics["final"] and summary.scored_on == "train":
        cure = "Add validation data, or set validation_split."
        if summary.too_small_to_spare:
            cure = "The data is too small to spare any for validation. Add examples, or give validation data."
        yield Verdict(
            "note",
            "Nothing here was measured on new examples, so the job has no measure of the model.",
            f"These figures come from the training data, and cannot show overfitting. {cure}",
        )
    if summary.may_overlap:
        yield Verdict(
            "bad",
            "The scores may include training examples, so they do not show how the model does on new ones.",
            "allow_overlap is set. Without it, such examples are left out.",
        )
    if skipped := metrics["skipped_steps"]:
        detail = f"{skipped:,} of them had a loss or a gradient that was not finite."
        yield Verdict("note", "Some steps were skipped.", detail)


def _on_the_weights(summary: RunSummary) -> Iterator[Verdict]:
    metrics = summary.metrics
    is_fine_tuned = metrics["settings"].get("model") not in BUILT_IN_MODELS
    if metrics["final"].get("epoch") == 0:
        yield Verdict(
            "note",
            f"The exported model is the {'one' if is_fine_tuned else 'baseline'} that it started as.",
            "No epoch did better on the validation data.",
        )
    if summary.learned_from_held_out and metrics["status"] == "completed":
        yield Verdict(
            "note",
            "The forecast has also learned from the held-out rows.",
            "They are the latest, so its linear baseline was fitted again with them. The validation scores, and any "
            "gate on them, belong to the weights before that. Test scores and evaluate use the exported ones.",
        )


def _on_coverage(summary: RunSummary) -> Iterator[Verdict]:
    if summary.metrics["status"] == "stopped" and "quantiles" in summary.metrics["settings"]:
        yield Verdict("note", "The quantiles are NaN.", "They are fitted when the run ends.")
    for name, covered in summary.metrics["coverage"].get(summary.scored_on, {}).items():
        is_off = any(abs(float(share) - found) > _FAR_BELOW for share, found in covered.items())
        found = ", ".join(f"{found:.1%} for {share}" for share, found in covered.items())
        yield Verdict(
            "note" if is_off else "good",
            f"The quantiles of {name!r} are {'over 5 points off' if is_off else 'within 5 points of their aim'}.",
            f"The share of the {summary.scored_on} labels below each is {found}.",
        )


def _on_the_test(subject: str, validated: Scorecard, tested: Scorecard) -> Iterator[Verdict]:
    measure = validated.measure
    before, after = (scorecard.figures[MODEL].get(measure) for scorecard in (validated, tested))
    if before is None or after is None:
        return
    noise = 2 * math.hypot(validated.noise, tested.noise)
    if validated.head.classifies:
        is_far = before - after > max(_FAR_BELOW, noise)
    else:
        growth = float(np.mean(np.log(np.maximum(tested.errors, 1e-30) / np.maximum(validated.errors, 1e-30))))
        is_far = growth > max(2 * math.log(_FAR_ABOVE), noise)
    if is_far:
        yield Verdict(
            "bad",
            f"{subject} does far worse on the test data than on the validation data.",
            f"Its {measure} is {figure(measure, after)}, against {figure(measure, before)}. The test data may come "
            "from another time or source. Or the validation examples may share a person, a device or a period with "
            "training examples, which group_key and time_key prevent. Trust the test score.",
        )


def _on_class_weights(scorecard: Scorecard, has_threshold: bool) -> Iterator[Verdict]:
    if not scorecard.inflation:
        return
    index, mean, share = scorecard.inflation
    if share and mean > 1.2 * share:
        advice = "For calibrated probabilities, train with no class_weight."
        if has_threshold:
            advice = f"The suggested threshold was chosen on these probabilities, so it allows for that. {advice}"
        yield Verdict(
            "note",
            "Class weights inflate the served probabilities.",
            f"The class {scorecard.head.classes[index]!r} gets {mean:.1%} on average, which is {mean / share:.1f} "
            f"times its real share of {share:.1%}. {advice}",
        )


def _on_overfitting(history: list[dict], exported: float, is_good: bool, summary: RunSummary) -> Iterator[Verdict]:
    history = [record for record in history if None not in (record.get("loss"), record.get("val_loss"))]
    if len(history) < 3:
        return
    first, best, last = history[0], min(history, key=lambda record: record["val_loss"]), history[-1]
    # A rise counts if it is a tenth of the loss for two epochs in a row. The floor ignores noise in a loss near zero.
    margin = 0.1 * max(abs(best["val_loss"]), 0.2 * abs(first["val_loss"]))
    recent = min(record["val_loss"] for record in history[-2:])
    if recent > best["val_loss"] + margin and last["loss"] < min(best["loss"], recent):
        spared = exported <= best["epoch"]
        yield Verdict(
            "note" if spared else "bad",
            f"The model overfits after epoch {best['epoch']:,}.",
            f"From there the validation loss rose from {best['val_loss']:.4g} to {last['val_loss']:.4g}, while the "
            f"training loss fell from {best['loss']:.4g} to {last['loss']:.4g}. The exported weights are from "
            f"{'before' if spared else 'after'} that{_advice_on_overfitting(spared, summary)}.",
        )
    elif is_good and best is last:  # A gap does no harm to a model that beats the baselines and still gains.
        return
    elif last["loss"] >= 0 and recent > 2 * last["loss"] + 0.2 * abs(first["val_loss"]) and exported >= last["epoch"]:
        yield Verdict(
            "bad",
            "The model overfits, or the validation data is unlike the training data.",
            f"Its last loss is {last['loss']:.4g} on the training data, but {last['val_loss']:.4g} on the validation "
            "data. More examples or stronger regularisation may narrow the gap.",
        )


def _advice_on_overfitting(spared: bool, summary: RunSummary) -> str:
    """Name only settings that are not set yet."""
    settings = summary.metrics["settings"]
    if spared:
        return "" if "patience" in settings or summary.stopped_early else "; patience would end such a run sooner"
    wanted = {"keep": "best", "monitor": "val_loss"}
    unset = [f"{name}={value}" for name, value in wanted.items() if settings.get(name) != value]
    return f"; {' with '.join(unset)} exports that epoch's" if unset else ""


def _on_the_length(history: list[dict]) -> Iterator[Verdict]:
    name, data = ("val_loss", "validation") if history and "val_loss" in history[0] else ("loss", "training")
    losses = [record[name] for record in history if record.get(name) is not None]
    if len(losses) < 3:
        return
    recent = max(len(losses) // 5, 1)
    before, last = min(losses[:-recent]), losses[-1]
    # A fall counts if it is 3% of the loss and 1% of the whole fall. The second test ignores a loss near zero.
    if before - last > max(0.03 * abs(before), 0.01 * (losses[0] - last)):
        span = f"{recent:,} epochs" if recent > 1 else "epoch"
        yield Verdict(
            "note",
            "The model is still improving: train longer.",
            f"The {data} loss fell from {before:.4g} to {last:.4g} in the last {span}. "
            "Raise epochs, and the run goes on from its checkpoint.",
        )
