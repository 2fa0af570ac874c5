"""Put a run together from the data and the settings."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras
from tapetrain.base.user_code import UsersCode
from tapetrain.builtin.first_weights import FirstWeights
from tapetrain.builtin.model import Architecture, BuiltIn
from tapetrain.builtin.recipe import Choices
from tapetrain.checkpoints import identity, stages
from tapetrain.checkpoints.checkpoint import RunDescription
from tapetrain.checkpoints.starting_point import StartingPoint
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.augmentation import augmentation_of
from tapetrain.data.streaming.batching import Batching, plan_batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import cudnn, tokens
from tapetrain.metrics.scorer import Scorer
from tapetrain.program import loading, metric_setup
from tapetrain.program.model_card import KnownHead, ModelCard
from tapetrain.program.model_setup import build_program
from tapetrain.program.overrides import overrides
from tapetrain.program.program import Program
from tapetrain.program.quantiles import Quantiles
from tapetrain.program.served_model import ServedModel, with_parts
from tapetrain.run import Run
from tapetrain.settings import Settings
from tapetrain.training import behaviour, callbacks, optimizers, resuming
from tapetrain.training.devices import Devices, find_devices
from tapetrain.training.execution import ModelFacts, copies_stay_on_device, micro_batch_limits
from tapetrain.training.hooks import BestEpoch, Hook, Plateau
from tapetrain.training.model_facts import facts_of
from tapetrain.training.monitoring import check_computable
from tapetrain.training.runner import Runner
from tapetrain.training.steps.custom_learner import CustomStepLearner, find_test_logs, step_caller_for
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.tape_learner import TapeLearner
from tapetrain.training.steps.update import Update
from tapetrain.training.trainer import Trainer


@cudnn.with_any_mask()
def assemble(
    code: UsersCode, data: Data, settings: Settings, choices: Choices, cluster: Cluster, start: StartingPoint
) -> Run:
    devices = find_devices(cluster.hosts, model_is_built=isinstance(code.model, keras.Model))
    batching = plan_batching(settings, len(data.train), devices.replicas, shards=data.train.shard_sizes)
    timing = stages.timing(settings, batching, start.checkpoint)
    # A user's own tf.function keeps its first trace, so that one must check its tokens too.
    checking_tokens = tokens.checked if devices.hardware.gpu else nullcontext
    with devices.scope(), checking_tokens():
        program = _program(code, data, settings, batching, start)
        if program.objective and program.follows_fit:
            program.objective.validate_without_class_weights()
        choice = optimizers.choose(program.model, settings, timing)
        augmentation, augment = augmentation_of(settings.augment, code, settings.seed), None
        if augmentation:
            results = augmentation.try_out(program.format, data.train)
            augment = identity.AugmentIdentity(name=augmentation.name, results=results)
        loader = Loader(data.train, program.format, data.order, batching, augmentation, devices.hardware.cores)
        with keras_compat.with_optimizer(program.model, choice.optimizer):
            learner, scorer = _learner_and_scorer(program, choice, loader, len(data.splits) > 1, devices, settings)
        built_here = bool(code.built_in_model(settings.model))
        first_weights = FirstWeights(program.model, data, program.format.heads) if built_here else None
        served = _served(program, data, bool(first_weights and first_weights.learns_from_the_held_out))
    served = replace(served, quantiles=_quantiles(served, data, settings))
    with learner.scope(), checking_tokens():
        facts = facts_of(learner, loader)
    loader = _fitted_to_memory(loader, learner, facts, settings, start.micro_batch_limit)
    given = loading.callbacks(settings.callbacks, code)
    validation, optimizer = data.splits.get("validation"), choice.optimizer
    known = scorer.log_directions(validation is not None)
    keras_callbacks = callbacks.checked(given, optimizer if choice.is_among(learner.update.optimizers) else None, known)
    # As under `fit`, the last weights are exported where callbacks, an average or the user's own step decide them.
    follows_fit = not program.built_in and (keras_callbacks or learner.averages_weights)
    keeps_best = bool(validation and program.objective and not follows_fit)
    directions = scorer.directions(validation is not None)
    stays_on_device = copies_stay_on_device(devices.hardware, facts, devices.on_one_host)
    best = BestEpoch(
        partial(_weights_to_export, learner, stays_on_device), settings, directions, keeps_best, timing.stage.epoch
    )
    check_computable(best.monitor, scorer.heads, data)
    with learner.optimizer_attached():
        every_step = callbacks.has_hooks(keras_callbacks, callbacks.STEP_HOOKS)
        every_test_step = callbacks.has_hooks(keras_callbacks, callbacks.TEST_STEP_HOOKS)
        runner = Runner(learner, facts, loader, scorer, cluster, settings, every_step, every_test_step)
        runner.check_full_batches(data.splits)
        model = behaviour.identity_of(learner, served, scorer, best, choice, batching.batch_size, start.keras_file)
    hooks: list[Hook] = [Plateau(choice.schedule.plateau_factor, best)] if settings.lr_schedule == "plateau" else []
    if keras_callbacks:
        params = {"verbose": 0, "epochs": settings.epochs, "steps": batching.steps_per_epoch}
        hooks.append(callbacks.KerasCallbacks(keras_callbacks, learner, scorer, runner.added_up, cluster, params))
    description = RunDescription(
        data=identity.DataIdentity.of(settings, data.order.shuffle, data.splits, code),
        model=model.model_copy(update={"augment": augment}),
        findings=data.findings,
        checksums=data.checksums,
        epochs=settings.epochs,
        recipe=choices,
        stage=timing.stage,
        architecture=Architecture.of(BuiltIn(program.model, served.card.padded)) if built_here else None,
    )
    trainer = Trainer(learner, runner, scorer, best, hooks, validation, settings.epochs, cluster)
    if first_weights:
        best.least_gain = first_weights.least_gain
    if first_weights and program.rules and start.is_fresh:
        with console.progress("Fitting the simple rules"):
            class_weights = settings.per_head("class_weight", scorer.heads)
            trainer.compete_with(first_weights.set(program.rules, class_weights, settings.seed))
    if start.checkpoint:
        resuming.resume(
            trainer, description, start.checkpoint, start.folder.path, continuing=settings.resume == "continue"
        )
        resuming.check_goes_on_learning(trainer, description, start.checkpoint.run, choice, settings)
    return Run(
        trainer, data, settings, served, description, start.folder, first_weights, stays_on_device, trainer.state.steps
    )


def _program(code: UsersCode, data: Data, settings: Settings, batching: Batching, start: StartingPoint) -> Program:
    if code.built_in_model(settings.model):
        return build_program(partial(start.built_in_model, data, settings=settings), data, settings, batching)
    return build_program(start.keras_file or code, data, settings, batching)


def _learner_and_scorer(
    program: Program, choice: optimizers.Choice, loader: Loader, tests: bool, devices: Devices, settings: Settings
) -> tuple[Learner, Scorer]:
    """`tests` tells that there is validation or test data."""
    if program.objective is None:
        unsuitable = {
            "metrics": settings.metrics is not None,
            "batch_norm=exact": settings.batch_norm == "exact",
            "loss_scope": settings.loss_scope != "auto",
        }
        if given := [name for name, is_given in unsuitable.items() if is_given]:
            raise InputError(f"The model has its own train_step, so {given[0]} cannot apply. Leave it out.")
        metrics = metric_setup.model_metrics_of(program)
        learner = CustomStepLearner(program, metrics, loader, devices, settings.seed, tests)
        choice.check_applies_to(learner.update.optimizers, settings)
        return learner, Scorer(program.format.heads, {}, metrics)
    scorer, test_step = metric_setup.scorer_for(program, settings), None
    if tests and overrides(program.model, "test_step"):
        test_step = step_caller_for(program, loader, "test_step")
        find_test_logs(test_step, program, scorer.own, loader)
    update = Update(program.model, choice.optimizer, devices, settings.seed, scorer.own.variables)
    return TapeLearner(program, update, scorer.own, test_step, loader, settings), scorer


def _weights_to_export(learner: Learner, on_device: bool) -> list[Any]:
    weights = learner.weights_to_export()
    return weights if on_device else list(map(np.asarray, weights))


def _served(program: Program, data: Data, learns_from_held_out: bool) -> ServedModel:
    trained = data.findings.trained_with_held_out if learns_from_held_out else data.findings.trained
    if network := program.network:
        heads = {network.output_of[name]: output.head for name, output in program.outputs.items()}
        known = {
            output: KnownHead(task=head.task, classes=list(head.classes), form=head.form)
            for output, head in heads.items()
            if head.task != "other"
        }
        inputs = {name: described for name, described in data.inputs.items() if described.columns or described.missing}
        padded = program.format.padding is not None
        card = ModelCard(built_in=program.built_in, padded=padded, heads=known, inputs=inputs)
        ranges = data.statistics["train"].ranges
        least = {name: ranges[name][0] for name in ranges if "int" in data.inputs[name].dtype}
        return ServedModel(program.model, network, program.outputs, card=card, least_values=least, trained=trained)
    return replace(with_parts(program.model, data.inputs, program.sample.inputs), trained=trained)


def _quantiles(served: ServedModel, data: Data, settings: Settings) -> dict[str, Quantiles]:
    if not settings.quantiles:
        return {}
    heads = [output.head for output in served.heads.values() if output.head.task == "regression"]
    if not heads:
        raise InputError("quantiles is set, but no head is a regression. Leave it out, or set task=regression.")
    if "validation" not in data.splits:
        console.warn("With no validation data, the quantiles come from the training errors, and may be too narrow.")
    return {head.name: Quantiles(head, settings.quantiles, data.inputs) for head in heads}


def _fitted_to_memory(
    loader: Loader, learner: Learner, facts: ModelFacts, settings: Settings, known_limit: int | None
) -> Loader:
    """Bound an automatic micro-batch by the memory, but keep a batch whole if it fits and a split would change it."""
    network, devices, examples = learner.program.network, learner.devices, loader.examples
    example_bytes = examples.example_bytes + (4 * network.output_size if network else 0)

    def within(limit: int) -> Loader:
        batching = plan_batching(
            settings, len(examples), devices.replicas, min(limit, known_limit or limit), examples.shard_sizes
        )
        return replace(loader, batching=batching)

    if network and network.rows:
        return loader
    usual, largest = map(within, micro_batch_limits(devices.hardware, facts, example_bytes))
    with learner.scope():
        if largest.splits_batches or not usual.splits_batches:
            return usual
        normalises = settings.batch_norm == "auto" and learner.batch_norms
        return largest if normalises or learner.inexact_because(usual) else usual
