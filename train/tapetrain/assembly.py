"""Put a run together from its model's source, its data and its settings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras
from tapetrain.base.user_code import UsersCode
from tapetrain.checkpoints import identity, stages
from tapetrain.checkpoints.checkpoint import Architecture, RunDescription, TrackedRun
from tapetrain.checkpoints.starting_point import StartingPoint
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.augmentation import augmentation_of
from tapetrain.data.streaming.batching import Batching, plan_batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import cudnn, tokens
from tapetrain.metrics.scorer import Scorer
from tapetrain.program import loading, metric_setup
from tapetrain.program.model_setup import build_program
from tapetrain.program.model_source import ModelSource
from tapetrain.program.overrides import overrides
from tapetrain.program.program import Program
from tapetrain.program.served_model import served_model
from tapetrain.run import Run
from tapetrain.settings import Choices, Settings
from tapetrain.training import behaviour, callbacks, optimizers, resuming
from tapetrain.training.devices import Devices, find_devices
from tapetrain.training.execution import ModelFacts, copies_stay_on_device, micro_batch_limits
from tapetrain.training.exported_weights import ExportedWeights
from tapetrain.training.hooks import BestEpoch, Plateau
from tapetrain.training.model_facts import facts_of
from tapetrain.training.monitoring import check_computable
from tapetrain.training.runner import Runner
from tapetrain.training.steps.custom_learner import CustomStepLearner, find_test_logs, step_caller_for
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.tape_learner import TapeLearner
from tapetrain.training.steps.update import Update
from tapetrain.training.trainer import Trainer


@dataclass
class Assembly:
    source: ModelSource
    code: UsersCode
    data: Data
    settings: Settings
    choices: Choices  # The settings that the job filled in.
    cluster: Cluster
    start: StartingPoint
    tracked_as: TrackedRun | None

    @cudnn.with_any_mask()
    def assemble(self) -> Run:
        data, settings, start = self.data, self.settings, self.start
        devices = find_devices(self.cluster, model_is_built=isinstance(self.code.model, keras.Model))
        batching = plan_batching(settings, len(data.train), devices.replicas, shards=data.train.shard_sizes)
        timing = stages.timing(settings, batching, start.checkpoint)
        with _building_on(devices):
            built, program = build_program(self.source, data, settings, batching, resumes=bool(start.checkpoint))
            optimizer = optimizers.choose(program.model, settings, timing)
            loader, augment = self._loader(program, batching, devices)
            learner, scorer = self._learner_and_scorer(program, optimizer, loader, devices)
            solver = built.solver(program.format.heads)
            served = served_model(program, built.card, data, settings, solver.refits)
        with _building_on(devices), learner.optimizer_attached():
            facts = facts_of(learner, loader)
        loader = self._fitted_to_memory(loader, learner, facts)
        trainer = self._trainer(learner, scorer, optimizer, loader, facts, timing.stage.epoch, solver.least_gain)
        with learner.optimizer_attached():
            model = behaviour.identity_of(trainer, served, optimizer, start.keras_file)
        description = RunDescription(
            data=identity.DataIdentity.of(settings, data.splits, self.code, self.source.name),
            model=model.model_copy(update={"augment": augment}),
            findings=data.findings,
            checksums=data.checksums,
            epochs=settings.epochs,
            recipe=self.choices,
            stage=timing.stage,
            reads_tables_literally=start.reads_tables_literally,
            keeps_the_saved_models_recipe=start.keeps_the_saved_models_recipe,
            architecture=Architecture(config=built.config, padded=built.card.padded) if built.config else None,
            tracked_as=self.tracked_as,
        )
        if start.checkpoint:
            resuming.resume(trainer, description, start.checkpoint, start.folder.path, optimizer, settings)
        else:
            trainer.compete_with(solver.solve(settings))
        return Run(trainer, data, settings, served, description, start.folder, solver, self.source.needs)

    def _loader(
        self, program: Program, batching: Batching, devices: Devices
    ) -> tuple[Loader, identity.AugmentIdentity | None]:
        augmentation, augment = augmentation_of(self.settings.augment, self.code, self.settings.seed), None
        if augmentation:
            results = augmentation.try_out(program.format, self.data.train)
            augment = identity.AugmentIdentity(name=augmentation.name, results=results)
        cores = devices.hardware.cores
        return Loader(self.data.train, program.format, self.data.order, batching, augmentation, cores), augment

    def _learner_and_scorer(
        self, program: Program, choice: optimizers.Choice, loader: Loader, devices: Devices
    ) -> tuple[Learner, Scorer]:
        settings, evaluates = self.settings, len(self.data.splits) > 1
        with keras_compat.with_optimizer(program.model, choice.optimizer):
            if program.objective is None:
                _refuse_settings_of_the_jobs_step(settings)
                metrics = metric_setup.model_metrics_of(program)
                learner = CustomStepLearner(program, metrics, loader, devices, settings.seed, evaluates)
                choice.check_applies_to(learner.update.optimizers, settings)
                return learner, Scorer(program.format.heads, {}, metrics)
            scorer, test_step = metric_setup.scorer_for(program, settings), None
            if evaluates and overrides(program.model, "test_step"):
                test_step = step_caller_for(program, loader, "test_step")
                find_test_logs(test_step, program, scorer.own, loader)
            update = Update(program.model, choice.optimizer, devices, settings.seed, scorer.own.variables)
            return TapeLearner(program, update, scorer.own, test_step, loader, settings), scorer

    def _fitted_to_memory(self, loader: Loader, learner: Learner, facts: ModelFacts) -> Loader:
        """Bound an automatic micro-batch by the memory. A batch stays whole if it fits and a split would change it."""
        network, devices, examples = learner.program.network, learner.devices, loader.examples
        example_bytes = examples.example_bytes + (4 * network.output_size if network else 0)

        def within(limit: int) -> Loader:
            limit = min(limit, self.start.micro_batch_limit or limit)
            batching = plan_batching(self.settings, len(examples), devices.replicas, limit, examples.shard_sizes)
            return replace(loader, batching=batching)

        if network and network.rows:
            return loader
        usual, largest = map(within, micro_batch_limits(devices.hardware, facts, example_bytes))
        with learner.scope():
            if largest.splits_batches or not usual.splits_batches:
                return usual
            normalises = self.settings.batch_norm == "auto" and learner.batch_norms
            return largest if normalises or learner.inexact_because(usual) else usual

    def _trainer(
        self,
        learner: Learner,
        scorer: Scorer,
        choice: optimizers.Choice,
        loader: Loader,
        facts: ModelFacts,
        first_epoch: int,
        least_gain: float,
    ) -> Trainer:
        settings, splits, cluster = self.settings, self.data.splits, self.cluster
        validates = "validation" in splits
        optimizer = choice.optimizer if choice.is_among(learner.update.optimizers) else None
        given = loading.callbacks(settings.callbacks, self.code)
        given = callbacks.checked(given, optimizer, scorer.log_directions(validates))
        on_device = copies_stay_on_device(learner.devices.hardware, facts, learner.devices.on_one_host)
        exported = ExportedWeights(learner, loader, settings, validates, has_callbacks=bool(given))
        snapshot, directions = partial(exported.snapshot, on_device), scorer.directions(validates)
        best = BestEpoch(snapshot, settings, directions, exported.keep, first_epoch, least_gain)
        check_computable(best.monitor, scorer.heads, self.data)
        with learner.optimizer_attached():
            every_step = callbacks.has_hooks(given, callbacks.STEP_HOOKS)
            every_test_step = callbacks.has_hooks(given, callbacks.TEST_STEP_HOOKS)
            runner = Runner(learner, facts, loader, scorer, cluster, settings, every_step, every_test_step)
            runner.check_full_batches(splits)
        plateau = Plateau(choice.schedule.plateau_factor, best) if settings.lr_schedule == "plateau" else None
        params = {"verbose": 0, "epochs": settings.epochs, "steps": loader.batching.steps_per_epoch}
        called = callbacks.KerasCallbacks(given, learner, scorer, runner.added_up, cluster, params) if given else None
        return Trainer(
            learner, runner, scorer, best, exported, plateau, called, splits, settings.epochs, cluster, on_device
        )


@contextmanager
def _building_on(devices: Devices) -> Iterator[None]:
    # A user's own tf.function keeps its first trace, so that one must check its tokens too.
    with devices.scope(), tokens.checked() if devices.hardware.gpu else nullcontext():
        yield


def _refuse_settings_of_the_jobs_step(settings: Settings) -> None:
    unsuitable = {
        "metrics": settings.metrics is not None,
        "batch_norm=exact": settings.batch_norm == "exact",
        "loss_scope": settings.loss_scope != "auto",
    }
    if given := [name for name, is_given in unsuitable.items() if is_given]:
        raise InputError(f"The model has its own train_step, so {given[0]} cannot apply. Leave it out.")
