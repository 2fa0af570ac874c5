"""From a request's body to the arrays that the model takes. Nothing here unpickles or runs any of it."""

import io
import math
import reprlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tapetrain.base.console import some
from tapetrain.base.errors import first_line
from tapetrain.base.inputs import Input, served_names
from tapetrain.base.schema import TableLayout
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.manifest import DEFAULT_SIGNATURE, REST_SIGNATURE, Manifest
from tapetrain.serving.server import json_forms
from tapetrain.serving.server.messages import CSV, JSON, JSON_LINES, PICTURE_TYPES, Invocation, Refusal
from tapetrain.serving.server.pictures import pixels_of

_SIGNATURES = (DEFAULT_SIGNATURE, REST_SIGNATURE, "serve", "")  # They all compute the same.


class Question(NamedTuple):
    arrays: Arrays
    labels: bool
    by_column: bool = False  # TensorFlow Serving answers `inputs` with `outputs`, and `instances` with `predictions`.
    times: Arrays | None = None  # Of a forecast's steps, for its reply.


def decode(
    invocation: Invocation, inputs: dict[str, Input], layout: TableLayout | None = None, series: Manifest | None = None
) -> Question:
    """`series` is the manifest, if the model takes windows."""
    pictures = {key: described.picture for key, described in inputs.items() if described.picture}
    if invocation.content_type in PICTURE_TYPES and len(pictures) == len(inputs) == 1:
        return Question({key: pixels_of(it, [invocation.body]) for key, it in pictures.items()}, invocation.labels)
    if invocation.content_type not in (JSON, *JSON_LINES) and (pictures or invocation.content_type in PICTURE_TYPES):
        how = ', with each picture as {"b64": ...}' if pictures else ""
        raise Refusal(f"The model takes {_listed(inputs)}, so send {JSON}{how}.", 415)
    if series and not _takes_columns(inputs) and invocation.content_type != CSV:
        return _ends_of_arrays(invocation, inputs)
    if invocation.content_type in (JSON, *JSON_LINES):
        return _from_json(invocation, inputs, series)
    if _takes_columns(inputs):
        if invocation.content_type != CSV:
            raise Refusal(f"The model takes a table's columns by name, so send {JSON} or {CSV}.", 415)
        return Question(_records().from_csv(invocation.body, inputs, layout), invocation.labels)
    if any(described.dtype == "string" for described in inputs.values()):
        raise Refusal(f"The model takes text, so send {JSON}.", 415)
    if invocation.content_type == CSV:
        tables = _records().flattened_examples(invocation.body, inputs)
        arrays = {name: _unflattened(name, inputs[name], table) for name, table in tables.items()}
    elif len(inputs) > 1:
        raise Refusal(f"The model has the inputs {some(inputs)}, so send {JSON}, which can name them.", 415)
    else:
        arrays = {name: _from_npy(name, expected, invocation.body) for name, expected in inputs.items()}
    return Question({name: _checked(name, inputs[name], values) for name, values in arrays.items()}, invocation.labels)


def _ends_of_arrays(invocation: Invocation, inputs: dict[str, Input]) -> Question:
    """Take histories of any length, and keep the last steps of each."""
    question = decode(invocation, {name: replace(it, shape=(None, *it.shape[1:])) for name, it in inputs.items()})
    spare = {name: question.arrays[name].shape[1] - (it.shape[0] or 0) for name, it in inputs.items()}
    for name, values in question.arrays.items():
        if spare[name] < 0 or spare[name] < max(spare.values()):
            raise _unfit(name, inputs[name], f"the request has the shape {values.shape}")
    return question._replace(arrays={name: values[:, spare[name] :] for name, values in question.arrays.items()})


def _takes_columns(inputs: dict[str, Input]) -> bool:
    return any(described.read_from for described in inputs.values())


def _records() -> Any:
    from tapetrain.serving.server import records  # Late, since it imports pyarrow.

    return records


