"""How a step runs on the hardware at hand. Every choice that differs between a CPU and a GPU is made here.

These functions are pure: no timing decides anything. So a machine with no GPU can test what a GPU would get.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tapetrain.base.hardware import Hardware
from tapetrain.data.streaming.batching import Batching, automatic_limit, most_that_fit
from tapetrain.data.streaming.packs import LARGE_PACK_BYTES, pack_bytes_for
from tapetrain.settings import Settings

FAST_KERNELS = NATIVE, LOOP, CUDNN = "the native kernel", "a written-out loop", "cuDNN"  # For LSTM and GRU layers.

_FASTER_WITHOUT_XLA_ON_A_CPU = (
    *("Conv", "SeparableConv", "DepthwiseConv", "MultiHeadAttention"),
    *("MaxPooling", "UpSampling", "Resizing"),
)
_MICRO_BATCHES_THAT_REPAY_ON_A_CPU = 100  # In an epoch.
_UPDATED_VALUES_THAT_REPAY_ON_A_CPU = 4 * 10**7  # Parameters times micro-batches.

_FEWEST_IN_A_GPU_PACK = 4
_MOST_INPUT_BYTES_ON_A_GPU = 2**29  # Of a micro-batch, which the host holds several times over.
_MOST_VALUES_IN_A_TENSOR = 2**31 - 1  # Many GPU kernels count in int32.
# What training keeps for each byte of its products' outputs: at the least, and as a rule.
_LEAST_KEPT, _USUALLY_KEPT = 1.5, 4
_VALUES_THAT_GAIN_FROM_16_BITS = 2**24  # The products' outputs in a micro-batch. Fewer are bound by launching kernels.


class Activations(NamedTuple):
    """The size of one example's forward pass."""

    values: int = 0  # In the outputs of all matrix products, convolutions and lookups.
    bytes: int = 0  # Of those outputs.
    largest: int = 0  # The values of the largest tensor.
    time_steps: int = 0  # Over all recurrent layers.


class RecurrentLayer(NamedTuple):
    """An LSTM or a GRU. An obstacle names the option that keeps it off a kernel."""

    name: str
    obstacle_to_native: str | None
    obstacle_to_loop: str | None
    suits_cudnn: bool


@dataclass(frozen=True)
class ModelFacts:
    layer_types: tuple[str, ...]
    parameters: int  # The trainable ones.
    state_bytes: int  # Of the weights and the optimizer's variables.
    has_known_code: bool = False
    may_lower_precision: bool = False
    stock_layers: bool = True  # Whether all are Keras's own.
    own_train_step: bool = False
    is_float32: bool = True
    has_recurrence: bool = False
    lstms_and_grus: tuple[RecurrentLayer, ...] = ()
    reads_text: bool = False
    suits_xla: bool = True  # False if a layer says that XLA cannot compile it, and no host stage takes it over.
    activations: Activations = field(default_factory=Activations)  # Measured only for a GPU.

    def has_layer(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self.layer_types)


@dataclass(frozen=True)
class Workload:
    """What one kind of step is to do."""

    batching: Batching
    example_bytes: int
    epochs: int
    training: bool = True
    passes: int = 1
    shapes: Literal["one", "padded", "many"] = "one"  # Of the examples. A mask makes padding exact.
    step_suits_xla: bool = True


@dataclass(frozen=True)
class ExecutionPlan:
    # "usual" compiles the micro-batches of a full batch. An epoch's short last batch and very long rows run without.
    xla: Literal["none", "usual", "all"]
    pack_bytes: int
    native_kernels: bool  # Whether what XLA does not compile runs on the CPU's kernels.
    recurrent: tuple[tuple[str, str], ...]  # Each LSTM's and GRU's name, and what it runs on.
    bfloat16: bool  # Whether the convolutions compute in it.
    counts_in_background: bool  # Whether the host counts one call's results while the next one runs.


def plan_execution(hardware: Hardware, model: ModelFacts, work: Workload, settings: Settings) -> ExecutionPlan:
    gpu = hardware.gpu
    xla: Literal["none", "usual", "all"] = "all" if settings.xla == "true" else "none"
    if settings.xla == "auto" and (_repays_on_a_gpu(model, work, settings) if gpu else _repays_on_a_cpu(model, work)):
        xla = "usual"
    may_choose_precision = settings.precision == "auto" and model.may_lower_precision and model.is_float32
    return ExecutionPlan(
        xla=xla,
        pack_bytes=_pack_bytes(hardware, work),
        native_kernels=not gpu,
        recurrent=tuple((layer.name, _kernel(layer, xla != "none", bool(gpu))) for layer in model.lstms_and_grus),
        bfloat16=bool(gpu and gpu.has_bfloat16 and may_choose_precision and work.training and model.has_layer("Conv")),
        counts_in_background=bool(gpu),
    )


