"""How much noise do I need? Scale a config's noise, and plot the error against each bound.

python -m examples.minibatch.sweep --config examples/minibatch/configs/sweep-adam.yaml
"""

import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from jsonargparse.typing import NonNegativeInt, PositiveFloat, PositiveInt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from examples.minibatch.command import prepare_figure, run_command
from examples.minibatch.data import read_digits
from examples.minibatch.experiment import Settings, measure
from lightning_cmi import pool_runs

KNOWN = "diagnostics/tv_known_batches"
#: The keys to show, with their headings in the printed table.
BOUNDS = {
    "bound/tv": "bound/tv",
    KNOWN: "tv, known batches",
    "bound/cmi": "bound/cmi",
    "bound/negrea": "bound/negrea",
    "bound/li": "bound/li",
}
#: Their names in the figure.
NAMES = {
    "bound/tv": "Total variation",
    KNOWN: "Total variation, known batches",
    "bound/cmi": "CMI",
    "bound/negrea": "Negrea et al.",
    "bound/li": "Li et al.",
}
CAPTION = (
    "Each point is one noise level s, and the bounds are estimates. The band is the 95% interval "
    "of the total variation bound."
)


def sweep(
    settings: Settings,
    factors: tuple[PositiveFloat, ...] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
    num_pairs: PositiveInt = 512,
    num_runs: PositiveInt = 1,
    first_seed: NonNegativeInt = 0,
    folder: str | None = None,
    figure: Path = Path("noise-sweep.png"),
) -> list[dict[str, float]]:
    """Scale a config's noise, and plot the error against each bound.

    Args:
        settings: The training algorithm. Only its noise is changed.
        factors: What to multiply `gradient_noise` by, such as [0.5,1,2].
        num_pairs: How many pairs each run follows.
        num_runs: How many runs to pool at each level. All levels use the same seeds.
        first_seed: The first run's seed. The others count up from it.
        folder: Where MNIST's files are. By default they are downloaded.
        figure: Where to save the picture.

    Returns:
        For each noise, in rising order, the pooled values by their keys.
    """
    if not factors:
        raise ValueError("`factors` is empty. Give at least one, such as `--factors [0.5,1,2]`.")
    prepare_figure(figure)
    digits = read_digits(folder, settings.features)
    print("   noise  train error  test error", *(f"{name:>12}" for name in BOUNDS.values()))
    seeds = range(first_seed, first_seed + num_runs)
    rows = []
    for noise in sorted(factor * settings.gradient_noise for factor in factors):
        scaled = replace(settings, gradient_noise=noise)
        results = [measure(scaled, digits, num_pairs, seed) for seed in seeds]
        states, runs = zip(*results, strict=True)
        # Errors and total variations are plain means. The other bounds must be averaged inside
        # their roots, which `pool_runs` does.
        row = {key: fmean(run[key] for run in runs) for key in ("error/train", "error/test", KNOWN)}
        row |= pool_runs(states) | {"noise": noise}
        errors = f"{row['error/train']:11.2%}  {row['error/test']:10.2%}"
        print(
            f"{noise:8.3g}  {errors}",
            *(f"{row[key]:{max(12, len(BOUNDS[key]))}.3g}" for key in BOUNDS),
            flush=True,
        )
        rows.append(row)
    plot(rows).savefig(figure, dpi=150)
    print(f"Saved {figure}. For its caption: {CAPTION}")
    return rows


def plot(rows: list[dict[str, float]]) -> Figure:
    """A figure of the test error against each bound, with a point for each noise level."""
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    errors = [row["error/test"] for row in rows]
    for (key, name), marker in zip(NAMES.items(), "os^vD", strict=True):
        bounds = [row[key] for row in rows]
        axes.plot(bounds, errors, marker=marker, markersize=4, label=name)
    label_noise_levels(axes, rows)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="Estimated bound on the expected gap",
        ylabel="Test error",
    )
    low, high = axes.get_xlim()
    high = max(high, 2)
    axes.set_xlim(low / 3, high)  # room for the noise levels
    # The limits are fixed before the band is drawn, since its interval may reach down to 0. Only
    # the lowest bound gets one: over a few runs the others' are so wide that they hide the lines.
    lows = [row["bound_low/tv"] for row in rows]
    highs = [row["bound_high/tv"] for row in rows]
    axes.fill_betweenx(errors, lows, highs, color="C0", alpha=0.15, linewidth=0)
    axes.axvspan(1, high, color="0.93", zorder=0)
    axes.axvline(1, color="0.4", linewidth=0.9, label="Vacuous from 100%")
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:,g}%")
    axes.yaxis.get_major_locator().set_params(subs=(1, 1.5, 2, 3, 4, 5, 7))
    axes.yaxis.set(major_formatter=PercentFormatter(1, decimals=1), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def label_noise_levels(axes: Axes, rows: list[dict[str, float]]) -> None:
    """Write the noise beside each point of ``bound/tv``, unless it would overlap the last label."""
    last_bound = last_error = 0.0
    for row in reversed(rows):
        bound = row["bound/tv"]
        error = row["error/test"]
        is_near_sideways = bound < 3 * last_bound  # a label spans about this factor on the axis
        is_at_same_height = math.isclose(error, last_error, rel_tol=0.1)
        if is_near_sideways and is_at_same_height:
            continue
        text = f"s = {row['noise']:.3g}"
        axes.annotate(
            text, (bound, error), (-6, -6), textcoords="offset points", ha="right", fontsize=8
        )
        last_bound = bound
        last_error = error


if __name__ == "__main__":
    run_command(sweep)
