"""Put a built-in model together: one branch per input, joined, and the last layers of each head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.base.inputs import PADDING, InputStatistics, Shape
from tapetrain.baselines.fitting import mean_and_spread
from tapetrain.baselines.known import readings_of
from tapetrain.builtin import column_encoding, families, forecaster, known_ahead, last_layers
from tapetrain.builtin.column_encoding import Columns
from tapetrain.builtin.family import (
    Backbone,
    BaselineInputs,
    Family,
    Features,
    InputFacts,
    Request,
    layers,
    models,
    ops,
)
from tapetrain.builtin.forecaster import Forecasted
from tapetrain.builtin.known_ahead import Known
from tapetrain.data.prepared import Data
from tapetrain.data.sample import of_column
from tapetrain.settings import Settings

_NEED_A_SAMPLE = ("table", "tokens", "padded_tokens", "pretrained", "pretrained_channels_first")


class BuiltIn(NamedTuple):
    model: Any
    padded: bool  # Whether it takes examples of different lengths padded with PADDING.
    baselines: Mapping[str, BaselineInputs | None] = {}  # By head, of a new model that is to start as the baseline.


def build(data: Data, heads: dict[str, Head], settings: Settings, backbone: Backbone) -> BuiltIn:
    by_kind = families.reads_by_kind(settings.model)
    kinds = families.kinds_by_input(settings.params["reads"], data.past_inputs) if by_kind else {}
    inputs, branches, arrays = _input_layers(data), [], []
    known = known_ahead.encode(readings_of(data), inputs)
    # A table's columns all go into one branch. Each array, and each column of pictures, has its own.
    of_columns = [name for name, described in data.past_inputs.items() if described.columns]
    for name in (name for name in data.past_inputs if name not in of_columns[1:]):
        family = families.BY_KIND[kinds[name]] if by_kind else families.BY_NAME[settings.model]
        facts = replace(_input_facts(data, name, kinds.get(name, ""), settings.normalize), backbone=backbone)
        if facts.kind == "columns" and (name not in of_columns or data.train.windowed):
            raise InputError("model_reads=columns is for a table with no window. Leave it out.")
        if name in of_columns:
            x, facts = _read_table(column_encoding.columns_of(data, inputs, heads), known, facts, settings)
        else:
            x, facts = _read_array(data, inputs[name], facts)
        branches.append(family(facts, settings.params))
        arrays.append(x)
    return _joined_model(data, heads, branches, inputs, arrays, known, with_baselines=by_kind)


def _input_layers(data: Data) -> dict[str, Any]:
    return {
        name: layers.Input(described.shape, dtype=described.dtype if described.columns else "float32", name=name)
        for name, described in data.inputs.items()
    }


def _read_table(
    columns: list[Columns], known: Known | None, facts: InputFacts, settings: Settings
) -> tuple[Any, InputFacts]:
    """Give what the model's family reads of its inputs, and the facts about that."""
    if facts.kind == "columns":
        return column_encoding.encode(columns), facts
    x, statistics = column_encoding.as_one_array(columns)
    if known and known.columns is not None:  # Their past may matter too, as when sales fall after a promotion.
        x = column_encoding.joined([x, known.columns[:, : x.shape[1]]])
        statistics = _widened(statistics, known.columns.shape[-1])
    facts = replace(facts, shape=x.shape[1:], largest_shape=x.shape[1:], dtype="float32")
    return x, replace(facts, statistics=None if settings.normalize == "false" else statistics, sample=())


def _widened(statistics: InputStatistics, added: int) -> InputStatistics:
    """With entries for more features, which need no standardising."""
    return InputStatistics(mean=statistics.mean + [0.0] * added, variance=statistics.variance + [1.0] * added)


