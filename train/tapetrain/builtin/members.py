"""A built-in model's output may average several members, or a network and a baseline. Each member is trained alone."""

from typing import Any

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import keras, tf
from tapetrain.builtin.last_layers import BASELINE, MEMBERS, NETWORK, OUTPUT
from tapetrain.program.network import Network
from tapetrain.program.objective import Objective, Outputs, Tensors
from tapetrain.program.outputs import HeadOutput


def has_members(model: keras.Model) -> bool:
    return any(layer.name.endswith(MEMBERS) for layer in model.layers)


def adds_a_baseline(model: keras.Model) -> bool:
    """Whether a fitted baseline joins the output after the members, so that a member trained alone would repeat it."""
    members = [layer.output for layer in model.layers if layer.name.endswith(MEMBERS)]
    inside = keras.Model(model.input, members).layers
    return any(it.name.endswith(BASELINE) and it not in inside and it.kernel.numpy().any() for it in model.layers)


class MembersObjective(Objective):
    """In training the loss is the members' mean loss, and the metrics are those of their mean."""

    def __init__(self, network: Network, heads: dict[str, HeadOutput], *others: Any) -> None:
        super().__init__(network, heads, *others)
        layers = {layer.name: layer for layer in self.model.layers}
        self._last = {name: layers[name + OUTPUT] for name in heads if name + MEMBERS in layers}
        trained = {name: layers.get(name + MEMBERS, layers[name + OUTPUT]).output for name in heads}
        networks = [layers[name + NETWORK].output for name in self._last]
        self._count = networks[0].shape[1]
        self._trained = keras.Model(self.model.input, trained)

    def forward(self, batch: Batch, training: bool, fraction: tf.Tensor | float = 1.0) -> Outputs:
        if not training:
            return super().forward(batch, training, fraction)
        tensors, examples = {}, tf.shape(batch.weights)[0]
        for name, values in self._trained(self.network.packed_inputs(batch.inputs), training=True).items():
            output = self.network.output_of[name]
            if name in self._last:
                members = tensors[output + MEMBERS] = tf.reshape(values, (examples, self._count, *values.shape[1:]))
                values = self._last[name](tf.reduce_mean(members, axis=1))
            tensors[output] = values
        return Outputs(tensors, [])

    def loss(
        self, batch: Batch, outputs: Outputs, batch_size: Any, training: bool, totals: Tensors | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        if not training or self._count == 1:
            return super().loss(batch, outputs, batch_size, training, totals)
        tensors = {}
        for name, output in self.network.output_of.items():
            members = outputs.tensors[output + MEMBERS]
            tensors[output] = self._last[name](tf.reshape(members, (-1, *members.shape[2:])))
        repeated = map_batches(self._for_each_member, batch._replace(inputs={}))
        return super().loss(repeated, Outputs(tensors, []), batch_size * self._count, training, totals)

    def _for_each_member(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.stack([values] * self._count, axis=1), (-1, *values.shape[1:]))
