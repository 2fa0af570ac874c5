"""Whether a metric should rise or fall."""

from tapetrain import keras_compat
from tapetrain.base.runtime import keras
from tapetrain.metrics.direction_words import direction_by_name

_COUNTS = {
    True: (keras.metrics.TruePositives, keras.metrics.TrueNegatives),
    False: (keras.metrics.FalsePositives, keras.metrics.FalseNegatives),
}


def direction_of(metric: keras.Metric | None, name: str) -> bool | None:
    """Keras knows it for its own metrics. For a user's, a whole word of the name may tell."""
    if metric is not None and (higher := keras_compat.higher_is_better(metric)) is not None:
        return higher
    for higher, kinds in _COUNTS.items():
        if isinstance(metric, kinds):
            return higher
    return direction_by_name(name)
