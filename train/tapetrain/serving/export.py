"""Writes the SavedModel, whole or not at all, and checks it by loading it as TensorFlow Serving does."""

import errno
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, filterfalse
from pathlib import Path

import numpy as np

from tapetrain import keras_compat
from tapetrain.backbones import remembering
from tapetrain.base import console, job_files
from tapetrain.base.errors import InputError, JobError, blaming, first_line, is_out_of_memory
from tapetrain.base.folders import replacing
from tapetrain.base.inputs import Input, by_column, column_inputs, served_names
from tapetrain.base.job_files import KERAS_FILE, MODEL_VERSION
from tapetrain.base.runtime import keras, tf
from tapetrain.baselines import kinds
from tapetrain.checkpoints import trained_file
from tapetrain.data.windows import Windows
from tapetrain.kernels import cudnn, portable, tokens
from tapetrain.program.network import Network
from tapetrain.program.quantiles import SUFFIX
from tapetrain.program.served_model import ServedModel
from tapetrain.program.trials import trial
from tapetrain.serving import pictures, portability
from tapetrain.serving.cleaning import Cleaner
from tapetrain.serving.manifest import MASK, MASKS_SIGNATURE, REST_SIGNATURE, TYPES_SIGNATURE, Manifest, StoredLoss
from tapetrain.serving.sharing import Model, answers_ignore_each_other

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO)
_NEARLY_FULL_BYTES = 2**16


