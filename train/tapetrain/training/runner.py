"""The runner makes an inner loop for training and for each split, and a new one if memory runs out or XLA refuses."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import SimpleNamespace

from tapetrain import keras_compat
from tapetrain.base import console, signals
from tapetrain.base.contexts import all_of
from tapetrain.base.errors import InputError, JobError, blaming
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import Packer
from tapetrain.data.streaming.stream import Stream
from tapetrain.hosts.cluster import Cluster
from tapetrain.kernels import bfloat16, fused_layers, tokens
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.network import stateful_layers
from tapetrain.settings import Settings
from tapetrain.training.counting import Counter
from tapetrain.training.execution import ExecutionPlan, ModelFacts, Workload, plan_execution
from tapetrain.training.feeding import Feeder
from tapetrain.training.graph_loop import GraphLoop, NotCompilable
from tapetrain.training.host_stage import HostStage
from tapetrain.training.inner_loop import InnerLoop, OutOfMemory
from tapetrain.training.measuring import Measurer
from tapetrain.training.splitting import checked_split
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.tracing import short_batch_refusal

# What to call before and after each step of an evaluation.
Listener = tuple[Callable[[int], None], Callable[[int, MetricSums], None]]


@dataclass(eq=False)
class Runner:
    learner: Learner
    facts: ModelFacts
    loader: Loader  # Of the training data. Its micro-batches shrink if memory runs out.
    scorer: Scorer
    cluster: Cluster
    settings: Settings
    every_step: bool  # Whether a hook must see each step, so that a call can run only one.
    every_test_step: bool

    def __post_init__(self) -> None:
        self._devices = self.learner.devices
        self._program = self.learner.program
        self._update = self.learner.update
        self._is_stateful = bool(stateful_layers(self._program.model))
        self._evaluations: dict[str, tuple[InnerLoop, Iterator[int]]] = {}
        self._needing_full_batches: set[str] = set()
        if keras_compat.is_deterministic():  # The user's own code may have asked TensorFlow for that.
            self.settings = self.settings.model_copy(update={"deterministic": "true"})
        with self._devices.scope():
            self._unknown_tokens = tokens.UnknownTokens(self.learner.layers)
        with self.learner.scope():
            self.split_note = checked_split(self.learner, self.loader, self.cluster, self.settings)
        self.training = self._training_loop()
        self.learner.check_traced()

    @property
    def batching(self) -> Batching:
        return self.loader.batching

    def describe_step(self) -> str | None:
        return self.learner.describe(self.loader)

    def describe_devices(self) -> str:
        return self._devices.description + (", with XLA" if self.training.xla else "")

    def check_full_batches(self, splits: dict[str, Examples]) -> None:
        """Refuse a last, shorter batch that the model's code cannot take. Evaluation drops one only if it must."""
        for split, examples in splits.items():
            batching = self.batching if split == "train" else self.loader.for_evaluation(examples).batching
            with self.learner.scope():
                if not (self._is_stateful or self.learner.needs_full_batches(batching, training=split == "train")):
                    continue
            if batching.short_batch and not self.batching.drop_remainder:
                raise short_batch_refusal(batching, split)
            self._needing_full_batches.add(split)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Prepare the first step on another core meanwhile. A failure is left for that step to meet and explain."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.training.loop.warm_up)
            yield

    def train(self, state: TrainState, roll_back: Callable[[], None]) -> Iterator[None]:
        """Run the rest of the epoch, and yield now and then, always between two steps."""
        while True:
            loop = self.training
            try:
                self.learner.keep()  # A hook, or a restore, may have changed the variables.
                clock = time.monotonic()
                for applied in loop.run(state.epoch, state.step_in_epoch, state.sums):
                    self._unknown_tokens.check()
                    state.count_steps(applied)
                    now = time.monotonic()
                    state.epoch_seconds += now - clock
                    clock = now
                    state.epoch_waited += loop.stream.waited
                    loop.stream.waited = 0.0
                    yield
                return
            except (OutOfMemory, NotCompilable) as failure:
                if not loop.pass_by_pass:  # The failed call may have held whole steps, or half an update.
                    roll_back()
                self.loader = self._loader_after(failure, loop, self.loader)
                if isinstance(failure, OutOfMemory):
                    self._announce_smaller_micro_batches()
                    state.micro_batch_limit = self.batching.micro_batch_size
                self.training = self._training_loop()

    def evaluate(self, split: str, examples: Examples, listeners: Sequence[Listener] = ()) -> MetricSums:
        loader = self.loader.for_evaluation(examples, drop_remainder=split in self._needing_full_batches)
        seen = SimpleNamespace(begun=0, ended=0)  # The listeners see each step once, though a retry starts over.
        while True:
            if split not in self._evaluations:
                self._evaluations[split] = self._evaluation_loop(loader, split), count()
            loop, epochs = self._evaluations[split]  # Every epoch of its stream has the same order.
            try:
                with (
                    self.scorer.own.set_aside(),
                    console.progress(split.title(), loader.batching.steps_per_epoch, "batches") as bar,
                ):
                    return self._evaluated(loop, next(epochs), listeners, seen, bar)
            except (OutOfMemory, NotCompilable) as failure:
                del self._evaluations[split]
                loader = self._loader_after(failure, loop, loader)
                if isinstance(failure, OutOfMemory):
                    size = loader.batching.micro_batch_size
                    console.say(f"Out of memory in {split}: going on with micro-batches of {size:,}.")

    def _evaluated(
        self, loop: InnerLoop, epoch: int, listeners: Sequence[Listener], seen: SimpleNamespace, bar: console.Progress
    ) -> MetricSums:
        sums = self.scorer.empty()
        self.scorer.own.reset()
        steps = loop.run(epoch, 0, sums)
        while bar.done < bar.total:
            if bar.done >= seen.begun:
                for before, _ in listeners:
                    before(bar.done)
                seen.begun = bar.done + 1
            if loop.pass_by_pass or not bar.done:
                self.learner.keep()
            bar.advance(len(next(steps)))
            self._unknown_tokens.check()
            if bar.done > seen.ended:
                for _, after in listeners:
                    after(bar.done - 1, sums)
                seen.ended = bar.done
            self.stop_if_signalled()
        return self.added_up(sums)

    def added_up(self, sums: MetricSums) -> MetricSums:
        """Return the sums of all hosts, with those of the model's own metrics."""
        for loop in self._loops:
            loop.counter.wait()
        own = replace(sums, model_metrics=self.scorer.own.read())
        return MetricSums.from_arrays(self.cluster.add_up(own.arrays()))

    def stop_if_signalled(self) -> None:
        if number := max(self.cluster.gather(signals.received() or 0)):
            raise signals.Stopped(number)

    def close(self) -> None:
        """Stop reading ahead."""
        for loop in self._loops:
            loop.close()

    @property
    def _loops(self) -> list[InnerLoop]:
        return [self.training, *(loop for loop, _ in self._evaluations.values())]

    def _training_loop(self) -> InnerLoop:
        loader = self.loader
        batching = loader.batching
        with self.learner.scope():
            step = self.learner.for_training(loader)
        plan = self._plan(step, loader, training=True, every_epoch=True)
        accumulates = loader.splits_batches or self._devices.replicas > 1 or self.every_step
        has_one_shape = not loader.examples.ragged and batching.even and batching.replicas == 1 and step.passes == 1
        with self._update.tracing(accumulates, plan.xla != "none", batching if has_one_shape else None):
            return self._inner_loop(step, loader, plan, training=True)

    def _evaluation_loop(self, loader: Loader, split: str) -> InnerLoop:
        with self.learner.scope():
            step = self.learner.for_evaluation(loader)
        plan = self._plan(step, loader, training=False, every_epoch=split.startswith("validation"))
        return self._inner_loop(step, loader, plan, training=False)

    def _plan(self, step: Step, loader: Loader, training: bool, every_epoch: bool) -> ExecutionPlan:
        epochs = self.settings.epochs if every_epoch else 1
        if self.settings.patience is not None:  # Early stopping is likely to end the run by then.
            epochs = min(epochs, 3 * (self.settings.patience + 1))
        work = Workload(
            batching=loader.batching,
            example_bytes=loader.examples.example_bytes,
            epochs=epochs,
            training=training,
            passes=step.passes,
            shapes="many" if loader.splits_by_shape else "padded" if loader.examples.ragged else "one",
            step_suits_xla=step.suits_xla,
        )
        return plan_execution(self._devices.hardware, self.facts, work, self.settings)

    def _inner_loop(self, step: Step, loader: Loader, plan: ExecutionPlan, training: bool) -> InnerLoop:
        """Join the stages that a micro-batch goes through: it is packed, fed to its device, run, and counted."""
        loader = loader.with_halves_as_stored()
        devices = self._devices
        xla = plan.xla != "none"
        # Several hosts meet after each pass, to agree that all can go on.
        by_pass = self.cluster.count > 1 or (self.every_step if training else self.every_test_step)
        static_sizes = self._program.follows_fit or self._is_stateful
        with blaming("The model or its loss cannot run on a batch"), self._update.reading_rows():
            with self.learner.scope():
                host_stage = HostStage.of(self.learner, loader.format, training) if xla else None
            length = loader.padded_length(for_all=plan.xla == "all") if xla else None
            added = host_stage.added_bytes(loader.format.sample(loader.examples)) if host_stage else 0
            packer = Packer(loader, step.passes, devices.local_replicas, by_pass, xla, plan.pack_bytes, length, added)
            feeder = Feeder(packer, plan.xla, host_stage, devices.to_prefetch_to)
            stream = Stream(packer, feeder, in_thread=bool(devices.to_prefetch_to))
            measurer = Measurer(self.scorer, loader, step.scored_pass)
            graph = GraphLoop(step, feeder, measurer, devices, static_sizes, partial(self._kernels, plan))
        counter = Counter(self.scorer, step.scored_pass, plan.counts_in_background)
        return InnerLoop(step, plan, loader.batching, by_pass, stream, graph, counter, self.cluster)

    def _kernels(self, plan: ExecutionPlan, compiled: bool) -> AbstractContextManager[None]:
        """The context to trace the model in, which gives its layers the kernels of the plan."""
        layers = self.learner.layers
        contexts: list[AbstractContextManager] = [bfloat16.convolutions(layers)] if plan.bfloat16 else []
        if compiled:
            contexts += [tokens.checked(self._unknown_tokens.record), fused_layers.for_xla(layers)]
        else:
            contexts.append(fused_layers.fused(layers) if plan.native_kernels else tokens.checked())
        return all_of(contexts)

    def _loader_after(self, failure: OutOfMemory | NotCompilable, failed: InnerLoop, loader: Loader) -> Loader:
        """Switch XLA off, or halve the micro-batches, and return the loader to try again with."""
        failed.close()
        if isinstance(failure, NotCompilable):
            self.settings = self.settings.model_copy(update={"xla": "false"})
            console.say(f"XLA cannot compile this model, so it runs without ({failure}).")
            return loader
        size = failed.batching.largest_micro_batch
        if size == 1:
            why = " on a single example. Use a smaller model or a larger device."
        elif self._is_stateful:
            why = ", and a stateful model's batch cannot be split. Lower batch_size."
        elif self.settings.micro_batch_size != "auto":
            why = f" on a micro-batch of {size:,}. Lower micro_batch_size, or set it to auto."
        else:
            return replace(loader, batching=replace(failed.batching, micro_batch_size=math.ceil(size / 2)))
        raise JobError(f"The device ran out of memory{why}{failure}")

    def _announce_smaller_micro_batches(self) -> None:
        try:
            with self.learner.scope():
                note = checked_split(self.learner, self.loader, self.cluster, self.settings)
        except InputError as refusal:
            raise JobError(f"The device ran out of memory. {refusal}") from None
        console.say(f"Out of memory: going on with {self.batching}{f'; {note}' if note else ''}.")
