"""The first look at a run's training data: check it, refuse leaks, and choose the holdout."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from tapetrain.base import console
from tapetrain.base.peers import Peers
from tapetrain.data import sharding
from tapetrain.data.checking import Check
from tapetrain.data.examples import Examples, Splits
from tapetrain.data.holdout import leaks
from tapetrain.data.holdout.assignment import LEAST_KEPT, Holdout
from tapetrain.data.holdout.choosing import CannotSpare, Chooser
from tapetrain.data.holdout.new_examples import NewExamples, find_new
from tapetrain.data.holdout.survey import Survey, read_group_codes, read_labels
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.needs import DataNeeds
from tapetrain.data.per_row import PerRow
from tapetrain.data.series import read_groups
from tapetrain.data.statistics import Statistics
from tapetrain.formats.columns import Column, consecutive
from tapetrain.formats.copied import CopiedColumn
from tapetrain.settings import Settings
from tapetrain.storage import scratch

AUTO_FRACTION = 0.1
_COPIED_AT_ONCE = 2**23  # Bytes.


class Findings(BaseModel):
    """What the first look found. A checkpoint keeps it, so that a resume need not look again."""

    statistics: dict[str, Statistics] = {}  # By split.
    holdout: Holdout | None = None
    new_examples: dict[str, NewExamples] = {}  # Of the validation and test data that was given, by its fingerprint.
    trained: Trained | None = None  # The training split, unless a quick check had no need to read it.
    trained_with_held_out: Trained | None = None  # Of both splits, for a forecast that learns from both in the end.


def first_look(splits: Splits, check: Check, trained: Trained | None) -> Findings:
    """Check the training data and choose the holdout. `trained` records what the model was trained on before."""
    settings, needs = check.settings, check.needs
    whole = sharding.with_samples(splits["train"], check.peers, trains=True)
    fraction = settings.validation_split
    if fraction is None and may_hold_out(settings, needs) and "validation" not in splits:
        fraction = AUTO_FRACTION if len(whole) >= _fewest_to_spare(whole) else 0.0
    looks_for_copies = len(splits) > 1 and settings.allow_overlap == "false"
    if check.quick and not (fraction or looks_for_copies):
        leaks.refuse_labels_copied_into_inputs(whole, needs.may_read_its_labels)
        return Findings()
    survey = Survey(whole, PerRow(len(whole), check.peers), trained)
    # The inputs are measured later where some of them are about to be held out.
    reading = replace(check, quick=False, measure_inputs=check.measure_inputs and not fraction)
    statistics = reading.run({"train": whole}, {}, survey.add)["train"]
    survey.finish()
    leaks.refuse_labels_copied_into_inputs(whole, needs.may_read_its_labels)
    for split, examples in splits.items():
        if split != "train" and settings.allow_overlap == "false":
            leaks.refuse_overlapping_windows(survey, split, sharding.with_samples(examples, check.peers, False))
    holdout = _holdout(survey, statistics, fraction, settings, trained) if fraction else None
    parts = holdout.split(whole) if holdout else {"train": whole}
    by_split = check.of_checked(parts, statistics) if fraction else {"train": statistics}
    findings = Findings(statistics=by_split, holdout=holdout, trained=_recorded(trained, survey, holdout, settings))
    may_be_a_forecast = (whole.windowed or not whole.table) and any(it.moments for it in statistics.labels.values())
    if holdout and needs.holds_out_by_default and may_be_a_forecast:
        findings.trained_with_held_out = _recorded(trained, survey, None, settings)
    return findings


def without_trained_examples(splits: Splits, findings: Findings, check: Check) -> tuple[Splits, Findings]:
    """Leave the examples that the model trains on out of the validation and test data that was given."""
    settings, splits, found = check.settings, dict(splits), {}
    trained = (findings.trained_with_held_out if splits["train"].windowed else None) or findings.trained
    for split, examples in splits.items():
        if split == "train" or examples.held_out:
            continue
        new = findings.new_examples.get(examples.fingerprint)
        if new is None and trained and settings.allow_overlap == "false":
            new = find_new(examples, trained, by_groups=settings.group_key is not None, peers=check.peers)
        if new:
            splits[split], found[examples.fingerprint] = new.of(examples, check.peers), new
        if new and new.note:
            console.warn(f"{new.note}.")
    return splits, findings.model_copy(update={"new_examples": found})


def may_hold_out(settings: Settings, needs: DataNeeds) -> bool:
    """Whether the job takes validation data from the training data, if it has no other and can spare some."""
    if settings.validation_split is None:
        return needs.holds_out_by_default or bool(settings.quantiles)
    return settings.validation_split > 0


def held_out(examples: Examples, holdout: Holdout, peers: Peers) -> Splits:
    """Split the training data into train and validation."""
    splits = holdout.split(examples)
    splits["validation"] = _with_local_copy(splits["validation"])
    return {split: sharding.with_shards(part, peers) for split, part in splits.items()}


def _holdout(
    survey: Survey, statistics: Statistics, fraction: float, settings: Settings, trained: Trained | None
) -> Holdout | None:
    """Choose the holdout. An automatic one is dropped unless it leaves most of the data to train on."""
    try:
        holdout = Chooser(survey, statistics, fraction, settings.seed, trained, settings.time_key is None).holdout()
    except CannotSpare:
        if settings.validation_split:
            raise
        return None
    return holdout if settings.validation_split or len(holdout.kept_rows) >= LEAST_KEPT * len(survey.examples) else None


def _recorded(earlier: Trained | None, survey: Survey, holdout: Holdout | None, settings: Settings) -> Trained:
    """Add this run's training examples, and their groups, to the earlier record."""
    examples, per_row = survey.examples, survey.per_row
    facts = [survey.contents]
    if survey.stamps:  # To tell a copy with another stamp from the same thing at another time.
        facts += [survey.with_stamps, read_labels(examples, per_row)]
        for chunk in per_row.chunks():
            facts[-1][chunk] += survey.contents[chunk]
    if groups := None if examples.windowed else examples.groups:
        unshared = per_row if examples.shards else PerRow(per_row.rows)
        facts += [read_groups(groups, unshared), read_group_codes(groups, unshared)]  # A holdout looks for the first.

    def kept() -> Iterator[np.ndarray]:
        for chunk in per_row.chunks():
            is_kept = holdout.kept_rows.has(np.arange(chunk.start, chunk.stop)) if holdout else slice(None)
            yield from (hashes[chunk][is_kept] for hashes in facts)

    return (earlier or Trained()).extended(
        kept(),
        len(facts) * per_row.rows,
        stamps=survey.stamps,
        chance_share=survey.chance_share,
        is_folded=survey.is_folded,
        group_key=groups.key if groups else None,
        by_groups=settings.group_key is not None,
    )


