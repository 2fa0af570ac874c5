"""Ridge and logistic regression on a few dense features and the many sparse ones of text. Each has its own penalty."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tapetrain.baselines import linear

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_STRENGTHS = 4.0 ** np.arange(-3, 5)  # The inverse of the text's penalty on the summed loss: scikit-learn's C.
_ENOUGH_LEFT_OUT = 1000
_TEXT_SCALE = 10.0  # It brings the loss's greatest curvature along the text's features to about that along the others.


def fit(
    x: np.ndarray, text: csr_array, y: np.ndarray, weights: np.ndarray, activation: str, in_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """As `linear.fit`. The kernel has the rows for `x`, and then those for `text`."""
    from scipy.optimize import minimize  # Late, since it is slow to import.

    shares, folds = weights / weights.sum(), linear.folds_of(len(x), in_order)
    x_mean, text_mean, y_mean = shares @ x, shares.astype(np.float32) @ text, shares @ y
    first_bias, curvature, scale = y_mean, 1.0, np.maximum(np.sqrt(shares @ np.square(y - y_mean)), 1e-30)
    squares, _, penalty = linear.sums_and_penalty(x, x_mean, (y - y_mean) / scale, shares, folds)
    if activation:
        first_bias, scale = linear.prior_logits(y_mean, activation), 1.0
        curvature, penalty = linear.curvature_and_penalty(y_mean, penalty, len(x))
    else:
        y, first_bias = y / scale, y_mean / scale
    values, vectors = np.linalg.eigh(squares)
    whitening = vectors / np.sqrt(np.maximum(values, 0) * curvature + penalty)
    dense = np.column_stack([(x - x_mean) @ whitening, np.full(len(x), curvature**-0.5)]).astype(np.float32)
    dense_penalties = np.append(penalty * np.square(whitening).sum(axis=0), 0)
    width, text_scale = dense.shape[1], _TEXT_SCALE / float(curvature) ** 0.5

    def logits_at(point: np.ndarray) -> np.ndarray:
        of_dense, of_text = np.split(point.reshape(-1, y.shape[1]).astype(np.float32), [width])
        return first_bias + dense @ of_dense + text_scale * (text @ of_text - text_mean @ of_text)

    def solved(point: np.ndarray, shares: np.ndarray, strength: float, tolerance: float) -> np.ndarray:
        penalties = np.append(dense_penalties, np.full(text.shape[1], text_scale**2 / strength / len(x)))
        penalties = np.repeat(penalties, y.shape[1])

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            logits = logits_at(point)
            errors = ((linear.activated(logits, activation) - y) * shares[:, None]).astype(np.float32)
            of_text = text_scale * (text.T @ errors - np.outer(text_mean, errors.sum(axis=0)))
            loss = shares @ linear.losses(logits, y, activation) + penalties * point @ point / 2
            return float(loss), np.vstack([dense.T @ errors, of_text]).ravel() + penalties * point

        limits = {"maxfun": 60, "ftol": tolerance, "maxcor": 5}
        return minimize(loss_and_gradient, point, jac=True, method="L-BFGS-B", options=limits).x

    # The penalty is eased, each fit starting from the last, until the rows that are left out stop gaining.
    left_out = [folds == fold for fold in np.unique(folds) if (folds < fold).sum() < _ENOUGH_LEFT_OUT]
    points = [np.zeros((width + text.shape[1]) * y.shape[1])] * len(left_out)
    least_loss, best = np.inf, _STRENGTHS[0]
    for strength in _STRENGTHS:
        tried = [solved(point, shares * ~rows, strength, 1e-4) for point, rows in zip(points, left_out, strict=True)]
        losses = (linear.losses(logits_at(point), y, activation) for point in tried)
        loss = sum(shares * rows @ of_rows for rows, of_rows in zip(left_out, losses, strict=True))
        if loss > least_loss:
            break
        least_loss, best, points = loss, strength, tried
    point = solved(np.mean(points, axis=0), shares, best, 1e-6)
    of_dense, of_text = np.split(point.reshape(-1, y.shape[1]), [width])
    kernel = np.vstack([whitening @ of_dense[:-1], text_scale * of_text])
    bias = first_bias + of_dense[-1] / np.sqrt(curvature) - np.append(x_mean, text_mean) @ kernel
    return kernel * scale, bias * scale
