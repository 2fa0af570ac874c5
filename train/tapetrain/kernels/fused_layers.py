"""Choose the kernel that each layer trains on. An export is traced outside these contexts, and so holds none."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from itertools import product
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras
from tapetrain.kernels import (
    attention,
    convolution,
    cudnn,
    dense,
    dropout,
    layer_normalization,
    library,
    normalization,
    recurrent,
    recurrent_cell,
    recurrent_loop,
)


@contextmanager
def fused(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Use the CPU's kernels in native/."""
    layers = list(layers) if _has_native_kernels() else []
    with fused_recurrent(layers), ExitStack() as stack:
        for layer, kind in product(layers, (dropout, normalization, layer_normalization, convolution, dense)):
            if kind.eligible(layer):
                call = _unless_nested(partial(kind.call, layer, layer.call), layer.call)
                stack.enter_context(keras_compat.patched(layer, "call", call))
        for layer in filter(attention.eligible, layers):
            stack.enter_context(keras_compat.replacing_attention(layer, partial(_attend, layer)))
        yield


def fused_recurrent(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Use the recurrent kernel only. Trials need that, as they replace what Dropout and BatchNormalization do."""
    suited = [layer for layer in recurrent_cell.lstms_and_grus(layers) if not recurrent.obstacle(layer)]
    return all_of(_looping_with(recurrent.run, layer) for layer in suited if _has_native_kernels())


def for_xla(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Use what runs fast under XLA: the written-out loop over time and, on a CPU, Threefry's random numbers."""
    random = [] if keras_compat.sees_gpu() else [keras_compat.compiling_threefry()]
    return all_of([recurrent_for_xla(layers), *random])


def recurrent_for_xla(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Use the written-out loop where it applies, and Keras's own elsewhere. XLA cannot compile cuDNN's operations."""
    found = recurrent_cell.lstms_and_grus(layers)
    loops = [_looping_with(recurrent_loop.run, layer) for layer in found if not recurrent_cell.obstacle(layer)]
    return all_of([cudnn.switched_off(found), *loops])


def _has_native_kernels() -> bool:
    return not keras_compat.sees_gpu() and library.load() is not None


def _looping_with(loop: recurrent_cell.Loop, layer: keras.layers.RNN) -> AbstractContextManager[None]:
    stock = layer.inner_loop
    stand_in = _unless_nested(partial(recurrent_cell.time_loop, loop, layer, stock), stock)
    return keras_compat.replacing_time_loop(layer, stand_in)


def _attend(layer: keras.Layer, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _unless_nested(partial(attention.attend, layer, stock), stock)(*arguments, **options)


def _unless_nested(native: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Call `stock` inside a user's tf.function: the export could reuse its trace, and it may ask for XLA."""

    @wraps(stock)  # Keras reads a call's signature.
    def choose(*arguments: Any, **options: Any) -> Any:
        return (stock if keras_compat.in_nested_function() else native)(*arguments, **options)

    return choose
