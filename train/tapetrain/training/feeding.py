"""Get a pack ready to run: choose its graph, give it a shape that is compiled, and copy it to its device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Pack, Packer
from tapetrain.data.streaming.stream import pack_spec
from tapetrain.training.host_stage import HostStage


class Feed(NamedTuple):
    """The pack of each local replica, ready to run, and the host's copy of what it needs to count the results."""

    packs: tuple[Pack[tf.Tensor], ...]
    compiled: bool  # Whether they are for the graph that XLA compiles.
    schedules: list[np.ndarray]
    targets: list[dict[str, np.ndarray]]


class Feeder:
    def __init__(self, packer: Packer, xla: str, host_stage: HostStage | None, devices: tuple[str, ...]) -> None:
        """`xla` is as in the execution plan. `devices` has the device of each replica, or is empty for no copy."""
        self.packer = packer
        self.xla = xla
        self.host_stage = host_stage
        self._devices = devices
        self._format = packer.loader.format
        self._usual_sizes = packer.loader.batching.usual_sizes
        self.spec = self.compiled_spec = pack_spec(self._format)
        if host_stage:
            self.compiled_spec = self.spec._replace(micro_batches=host_stage.staged_spec(self.spec.micro_batches))
        if devices:
            self._copy = _copier(self.spec.micro_batches, devices)
            self._copy_compiled = _copier(self.compiled_spec.micro_batches, devices) if host_stage else self._copy

    def __call__(self, packs: tuple[Pack[tf.Tensor], ...]) -> Feed:
        schedules = [np.asarray(pack.schedule) for pack in packs]
        targets = [{name: np.asarray(it) for name, it in pack.micro_batches.targets.items()} for pack in packs]
        compiled = self.xla == "all" or (self.xla == "usual" and all(map(self._is_usual, packs)))
        if compiled:
            packs = tuple(map(self._of_fixed_shape, packs))
        return Feed(self._on_devices(packs, compiled) if self._devices else packs, compiled, schedules, targets)

    def _is_usual(self, pack: Pack) -> bool:
        shapes = {name: array.shape[2:] for name, array in pack.micro_batches.inputs.items()}
        is_too_long = self.packer.length and self._format.length_of(shapes) > self.packer.length
        return pack.micro_batches.weights.shape[1] in self._usual_sizes and not is_too_long

    def _of_fixed_shape(self, pack: Pack) -> Pack:
        """XLA compiles anew for every shape, so fill the pack up. Its schedule never runs what is added."""
        batches: Batch = self.host_stage.staged(pack.micro_batches) if self.host_stage else pack.micro_batches
        most_held, most_runs = self.packer.limits
        if self.packer.length:
            fills = map_batches(lambda _: 0, batches)
            fills = fills._replace(inputs=dict.fromkeys(batches.inputs, self._format.padding))
            batches = map_batches(self._lengthened, batches, self.compiled_spec.micro_batches, fills)
        return Pack(map_batches(partial(_filled_up, most_held), batches), _filled_up(most_runs, pack.schedule))

    def _lengthened(self, array: tf.Tensor, spec: tf.TensorSpec, fill: float) -> tf.Tensor:
        sizes: list = [size or self.packer.length for size in spec.shape[2:]]
        return _padded(array, [*array.shape[:2], *sizes], fill)

    def _on_devices(self, packs: tuple[Pack, ...], compiled: bool) -> tuple[Pack, ...]:
        """Copy the micro-batches. The schedules stay, since a loop that XLA does not compile reads them on the host."""
        copy_all = self._copy_compiled if compiled else self._copy
        copies = copy_all(tuple(pack.micro_batches for pack in packs))
        return tuple(pack._replace(micro_batches=copy) for pack, copy in zip(packs, copies, strict=True))


def _copier(spec: Batch[tf.TensorSpec], devices: tuple[str, ...]) -> Callable[[tuple[Batch, ...]], tuple[Batch, ...]]:
    """Copy all arrays in one call, because each copy first waits for the work that its device has been given."""

    def copied(device: str, array: tf.Tensor) -> tf.Tensor:
        if array.dtype == tf.string:
            return array
        # TensorFlow gives this result pinned memory. A copy from any other keeps the GPU from starting kernels.
        with tf.device("/cpu:0"):
            pinned = tf.gather(array, tf.range(tf.shape(array)[0]))  # Unlike a plain copy, this takes several cores.
        with tf.device(device):
            return tf.identity(pinned)

    def copy(batches: tuple[Batch, ...]) -> tuple[Batch, ...]:
        return tuple(map_batches(partial(copied, device), it) for device, it in zip(devices, batches, strict=True))

    return tf.function(copy, autograph=False).get_concrete_function((spec,) * len(devices))


def _filled_up(rows: int, array: tf.Tensor) -> tf.Tensor:
    if len(array) == rows:
        return array
    with tf.device("/cpu:0"):
        return tf.concat([array, tf.zeros([rows - len(array), *array.shape[1:]], array.dtype)], 0)


def _padded(array: tf.Tensor, shape: list[int], fill: float) -> tf.Tensor:
    if array.shape == shape:
        return array
    widths = [(0, wanted - size) for size, wanted in zip(array.shape, shape, strict=True)]
    with tf.device("/cpu:0"):
        return tf.constant(np.pad(array, widths, constant_values=fill), array.dtype)