def shape_text(expected: Input) -> str:
    """An input's shape as a request has it, such as (N, any, 3)."""
    sizes = ["N", *("any" if size is None else str(size) for size in expected.shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _unfit(name: str, expected: Input, found: str) -> Refusal:
    return Refusal(f"The input {name!r} takes {expected.dtype} of shape {shape_text(expected)}, but {found}.")


def _from_json(invocation: Invocation, inputs: dict[str, Input], series: Manifest | None) -> Question:
    first, *others = inputs.values()
    axes = None if others or first.read_from else len(first.shape)
    request = json_forms.as_request(invocation.body, invocation.content_type != JSON, served_names(inputs), axes)
    if ("instances" in request) == ("inputs" in request):
        raise Refusal(f'Send an object with either "instances" or "inputs". The model takes {_listed(inputs)}.')
    if request.get("signature_name", "") not in _SIGNATURES:
        raise Refusal(f"Only the signature {DEFAULT_SIGNATURE} is served, not {request['signature_name']!r}.")
    if not isinstance(labels := request.get("labels", invocation.labels), bool):
        raise Refusal('"labels" must be true or false.')
    by_column = "inputs" in request
    if _takes_columns(inputs):
        given = request["inputs" if by_column else "instances"]
        if not series:
            return Question(_records().read(given, by_column, inputs), labels, by_column)
        from tapetrain.serving.server import histories  # Late, since it imports pyarrow.

        arrays, times = histories.read(given, by_column, series)
        return Question(arrays, labels, by_column, times)
    named = _by_name(request["inputs"], inputs) if by_column else _from_instances(request["instances"], inputs)
    arrays = {name: _checked(name, spec, _from_lists(name, spec, named[name])) for name, spec in inputs.items()}
    if len({len(values) for values in arrays.values()}) > 1:
        shapes = ", ".join(f"{name!r} has the shape {values.shape}" for name, values in arrays.items())
        raise Refusal(f"Every input needs one row per example, but {shapes}.")
    return Question(arrays, labels, by_column)


def _from_instances(instances: Any, inputs: dict[str, Input]) -> dict[str, Any]:
    if isinstance(instances, dict):
        raise Refusal(f'"instances" is a list of examples, and "inputs" takes arrays by name: {_listed(inputs)}.')
    if not (isinstance(instances, list) and instances and isinstance(instances[0], dict)):
        return _by_name(instances, inputs)
    examples = [_by_name(instance, inputs) for instance in instances]
    return {name: [example[name] for example in examples] for name in inputs}


def _by_name(given: Any, inputs: dict[str, Input]) -> dict[str, Any]:
    """The request's values by input. If the model has one input, the request need not name it."""
    if not isinstance(given, dict) and len(inputs) == 1:
        return dict.fromkeys(inputs, given)
    if not (isinstance(given, dict) and given):
        raise Refusal(f"The request names no input. The model takes {_listed(inputs)}.")
    if given.keys() != inputs.keys():
        faults = {"lacks": inputs.keys() - given.keys(), "names the unknown input": given.keys() - inputs.keys()}
        found = " and ".join(f"{fault} {some(sorted(names))}" for fault, names in faults.items() if names)
        raise Refusal(f"The request {found}. The model takes {_listed(inputs)}.")
    return given


def _listed(inputs: dict[str, Input]) -> str:
    if _takes_columns(inputs):
        return f"the columns {some(served_names(inputs), 30)}"
    return " and ".join(f"{name!r} of shape {shape_text(spec)}" for name, spec in inputs.items())


def _from_lists(name: str, expected: Input, lists: Any) -> np.ndarray:
    # As objects. Left to itself, NumPy would read text as numbers, and widen every value to the longest text.
    values = np.array(lists, object)
    usual = {str} if expected.dtype == "string" else {float, int, bool, *([type(None)] * expected.missing)}
    others = set(map(type, values.ravel())) - usual
    if list in others:
        shapes = dict.fromkeys(np.array(example, object).shape for example in lists)
        raise _unfit(name, expected, f"the request's lists are uneven: its examples have the shapes {some(shapes)}")
    if others:
        first = next(value for value in values.ravel() if type(value) in others)
        raise _unfit(name, expected, f"the request holds {'null' if first is None else reprlib.repr(first)}")
    return values


def _unflattened(name: str, expected: Input, table: np.ndarray) -> np.ndarray:
    try:
        return table.reshape(len(table), *(size or -1 for size in expected.shape))
    except ValueError:
        raise _unfit(name, expected, f"the CSV has the shape {table.shape}") from None


def _from_npy(name: str, expected: Input, body: bytes | bytearray) -> np.ndarray:
    """Read what np.save wrote. np.load would allocate all the memory that the header claims."""
    stream = io.BytesIO(body)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except Exception as error:  # A damaged header fails in many ways.
        raise Refusal(f"The body is not what np.save writes ({first_line(error)}).") from None
    if dtype.kind not in "biuf":
        raise _unfit(name, expected, f"the request holds {dtype} of shape {shape}")
    _check_shape(name, expected, shape)
    data, size = stream.read(), math.prod(shape) * dtype.itemsize
    if len(data) != size:
        raise Refusal(f"An array of {dtype} and shape {shape} has {size:,} bytes, but the body holds {len(data):,}.")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")


def _check_shape(name: str, expected: Input, shape: tuple[int, ...]) -> None:
    sizes = zip((None, *expected.shape), shape, strict=False)
    if len(shape) != 1 + len(expected.shape) or any(found < 1 or size not in (None, found) for size, found in sizes):
        raise _unfit(name, expected, f"the request has the shape {shape}")


def _checked(name: str, expected: Input, values: np.ndarray) -> np.ndarray:
    """Convert to the input's type. Floats may be rounded; any other change of a value is refused."""
    _check_shape(name, expected, values.shape)
    if expected.dtype == "string":
        return values
    try:
        with np.errstate(all="ignore"):
            converted = values.astype(expected.dtype)
    except (OverflowError, ValueError) as error:
        raise _unfit(name, expected, f"a value does not fit that type: {error}") from None
    fits = np.isfinite(converted) if converted.dtype.kind == "f" else converted == values
    if expected.missing:
        fits |= np.isnan(converted)
    if not fits.all():
        place = tuple(np.argwhere(~fits)[0])
        raise _unfit(name, expected, f"example {place[0]} holds {values[place]}")
    return converted
