"""Plot the exact gap of a tiny learner beside every bound on it.

The learner sees n tosses of a coin and predicts the next. It picks each side with probability
proportional to exp(-sharpness * training errors): at sharpness 0 it ignores the data, and at high
sharpness it takes a majority vote. The theorems are those of Haghifam et al. (2020), and the last
panel redraws their Figure 2.

    python examples/exact_information.py --output exact-information.png
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_cmi.functional import cmi_bound, cmi_k_bound, exact_information, iomi_bound

N = 4  # tosses in a training set
COIN = [0.4, 0.6]  # the probability of each side
LOSS = 1 - torch.eye(2, dtype=torch.float64)  # the 0-1 loss, as LOSS[toss, prediction]
MAX_SHARPNESS = 3  # nearly a majority vote
# The styles of the two curves that appear in two panels.
THEOREM_1_1 = {"label": "IOMI bound (Theorem 1.1)", "color": "C0"}
THEOREM_1_3 = {"label": "CMI bound (Theorem 1.3)", "color": "C1"}


def learner(sharpness: float) -> torch.Tensor:
    """Each prediction's probability, with an axis for each toss and one for the prediction."""
    training_sets = torch.cartesian_prod(*[torch.arange(2)] * N)  # (2^N, N)
    errors = LOSS[training_sets].sum(1)  # (2^N, predictions)
    return (-sharpness * errors).softmax(-1).view(*[2] * N, 2)


def plot_bounds(axes: Axes, k: int) -> None:
    """Draw the gap and each bound against the sharpness, and print their last values.

    ``k`` is the number of candidates for each example in the bound of Theorem B.1.
    """
    sharpness = torch.linspace(0, MAX_SHARPNESS, 16).tolist()
    results = [exact_information(COIN, learner(value), LOSS) for value in sharpness]
    # Each value has the shape (sharpnesses,), except "subset_bound": (sharpnesses, m from 1 to N).
    exact = {key: torch.stack([result[key] for result in results]) for key in results[0]}
    cmi_k = torch.stack(
        [exact_information(COIN, learner(value), LOSS, k=k)["cmi"] for value in sharpness]
    )

    curves = [
        (cmi_bound(exact["cmi"], N), THEOREM_1_3),
        (
            cmi_k_bound(cmi_k, N, k),
            {"label": f"CMI bound, k = {k} (Theorem B.1)", "color": "C2", "linestyle": "--"},
        ),
        (
            exact["subset_bound"][:, -1],
            {"label": f"Random subset, m = {N} (Theorem 3.1)", "color": "C3"},
        ),
        (
            exact["subset_bound"][:, 0],
            {"label": "Random subset, m = 1 (Theorem 3.1)", "color": "C3", "linestyle": ":"},
        ),
        (iomi_bound(exact["iomi"], N), THEOREM_1_1),
        (exact["individual_bound"], {"label": "Individual sample (Theorem 3.4)", "color": "C4"}),
        (exact["gap"], {"label": "True gap", "color": "black", "linewidth": 2.5}),
    ]
    print(f"At sharpness {sharpness[-1]:g}:")
    for values, style in curves:
        axes.plot(sharpness, values, **style)
        print(f"  {values[-1]:.3f}  {style['label']}")
    axes.set(
        title=f"Every bound, exactly (n = {N})",
        xlabel="Sharpness of the learner",
        ylabel="Expected gap",
    )


def plot_limit(axes: Axes, largest_k: int) -> None:
    """Draw how the CMI rises to the IOMI as the number of candidates for each example grows."""
    ks = range(2, largest_k + 1)
    results = [exact_information(COIN, learner(MAX_SHARPNESS), LOSS, k=k) for k in ks]
    iomi = results[0]["iomi"].item()  # it does not depend on k
    axes.axhline(iomi, label="IOMI", color="C0")
    axes.plot(
        ks,
        [result["cmi"] for result in results],
        "o-",
        label=f"CMI, at sharpness {MAX_SHARPNESS}",
        color="C1",
        markersize=4,
    )
    axes.set(
        title="CMI rises to IOMI (Theorems 2.1, 2.2)",
        xlabel="Candidates per example, k",
        ylabel="Nats",
    )
    axes.set(xticks=ks[::2], ylim=(0, 1.1 * iomi))


def plot_figure_2(axes: Axes) -> None:
    """Draw the paper's Figure 2: three bounds against n, for an information of 1 nat."""
    n = torch.logspace(0, 4, 60).round().unique()
    axes.loglog(n, cmi_bound(1, n), **THEOREM_1_3)
    axes.loglog(n, cmi_k_bound(1, n, math.inf), "--", label="CMI bound (Theorem B.1)", color="C2")
    axes.loglog(n, iomi_bound(1, n), **THEOREM_1_1)
    axes.set(
        title="Figure 2: IOMI = 1 nat, k → ∞",
        xlabel="Training examples, n",
        ylabel="Bound on the expected gap",
    )


def main(argv: list[str] | None = None) -> None:
    """Draw the three panels, and save the picture."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("exact-information.png"),
        help="where to save the picture",
    )
    output = parser.parse_args(argv).output
    output.parent.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(12, 5.2), layout="constrained")
    bounds, limit, figure_2 = figure.subplots(1, 3)
    plot_bounds(bounds, k=10)
    plot_limit(limit, largest_k=16)
    plot_figure_2(figure_2)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), frameon=False)
    figure.savefig(output, dpi=110)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
