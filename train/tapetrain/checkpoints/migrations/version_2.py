"""Turn a checkpoint of format version 2 into one of version 3. The keys here are those of stored files."""

from copy import deepcopy

import numpy as np

from tapetrain.base.errors import blaming
from tapetrain.base.heads import Head
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints.checkpoint import Architecture, RunDescription
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.assignment import GAP, KEPT, Holdout
from tapetrain.data.holdout.holding_out import Findings
from tapetrain.data.order import derive, scramble
from tapetrain.data.prepared import Data
from tapetrain.settings import Settings


def upgraded(old: Snapshot) -> Snapshot:
    record = deepcopy(old.record)
    run, model = record["run"], record["run"]["model"]
    run["data"] = {"augmented": False, "shards": None} | run["data"]
    run["findings"], settings = {"statistics": run.pop("statistics")}, run["data"]["settings"]
    settings.setdefault("horizon", 0)
    if settings["validation_split"]:  # `findings_of` works out which examples these were.
        run["data"]["validation"] = None
    if shards := run["data"]["shards"]:
        run["data"]["shards"] = shards.partition(", from ")[2]
    model.pop("outputs_with_saved_weights", None)
    if model.pop("began_in_version_1", False):
        # Version 1 read some labels in another way, named compiled metrics itself, and made every optimizer anew.
        del model["metrics"]
        run["recipe"] = {"task": {name: head["task"] for name, head in model["heads"].items()}}
        for key in ("gradient_accumulation_steps", "loss_scale_factor"):
            model["optimizer"].pop(key, None)
    # A run keeps what were the defaults then.
    run["recipe"] = run.get("recipe", {}) | {"batch_norm": settings["batch_norm"], "keep": model["keep"]}
    return Snapshot(record, old.arrays | _newer_sums(old.arrays))


def _newer_sums(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Empty sums in place of those that version 2 did not gather."""
    added = {}
    for key, array in arrays.items():
        group, _, name = key.rpartition("/")
        if "/scores/" in key and name == "scores":
            added[f"{group}/fine_scores"] = np.zeros_like(array)
        elif "/scores/" in key and name == "hits":
            added |= {f"{group}/confidence": np.zeros((2, 100), np.int64), f"{group}/squared_misses": np.zeros(())}
    return added


def findings_of(run: RunDescription, train: Examples, settings: Settings) -> Findings:
    """What a run found in its data. Version 2 did not store the holdout."""
    if run.findings.holdout or not settings.validation_split:
        return run.findings
    return run.findings.model_copy(update={"holdout": _holdout(train, settings.validation_split, settings.seed)})


def architecture_of(run: RunDescription, data: Data, heads: dict[str, Head], settings: Settings) -> Architecture:
    """A run's built-in model. Version 2 stored only the names of its layers."""
    if run.architecture:
        return run.architecture
    from tapetrain.checkpoints.migrations.version_2_models import build, keras  # Late, since it imports TensorFlow.

    with blaming(f"The checkpoint is of another run, and not of model={settings.model}"):
        model, padded = build(data, heads, settings, scales_targets="Rescaling" in run.model.layers)
    return Architecture(config=keras.saving.serialize_keras_object(model), padded=padded)


def _holdout(examples: Examples, fraction: float, seed: int) -> Holdout:
    """The end of each file's windows, or else scattered rows."""
    assigned = np.full(len(examples), KEPT, np.uint8)
    if cut := examples.cut:
        for end, count in zip(cut.runs.borders[1:], cut.runs.counts, strict=True):
            if held := int(np.rint(count * fraction)):
                assigned[max(end - held - (cut.span - 1) // cut.runs.stride, end - count) : end] = GAP
                assigned[end - held : end] = 1 + np.arange(held) * 10 // held
    else:
        sections = np.arange(held := round(len(assigned) * fraction))
        starts, stops = sections * len(assigned) // held, (sections + 1) * len(assigned) // held
        assigned[starts + scramble(sections, derive(seed, "holdout")) % (stops - starts)] = 1 + sections % 20
    return Holdout.of(assigned, [])
