"""Choose the layers that run on the kernels in native/. An export is traced outside `fused`, and so holds none."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from itertools import product
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.runtime import keras
from tapetrain.kernels import (
    attention,
    convolution,
    dense,
    dropout,
    layer_normalization,
    library,
    normalization,
    recurrent,
    tokens,
)


@contextmanager
def fused(layers: Iterable[keras.Layer]) -> Iterator[None]:
    layers = list(layers)
    with ExitStack() as stack:
        stack.enter_context(fused_recurrent(layers))
        if keras_compat.sees_gpu():
            stack.enter_context(tokens.checked())
        on_a_cpu = [] if keras_compat.sees_gpu() or not library.load() else layers
        for layer, kind in product(on_a_cpu, (dropout, normalization, layer_normalization, convolution, dense)):
            if kind.eligible(layer):
                call = _unless_nested(partial(kind.call, layer, layer.call), layer.call)
                stack.enter_context(keras_compat.patched(layer, "call", call))
        for layer in filter(attention.eligible, on_a_cpu):
            stack.enter_context(keras_compat.replacing_attention(layer, partial(_attend, layer)))
        yield


@contextmanager
def fused_recurrent(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Use the recurrent kernel only. Trials need that, as they replace what Dropout and BatchNormalization do."""
    with ExitStack() as stack:
        for layer in _recurrent(layers):
            if not recurrent.obstacle(layer) and library.load():
                loop = _unless_nested(partial(recurrent.time_loop, layer, layer.inner_loop), layer.inner_loop)
                stack.enter_context(keras_compat.replacing_time_loop(layer, loop))
        yield


def describe(layers: Iterable[keras.Layer]) -> str | None:
    """How the LSTM and GRU layers run, for the plan."""
    found = _recurrent(layers)
    if not found:
        return None
    if not (loaded := library.load()):
        return (
            "standard operations, which are slower: the native kernel is not built. "
            "Install tapetrain again, on Linux with a C compiler"
        )
    reasons = {layer.name: recurrent.obstacle(layer) for layer in found}
    parts = [f"{name!r} on standard operations, for its {reason}" for name, reason in reasons.items() if reason]
    native = [] if all(reasons.values()) else [f"the native kernel, with {loaded.instructions}"]
    return "; ".join(native + parts)


def _recurrent(layers: Iterable[keras.Layer]) -> list[keras.layers.RNN]:
    """The LSTM and GRU layers. Empty on a GPU, where cuDNN is faster."""
    found = [layer for layer in layers if isinstance(layer, keras.layers.LSTM | keras.layers.GRU)]
    return [] if keras_compat.sees_gpu() else found


def _attend(layer: keras.Layer, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _unless_nested(partial(attention.attend, layer, stock), stock)(*arguments, **options)


def _unless_nested(native: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Call `stock` inside a user's tf.function: the export could reuse its trace, and it may ask for XLA."""

    @wraps(stock)  # Keras reads a call's signature.
    def choose(*arguments: Any, **options: Any) -> Any:
        return (stock if keras_compat.in_nested_function() else native)(*arguments, **options)

    return choose