class Exporter:
    """Traces the serving functions once. Each export then saves the weights that the model has at that time."""

    def __init__(self, served: ServedModel, keys: dict[str, str], folder: Path, windows: Windows | None = None) -> None:
        """`keys` has the data's own spelling of each served name."""
        self.served = served
        self.network = served.network
        self.folder = folder
        heads = {name: output.head for name, output in served.heads.items() if output.head.task != "other"}
        keys = {name: keys.get(name, name) for name in (*self.network.inputs, *heads)}
        self.manifest = Manifest(inputs=self.network.inputs, heads=heads, keys=keys, windows=windows)
        self.manifest.other_outputs = [*self.network.other_outputs, *(name + SUFFIX for name in served.quantiles)]
        self.manifest.quantiles = {name + SUFFIX: layer.shares for name, layer in served.quantiles.items()}
        # Serving takes any folder whose name is all digits for a model, so these two are named otherwise.
        self._staged = folder / ".staged"
        self._previous = folder / ".previous"
        # Not tf.saved_model.save on the model: that passes a reload in Python and fails in Serving's loader.
        self._archive = keras.export.ExportArchive()
        self._layers = keras_compat.all_layers(served.model)
        for layer in self._layers:  # The archive finds variables by itself, but not lookup tables.
            for value in vars(layer).values():
                if isinstance(value, tf.saved_model.experimental.TrackableResource):
                    self._archive.track(value)
        self._wrapping = _embeddings_with_negative_tokens(self.network, served.least_values)
        signature = self.network.signature
        if columns := column_inputs(self.network.inputs):  # An input for each, so that no request can mix them up.
            self._cleaner = Cleaner(column for it in self.network.inputs.values() for column in it.columns)
            for table in self._cleaner.tables.values():
                self._archive.track(table)
            rows = self.network.rows
            sent = {name: Input((), "string") if spec.picture else spec for name, spec in columns.items()}
            specs = {name: tf.TensorSpec((rows, *spec.shape), spec.dtype, name) for name, spec in sent.items()}
            self._add_endpoint("serve", self.network, specs, arrange=self._by_type)
            self._add_endpoint(TYPES_SIGNATURE, self.network, signature)
        else:
            self._add_endpoint("serve", self.network, signature)
        # TensorFlow Serving's REST interface has no uint16.
        if narrow := [name for name, spec in signature.items() if spec.dtype == tf.uint16]:
            widened = {name: tf.TensorSpec(signature[name].shape, tf.int32, name) for name in narrow}
            self._add_endpoint(REST_SIGNATURE, self.network, signature | widened)
        for name, part in served.parts.items():
            self._add_endpoint(name, part, part.signature)
        if any(head.positions for head in heads.values()):
            self._add_masks_endpoint()

    @contextmanager
    def _for_serving(self) -> Iterator[None]:
        """Trace the model with a check of its tokens, in operations that need neither cuDNN, XLA nor oneDNN."""
        checking = tokens.checked(may_be_negative=lambda layer: layer in self._wrapping)
        with cudnn.switched_off(self._layers), portable.plain_operations(), checking, remembering.switched_off():
            yield

    def _add_endpoint(
        self, name: str, network: Network, signature: dict[str, tf.TensorSpec], arrange: Callable[[dict], dict] = dict
    ) -> None:
        @tf.function(autograph=False)
        def serve(tapetrain_request: dict) -> dict:  # TensorFlow renames a key that has this argument's name.
            arranged = arrange(tapetrain_request)
            inputs = {key: tf.cast(values, network.signature[key].dtype) for key, values in arranged.items()}
            with self._for_serving():  # In here, because saving may trace the function again.
                outputs = network.to_serve(inputs)
                if network is self.network:
                    return self.served.with_quantiles(inputs, outputs)
                return self.served.served(outputs)

        with blaming("The model cannot be exported"):
            serve.get_concrete_function(signature)
        self._archive.add_endpoint(name, serve)

    def _by_type(self, columns: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        names = served_names(self.network.inputs)
        inputs = {}
        for key, described in self.network.inputs.items():
            cells = [(column, columns[names[column.name]]) for column in described.read_from]
            if shape := cells[0][0].pixels:
                inputs[key] = pictures.decode(cells[0][1], shape)
            else:
                inputs[key] = tf.stack([self._cleaner(*pair) for pair in cells], axis=-1)
        return inputs

    def _add_masks_endpoint(self) -> None:
        """Add a signature that also gives the masks, so that `evaluate` counts the positions that the job does."""

        @tf.function(autograph=False)
        def with_masks(tapetrain_request: dict) -> dict:
            with self._for_serving():
                outputs = self.network.to_serve(tapetrain_request)
            masks = {name: self.served.heads[name].models_mask(outputs[name]) for name in self.manifest.heads}
            served = self.served.with_quantiles(tapetrain_request, outputs)
            return served | {name + MASK: mask for name, mask in masks.items() if mask is not None}

        traced = with_masks.get_concrete_function(self.network.signature)
        if any(name.endswith(MASK) for name in traced.structured_outputs):
            self._archive.add_endpoint(MASKS_SIGNATURE, with_masks)

    def check(self) -> None:
        """Export and reload the model before training, to find out now whether it serves."""
        try:
            self._stage(is_final=False)
        except Exception as error:
            if isinstance(error, OSError) or is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, JobError) else first_line(error)
            raise InputError(f"The model cannot be exported for serving: {reason}") from error
        finally:
            shutil.rmtree(self._staged, ignore_errors=True)

    def export(
        self,
        thresholds: dict[str, float] | None = None,
        losses: dict[str, StoredLoss] | None = None,
        baselines: kinds.Baselines | None = None,
    ) -> Path:
        self.manifest.thresholds = thresholds or {}
        self.manifest.losses = losses or {}
        final = self.folder / MODEL_VERSION
        try:
            served = self._stage(is_final=True)
            if not all(np.isfinite(served[name]).all() for name in self.network.output_of):
                raise JobError(
                    "The trained model's outputs are not finite, so it is not exported. Lower learning_rate."
                )
            if baselines:
                kinds.write(baselines, self._staged)
            if self.served.trained:
                trained_file.add_to_export(self._staged, self.served.trained)
            shutil.rmtree(self._previous, ignore_errors=True)
            with suppress(FileNotFoundError):
                final.rename(self._previous)
            self._staged.rename(final)
        finally:
            if self._previous.exists() and not final.exists():
                self._previous.rename(final)
            for leftover in (self._staged, self._previous):
                shutil.rmtree(leftover, ignore_errors=True)
        self._save_for_fine_tuning()
        return final

    def keep_weights(self) -> None:
        """Save the weights after a failed export. An earlier export and its model.keras are left as they are."""
        weights = self.served.model.get_weights()
        if not all(np.isfinite(weight).all() for weight in weights if weight.dtype.kind in "fV"):
            return
        path = self.folder / KERAS_FILE
        if path.exists() or (self.folder / MODEL_VERSION).exists():
            path = next(filterfalse(Path.exists, (self.folder / f"unexported-{n}.keras" for n in count(1))))
        try:
            self._save_keras_file(path)
        except Exception as error:
            console.warn(f"{path.name} is not written ({first_line(error)}).")
        else:
            console.say(f"The export failed. The trained weights are in {path}.")

    def _stage(self, is_final: bool) -> dict[str, np.ndarray]:
        shutil.rmtree(self._staged, ignore_errors=True)
        try:
            self._archive.write_out(str(self._staged), verbose=False)
            portability.drop_demands_for_xla(self._staged)
        except Exception as error:
            # TensorFlow reports a failed write as one of several errors, and not always with its cause.
            codes = [code for code in _DISK_ERRORS if os.strerror(code) in str(error)]
            if codes or shutil.disk_usage(self.folder).free < _NEARLY_FULL_BYTES:
                code = codes[0] if codes else errno.ENOSPC
                raise OSError(code, os.strerror(code), str(self.folder)) from None
            raise
        with loaded_for_serving(self._staged) as loaded:

            def model(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                files = {key: pictures.encode(inputs[key]) for key, it in self.network.inputs.items() if it.picture}
                return loaded(by_column(self.network.inputs, inputs | files) or inputs)

            served = model(self.network.sample)
            if is_final and not (self.network.is_random or self.network.has_state):
                self.manifest.shares_calls = answers_ignore_each_other(model, self.network.sample)
        self.manifest.write(self._staged)
        if not self.network.is_random:
            self._compare(served)
        return served

    def _compare(self, served: dict[str, np.ndarray]) -> None:
        network = self.network
        # A GPU's matrix units and 16-bit layers round far more coarsely than a CPU's float32.
        on_gpu = keras_compat.sees_gpu()
        has_16_bits = any("16" in layer.compute_dtype for layer in network.layers)
        self._compare_with(network.predict(network.sample), served, coarse=on_gpu or has_16_bits)
        if on_gpu and not has_16_bits:
            self._compare_with(self._predicted_on_cpu(), served, coarse=False)

    def _predicted_on_cpu(self) -> dict[str, tf.Tensor]:
        @tf.function(autograph=False)
        def predict(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            with tf.device("/cpu:0"), self._for_serving():
                return self.network(inputs, training=False)

        with self.network.keeping_states():
            return predict.get_concrete_function(self.network.signature)(self.network.sample)

    def _compare_with(self, outputs: dict[str, tf.Tensor], served: dict[str, np.ndarray], coarse: bool) -> None:
        for name, values in self.served.served(outputs).items():
            expected = np.asarray(values, np.float64)
            tolerance = (5e-2 if coarse else 1e-4) * max(np.abs(np.nan_to_num(expected)).max(), 1.0)
            if not np.allclose(served[name], expected, rtol=0, atol=tolerance, equal_nan=True):
                difference = np.abs(served[name] - expected).max()
                raise JobError(f"The served {name!r} differs from the trained model's by up to {difference:.3g}.")

    def _save_keras_file(self, path: Path) -> None:
        with replacing(path) as partial, warnings.catch_warnings(action="ignore"):
            self.served.model.save(partial)
            self.served.card.add_to(partial)
            if self.served.trained:
                trained_file.add_to(partial, self.served.trained)
            job_files.sign(partial)

    def _save_for_fine_tuning(self) -> None:
        path = self.folder / KERAS_FILE
        if os.path.lexists(path) and not job_files.is_signed(path):
            console.warn(f"model.keras is not written, since something else wrote {path}. The SavedModel is complete.")
            return
        try:
            self._save_keras_file(path)
        except Exception as error:
            path.unlink(missing_ok=True)  # An earlier one would hold other weights.
            console.warn(f"model.keras is not written ({first_line(error)}). The SavedModel is complete.")


def _embeddings_with_negative_tokens(network: Network, least_values: dict[str, int]) -> set[keras.Layer]:
    """Find the layers that the training data sends negative tokens, by trying a sample and each input's least value."""
    found: set[keras.Layer] = set()
    if not any(isinstance(layer, keras.layers.Embedding) for layer in network.layers):
        return found

    def note(layer: keras.layers.Embedding, unknown: tf.Tensor) -> None:
        if np.asarray(unknown) < 0:
            found.add(layer)

    sample = {name: values[: network.rows or 2] for name, values in network.sample.items()}
    least = {name: np.full_like(sample[name], least_values[name]) for name in sample.keys() & least_values.keys()}
    for inputs in (sample, sample | least):
        with trial(network.model, network.model.weights), tokens.checked(note, lambda _: False), suppress(Exception):
            network({name: tf.constant(values) for name, values in inputs.items()}, training=False)
    return found


@contextmanager
def loaded_for_serving(folder: Path) -> Iterator[Model]:
    """Load with the graph-mode loader, in a session that has no GPU, and give a function that answers a request."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        with keras_compat.patched(tf.get_logger(), "disabled", True):  # It announces that it is deprecated.
            meta = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        portability.check_operations(meta.graph_def)
        signature = meta.signature_def["serving_default"]
        outputs = {name: output.name for name, output in signature.outputs.items()}
        yield lambda inputs: session.run(outputs, {signature.inputs[name].name: inputs[name] for name in inputs})