def _read_array(data: Data, x: Any, facts: InputFacts) -> tuple[Any, InputFacts]:
    """As `_read_table`. Missing values are filled in, and flagged where the last axis is one of features."""
    if not data.inputs[facts.name].missing:
        return x, facts
    columns = data.column_statistics[facts.name]
    values, missing = column_encoding.filled(x, columns)
    is_a_series = facts.kind in ("sequence", "forecast") or data.train.windowed
    has_features = facts.kind in ("table", "sequence", "forecast", "") and len(facts.shape) == 1 + is_a_series
    if has_features and None not in facts.shape and (flags := column_encoding.flags_of(missing, columns)):
        values, added = column_encoding.joined([values, *flags]), flags[0].shape[-1]
        facts = replace(facts, shape=values.shape[1:], largest_shape=values.shape[1:])
        facts = replace(facts, statistics=facts.statistics and _widened(facts.statistics, added))
    return values, facts


def _input_facts(data: Data, name: str, kind: str, normalize: str) -> InputFacts:
    found, described = data.statistics["train"], data.inputs[name]
    return InputFacts(
        name,
        described.shape,
        described.dtype,
        kind,
        examples=len(data.train),
        largest_shape=data.train.inputs[name].largest,
        greatest_value=found.ranges.get(name, (0, 0))[1],
        statistics=None if normalize == "false" else found.inputs.get(name),
        sample=of_column(data.train, data.train.inputs[name], 1024) if kind in _NEED_A_SAMPLE else (),
        validates="validation" in data.splits,
    )


def _joined_model(
    data: Data,
    heads: dict[str, Head],
    branches: list[Family],
    inputs: dict,
    arrays: list,
    known: Known | None,
    with_baselines: bool,
) -> BuiltIn:
    """Add the branches, which read `arrays`, and each head's last layers. `inputs` are the model's own."""
    forecasted = {}
    if with_baselines and all(branch.facts.kind in ("forecast", "sequence") for branch in branches):
        forecasted = forecaster.forecasted_heads(data, heads)
    windowed = data.train.windowed  # If so, a label needs its whole window, whatever its shape.
    varying = [branch for branch in branches if None in branch.shape]
    padded = bool(varying) and all(branch.takes_padding for branch in varying)
    regression = any(head.task == "regression" for head in heads.values())
    size = sum(head.units * math.prod(size or 1 for size in head.positions) for head in heads.values())

    @cache
    def features(per_position: bool) -> Features:
        request = Request(per_position, regression, padded, size)
        return _joined([branch.features(x, request) for branch, x in zip(branches, arrays, strict=True)])

    @cache
    def with_the_horizon() -> Features:
        """For a head that is no forecast of its own past. One that is reads the horizon step by step."""
        own = features(False)
        if not (known and data.train.cut):
            return own
        ahead = known.over_the_horizon(data.train.cut.window)
        baseline = own.baseline_inputs and own.baseline_inputs._replace(values=ahead, emphasis=1.0)
        return _joined([own, Features(known_ahead.with_a_hidden_layer(ahead), baseline_inputs=baseline)])

    channels = _channels(data, inputs, known) if forecasted else 0
    forecasts = _forecasts(branches, forecasted, inputs, channels, features(False), known) if forecasted else {}
    outputs, baselines = {}, dict[str, BaselineInputs | None]()
    for name, head in heads.items():
        moments = data.statistics["train"].labels[name].moments
        scale = mean_and_spread(moments, head.units) if moments and head.task == "regression" else None
        if name in forecasts:
            part, baseline = forecasted[name], _baseline_beside_a_forecast(features(False), channels)
            scale = np.resize(part.mean, head.units), np.resize(part.spread, head.units)
            outputs[name], baselines[name] = last_layers.of_a_forecast(forecasts[name], baseline, head, scale), baseline
        elif _is_a_row_of_steps(head, branches) and not windowed:
            outputs[name], baselines[name] = last_layers.of_steps(features(True).values, head, scale), None
        elif not windowed and _positions_followed(head, branches):
            outputs[name], baselines[name] = last_layers.plain(features(True).values, head, scale, ()), None
        elif with_baselines:
            outputs[name], baselines[name] = last_layers.with_baseline(with_the_horizon(), head, scale)
        else:
            outputs[name] = last_layers.plain(with_the_horizon().values, head, scale, head.positions)
    title = "_".join(dict.fromkeys(branch.name for branch in branches))
    model = models.Model(_plain(inputs), _plain(outputs), name=title)
    return BuiltIn(model, padded, baselines if with_baselines else {})


