"""The sums that metrics come from. Those of different examples add up, array by array."""

from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass
class MetricSums:
    examples: np.ndarray = field(default_factory=lambda: np.zeros(()))
    loss: np.ndarray = field(default_factory=lambda: np.zeros(()))
    head_losses: Arrays = field(default_factory=dict)
    scores: dict[str, Arrays] = field(default_factory=dict)  # By head; see scores.py.
    model_metrics: list[np.ndarray] = field(default_factory=list)  # The variables of the model's own metrics.

    def arrays(self) -> Arrays:
        """The arrays themselves, by the names that a checkpoint gives them."""
        arrays = {"examples": self.examples, "loss": self.loss}
        arrays |= {f"head_losses/{head}": total for head, total in self.head_losses.items()}
        for head, scores in self.scores.items():
            arrays |= {f"scores/{head}/{name}": total for name, total in scores.items()}
        return arrays | {f"model_metrics/{index}": value for index, value in enumerate(self.model_metrics)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "MetricSums":
        sums = cls()
        for key, array in arrays.items():
            match key.split("/", 2):
                case ["examples" | "loss" as name]:
                    setattr(sums, name, np.array(array))
                case ["head_losses", head]:
                    sums.head_losses[head] = np.array(array)
                case ["scores", head, name]:
                    sums.scores.setdefault(head, {})[name] = np.array(array)
                case ["model_metrics", _]:
                    sums.model_metrics.append(np.array(array))
        return sums

    def copy(self) -> "MetricSums":
        return self.from_arrays(self.arrays())

    def filled_from(self, saved: "MetricSums") -> "MetricSums":
        """A copy of the saved sums with just the scores that these have. Those that are not saved stay as they are."""
        filled = saved.copy()
        filled.scores = {
            head: {name: filled.scores.get(head, {}).get(name, total) for name, total in ours.items()}
            for head, ours in self.scores.items()
        }
        return filled

    def assign(self, other: "MetricSums") -> None:
        vars(self).update(vars(other))
