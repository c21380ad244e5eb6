"""Fitting the ranking's weights: a softmax regression over each user's candidates."""

import numpy as np

from mindrec.data.sequences import Sequences

# How many users' worth of evidence holds a weight at its starting value.
PRIOR_STRENGTH = 5.0
# Retrieval relies on these terms favouring the items that it finds for them.
LOWER_BOUNDS = {"interest.best": 0.02, "together.all": 0.0}


def fit_weights(
    features: dict[str, np.ndarray],
    pairs: Sequences,
    shares: np.ndarray,
    corrections: np.ndarray,
    prior: dict[str, float],
) -> dict[str, float]:
    """Minimise the cross-entropy of each row's softmax with its `shares`, plus a pull towards `prior`.

    `corrections` is the logarithm of how many items a sampled pair stands for. No row may be empty.
    """
    from scipy.optimize import minimize  # slow to import, and not needed for serving

    table = np.stack(list(features.values())).astype(np.float32, copy=False)
    start = np.array([prior.get(name, 0.0) for name in features])
    firsts, rows = pairs.offsets[:-1], pairs.rows()
    totals, observed = np.add.reduceat(shares, firsts), table @ shares.astype(np.float32)
    # Steps in units of each feature's size need far fewer iterations.
    sizes = np.sqrt(np.square(table).mean(axis=1)) + 0.1

    def loss_and_gradient(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled / sizes
        logits = weights.astype(np.float32) @ table + corrections
        peaks = np.maximum.reduceat(logits, firsts)
        odds = np.exp(np.maximum(logits - peaks[rows], -40))
        sums = np.add.reduceat(odds, firsts, dtype=np.float64)
        pull = weights - start
        loss = totals @ (peaks + np.log(sums)) - observed @ weights + PRIOR_STRENGTH * (pull @ pull) / 2
        expected = table @ (odds * (totals / sums).astype(np.float32)[rows])
        return loss / totals.sum(), (expected - observed + PRIOR_STRENGTH * pull) / sizes / totals.sum()

    bounds = [(LOWER_BOUNDS.get(name, -np.inf) * size, np.inf) for name, size in zip(features, sizes, strict=True)]
    options = {"maxiter": 150, "ftol": 1e-7, "maxcor": 30}
    result = minimize(loss_and_gradient, start * sizes, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return dict(zip(features, (result.x / sizes).tolist(), strict=True))
