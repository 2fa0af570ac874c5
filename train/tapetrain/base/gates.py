"""Gates: conditions on a model's metrics, such as val_roc_auc>=0.8, that decide a command's exit code."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from tapetrain.base import console, spelling
from tapetrain.base.errors import GateError, InputError

MISSED = "The model missed its gate"  # The start of the message, by which the launcher knows it.
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*([\w./@-]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


class Result(TypedDict):
    gate: str
    value: float | None
    passed: bool


@dataclass(frozen=True)
class Gate:
    metric: str
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: str) -> "Gate":
        match = _CONDITION.fullmatch(text)
        if not (match and math.isfinite(float(match[3]))):
            raise InputError(f"gate cannot be {text!r:.200}. Write it like 'val_accuracy>=0.9', in quotes.")
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.comparison}{str(self.threshold).removesuffix('.0')}"

    def test(self, value: float | None) -> Result:
        """An undefined value passes no gate."""
        passed = value is not None and bool(_COMPARISONS[self.comparison](value, self.threshold))
        return {"gate": str(self), "value": value, "passed": passed}


def conditions(given: Any) -> list[str]:
    """List the conditions in a text with commas, or in a list of such texts, each once and in one spelling."""
    given = spelling.unquoted(given)
    if given is None or given == "none":
        return []
    parts = spelling.names(given)
    if not isinstance(parts, list | tuple) or parts == [given]:
        return [str(Gate.parse(str(given)))]
    return list(dict.fromkeys(condition for part in parts for condition in conditions(part)))


def check_measured(gates: Iterable[Gate], measured: Collection[str], on_request: Collection[str] = ()) -> None:
    """Refuse a gate on a metric that is not `measured`. The setting `metrics` could add those `on_request`."""
    for gate in gates:
        if gate.metric not in measured:
            advice = how_to_measure(gate.metric, measured, on_request)
            raise InputError(f"The gate {gate} tests {gate.metric!r}, which is not measured. {advice}")


def how_to_measure(metric: str, measured: Collection[str], on_request: Collection[str]) -> str:
    for prefix, data in (("val_", "validation data, or set validation_split"), ("test_", "test data")):
        if metric.startswith(prefix) and not any(name.startswith(prefix) for name in measured):
            return f"Add {data}."
    nearest = difflib.get_close_matches(metric, measured, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {console.some(measured, 30)}."
    if (name := metric.rpartition("_")[2]) in on_request:
        return f"If the task has {name}, add it to the setting metrics. {advice}"
    return advice


def results(gates: Iterable[Gate], values: Mapping[str, Any]) -> list[Result]:
    return [gate.test(values.get(gate.metric)) for gate in gates]


def missed(tested: Iterable[Result]) -> list[Result]:
    return [result for result in tested if not result["passed"]]


def enforce(tested: Iterable[Result]) -> None:
    if misses := missed(tested):
        raise GateError(f"{MISSED}: {describe(misses)}.")


def describe(tested: Iterable[Result]) -> str:
    """The conditions with their values. These keep every digit, since a rounded one may seem to pass."""
    return ", ".join(
        f"{result['gate']} (it is {'undefined' if result['value'] is None else result['value']})" for result in tested
    )
