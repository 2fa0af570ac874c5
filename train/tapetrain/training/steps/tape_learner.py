"""The learner for a model with no train_step of its own. Its steps give the whole batch's update under any split."""

import math
from functools import cached_property, partial

from tapetrain.base import console
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.metrics.model_metrics import ModelMetrics
from tapetrain.program import split_check, stock_losses
from tapetrain.program.objective import Outputs
from tapetrain.program.overrides import StepCaller
from tapetrain.program.program import Program, sample_outputs
from tapetrain.program.trials import as_tensors
from tapetrain.settings import Settings
from tapetrain.training import execution
from tapetrain.training.steps import sparse
from tapetrain.training.steps.batch_loss import BatchLoss, CountedLoss, TwoPassLoss, WholeBatchLoss
from tapetrain.training.steps.batch_norm_uses import BatchNormUses
from tapetrain.training.steps.custom_steps import CustomTestStep
from tapetrain.training.steps.evaluation import EvaluationStep
from tapetrain.training.steps.exact_batch_norm import ExactBatchNormStep, KeptInputsStep
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.plain import PlainStep
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.synced_batch_norm import SyncedBatchNormStep, can_sync
from tapetrain.training.steps.tracing import takes_only_full_batches
from tapetrain.training.steps.two_pass import TwoPassStep
from tapetrain.training.steps.update import Update

MOST_EXACT_BATCH_NORMS = 4  # For batch_norm=auto. Each layer adds two passes to a step.
MOST_KEPT_BYTES = 2 * 10**9  # The limit on a batch's outputs and labels, where a first pass keeps them.
_CHEAP_BYTES = 2**28  # Up to this size they are also kept if the loss may need them, or a metric does.


