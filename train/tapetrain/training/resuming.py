"""Set a trainer back to where its checkpoint stood, if that is of the same run and there is more to learn."""

from dataclasses import replace
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.checkpoints import identity
from tapetrain.checkpoints.checkpoint import Checkpoint, RunDescription
from tapetrain.settings import Settings
from tapetrain.training import optimizers
from tapetrain.training.trainer import Trainer


def resume(
    trainer: Trainer,
    description: RunDescription,
    saved: Checkpoint,
    folder: Path,
    choice: optimizers.Choice,
    settings: Settings,
) -> None:
    was, now = saved.run.model, description.model
    new_stage = saved.run.stage != description.stage
    compared = was.model_copy(update={"decay_steps": now.decay_steps}) if new_stage else was
    identity.check_same_model(compared, now, folder, continuing=settings.resume == "continue")
    state, variables = saved.state, saved.variables
    if was.optimizer.get("learning_rate") != now.optimizer.get("learning_rate"):
        variables = variables | {"learning_rate": []}
    if new_stage:
        state = state.model_copy(update={"stop_training": False})
    if was.batch_size != now.batch_size and state.step_in_epoch:
        console.say(f"Epoch {state.epoch + 1} starts again, with the new batch_size.")
        state = state.model_copy(update={"begun": (-1, -1)})
        state.start_next_epoch(trainer.scorer.empty())
    trainer.restore(replace(saved, state=state, variables=variables))
    _check_goes_on_learning(trainer, description, saved.run, choice, settings)


def _check_goes_on_learning(
    trainer: Trainer, now: RunDescription, was: RunDescription, choice: optimizers.Choice, settings: Settings
) -> None:
    """Refuse a resume whose new settings would change no weight, and yet stand in the results."""
    state = trainer.state
    changes = identity.differences([*was.data.compared_with(now.data), *was.model.compared_with(now.model)], False)
    if trainer.is_finished:
        if changes:
            raise InputError(
                f"The run has ended, so this would change nothing: {changes}. To continue it, raise epochs, and "
                "patience if that stopped it. To start afresh, set resume=never."
            )
        return
    last_step = state.steps + (trainer.epochs - state.epoch) * trainer.runner.batching.steps_per_epoch
    extended = was.epochs is not None and trainer.epochs > was.epochs
    follows_the_schedule = choice.is_among(trainer.learner.update.optimizers)
    if extended and follows_the_schedule and choice.schedule.has_ended(state.steps, last_step):
        cure = "give a learning_rate in place of the model's schedule"
        if settings.decay_steps:
            cure = "leave decay_steps out"
        raise InputError(
            f"The learning rate's schedule has reached 0 by step {state.steps:,}, so more epochs would learn nothing. "
            f"Set resume=continue, and {cure}."
        )
