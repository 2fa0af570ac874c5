"""The evaluation step: compute the loss and the metrics, and update no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.packs import Place
from tapetrain.program.objective import Result
from tapetrain.training.steps.custom_update import CustomUpdate
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.update import Update


class EvaluationStep(Step):
    def __init__(
        self, loss: Callable[[Batch, Place], Result | None], update: Update | CustomUpdate, batching: Batching
    ) -> None:
        self.loss = loss
        self.forward_state = update.forward_state
        self._devices = update.devices
        self._batches = batching.steps_per_epoch

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> Result | None:
        with self.same_forward_pass(batch, place):
            return self.loss(batch, place)

    @contextmanager
    def same_forward_pass(self, batch: Batch, place: Place) -> Iterator[None]:
        # A model that samples outside training too, as a VAE does, draws the same numbers after every epoch.
        self.forward_state.seed(-1 - place.step % self._batches, place.number)
        yield

    def apply(self) -> tf.Tensor:
        self._devices.run(self.forward_state.keep)
        return tf.constant(True)

    def discard(self) -> None:
        self._devices.run(self.forward_state.roll_back)