class TapeLearner(Learner):
    update: Update

    def __init__(
        self,
        program: Program,
        update: Update,
        metrics: ModelMetrics,
        test_caller: StepCaller | None,
        loader: Loader,
        settings: Settings,
    ) -> None:
        super().__init__(program, update, metrics)
        assert program.objective
        self._objective = program.objective
        self._test_caller = test_caller
        self._examples = loader.examples
        self._settings = settings
        # Refuse an unsuitable model now, since running out of memory may split the batch later.
        if self._settings.batch_norm == "exact" and self._uses.obstacle:
            raise InputError(f"batch_norm=exact is not possible: {self._uses.obstacle}. Leave it out.")

    @property
    def batch_norms(self) -> list[keras.Layer]:
        return list(dict.fromkeys(self._uses.layers))

    @property
    def obstacle_to_exact_batch_norm(self) -> str | None:
        unseeded = (f"a second pass cannot repeat {function}" for function in self._effects.unseeded)
        return self._uses.obstacle or next(unseeded, None)

    @property
    def normalises_exactly(self) -> bool:
        if self._settings.batch_norm == "auto":
            return 0 < len(self.batch_norms) <= MOST_EXACT_BATCH_NORMS and not self.obstacle_to_exact_batch_norm
        return self._settings.batch_norm == "exact" and bool(self.batch_norms)

    def syncs_batch_norm(self, loader: Loader) -> bool:
        devices = self.devices
        if not execution.syncs_batch_norm(devices.hardware, loader.batching, devices.on_one_host, self._settings.xla):
            return False
        takes_a_first_pass = self._why_outputs_are_kept(loader) or self._counted(training=True)
        return not (loader.splits_by_shape or takes_a_first_pass) and can_sync(self._objective)

    def needs_full_batches(self, batching: Batching, training: bool) -> bool:
        def loss(batch: Batch) -> None:
            self._objective.loss(batch, self._objective.forward(batch, training), tf.shape(batch.weights)[0], training)

        if self._test_caller and not training:
            return takes_only_full_batches(partial(self._test_caller.test, fraction=1.0), self.program, batching)
        return not self._has_stock_losses_that_add_up and takes_only_full_batches(loss, self.program, batching)

    def for_training(self, loader: Loader) -> Step:
        loss = self._loss(loader, training=True)
        if not (loader.splits_batches and self.normalises_exactly):
            step = PlainStep(loss, self.update)
        elif self.syncs_batch_norm(loader):
            step = SyncedBatchNormStep(loss, self.update, self.batch_norms)
        elif shapes := self._uses.shapes_to_keep(loader):
            step = KeptInputsStep(loss, self.update, self._uses.layers, shapes)
        else:
            step = ExactBatchNormStep(loss, self.update, self._uses.layers)
        return TwoPassStep(step, loss, self.devices) if isinstance(loss, TwoPassLoss) else step

    def run_model(self, batch: Batch, training: bool) -> None:
        if self._test_caller and not training:
            self._test_caller.test(batch, 1.0)
        else:
            self._objective.forward(batch, training)

    def for_evaluation(self, loader: Loader) -> Step:
        if self._test_caller:
            return CustomTestStep(self._test_caller, self.metrics, self.update, loader.batching)
        loss = self._loss(loader, training=False)
        step = EvaluationStep(loss, self.update, loader.batching)
        return TwoPassStep(step, loss, self.devices) if isinstance(loss, TwoPassLoss) else step

    def describe(self, loader: Loader) -> str | None:
        if loader.splits_batches and self._settings.loss_scope == "example" and self._effects.loss_couples:
            return "the loss compares examples, but under loss_scope=example it sees each micro-batch alone"
        if reason := self._why_outputs_are_kept(loader):
            return f"{reason}, so a step takes a second pass; loss_scope overrides that"
        if loader.splits_batches and self._counted(training=True):
            return "the loss is a mean over the batch's labels or weights, so a first pass counts them"
        return None

    def inexact_because(self, loader: Loader) -> list[str]:
        if not loader.splits_batches:
            return []
        causes = list(self._effects.incurable)
        kept = self._why_outputs_are_kept(loader)
        if self._effects.loss_couples and not kept and self._settings.loss_scope != "example":
            causes.append("the loss needs the whole batch, but its outputs differ in size and cannot be kept")
        if kept and self._effects.unseeded:
            causes.append(f"the second pass cannot repeat {self._effects.unseeded[0]}; use keras.random")
        return causes

    def training_behaviour(self) -> list[float]:
        batch = as_tensors(self.program.sample)
        with tf.GradientTape() as tape:
            loss = self._objective.loss(batch, self._objective.forward(batch, True), len(batch.weights), True)[0]
        gradients = tape.gradient(loss, self.update.variables, unconnected_gradients="zero")
        return [float(loss), *(float(sparse.norm(tf.convert_to_tensor(gradient))) for gradient in gradients)]

    def check_traced(self) -> None:
        update = self.update
        if not update.reached:
            raise InputError("The loss depends on none of the model's trainable variables: every gradient is None.")
        if unreached := [weight.path for index, weight in enumerate(update.variables) if index not in update.reached]:
            console.warn(
                f"The loss does not depend on {console.some(unreached)}: with no gradient, they stay as they are."
            )

    def _loss(self, loader: Loader, training: bool) -> BatchLoss:
        repeats = training and self._settings.updates_per_batch > 1
        if loader.splits_batches:
            self._objective.summed_penalties = self._effects.summed_penalties
        if self._why_outputs_are_kept(loader):
            batch, outputs = self._sample
            # Validation and test data may have weights of another shape.
            batch = batch._replace(weights=tf.zeros((1, *loader.format.weights_shape)))
            update = self.update if training else None
            return WholeBatchLoss(self._objective, update, repeats, (batch, outputs), loader.batching)
        if loader.splits_batches and (counted := self._counted(training)):
            return CountedLoss(self._objective, training, repeats, counted)
        return BatchLoss(self._objective, training, repeats)

    def _why_outputs_are_kept(self, loader: Loader) -> str | None:
        if not loader.splits_batches or self._settings.loss_scope == "example":
            return None
        if self._settings.loss_scope == "auto" and self._is_known_to_add_up:
            return None
        size = self._kept_bytes(loader)
        if self._settings.loss_scope == "batch" or self._effects.loss_couples:
            if size is None and self._settings.loss_scope == "batch":
                raise InputError("loss_scope=batch needs outputs and labels of one size, and these examples differ.")
            if size is not None and size > MOST_KEPT_BYTES:
                raise InputError(
                    f"The loss needs the whole batch, whose outputs take {console.size(size)}; the limit is "
                    f"{console.size(MOST_KEPT_BYTES)}. Lower batch_size, or set loss_scope=example."
                )
            return None if size is None else "the loss needs the whole batch"
        if size is None or size > _CHEAP_BYTES:
            return None
        if self._may_couple:
            return "the loss gives one number for a batch"
        return "a metric needs the whole batch" if self._effects.metrics_couple else None

    def _kept_bytes(self, loader: Loader) -> int | None:
        """The size of what a first pass would keep of one batch. None if the examples' sizes vary."""
        examples = loader.examples
        network = self._objective.network
        columns = [*examples.labels.values(), *(examples.inputs.values() if self._objective.reads_inputs else ())]
        if examples.ragged and (any(column.ragged for column in columns) or network.outputs_vary):
            return None
        values = sum(math.prod(column.largest) for column in columns) + network.output_size
        return 4 * values * loader.batching.batch_size

    @property
    def _is_known_to_add_up(self) -> bool:
        return self.program.handling.has_known_code and self._has_stock_losses_that_add_up

    @property
    def _has_stock_losses_that_add_up(self) -> bool:
        losses = self._objective.losses.values()
        return bool(losses) and all(loss.stock and loss.stock not in stock_losses.OVER_THE_BATCH for loss in losses)

    @cached_property
    def _sample(self) -> tuple[Batch, Outputs]:
        return sample_outputs(self.program)

    @cached_property
    def _may_couple(self) -> bool:
        if self._has_stock_losses_that_add_up:
            return False
        try:
            return self._objective.may_couple(*self._sample)
        except Exception:  # A loss that is written for one batch size.
            return True

    @cached_property
    def _uses(self) -> BatchNormUses:
        return BatchNormUses.of(self._objective.network, self.update)

    def _counted(self, training: bool) -> list[str]:
        if not self.program.follows_fit:
            return []
        with blaming("The model or its loss cannot run on a batch"):
            return list(self._objective.counts(*self._sample, training))

    @cached_property
    def _effects(self) -> split_check.SplitEffects:
        if self._is_known_to_add_up:
            return split_check.SplitEffects()
        with self.metrics.set_aside():
            check = partial(split_check.effects_on_loss, self._objective, self.metrics)
            return split_check.on_as_many_as_fit(check, self.program.format, self._examples)
