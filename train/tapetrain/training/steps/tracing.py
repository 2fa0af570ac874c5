"""Trace a function of a batch, to find out what it does and which sizes it takes. Nothing runs."""

from collections.abc import Callable
from typing import Any

from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.stream import batch_spec
from tapetrain.program.program import Program


def trace(function: Callable[[Batch], Any], program: Program, size: int | None) -> Any:
    def on_a_replica(batch: Batch) -> None:
        function(batch)  # Its result is dropped, since it need not be made of tensors.

    call = tf.function(lambda batch: tf.distribute.get_strategy().run(on_a_replica, (batch,)), autograph=False)
    return call.get_concrete_function(batch_spec(program.format, (size,)))


def largest_batch_spec(loader: Loader, rows: int) -> Batch[tf.TensorSpec]:
    """Describe a batch of the largest examples."""
    spec, columns = batch_spec(loader.format, (rows,)), loader.examples.inputs
    inputs = {name: tf.TensorSpec((rows, *columns[name].largest), it.dtype) for name, it in spec.inputs.items()}
    return spec._replace(inputs=inputs)


def takes_only_full_batches(function: Callable[[Batch], Any], program: Program, batching: Batching) -> bool:
    def takes(size: int | None) -> bool:
        try:
            trace(function, program, size)
        except Exception:
            return False
        return True

    return (
        bool(batching.short_batch) and not (takes(batching.short_batch) and takes(None)) and takes(batching.batch_size)
    )


def short_batch_refusal(batching: Batching, split: str) -> InputError:
    return InputError(
        f"The model's code is written for batches of {batching.batch_size:,}, but the last batch of the {split} data "
        f"has {batching.short_batch:,} examples. Set drop_remainder=true to leave it out."
    )
