"""`tapetrain inspect`: take a job's own path through the data, and report instead of training."""

from dataclasses import replace
from typing import Any

from tapetrain.base import console
from tapetrain.base.channels import Channel, Channels
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.base.inputs import ColumnFacts, column_inputs
from tapetrain.base.user_code import UsersCode
from tapetrain.data.examples import Examples
from tapetrain.data.opening import describe_inputs
from tapetrain.data.prepared import converted_bytes, open_data, plan_staging
from tapetrain.data.streaming.augmentation import augmentation_of
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.tasks import infer_heads
from tapetrain.formats.finding import find_sources
from tapetrain.formats.sources import Source
from tapetrain.model_sources import model_source
from tapetrain.settings import Settings

_MOST_SHOWN = 20


def inspect(path: Channel, settings: Settings) -> dict[str, Any]:
    """Describe how a job would read the data. After a fault, the remaining parts of the result stay empty."""
    result: dict[str, Any] = {
        "archives": [],
        "columns": [],
        "splits": {},
        "heads": {},
        "scratch_bytes": None,
        "faults": [],
    }
    try:
        channels, sources = Channels(path), find_sources(path)
        result["archives"] = list(map(_source, sources))
        source = model_source(settings)
        opened = open_data(channels, settings, source.needs._replace(measures_inputs=False), listing={path: sources})
        splits = opened.splits
        result["scratch_bytes"] = plan_staging(splits, opened.settings.shuffle).scratch_bytes
        if table := splits["train"].table:
            result["columns"] = [column._asdict() for column in table]
            result["scratch_bytes"] = converted_bytes(splits)
        result["splits"] = {split: _split(examples) for split, examples in splits.items()}
        # In blocks, deflated data needs no scratch space.
        data = replace(opened, settings=opened.settings.model_copy(update={"shuffle": "blocks"})).load()
        result["splits"] = {split: _split(examples) for split, examples in data.splits.items()}
        if holdout := data.findings.holdout:
            result["splits"]["validation"]["held_out"] = ["held out of the training data", *holdout.notes]
        settings = opened.settings.with_choices(source.choose_tasks(data, opened.settings))
        heads, warnings = infer_heads(data.splits, data.statistics, settings)
        if augmentation := augmentation_of(settings.augment, UsersCode(), settings.seed):
            augmentation.try_out(BatchFormat(data.inputs, heads), data.train)
        result["heads"] = {name: _head(head) for name, head in heads.items()}
        for name, weights in settings.per_head("class_weight", heads).items():
            heads[name].class_weights(None if weights == "balanced" else weights)
        for warning in warnings:
            console.warn(warning)
    except InputError as error:
        result["faults"].append(str(error))
    return result


def _split(examples: Examples) -> dict[str, Any]:
    inputs = describe_inputs({"train": examples})
    return {
        "examples": len(examples),
        "input_keys": examples.input_keys,
        "input_shapes": [list(described.shape) for described in (column_inputs(inputs) or inputs).values()],
        "label_keys": [column.key for column in examples.labels.values()],
        "weight_key": examples.weights.key if examples.weights else None,
        "fingerprint": examples.fingerprint,
    }


def _source(source: Source) -> dict[str, Any]:
    if source.is_table:
        return {"path": str(source.path), "members": [], "columns": list(source.arrays)}
    return {"path": str(source.path), "members": [array.describe() for array in source.contents(_MOST_SHOWN)]}


def _head(head: Head) -> dict[str, Any]:
    return {"task": head.task, "classes": list(head.classes), "counts": list(head.counts), "summary": head.describe()}


def show(result: dict[str, Any]) -> None:
    for source in result["archives"][:_MOST_SHOWN]:
        if "columns" in source:
            console.say(f"{source['path']} is a table of {console.counted(len(source['columns']), 'column')}.")
            continue
        rows = {member["key"]: _member_line(member) for member in source["members"][:_MOST_SHOWN]}
        console.table(source["path"], rows | _rest(source["members"], "members") or {"": "no arrays"})
    if len(result["archives"]) > _MOST_SHOWN:
        console.say(f"... and {len(result['archives']) - _MOST_SHOWN:,} more archives")
    if result["columns"]:
        console.table("Columns", {column["name"]: ColumnFacts(**column).describe() for column in result["columns"]})
    if result["splits"]:
        rows = {split: _split_line(found) for split, found in result["splits"].items()}
        needed = result["scratch_bytes"]
        console.table("A job would read", rows | {"scratch": console.size(needed) if needed else "none"})
    for name, head in result["heads"].items():
        shown = list(zip(head["classes"], head["counts"], strict=True))[:_MOST_SHOWN]
        rows = {repr(label): f"{count:>10,.0f}  {count / max(sum(head['counts']), 1):6.1%}" for label, count in shown}
        console.table(f"Head {name}: {head['summary']}", rows | _rest(head["classes"], "classes"))
    for fault in result["faults"]:
        console.error(fault)


def _rest(items: list[Any], noun: str) -> dict[str, str]:
    return {"...": f"and {len(items) - _MOST_SHOWN:,} more {noun}"} if len(items) > _MOST_SHOWN else {}


def _member_line(member: dict[str, Any]) -> str:
    facts = f"{tuple(member['shape'])} {member['dtype']}, {console.size(member['bytes'])}, {member['compression']}"
    group = f"{member['numbered']:,} numbered members of " if member["numbered"] else ""
    return member["fault"] or group + facts + (", Fortran order" if member["order"] == "Fortran" else "")


def _split_line(found: dict[str, Any]) -> str:
    if "held_out" in found:
        return f"{found['examples']:,} examples, {'; '.join(found['held_out'])}"
    weights = f", weights {found['weight_key']!r}" if found["weight_key"] else ""
    labels = console.some(found["label_keys"]) or "none"
    shapes = zip(found["input_keys"], found["input_shapes"], strict=True)
    inputs = ", ".join(f"{key!r} {tuple(shape)}" for key, shape in list(shapes)[:8])
    if len(found["input_keys"]) > 8:
        inputs += ", ..."
    return f"{found['examples']:,} examples; inputs {inputs}, labels {labels}{weights}"
