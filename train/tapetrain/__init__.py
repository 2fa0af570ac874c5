"""Stream tables and arrays of any size through an exact GradientTape loop into a SavedModel.

The names in `__all__` are the whole public Python interface; every submodule is private.
"""

from tapetrain.api import dataset, evaluate, fit, predict
from tapetrain.base.errors import GateError, InputError, JobError

__all__ = ["GateError", "InputError", "JobError", "__version__", "dataset", "evaluate", "fit", "predict"]
__version__ = "0.4.0"
