"""The oracle of the supersample bounds, with scikit-learn's information and SciPy's solvers.

It shares no code with the package. A study draws k1 supersamples of n pairs, and trains k2 times on
each. A run's mask U says which example of each pair it trained on, and L₀ and L₁ are a pair's two
losses. Lₙ is the mean training loss, Iₑ the pairs' mean of I(L₀, L₁; U), and Iₛ the mean of I(L₀;
U) and I(L₁; U).
"""

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import rel_entr
from sklearn.metrics import mutual_info_score

LN2 = np.log(2)
#: scikit-learn gives rounding errors below this where the information is 0. A root would show them.
_ZERO_INFORMATION = 1e-14


def information(masks, symbols):
    """The plug-in I(symbol; U) of each pair, from masks (runs, n) and symbols (runs, n, ...)."""
    values = []
    for pair in range(masks.shape[1]):
        names = [str(symbol) for symbol in symbols[:, pair].tolist()]
        values.append(mutual_info_score(masks[:, pair], names))
    values = np.array(values)
    return np.where(values < _ZERO_INFORMATION, 0, values)


def weighted(train_loss, single_information, lam=1.0):
    """The least C₁ Lₙ + Iₛ/C₂, under the constraint e^(2C₂) + e^(-2C₂(1 + C₁λ²)) ≤ 2."""

    def bound(c2):
        def constraint(c1):
            return np.exp(2 * c2) + np.exp(-2 * c2 * (1 + c1 * lam**2)) - 2

        least_c1 = brentq(constraint, 0, 1e6, xtol=1e-14)
        return least_c1 * train_loss + single_information / c2

    # No C₁ meets the constraint unless 0 < C₂ < (ln 2)/2.
    return minimize_scalar(
        bound, bounds=(1e-5, LN2 / 2 - 1e-10), method="bounded", options={"xatol": 1e-12}
    ).fun


def binary_kl(train_loss, joint_information):
    """The largest r ≤ 1 with kl(Lₙ ‖ (Lₙ + r)/2) ≤ Iₑ, less Lₙ."""

    def excess(risk):
        middle = (train_loss + risk) / 2
        divergence = rel_entr(train_loss, middle) + rel_entr(1 - train_loss, 1 - middle)
        return divergence - joint_information

    largest_risk = 1 if excess(1) <= 0 else brentq(excess, train_loss, 1)
    return largest_risk - train_loss


def loss_differences(losses):
    """ΔL = L₁ - L₀, rounded so that equal differences are one symbol. Adding 0 turns -0 into 0."""
    return (losses[..., 1] - losses[..., 0]).round(9) + 0.0


def bounds_of_one_supersample(masks, losses, predictions, lam):
    """Each bound by its key, from masks (k2, n), and losses and predictions (k2, n, 2)."""
    train_losses = np.take_along_axis(losses, masks[..., None], -1)[..., 0]  # (k2, n)
    train_loss = train_losses.mean()
    joint = information(masks, losses)  # (n,)
    single = np.stack([information(masks, losses[..., column]) for column in (0, 1)])  # (2, n)
    differences = loss_differences(losses)  # (k2, n)
    of_difference = information(masks, differences)  # (n,)
    values = {
        "f_cmi": np.sqrt(2 * information(masks, predictions)).mean(),
        "e_cmi": np.sqrt(2 * joint).mean(),
        "ld_cmi": np.sqrt(2 * of_difference).mean(),
        "ld_cmi_second_moment": np.sqrt(2 * (differences**2).mean(0) * of_difference).mean(),
        "single_loss": 2 * np.sqrt(2 * single).mean(),
        "binary_kl": binary_kl(train_loss, joint.mean()),
        "weighted": weighted(train_loss, single.mean()),
        "weighted_closed_form": 4 * single.mean() + 4 * np.sqrt(train_loss * single.mean()),
    }
    if lam is not None:
        # For every time that an example was trained on, its mean loss over all those times.
        example_means = [
            train_losses[masks[:, pair] == column, pair].mean()
            for mask in masks
            for pair, column in enumerate(mask)
        ]
        second_moments = {
            "variance": np.mean(train_losses.mean(1) ** 2),
            "sharpness": np.mean(np.square(example_means)),
        }
        for key, moment in second_moments.items():
            values[key] = weighted(train_loss - (1 - lam**2) * moment, single.mean(), lam)
    return values


def bounds(masks, losses, predictions, lam=None):
    """Each bound by its key, from masks (k1, k2, n), and losses and predictions (k1, k2, n, 2).

    The variance and sharpness bounds are given only for a λ, ``lam``.
    """
    supersamples = zip(masks, losses, predictions, strict=True)
    each = [bounds_of_one_supersample(*supersample, lam) for supersample in supersamples]
    means = {key: np.mean([values[key] for values in each]) for key in each[0]}
    pooled = information(np.concatenate(masks), np.concatenate(loss_differences(losses)))
    return {"ld_cmi_pooled": np.sqrt(2 * pooled).mean(), **means}


def runs(seed, k1=2, k2=12, n=5, levels=(0, 1), classes=4):
    """Made-up masks, losses and predictions, in the shapes that `bounds` takes.

    The learner tends to predict 0, the true label, where it was trained. Predicting the class c
    costs ``levels[c]``, or the last level if there are fewer.
    """
    rng = np.random.default_rng(seed)
    masks = rng.integers(2, size=(k1, k2, n))
    predictions = rng.integers(classes, size=(k1, k2, n, 2))
    is_trained_on = masks[..., None] == [0, 1]
    is_learned = is_trained_on & (rng.random(predictions.shape) < 0.6)
    predictions[is_learned] = 0
    losses = np.array(levels, float)[np.minimum(predictions, len(levels) - 1)]
    return masks, losses, predictions
