"""The full-batch random-label runs in plain NumPy, without the library, so many times faster.

python -m tests.validation.reference
"""

import numpy as np
from scipy.special import expit


def simulate(beta, data_sets=150, runs=24, n=16, dimensions=40, steps=40, lr=0.5, seed=0):
    """For each key, one value per data set."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, data_sets, 1, n, dimensions)) / np.sqrt(dimensions)
    y = rng.integers(2, size=(2, data_sets, 1, n))
    return follow(x, y, rng.normal(size=(steps, data_sets, runs, 1, dimensions)), beta, lr)


def follow(x, y, noises, beta, lr):
    """Train, and return each key's value for each data set.

    ``x[0]`` and ``y[0]`` are the members, and ``x[1]`` and ``y[1]`` their twins.
    """
    n, std, weights = y.shape[-1], np.sqrt(2 * lr / beta), np.zeros_like(noises[0])
    llr, kl = np.zeros((2, *weights.shape[:2], n))
    for noise in noises:
        member, twin = (expit((x * weights).sum(-1)) - y)[..., None] * x
        shift = lr / std * (member - twin) / n
        kl += (shift**2).sum(-1) / 2 * expit(-llr) ** 2
        llr += (shift**2 / 2 - noise * shift).sum(-1)
        weights += std * noise - lr * member.mean(2, keepdims=True)
    return {
        "gap": 0.5 - (((x[0] * weights).sum(-1) > 0) != y[0]).mean((1, 2)),
        "bound/tv": np.abs(np.tanh(llr / 2)).mean((1, 2)),
        "bound/cmi_per_pair": np.sqrt(2 * kl.mean(1)).mean(1),
        "bound/cmi": np.sqrt(2 * kl.mean((1, 2))),
        "pathwise/cmi": np.sqrt(2 * kl).mean((1, 2)),
    }


if __name__ == "__main__":
    from tests.validation.random_labels import estimate

    for beta in (2, 30, 300):
        results = simulate(beta, seed=beta)
        print(
            f"beta {beta}:",
            ", ".join("{} {:.3f} ± {:.3f}".format(key, *estimate(results, key)) for key in results),
        )
