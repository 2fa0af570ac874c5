"""Ridge and logistic regression in NumPy, with the penalty that does best on parts that are left out in turn."""

import numpy as np

_FOLDS = 5
_PENALTIES = np.logspace(-8, 3, 23)  # For each example, on features with a spread of 1.
_MOST_LOSS_EVALUATIONS = 60


def activated(logits: np.ndarray, activation: str) -> np.ndarray:
    if activation == "sigmoid":
        return 0.5 + 0.5 * np.tanh(logits / 2)
    if activation == "softmax":
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)
    return logits


def fit(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, activation: str, in_order: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Give the kernel and the bias. For classes, `y` has a column of probabilities for each logit.

    `in_order` tells that neighbouring rows are alike, as the windows of a series are.
    """
    if x.shape[1] > len(x):  # The kernel lies among the examples' own directions, which are then fewer.
        values, vectors = np.linalg.eigh(x @ x.T)
        kept = values > 1e-10 * values[-1]
        directions = x.T @ (vectors[:, kept] / np.sqrt(values[kept]))
        kernel, bias = fit(x @ directions if kept.any() else x[:, :1], y, weights, activation, in_order)
        return directions @ kernel[: kept.sum()], bias
    shares = weights / weights.sum()
    x_mean, y_mean = shares @ x, shares @ y
    spread = np.sqrt(shares @ np.square(y - y_mean))
    scale = spread.max(initial=1e-30) if activation else np.where(spread > 0, spread, 1)
    folds = folds_of(len(x), in_order)
    squares, products, penalty = sums_and_penalty(x, x_mean, (y - y_mean) / scale, shares, folds)
    values, vectors = np.linalg.eigh(squares)
    values = np.maximum(values, 0)
    if not activation:
        kernel = (vectors / (values + penalty)) @ (vectors.T @ products) * scale
        return kernel, y_mean - x_mean @ kernel
    curvature, penalty = curvature_and_penalty(y_mean, penalty, len(x))
    whitening = vectors / np.sqrt(values * curvature + penalty)
    centred = np.subtract(x, x_mean, out=np.empty(x.shape, np.float32))
    kernel, bias = _logistic(centred, y, shares, activation, whitening, penalty, curvature)
    return kernel, bias - x_mean @ kernel


def folds_of(count: int, in_order: bool) -> np.ndarray:
    return np.arange(count) * _FOLDS // count if in_order else np.arange(count) % _FOLDS


def curvature_and_penalty(priors: np.ndarray, ridge_penalty: float, count: int) -> tuple[float, float]:
    """A logit's curvature is about p(1 - p), and its penalty shrinks alike. A floor keeps separable classes finite."""
    curvature = float(np.clip(np.mean(priors * (1 - priors)), 1e-3, 0.25))
    return curvature, max(ridge_penalty * curvature / 2, 0.3 / count)


def prior_logits(priors: np.ndarray, activation: str) -> np.ndarray:
    priors = np.clip(priors, 1e-6, 1 - 1e-6)
    return np.log(priors) - (np.log1p(-priors) if activation == "sigmoid" else 0)


def losses(logits: np.ndarray, y: np.ndarray, activation: str) -> np.ndarray:
    if not activation:
        return np.square(logits - y).sum(axis=1) / 2
    totals = np.logaddexp(logits, 0).sum(axis=1) if activation == "sigmoid" else np.logaddexp.reduce(logits, axis=1)
    return totals - np.sum(y * logits, axis=1)


def sums_and_penalty(
    x: np.ndarray, x_mean: np.ndarray, y: np.ndarray, shares: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """X'X and X'y of the centred x, and the best penalty. A fold's sums are enough to fit without it and score it."""
    root, in_fold = np.sqrt(shares)[:, None], (folds == fold for fold in range(_FOLDS))
    parts = (((x[rows] - x_mean) * root[rows], y[rows] * root[rows]) for rows in in_fold)
    sums = [(own_x.T @ own_x, own_x.T @ own_y) for own_x, own_y in parts]
    squares, products = (sum(terms) for terms in zip(*sums, strict=True))
    errors = np.zeros(len(_PENALTIES))
    for own_squares, own_products in sums:
        values, vectors = np.linalg.eigh(squares - own_squares)
        fitted, left_out = vectors.T @ (products - own_products), vectors.T @ own_products
        rotated = vectors.T @ own_squares @ vectors * (fitted @ fitted.T)
        shrunk = 1 / (np.maximum(values, 0) + _PENALTIES[:, None])
        errors += np.sum(shrunk @ rotated * shrunk, axis=1) - 2 * shrunk @ np.sum(fitted * left_out, axis=1)
    return np.asarray(squares), np.asarray(products), float(_PENALTIES[errors.argmin()])


def _logistic(
    x: np.ndarray,
    y: np.ndarray,
    shares: np.ndarray,
    activation: str,
    whitening: np.ndarray,
    penalty: float,
    curvature: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit by L-BFGS on whitened features, where it needs few steps. A point's last row is the bias."""
    from scipy.optimize import minimize  # Late, since it is slow to import.

    first_bias = prior_logits(shares @ y, activation)

    def unpacked(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = point.reshape(-1, y.shape[1])
        return whitening @ rows[:-1], first_bias + rows[-1] / np.sqrt(curvature)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        kernel, bias = unpacked(point)
        logits = x @ kernel.astype(np.float32) + bias
        errors = (activated(logits, activation) - y) * shares[:, None]
        slopes = whitening.T @ (x.T @ errors.astype(np.float32) + penalty * kernel)
        loss = shares @ losses(logits, y, activation) + penalty / 2 * np.sum(kernel**2)
        return float(loss), np.vstack([slopes, errors.sum(axis=0) / np.sqrt(curvature)]).ravel()

    start = np.zeros((x.shape[1] + 1) * y.shape[1])
    limits = {"maxfun": _MOST_LOSS_EVALUATIONS, "ftol": 1e-6}
    return unpacked(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=limits).x)
