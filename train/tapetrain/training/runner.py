"""The runner traces the steps as the execution plan says, and adapts them if memory runs out or XLA refuses."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from tapetrain import keras_compat
from tapetrain.base import console, signals
from tapetrain.base.errors import InputError, JobError, blaming
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import bfloat16, tokens
from tapetrain.kernels.compiled_layers import CompiledLayers
from tapetrain.kernels.fused_layers import fused
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.network import stateful_layers
from tapetrain.settings import Settings
from tapetrain.training.execution import ExecutionPlan, ModelFacts, Workload, plan_execution
from tapetrain.training.graph_loop import CallOptions, NotCompilable
from tapetrain.training.host_stage import HostStage
from tapetrain.training.splitting import checked_split
from tapetrain.training.step_runner import OutOfMemory, StepRunner
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.tracing import short_batch_refusal

# What to call before and after each step of an evaluation.
Listener = tuple[Callable[[int], None], Callable[[int, MetricSums], None]]


class Runner:
    def __init__(
        self,
        learner: Learner,
        facts: ModelFacts,
        loader: Loader,
        scorer: Scorer,
        cluster: Cluster,
        settings: Settings,
        every_step: bool,
        every_test_step: bool,
    ) -> None:
        """`every_step` and `every_test_step` tell that a hook needs to see each step, and so each is a call."""
        self._learner, self.loader, self._scorer = learner, loader, scorer
        self._model, self._devices, self._cluster = learner.program.model, learner.devices, cluster
        self._every_step, self._every_test_step = every_step, every_test_step
        self.facts, self._may_halve = facts, settings.micro_batch_size == "auto"
        self._evaluations: dict[str, tuple[StepRunner, Iterator[int]]] = {}
        self._settings, self._of_full_batches = settings, set[str]()
        if keras_compat.is_deterministic():  # The user's own code may have asked TensorFlow for that.
            self._settings = settings.model_copy(update={"deterministic": "true"})
        with self._devices.scope():
            self._compilable = CompiledLayers(learner.layers)
        self.split_note = self._checked_split()
        self.training = self._traced_for_training()
        learner.check_traced()

    @property
    def batching(self) -> Batching:
        return self.loader.batching

    def describe_step(self) -> str | None:
        return self._learner.describe(self.loader)

    def describe_devices(self) -> str:
        return self._devices.description + (", with XLA" if self.training.xla else "")

    def check_full_batches(self, splits: dict[str, Examples]) -> None:
        """Refuse a last, shorter batch that the model's code cannot take. Evaluation drops one only if it must."""
        for split, examples in splits.items():
            batching = self.batching if split == "train" else self.loader.for_evaluation(examples).batching
            with self._learner.scope():
                if not (self._is_stateful or self._learner.needs_full_batches(batching, training=split == "train")):
                    continue
            if batching.short_batch and not self.batching.drop_remainder:
                raise short_batch_refusal(batching, split)
            self._of_full_batches.add(split)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Prepare the first step on another core meanwhile. A failure is left for that step to meet and explain."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.training.loop.warm_up)
            yield

    def train(self, state: TrainState, roll_back: Callable[[], None]) -> Iterator[None]:
        """Run the rest of the epoch, and yield now and then, always between two steps."""
        while True:
            try:
                self._learner.keep()  # A hook, or a restore, may have changed the variables.
                clock = time.monotonic()
                for applied in self.training.run(state.epoch, state.step_in_epoch, state.sums):
                    self._compilable.check_tokens()
                    state.count_steps(applied)
                    state.epoch_seconds += (now := time.monotonic()) - clock
                    state.epoch_waited += self.training.take_time_waited()
                    clock = now
                    yield
                return
            except (OutOfMemory, NotCompilable) as trouble:
                if not self.training.pass_by_pass:  # The failed call may have held whole steps, or half an update.
                    roll_back()
                self.loader = self._adapted(self.training, self.loader, trouble)
                if isinstance(trouble, OutOfMemory):
                    self._say_how_it_goes_on()
                    state.micro_batch_limit = self.batching.micro_batch_size
                self.training = self._traced_for_training()

    def evaluate(self, split: str, examples: Examples, listeners: Sequence[Listener] = ()) -> MetricSums:
        loader = self.loader.for_evaluation(examples, drop_remainder=split in self._of_full_batches)
        shown = [0, 0]  # How many steps the listeners have seen begin and end; a retry starts from the first.
        while True:
            if split not in self._evaluations:
                traced = self._traced_for_evaluation(loader, split)
                self._evaluations[split] = traced, count()  # Every epoch of the stream has the same order.
            evaluation, epochs = self._evaluations[split]
            try:
                with (
                    self._scorer.own.set_aside(),
                    console.progress(split.title(), loader.batching.steps_per_epoch, "batches") as bar,
                ):
                    return self._evaluated(evaluation, next(epochs), listeners, shown, bar)
            except (OutOfMemory, NotCompilable) as trouble:
                del self._evaluations[split]
                loader = self._adapted(evaluation, loader, trouble)
                if isinstance(trouble, OutOfMemory):
                    size = loader.batching.micro_batch_size
                    console.say(f"Out of memory in {split}: going on with micro-batches of {size:,}.")

    def _evaluated(
        self, evaluation: StepRunner, epoch: int, listeners: Sequence[Listener], shown: list[int], bar: console.Progress
    ) -> MetricSums:
        sums = self._scorer.empty()
        self._scorer.own.reset()
        steps = evaluation.run(epoch, 0, sums)
        while bar.done < bar.total:
            for before, _ in listeners if bar.done >= shown[0] else ():
                before(bar.done)
            shown[0] = max(shown[0], bar.done + 1)
            if evaluation.pass_by_pass or not bar.done:
                self._learner.keep()
            bar.advance(len(next(steps)))
            self._compilable.check_tokens()
            for _, after in listeners if bar.done > shown[1] else ():
                after(bar.done - 1, sums)
            shown[1] = max(shown[1], bar.done)
            self.stop_if_signalled()
        return self.added_up(sums)

    def added_up(self, sums: MetricSums) -> MetricSums:
        """The sums of all hosts, with those of the model's own metrics."""
        for runner in self._step_runners:
            runner.counter.wait()
        own = replace(sums, model_metrics=self._scorer.own.read())
        return MetricSums.from_arrays(self._cluster.add_up(own.arrays()))

    def stop_if_signalled(self) -> None:
        if number := max(self._cluster.gather(signals.received() or 0)):
            raise signals.Stopped(number)

    def close(self) -> None:
        """Stop reading ahead."""
        for runner in self._step_runners:
            runner.close()

    @property
    def _step_runners(self) -> list[StepRunner]:
        return [self.training, *(evaluation for evaluation, _ in self._evaluations.values())]

    def _checked_split(self) -> str | None:
        with self._learner.scope():
            return checked_split(self._learner, self.loader, self._cluster, self._settings)

    def _say_how_it_goes_on(self) -> None:
        try:
            note = self._checked_split()
        except InputError as refusal:
            raise JobError(f"The device ran out of memory. {refusal}") from None
        console.say(f"Out of memory: going on with {self.batching}{f'; {note}' if note else ''}.")

    def _traced_for_training(self) -> StepRunner:
        loader, batching = self.loader, self.loader.batching
        with self._learner.scope():
            step = self._learner.for_training(loader)
        plan = self._plan(step, loader, self._likely_epochs, training=True)
        accumulates = loader.splits_batches or self._devices.replicas > 1 or self._every_step
        has_one_shape = not loader.examples.ragged and batching.even and batching.replicas == 1 and step.passes == 1
        with self._learner.tracing_training(accumulates, plan.xla != "none", batching if has_one_shape else None):
            return self._traced(step, loader, plan, training=True)

    def _traced_for_evaluation(self, loader: Loader, split: str) -> StepRunner:
        with self._learner.scope():
            step = self._learner.for_evaluation(loader)
        epochs = self._likely_epochs if split.startswith("validation") else 1
        return self._traced(step, loader, self._plan(step, loader, epochs, training=False), training=False)

    @property
    def _likely_epochs(self) -> int:
        epochs, patience = self._settings.epochs, self._settings.patience
        return epochs if patience is None else min(epochs, 3 * (patience + 1))

    def _plan(self, step: Step, loader: Loader, epochs: int, training: bool) -> ExecutionPlan:
        work = Workload(
            batching=loader.batching,
            example_bytes=loader.examples.example_bytes,
            epochs=epochs,
            training=training,
            passes=step.passes,
            shapes="many" if loader.splits_by_shape else "padded" if loader.examples.ragged else "one",
            step_suits_xla=step.suits_xla,
        )
        return plan_execution(self._devices.hardware, self.facts, work, self._settings)

    def _traced(self, step: Step, loader: Loader, plan: ExecutionPlan, training: bool) -> StepRunner:
        loader = loader.with_halves_as_stored()
        options = CallOptions(
            one_step_per_call=self._every_step if training else self._every_test_step,
            static_sizes=self._learner.program.follows_fit or self._is_stateful,
            kernels=partial(self._with_kernels, plan),
        )
        with blaming("The model or its loss cannot run on a batch"), self._learner.tracing_model():
            with self._learner.scope():
                host_stage = None if plan.xla == "none" else HostStage.of(self._learner, loader.format, training)
            return StepRunner(step, loader, plan, host_stage, self._scorer, self._devices, self._cluster, options)

    @contextmanager
    def _with_kernels(self, plan: ExecutionPlan, compiled: bool) -> Iterator[None]:
        layers = self._learner.layers
        with ExitStack() as stack:
            if plan.bfloat16:
                stack.enter_context(bfloat16.convolutions(layers))
            if compiled:
                stack.enter_context(self._compilable.traced())
            else:
                stack.enter_context(fused(layers) if plan.native_kernels else tokens.checked())
            yield

    @property
    def _is_stateful(self) -> bool:
        return bool(stateful_layers(self._model))

    def _adapted(self, failed: StepRunner, loader: Loader, trouble: OutOfMemory | NotCompilable) -> Loader:
        failed.close()
        if isinstance(trouble, NotCompilable):
            self._settings = self._settings.model_copy(update={"xla": "false"})
            console.say(f"XLA cannot compile this model, so it runs without ({trouble}).")
            return loader
        size = failed.batching.largest_micro_batch
        if size == 1:
            raise JobError(
                f"The device ran out of memory on a single example. Use a smaller model or a larger device.{trouble}"
            )
        if self._is_stateful:
            raise JobError(
                "The device ran out of memory, and a stateful model's batch cannot be split. "
                f"Lower batch_size.{trouble}"
            )
        if not self._may_halve:
            raise JobError(
                f"The device ran out of memory on a micro-batch of {size:,}. "
                f"Lower micro_batch_size, or set it to auto.{trouble}"
            )
        return replace(loader, batching=replace(failed.batching, micro_batch_size=math.ceil(size / 2)))