def _fewest_to_spare(examples: Examples) -> int:
    """How many examples it takes for validation_split=auto to hold some out."""
    if cut := examples.cut:
        # A forecast can spare them sooner, since its baseline learns from the held-out windows afterwards.
        return 100 if cut.span > cut.window else 200
    values = sum(math.prod(column.largest) for column in examples.inputs.values())
    # Of 200 series, a tenth cost three points of accuracy, and was too few to choose an epoch by.
    return 500 if values >= 100 and not examples.table else 200


def _with_local_copy(validation: Examples) -> Examples:
    """Copy held-out examples out of slow storage. They lie all over it, so each validation would read it all."""
    slow = [column for column in validation.columns if column.slow and not column.ragged]
    needed = len(validation) * validation.example_bytes * 2
    if validation.windowed or not slow or needed > scratch.free_bytes():
        return validation

    def parts(column: Column) -> Iterator[np.ndarray]:
        step = max(_COPIED_AT_ONCE // validation.example_bytes, 1)
        for start in range(0, len(validation), step):
            indices = np.arange(start, min(start + step, len(validation)))
            yield from map(validation.rows, consecutive(indices[column.is_here(validation.rows(indices))]))

    def copied(column: Column) -> Column:
        return CopiedColumn(column, parts(column), validation.count_before, len(validation))

    with console.progress("Copying the held-out examples"):
        return validation.with_columns(lambda column: copied(column) if column in slow else column)
