"""The linear baseline that a built-in forecast starts as: for each target, a blend of the baselines that were tried."""

from dataclasses import dataclass

import numpy as np

from tapetrain.baselines import forecasts
from tapetrain.baselines.targets import Windows

_NAIVE = 3  # The last value, the last season and the mean.


@dataclass(frozen=True)
class Candidates:
    """Linear forecasts to blend. The first is preferred where validation cannot tell them apart."""

    kernels: np.ndarray  # (candidates, targets, steps, steps ahead), with one target where all share their kernel.
    biases: np.ndarray  # (candidates, steps ahead, targets)

    @classmethod
    def fit(cls, windows: Windows, zero: np.ndarray, most_own: int) -> "Candidates":
        """Fit the candidates. `zero` is each target's standardised 0. Up to `most_own` get kernels of their own."""
        past, future = windows
        steps, (ahead, targets) = past.shape[1], future.shape[1:]
        shared = _baselines(past, future, zero)
        if targets == 1 or targets > most_own:
            kernels, biases = np.array([[kernel] for kernel, _ in shared]), np.array([bias for _, bias in shared])
            return cls(kernels, biases)
        own = [_baselines(past[..., [target]], future[..., [target]], zero[[target]]) for target in range(targets)]
        kernels = np.array([[kernel for kernel, _ in baselines] for baselines in own]).swapaxes(0, 1)
        biases = np.concatenate([np.array([bias for _, bias in baselines]) for baselines in own], axis=-1)
        shared_kernel, shared_bias = np.broadcast_to(shared[0][0], (targets, steps, ahead)), shared[0][1]
        return cls(
            np.array([(kernels[0] + shared_kernel) / 2, shared_kernel, *kernels]),
            np.array([(biases[0] + shared_bias) / 2, shared_bias, *biases]),
        )

    def shares(self, validation: Windows | None) -> np.ndarray:
        """For each candidate and kernel, its part in the blend.

        The best on validation may be so by chance. So it is mixed with as much of the preferred one as leaves it no
        worse there.
        """
        shares = np.zeros(self.kernels.shape[:2])
        if validation is None:
            shares[0] = 1
            return shares
        past, future = validation
        candidates = zip(self.kernels, self.biases, strict=True)
        misses = np.array([predict(past, kernel, bias) - future for kernel, bias in candidates])
        kernels = self.kernels.shape[1]
        misses = misses.reshape(len(misses), -1, kernels)
        for target in range(kernels):
            best = np.square(misses[..., target]).sum(axis=1).argmin()
            miss, change = misses[best, :, target], misses[0, :, target] - misses[best, :, target]
            preferred = np.clip(-2 * miss @ change / max(change @ change, 1e-300), 0, 1)
            shares[best, target] += 1 - preferred
            shares[0, target] += preferred
        return shares

    def without_naive(self, shares: np.ndarray) -> np.ndarray:
        """The shares with those of the naive forecasts, which come last, given to the preferred one."""
        shares = shares.copy()
        shares[0] += shares[-_NAIVE:].sum(axis=0)
        shares[-_NAIVE:] = 0
        return shares

    def blended(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.einsum("ct,ctsh->tsh", shares, self.kernels), (shares[:, None] * self.biases).sum(axis=0)


def predict(past: np.ndarray, kernels: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return (np.ascontiguousarray(past.transpose(2, 0, 1)) @ kernels).transpose(1, 2, 0) + bias


def _baselines(past: np.ndarray, future: np.ndarray, zero: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The linear model, the last value, the last season and the mean."""
    steps, ahead, season = past.shape[1], future.shape[1], forecasts.find_season(past, future)
    none = np.zeros(future.shape[1:])
    naive = [(forecasts.repeating(steps, ahead, length), none) for length in (1, season or 1)]
    linear = forecasts.fit(past, future, season, zero) if len(past) >= forecasts.FEWEST_WINDOWS else naive[1]
    return [linear, *naive, (np.zeros((steps, ahead)), none)]
