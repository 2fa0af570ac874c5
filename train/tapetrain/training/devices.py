"""The devices that a job trains on, and the strategy that joins them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from tapetrain import keras_compat
from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.base.gpus import gpu_of_host, unusable
from tapetrain.base.hardware import Gpu, Hardware
from tapetrain.base.runtime import quietly, tf
from tapetrain.hosts.addresses import Hosts
from tapetrain.hosts.cluster import Cluster


@dataclass(frozen=True)
class Devices:
    strategy: tf.distribute.Strategy
    local_replicas: range
    on_gpu: bool  # Whether they really are GPUs. What the job chooses follows `hardware`.
    hardware: Hardware
    description: str

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def on_one_host(self) -> bool:
        return len(self.local_replicas) == self.replicas

    @property
    def to_prefetch_to(self) -> tuple[str, ...]:
        """The devices to copy batches to ahead of time. Empty if the only replica is the CPU that reads the data."""
        if len(self.local_replicas) > 1:
            return tuple(self.strategy.extended.worker_devices)
        return ("/gpu:0",) if self.on_gpu else ()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Give each variable made in this context a copy on every replica, with no automatic synchronisation."""

        def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
            plain = {"synchronization": tf.VariableSynchronization.AUTO, "aggregation": tf.VariableAggregation.NONE}
            return next_creator(**options | plain)

        with self.strategy.scope(), tf.variable_creator_scope(create):
            yield

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.strategy.run(function, arguments)

    def first(self, per_replica: Any) -> Any:
        return self.strategy.experimental_local_results(per_replica)[0]

    def on_each(self, function: Callable[..., Any], per_replica: tuple, *shared: Any) -> tuple:
        """Call `function(per_replica[replica], *shared)` on each local replica, and return all the results."""
        if self.replicas == 1:
            return (function(per_replica[0], *shared),)
        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: per_replica[context.replica_id_in_sync_group % len(per_replica)]
        )
        return self.strategy.experimental_local_results(self.run(function, values, *shared))


def is_first_replica() -> tf.Tensor:
    return tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)


def own_copy(variable: tf.Variable) -> tf.Variable:
    """Return this replica's copy of a variable. Call it inside `Devices.run`."""
    return next((copy for copy in getattr(variable, "values", ()) if copy.handle is variable.handle), variable)


def sum_over_replicas(values: Any) -> Any:
    """Sum any structure of tensors or variables over the replicas. Call it inside `Devices.run`."""
    replica, tensors = tf.distribute.get_replica_context(), tf.nest.map_structure(tf.identity, values)
    if replica.num_replicas_in_sync == 1:
        return tensors
    flat, sums = dict(enumerate(tf.nest.flatten(tensors))), dict[int, tf.Tensor]()
    for dtype in dict.fromkeys(tensor.dtype for tensor in flat.values()):  # One call packs its tensors into one.
        sums |= replica.all_reduce("SUM", {place: tensor for place, tensor in flat.items() if tensor.dtype == dtype})
    return tf.nest.pack_sequence_as(tensors, [sums[place] for place in flat])


def rows_of_all_replicas(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Concatenate all replicas' sparse gradients. Call it inside `Devices.run`."""
    replica = tf.distribute.get_replica_context()
    if len(replica.strategy.extended.worker_devices) < replica.num_replicas_in_sync:
        return replica.all_reduce("SUM", gradient)
    # One host runs many steps in a call, and within a call a collective cannot change its size.
    parts = replica.merge_call(lambda strategy, part: strategy.experimental_local_results(part), (gradient,))
    values, rows = tf.concat([part.values for part in parts], 0), tf.concat([part.indices for part in parts], 0)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def find_devices(cluster: Cluster, model_is_built: bool) -> Devices:
    hosts = cluster.hosts
    with quietly():
        gpus = tf.config.list_physical_devices("GPU")
        kind = _gpu_name(gpus)
        if hosts.count > 1:
            if model_is_built:
                raise InputError("Several hosts need a function that builds the model, not the model itself.")
            strategy = _across_hosts(hosts, _gpus_on_each_host(cluster))
        else:
            local = [device.name for device in tf.config.list_logical_devices("GPU" if gpus else "CPU")]
            if len(local) > 1 and model_is_built:
                console.warn(
                    f"A model that is already built trains on one of the {len(local)} devices. Pass a function."
                )
            several = len(local) > 1 and not model_is_built
            strategy = _mirrored(tuple(local)) if several else tf.distribute.get_strategy()
        hardware = find_hardware()
    each = strategy.num_replicas_in_sync // hosts.count
    description = f"{each} x {kind}" + (f" on each of {hosts.count} hosts" if hosts.count > 1 else "")
    return Devices(strategy, range(hosts.index * each, (hosts.index + 1) * each), bool(gpus), hardware, description)


@cache
def find_hardware() -> Hardware:
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return Hardware()
    details = tf.config.experimental.get_device_details(gpus[0])
    # In whole gigabytes, so that the few megabytes which vary from start to start choose nothing.
    memory = max(keras_compat.gpu_memory_bytes() // 2**30, 1) * 2**30
    return Hardware(Gpu(details.get("device_name", "GPU"), memory, details.get("compute_capability", (0, 0))))


@cache
def _mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    """Make the strategy once per process: a second one would reuse its collective keys, and fail."""
    return tf.distribute.MirroredStrategy(devices)


def _gpus_on_each_host(cluster: Cluster) -> int:
    """TensorFlow takes every host to be like this one, so unequal hosts would wait for each other for ever."""
    counts = cluster.gather(len(tf.config.get_visible_devices("GPU")))
    if len(set(counts)) > 1:
        each = ", ".join(f"{host} has {count}" for host, count in zip(cluster.hosts.addresses, counts, strict=True))
        raise InputError(
            f"The hosts differ in their number of GPUs: {each}. Use one instance type, or set CUDA_VISIBLE_DEVICES."
        )
    return counts[0]


@cache
def _across_hosts(hosts: Hosts, gpus: int) -> tf.distribute.Strategy:
    # Unless it is asked for NCCL, TensorFlow sends the GPUs' gradients through the hosts' memory and gRPC.
    ways = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=ways.NCCL if gpus else ways.AUTO)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(hosts.addresses)}),
        task_type="worker",
        task_id=hosts.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
    try:
        with keras_compat.without_coordination_service():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except RuntimeError as error:
        raise JobError(
            f"Several hosts must join before any TensorFlow operation runs in the process: {error}"
        ) from None


def _gpu_name(gpus: list[tf.config.PhysicalDevice]) -> str:
    """Name the device. Raise if the host has a GPU that TensorFlow cannot use, so as not to train on its CPU."""
    present = gpu_of_host()
    if present and not gpus:
        raise JobError(f"{unusable(present)} CUDA_VISIBLE_DEVICES=-1 trains on the CPU.")
    return present or ("GPU" if gpus else "CPU")
