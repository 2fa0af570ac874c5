"""The plain step: sum the gradients of a batch's micro-batches, then update the weights once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Place
from tapetrain.program.objective import Result
from tapetrain.training.steps.batch_loss import BatchLoss
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.update import Update


class PlainStep(Step):
    def __init__(self, loss: BatchLoss, update: Update) -> None:
        self.loss, self.update, self.forward_state = loss, update, update.forward_state

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> Result | None:
        self.forward_state.begin(place)
        return self.add_gradients(batch, place)[0]

    def add_gradients(self, batch: Batch, place: Place, also_of: Any = ()) -> tuple[Result, Any]:
        """Add the micro-batch's gradients to the sums. Return its result and the gradients of `also_of`."""
        with tf.GradientTape() as tape:
            tape.watch(also_of)
            # The loss is divided by the size of the whole batch, so the micro-batches' gradients just add up.
            result = self.loss(batch, place)
            scaled_loss = self.update.loss_scale.scale(result.loss)
        gradients, others = tape.gradient(scaled_loss, (self.update.variables, also_of))
        self.update.add(gradients, result.loss)
        return result, others

    @contextmanager
    def same_forward_pass(self, batch: Batch, place: Place) -> Iterator[None]:
        """Make a forward pass in this context draw the same random numbers as the one in `accumulate`."""
        self.forward_state.seed(place.step, place.number)
        yield

    def apply(self) -> tf.Tensor:
        return self.update.apply()

    def discard(self) -> None:
        self.update.discard()
