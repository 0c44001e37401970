"""The example's command: work out each problem as n grows, and draw one panel for each."""

import argparse
from pathlib import Path
from types import ModuleType

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples import tutorial
from examples.tutorial import gaussian_mean, least_squares, one_hot, shifted_target, thresholds

PROBLEMS = [gaussian_mean, one_hot, thresholds, shifted_target, least_squares]


def draw(problem: ModuleType, axes: Axes) -> None:
    """Draw a problem's values against n, and print those at its largest n."""
    rows = [problem.values(n) for n in problem.SIZES]
    print(f"{problem.TITLE}, at n = {problem.SIZES[-1]:,}")
    for place, label in enumerate(rows[0]):
        style = {"color": "black", "linewidth": 2.5} if place == 0 else {"marker": "."}
        axes.plot(problem.SIZES, [row[label] for row in rows], label=label, **style)
        print(f"  {rows[-1][label]:<10.3g}{label}")
    axes.set(title=problem.TITLE, xlabel="Training examples, n", ylabel=problem.QUANTITY)
    axes.set(xscale="log", yscale="linear" if problem is shifted_target else "log")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)


def main(arguments: list[str] | None = None) -> None:
    """Draw all problems, and save the picture."""
    parser = argparse.ArgumentParser(
        prog="python -m examples.tutorial",
        description=tutorial.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--output", type=Path, default="tutorial.png", help="the picture's file")
    output = parser.parse_args(arguments).output
    output.parent.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(12, 9), layout="constrained")
    for place, problem in enumerate(PROBLEMS, 1):
        draw(problem, figure.add_subplot(2, 3, place))
    figure.savefig(output, dpi=100)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
