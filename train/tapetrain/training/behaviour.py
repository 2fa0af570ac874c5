"""Describe a model by its layers' configs, and by what it computes, which also shows a change in its code."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tapetrain.base.job_files import checksum
from tapetrain.base.runtime import keras, tf
from tapetrain.checkpoints.identity import Config, HeadIdentity, ModelIdentity
from tapetrain.program.network import Network
from tapetrain.program.served_model import ServedModel
from tapetrain.program.trials import is_coarse, trial
from tapetrain.training.optimizers import Choice
from tapetrain.training.steps.learner import Learner
from tapetrain.training.trainer import Trainer

# Values that Keras makes up, and that depend on what else the process has built.
_NOT_DESCRIPTIVE = ("name", "seed")


def identity_of(trainer: Trainer, served: ServedModel, choice: Choice, file: Path | None) -> ModelIdentity:
    learner, scorer, best = trainer.learner, trainer.scorer, trainer.best
    model, objective, layers = served.model, learner.program.objective, learner.layers[1:]
    losses, heads = objective.losses if objective else {}, {}
    for name, head in scorer.heads.items():
        loss, weight = (losses[name].name, losses[name].weight) if name in losses else ("the model's own", 1.0)
        heads[name] = HeadIdentity(task=head.task, loss=loss, weight=weight, classes=list(head.classes))
    optimizer = _plain_values(choice.describe(learner.update.optimizers))
    return ModelIdentity(
        batch_size=trainer.runner.batching.batch_size,
        monitor=best.monitor,
        keep=best.keep,
        decay_steps=choice.schedule.decay_steps,
        metrics=list(scorer.directions(validates=False)),
        layers=[type(layer).__name__ for layer in layers],
        layer_configs=[_config_of(layer) for layer in layers],
        weights=[[*weight.shape, weight.trainable] for weight in model.weights],
        file=checksum(file) if file else None,
        heads=heads,
        loss_configs={name: _config_of(losses[name].keras_loss) if name in losses else {} for name in heads},
        optimizer={key: value for key, value in optimizer.items() if not key.startswith("name ")},
        behaviour={} if learner.program.handling.has_known_code else _behaviour(learner, served.network),
        coarse=is_coarse(model),
    )


def _behaviour(learner: Learner, network: Network) -> dict[str, list[float]]:
    """Outputs, loss and gradients under made-up weights, which are the same at every start of a run."""
    model, random = learner.program.model, np.random.RandomState(0)
    with learner.metrics.set_aside(), trial(model, learner.changeable_variables()):
        for variable in learner.update.saved_variables()["weights"] + learner.update.saved_variables()["other"]:
            shape, inputs = tuple(variable.shape), np.prod(variable.shape[:-1])
            values = random.normal(0, inputs**-0.5, shape) if inputs > 1 else random.uniform(0.1, 1, shape)
            if tf.as_dtype(variable.dtype).is_floating:
                variable.assign(tf.cast(values.astype(np.float32), variable.dtype))
            elif tf.as_dtype(variable.dtype).is_integer and not shape:  # A counter.
                variable.assign(0)
        found = {"outputs": _some_outputs(network)}
        learner.update.forward_state.seed(tf.constant(0, tf.int64), tf.constant(0, tf.int64))
        with suppress(Exception):  # A loss may be written for one batch size.
            found["training"] = np.nan_to_num(learner.training_behaviour()).tolist()
    return found


def _some_outputs(network: Network) -> list[float]:
    if network.is_random:
        return []
    flat = [np.asarray(output, np.float32).ravel()[:16] for output in network.predict(network.sample).values()]
    return np.nan_to_num(np.concatenate(flat)).tolist()


def _config_of(owner: keras.Layer | Any) -> Config:
    """The plain values in the config of a layer or a loss."""
    try:
        config = owner.get_config()
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return {}
    penalties = [key for key, value in config.items() if key.endswith("_regularizer") and isinstance(value, dict)]
    return _plain_values(config | {key: str(config[key].get("config")) for key in penalties})


def _plain_values(config: Config) -> Config:
    return {k: v for k, v in config.items() if k not in _NOT_DESCRIPTIVE and isinstance(v, str | int | float | None)}