def micro_batch_limits(hardware: Hardware, model: ModelFacts, example_bytes: int) -> tuple[int, int]:
    """Bound micro_batch_size=auto. Give the size that should fit, and the largest one that may."""
    if not hardware.gpu:
        return automatic_limit(example_bytes), most_that_fit(example_bytes)
    # The gradients, their sums and the optimizer's temporaries take about as much again as the state.
    free = 0.9 * hardware.gpu.memory_bytes - 2 * model.state_bytes
    most = min(
        _MOST_INPUT_BYTES_ON_A_GPU // example_bytes, _MOST_VALUES_IN_A_TENSOR // max(model.activations.largest, 1)
    )
    if free <= 0:  # Then only a trial can tell.
        return max(most, 1), max(most, 1)
    usual, largest = (free // (kept * model.activations.bytes + example_bytes) for kept in (_USUALLY_KEPT, _LEAST_KEPT))
    return max(min(int(usual), most), 1), max(min(int(largest), most), 1)


def copies_stay_on_device(hardware: Hardware, model: ModelFacts, on_one_host: bool) -> bool:
    """Whether the best weights, and the state that a failure goes back to, go to the host only to be saved.

    A GPU that waits for a lost host gives nothing back, so several hosts always copy.
    """
    return bool(on_one_host and hardware.gpu and model.state_bytes <= hardware.gpu.memory_bytes // 32)


def syncs_batch_norm(hardware: Hardware, batching: Batching, on_one_host: bool, xla: str) -> bool:
    """Whether the devices add up BatchNormalization's statistics within one pass. Each must have one micro-batch."""
    none_waits = not 0 < batching.short_batch < batching.replicas and batching.batch_size >= batching.replicas
    one_each = batching.replicas > 1 and batching.accumulation_steps == 1 and none_waits
    return bool(hardware.gpu) and on_one_host and one_each and xla != "true"


def would_gain_from_bfloat16(hardware: Hardware, model: ModelFacts, batching: Batching) -> bool:
    """Whether to tell the user of mixed_bfloat16. A job never changes the numbers of a user's model unasked."""
    is_large = batching.largest_micro_batch * model.activations.values >= _VALUES_THAT_GAIN_FROM_16_BITS
    is_candidate = model.is_float32 and not model.may_lower_precision and not model.has_recurrence
    return bool(hardware.gpu and hardware.gpu.has_bfloat16) and is_candidate and is_large


def _repays_on_a_cpu(model: ModelFacts, work: Workload) -> bool:
    """The number of epochs has no say here, so that a resume with more of them computes the same bits."""
    batching = work.batching
    micro_batches = batching.steps_per_epoch * batching.accumulation_steps
    is_long = (
        micro_batches >= _MICRO_BATCHES_THAT_REPAY_ON_A_CPU
        or micro_batches * model.parameters >= _UPDATED_VALUES_THAT_REPAY_ON_A_CPU
    )
    is_plain = work.training and work.shapes == "one" and work.passes == 1 and batching.even and batching.replicas == 1
    is_slower = model.own_train_step or model.has_recurrence or model.has_layer(*_FASTER_WITHOUT_XLA_ON_A_CPU)
    # A user's own code may look tokens up where they are not checked, or in numbers that would make a gradient dense.
    has_own_lookups = model.has_layer("Embedding") and not (model.has_known_code or model.stock_layers)
    return is_long and is_plain and not (is_slower or has_own_lookups or model.reads_text)


def _repays_on_a_gpu(model: ModelFacts, work: Workload, settings: Settings) -> bool:
    needs_cudnn = any(layer.obstacle_to_loop and layer.suits_cudnn for layer in model.lstms_and_grus)
    if settings.deterministic == "true" or needs_cudnn or work.shapes == "many":
        return False
    if not (model.suits_xla and work.step_suits_xla):
        return False
    micro_batches = work.epochs * work.batching.steps_per_epoch * work.batching.accumulation_steps
    return micro_batches * _seconds_saved(model, work) >= _seconds_to_compile(model) * len(work.batching.usual_sizes)


def _seconds_to_compile(model: ModelFacts) -> float:
    """A rough guess for an H100, as is `_seconds_saved`. A step's passes would multiply both."""
    return 2 + 0.15 * len(model.layer_types) + 3 * len(model.lstms_and_grus)


def _seconds_saved(model: ModelFacts, work: Workload) -> float:
    """For each micro-batch: XLA launches fewer kernels, and passes over the activations and weights fewer times."""
    launches = 5e-4 + 1e-4 * len(model.layer_types) + 5e-5 * model.activations.time_steps
    values = work.batching.largest_micro_batch * model.activations.values
    return launches + 6e-11 * values + 1e-10 * model.parameters * work.training


def _pack_bytes(hardware: Hardware, work: Workload) -> int:
    """A GPU stands still between two calls, so a pack holds many steps. The host and the card hold several packs."""
    if not hardware.gpu:
        return pack_bytes_for(
            work.batching.examples * work.example_bytes, hardware.memory_bytes // work.batching.replicas
        )
    wanted = max(LARGE_PACK_BYTES, _FEWEST_IN_A_GPU_PACK * work.batching.largest_micro_batch * work.example_bytes)
    return min(wanted, hardware.gpu.memory_bytes // 128, hardware.memory_bytes // (64 * work.batching.replicas))


def _kernel(layer: RecurrentLayer, compiled: bool, on_gpu: bool) -> str:
    if compiled and not layer.obstacle_to_loop:
        return LOOP
    if compiled:
        return f"standard operations, for its {layer.obstacle_to_loop}"
    if on_gpu:
        return CUDNN if layer.suits_cudnn else "standard operations"
    return f"standard operations, for its {layer.obstacle_to_native}" if layer.obstacle_to_native else NATIVE