def _forecasts(
    branches: Sequence[Family],
    heads: Mapping[str, Forecasted],
    inputs: Mapping[str, Any],
    channels: int,
    features: Features,
    known: Known | None,
) -> dict[str, Any]:
    is_all_targets = channels == sum(len(part.mean) for part in heads.values())
    context = None if is_all_targets and branches[0].facts.kind == "forecast" else features.values
    return forecaster.forecasts(inputs, heads, context, known and known.all, branches[0].settings.dropout)


def _baseline_beside_a_forecast(features: Features, channels: int) -> BaselineInputs | None:
    """What a second baseline reads, if there are several channels. The forecast's own reads only a target's past."""
    baseline = features.baseline_inputs
    return baseline._replace(role="corrected") if baseline and channels > 1 else None


def _channels(data: Data, inputs: Mapping[str, Any], known: Known | None) -> int:
    """How many values the branches read for each step."""
    of_known = known.columns.shape[-1] if known and known.columns is not None and data.train.table else 0
    return of_known + sum(math.prod(inputs[name].shape[2:]) for name in data.past_inputs)


def _is_a_row_of_steps(head: Head, branches: Sequence[Family]) -> bool:
    """Whether a causal model's labels are a value for each step, though they were saved with no axis for it."""
    is_a_row = head.task == "regression" and not head.positions and head.units > 1
    return is_a_row and all(
        branch.positions == (head.units,) and getattr(branch.settings, "causal", False) for branch in branches
    )


def target_scale(model: Any, output: str) -> np.ndarray | None:
    """The spread of the targets that a built-in model's regression output was standardised with."""
    for layer in model.layers:
        if isinstance(layer, layers.Rescaling) and layer.name in (output, f"{output}_head"):
            return np.array(layer.scale, np.float32)
    return None


def _positions_followed(head: Head, branches: Sequence[Family]) -> Shape:
    """The head's positions, if they are those of every input. Labels at other positions are several steps ahead."""
    if not head.positions or all(branch.positions == head.positions for branch in branches):
        return head.positions
    if None in head.positions or not all(branch.suits for branch in branches):
        raise InputError(
            f"{head.name!r} has a label at each of {head.positions} positions, but the built-in {branches[0].name} "
            "gives one per example for these inputs. Pass model=FILE.py:FUNCTION."
        )
    return ()


def _joined(parts: list[Features]) -> Features:
    joined = parts[0]
    if len(parts) > 1:
        values = [ops.mean(part.values, axis=1) if part.has_members else part.values for part in parts]
        joined = Features(layers.Concatenate()(values), joined.real_steps, baseline_inputs=_baseline_of_all(parts))
    if (real := joined.real_steps) is None:
        return joined
    # A Keras mask keeps the padded steps out of every loss and metric.
    padded = ops.where(real, ops.cast(joined.values, "float32"), PADDING)
    return Features(layers.Masking(PADDING, dtype="float32")(padded))


def _baseline_of_all(parts: list[Features]) -> BaselineInputs | None:
    if not (baselines := [part.baseline_inputs for part in parts if part.baseline_inputs]):
        return None
    roles = {baseline.role for baseline in baselines}
    # Each input counts alike, or the ridge would have to shrink a few columns as much as a picture's many features.
    each = [np.resize(baseline.emphasis, baseline.values.shape[-1]) for baseline in baselines]
    emphasis = np.concatenate([own * np.sqrt(max(map(len, each)) / len(own)) for own in each])
    text = next((baseline.text for baseline in baselines if baseline.text), None)
    values = column_encoding.joined([baseline.values for baseline in baselines])
    return BaselineInputs(values, roles.pop() if len(roles) == 1 else "replaced", emphasis, text)


def _plain(tensors: dict[str, Any]) -> Any:
    return next(iter(tensors.values())) if len(tensors) == 1 else tensors
