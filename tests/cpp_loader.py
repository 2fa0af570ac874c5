"""Load a SavedModel as TensorFlow Serving does, through the C++ loader in TensorFlow's own library."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_STRING_BYTES = 24  # Of a TF_TString.


class _Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def _call(name, *arguments, returns=c_void_p):
    function = getattr(ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2"))), name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


class Session:
    def __init__(self, version):
        self._status, self._graph = _call("TF_NewStatus"), _call("TF_NewGraph")
        options, tags = _call("TF_NewSessionOptions"), (c_char_p * 1)(b"serve")
        arguments = options, None, bytes(version), tags, 1, self._graph, None, self._status
        self._session = self._checked(_call("TF_LoadSessionFromSavedModel", *arguments))
        (graph,) = SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs
        self._signature = graph.signature_def["serving_default"]

    def __call__(self, output, **columns):
        """Each column is a list. The output is float32."""
        described = [self._signature.inputs[name] for name in columns]
        ports = (_Port * len(columns))(*map(self._port, described))
        tensors = (c_void_p * len(columns))(*map(_tensor, described, columns.values()))
        wanted, result = self._port(self._signature.outputs[output]), c_void_p()
        arguments = ports, tensors, len(columns), byref(wanted), byref(result), 1, None, 0, None, self._status
        self._checked(_call("TF_SessionRun", self._session, None, *arguments))
        count = _call("TF_TensorElementCount", result, returns=c_int64)
        return np.ctypeslib.as_array(_call("TF_TensorData", result, returns=POINTER(ctypes.c_float)), (count,)).copy()

    def _port(self, described):
        name, _, index = described.name.partition(":")
        return _Port(_call("TF_GraphOperationByName", self._graph, name.encode()), int(index))

    def _checked(self, result):
        assert not _call("TF_GetCode", self._status, returns=c_int), _call("TF_Message", self._status, returns=c_char_p)
        return result


def _tensor(described, cells):
    dtype = tf.as_dtype(described.dtype)
    size = len(cells) * (_STRING_BYTES if dtype == tf.string else dtype.size)
    tensor = _call("TF_AllocateTensor", described.dtype, (c_int64 * 1)(len(cells)), 1, c_size_t(size))
    data = _call("TF_TensorData", tensor)
    if dtype != tf.string:
        ctypes.memmove(data, np.array(cells, dtype.as_numpy_dtype).tobytes(), size)
        return tensor
    for row, cell in enumerate(cells):
        string = c_void_p(data.value + row * _STRING_BYTES)
        _call("TF_StringInit", string)
        _call("TF_StringCopy", string, cell.encode(), c_size_t(len(cell.encode())))
    return tensor
