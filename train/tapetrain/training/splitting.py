"""Refuse a split of the batch that would change the model, unless a setting accepts that."""

import math
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np

from tapetrain.base.console import counted
from tapetrain.base.errors import InputError
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.hosts.cluster import Cluster
from tapetrain.settings import Settings
from tapetrain.training.steps.learner import Learner

FEWEST_NORMALISED = 8  # The examples of a part that BatchNormalization may take alone.
_MOST_IN_SMALL_PARTS = 0.1  # As a fraction of the examples: a few may be of rare shapes.
_SAMPLED_STEPS = 16
_SAMPLED_PARTS = 64  # Of a step, on each replica.
_SAMPLED_LABELS = 64  # Of a part.
_LABEL_FEATURES = 16


class _Part(NamedTuple):
    """A micro-batch, with sums over its first few labels."""

    step: int
    size: int
    labels: int
    total: list[float]
    squares: list[float]


def checked_split(learner: Learner, loader: Loader, cluster: Cluster, settings: Settings) -> str | None:
    """Return the plan's note on what the loader's split changes. Raise if the settings do not accept that."""
    if not loader.splits_batches:
        return None
    notes = []
    if causes := "; ".join(learner.inexact_because(loader)):
        if settings.allow_inexact_split == "false":
            raise InputError(
                f"Splitting the batch would change the result: {causes}. {_how_to_keep_whole(loader)} "
                "allow_inexact_split=true accepts the difference."
            )
        notes.append(f"the result differs from that of whole batches: {causes}")
    if learner.batch_norms and learner.normalises_exactly:
        how = "added up in one pass" if learner.syncs_batch_norm(loader) else "which takes more passes"
        notes.append(f"BatchNormalization uses the whole batch's statistics, {how}")
    elif learner.batch_norms:
        why = "batch_norm is micro" if settings.batch_norm == "micro" else _why_not_exact(learner)
        if settings.batch_norm == "auto":
            _check_parts(learner, loader, cluster)
        notes.append(f"BatchNormalization sees each micro-batch alone, because {why}")
    return "; ".join(notes) or None


def _how_to_keep_whole(loader: Loader) -> str:
    if loader.splits_by_shape:
        return "Examples of different sizes are always split, so give them one size."
    if loader.batching.replicas > 1:
        return "Train on one device."
    return "Set micro_batch_size to batch_size, and lower both if memory is short."


def _why_not_exact(learner: Learner) -> str:
    return learner.obstacle_to_exact_batch_norm or f"the model has {len(learner.batch_norms)} such layers"


def _check_parts(learner: Learner, loader: Loader, cluster: Cluster) -> None:
    own = _sampled_parts(loader, learner.devices.local_replicas)
    parts = [_Part(*part) for of_host in cluster.gather(own) for part in of_host]
    by_shape = loader.splits_by_shape
    small = [part.size for part in parts if part.size < FEWEST_NORMALISED]
    if sum(small) > _MOST_IN_SMALL_PARTS * sum(part.size for part in parts):
        fault = f"as few as {counted(min(small), 'example')}, too few for its statistics"
        cure = "Raise batch_size, or give the examples one size" if by_shape else _cure_for_small(loader.batching)
    elif _differ_in_their_labels(parts):
        fault = "examples of like labels, so the model would learn to read the label from its statistics"
        cure = "Give the examples one size" if by_shape else "Shuffle the examples, and mix them over the files"
    else:
        return
    if not learner.obstacle_to_exact_batch_norm:
        cure += ". batch_norm=exact uses the whole batch's statistics, slowly"
    raise InputError(
        f"BatchNormalization would see each micro-batch alone, because {_why_not_exact(learner)}, and those have "
        f"{fault}. {cure}. batch_norm=micro accepts them as they are."
    )


def _cure_for_small(batching: Batching) -> str:
    if batching.replicas > 1 and batching.batch_size < FEWEST_NORMALISED * batching.replicas:
        return f"Raise batch_size to {FEWEST_NORMALISED * batching.replicas:,}, or use fewer devices"
    # A batch is cut evenly, so with twice the fewest as the limit, no part is smaller than the fewest.
    return f"Set micro_batch_size to {min(2 * FEWEST_NORMALISED, batching.batch_size)} or more"


def _sampled_parts(loader: Loader, replicas: range) -> list[_Part]:
    """Sample some full batches, and describe the micro-batches that these replicas get of them."""
    batching = loader.batching
    parts = []
    batches = np.linspace(0, batching.examples // batching.batch_size - 1, _SAMPLED_STEPS).astype(int)
    for step in (np.unique(batches) * batching.updates_per_batch).tolist():
        for replica in replicas:
            for micro in islice(loader.micro_batches(0, step, replica), _SAMPLED_PARTS):
                labels = _label_features(loader, loader.rows(0, np.array(micro.positions[:_SAMPLED_LABELS])))
                sums = (values.sum(axis=0).tolist() for values in (labels, labels**2))
                parts.append(_Part(step, len(micro.positions), len(labels), *sums))
    return parts


def _label_features(loader: Loader, rows: np.ndarray) -> np.ndarray:
    """A few numbers for each example, from the heads with one label per example."""
    features = [np.zeros((len(rows), 0))]
    for name, head in loader.format.scored_heads.items():
        if not head.positions:
            targets = head.encode(loader.examples.labels[name].take(rows))
            features.append(
                np.eye(_LABEL_FEATURES)[targets % _LABEL_FEATURES] if head.indexed else targets[:, :_LABEL_FEATURES]
            )
    return np.hstack(features)


def _differ_in_their_labels(parts: list[_Part]) -> bool:
    """An analysis of variance: whether the parts of a batch differ far more than random ones would."""
    by_step = defaultdict(list)
    for part in parts:
        by_step[part.step].append(part)
    if not (freedom := len(parts) - len(by_step)):
        return False

    def explained(group: list[_Part]) -> np.ndarray:
        return np.sum([part.total for part in group], axis=0) ** 2 / sum(part.labels for part in group)

    between = np.sum([explained([part]) for part in parts], 0) - np.sum(list(map(explained, by_step.values())), 0)
    squares = np.sum([part.squares for part in parts], axis=0)
    examples = sum(part.labels for part in parts)
    variance = (squares - explained(parts)) / (examples - 1)
    varies = variance > 1e-9 * squares / examples
    # For random parts, the ratio is about 1, with a standard deviation of sqrt(2 / freedom).
    ratios = between[varies] / freedom / variance[varies]
    return bool(varies.any() and ratios.mean() > max(3, 1 + 6 * math.sqrt(2 / freedom)))
