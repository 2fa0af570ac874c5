"""The runner fits the steps to the device: whether XLA compiles them, and a micro-batch that its memory holds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from tapetrain.base import console, signals
from tapetrain.base.errors import InputError, JobError, blaming
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels.compiled_layers import CompiledLayers
from tapetrain.kernels.fused_layers import fused
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.network import stateful_layers
from tapetrain.settings import Settings
from tapetrain.training import compiling
from tapetrain.training.graph_loop import CallOptions
from tapetrain.training.splitting import checked_split
from tapetrain.training.step_runner import NotCompilable, OutOfMemory, StepRunner
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.tracing import short_batch_refusal

# What to call before and after each step of an evaluation.
Listener = tuple[Callable[[int], None], Callable[[int, MetricSums], None]]


class Runner:
    def __init__(
        self,
        learner: Learner,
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
        self._xla_setting, self._may_halve = settings.xla, settings.micro_batch_size == "auto"
        self._evaluations: dict[str, tuple[StepRunner, Iterator[int]]] = {}
        self._settings, self._of_full_batches = settings, set[str]()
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
                traced = self._traced_for_evaluation(loader)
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
        own = replace(sums, model_metrics=self._scorer.own.read())
        return MetricSums.from_arrays(self._cluster.add_up(own.arrays()))

    def stop_if_signalled(self) -> None:
        if number := max(self._cluster.gather(signals.received() or 0)):
            raise signals.Stopped(number)

    def close(self) -> None:
        """Stop reading ahead."""
        for runner in (self.training, *(evaluation for evaluation, _ in self._evaluations.values())):
            runner.stream.close()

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
        with self._learner.scope():
            step = self._learner.for_training(self.loader)
        loader, xla = self.loader, self._xla_setting == "true"
        xla |= self._xla_setting == "auto" and compiling.repays(self._learner, loader, step)
        accumulates = loader.splits_batches or self._devices.replicas > 1 or self._every_step
        slots = loader.batching.accumulation_steps if compiling.has_one_shape(loader, step) else None
        with self._learner.tracing_training(accumulates, xla, slots):
            return self._traced(step, loader, xla, self._every_step)

    def _traced_for_evaluation(self, loader: Loader) -> StepRunner:
        with self._learner.scope():
            step = self._learner.for_evaluation(loader)
        return self._traced(step, loader, self._xla_setting == "true", self._every_test_step)

    def _traced(self, step: Step, loader: Loader, xla: bool, every_step: bool) -> StepRunner:
        has_one_shape = compiling.has_one_shape(loader, step)
        options = CallOptions(
            xla=xla,
            xla_for_other_sizes=self._xla_setting == "true",
            compiled_size=loader.batching.largest_micro_batch if xla and has_one_shape else None,
            one_step_per_call=every_step,
            static_sizes=self._learner.program.follows_fit or self._is_stateful,
        )
        with (
            blaming("The model or its loss cannot run on a batch"),
            self._compilable.traced() if xla else fused(self._learner.layers),
            self._learner.tracing_model(),
        ):
            return StepRunner(step, loader, self._scorer, self._devices, self._cluster, options)

    @property
    def _is_stateful(self) -> bool:
        return bool(stateful_layers(self._model))

    def _adapted(self, failed: StepRunner, loader: Loader, trouble: OutOfMemory | NotCompilable) -> Loader:
        failed.stream.close()
        if isinstance(trouble, NotCompilable):
            self._xla_setting = "false"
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
