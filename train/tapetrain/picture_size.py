"""image_size=auto for a user's own model: build it once, to see which size it declares."""

from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras
from tapetrain.base.user_code import UsersCode
from tapetrain.data.prepared import OpenedData
from tapetrain.hosts.cluster import Cluster
from tapetrain.program.model_setup import spec_of
from tapetrain.program.model_source import ModelSource
from tapetrain.settings import ORIGINAL_SIZE, Choices
from tapetrain.training.devices import find_devices


def declared_size(source: ModelSource, opened: OpenedData, code: UsersCode, cluster: Cluster) -> Choices:
    """Empty if the model declares the size that the pictures already have, or no size at all."""
    if opened.settings.image_size:
        return {}
    # Several hosts must join before any operation runs.
    find_devices(cluster, model_is_built=isinstance(code.model, keras.Model))
    data = opened.glance()
    model = source.build(spec_of(data, opened.settings, needs_weights=False), data, opened.settings).model
    inputs = getattr(model, "inputs", None) or ()
    shapes = {(*x.shape[1:], 1)[:3] for x in inputs if len(x.shape) in (3, 4)}
    if not shapes or shapes == {described.shape for described in data.inputs.values() if described.picture}:
        return {}
    (height, width, channels), *others = shapes
    if others or channels not in (1, 3):
        raise InputError(
            f"The model takes pictures of {sorted(shapes, key=str)}. Give them one shape, with 1 or 3 channels last."
        )
    size = f"{height}x{width}" if height and width else ORIGINAL_SIZE
    return {"image_size": size + ("x1" if channels == 1 else "")}
