"""Give a step one more pass, in which its loss looks at the whole batch."""

from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Place
from tapetrain.program.objective import Result
from tapetrain.training.devices import Devices
from tapetrain.training.steps.batch_loss import TwoPassLoss
from tapetrain.training.steps.evaluation import EvaluationStep
from tapetrain.training.steps.plain import PlainStep
from tapetrain.training.steps.step import Step


class TwoPassStep(Step):
    def __init__(self, inner: PlainStep | EvaluationStep, loss: TwoPassLoss, devices: Devices) -> None:
        self._inner, self._loss, self._devices = inner, loss, devices
        self._extra_pass = inner.scored_pass
        self.passes, self.scored_pass = inner.passes + 1, inner.scored_pass + 1
        self.suits_xla = loss.suits_xla

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> Result | None:
        if pass_index != self._extra_pass:
            return self._inner.accumulate(batch, place, pass_index - (pass_index > self._extra_pass))
        with self._inner.same_forward_pass(batch, place):
            self._loss.look(batch, place)
        return None

    def end_pass(self, pass_index: int) -> None:
        if pass_index == self._extra_pass:
            self._devices.run(self._inner.forward_state.roll_back)  # The next pass moves the statistics again.
            self._devices.run(self._loss.settle)
        else:
            self._inner.end_pass(pass_index - (pass_index > self._extra_pass))

    def apply(self) -> tf.Tensor:
        self._devices.run(self._loss.clear)
        return self._inner.apply()

    def discard(self) -> None:
        self._devices.run(self._loss.clear)
        self._inner.discard()
