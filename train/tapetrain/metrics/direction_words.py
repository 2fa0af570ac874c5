"""What a metric's name says about which way is better. It needs no TensorFlow, so the launcher can ask too."""

import re

_FALLING = {
    *("loss", "error", "errors", "err", "mse", "rmse", "mae", "mape", "smape", "msle", "entropy", "crossentropy"),
    *("distance", "divergence", "hinge", "perplexity"),
}
_RISING = {
    *("score", "accuracy", "acc", "auc", "f1", "iou", "dice", "precision", "recall", "r2", "correlation", "corr"),
    "similarity",
}


def direction_by_name(name: str) -> bool | None:
    """Whether higher is better, if a whole word of the name tells."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()))
    return False if words & _FALLING else True if words & _RISING else None
