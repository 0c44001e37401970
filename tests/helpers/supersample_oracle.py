"""The supersample bounds written out slowly, with scikit-learn's information and SciPy's optimisers."""

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import rel_entr
from sklearn.metrics import mutual_info_score

LN2 = np.log(2)


def information(masks, symbols):
    """One value per pair, from arrays with the axes (run, pair, ...)."""
    names = [[str(symbol) for symbol in symbols[:, i].tolist()] for i in range(masks.shape[1])]
    values = np.array([mutual_info_score(masks[:, i], column) for i, column in enumerate(names)])
    return np.where(values < 1e-14, 0, values)


def weighted(train, single, lam=1.0):
    def objective(c2):
        def constraint(c1):
            return np.exp(2 * c2) + np.exp(-2 * c2 * (1 + c1 * lam**2)) - 2

        return brentq(constraint, 0, 1e6, xtol=1e-14) * train + single / c2

    return minimize_scalar(
        objective, bounds=(1e-5, LN2 / 2 - 1e-10), method="bounded", options={"xatol": 1e-12}
    ).fun


def binary_kl(train, joint):
    def excess(risk):
        middle = (train + risk) / 2
        return rel_entr(train, middle) + rel_entr(1 - train, 1 - middle) - joint

    return (1 if excess(1) <= 0 else brentq(excess, train, 1)) - train


def bounds(masks, losses, predictions, lam=None):
    differences = (losses[..., 1] - losses[..., 0]).round(9) + 0.0
    each = []
    for mask, loss, difference, prediction in zip(
        masks, losses, differences, predictions, strict=True
    ):
        chosen = np.take_along_axis(loss, mask[..., None], -1)[..., 0]
        train = chosen.mean()
        joint = information(mask, loss)
        single = np.stack([information(mask, loss[..., column]) for column in (0, 1)])
        values = {
            "f_cmi": np.sqrt(2 * information(mask, prediction)).mean(),
            "e_cmi": np.sqrt(2 * joint).mean(),
            "ld_cmi": np.sqrt(2 * information(mask, difference)).mean(),
            "single_loss": 2 * np.sqrt(2 * single).mean(),
            "binary_kl": binary_kl(train, joint.mean()),
            "weighted": weighted(train, single.mean()),
            "weighted_closed_form": 4 * single.mean() + 4 * np.sqrt(train * single.mean()),
        }
        if lam is not None:
            # For every time that an example was trained on, its mean loss over all those times.
            own = [chosen[mask[:, i] == m, i].mean() for run in mask for i, m in enumerate(run)]
            for key, moment in (
                ("variance", np.mean(chosen.mean(1) ** 2)),
                ("sharpness", np.mean(np.square(own))),
            ):
                values[key] = weighted(train - (1 - lam**2) * moment, single.mean(), lam)
        each.append(values)
    pooled = information(np.concatenate(masks), np.concatenate(differences))
    return {"ld_cmi_pooled": np.sqrt(2 * pooled).mean()} | {
        key: np.mean([v[key] for v in each]) for key in each[0]
    }


def runs(seed, k1=2, k2=12, n=5, levels=(0, 1), classes=4):
    """Masks, losses and predictions of a learner that tends to predict 0, the true label, where it was trained."""
    rng = np.random.default_rng(seed)
    masks = rng.integers(2, size=(k1, k2, n))
    predictions = rng.integers(classes, size=(k1, k2, n, 2))
    predictions[(masks[..., None] == [0, 1]) & (rng.random(predictions.shape) < 0.6)] = 0
    return masks, np.array(levels, float)[np.minimum(predictions, len(levels) - 1)], predictions
