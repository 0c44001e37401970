"""The callback's cost: `python -m tests.benchmarks [NAME ...]`. It uses a GPU if there is one."""

import argparse

from tests.benchmarks.fine_tuning import FINE_TUNINGS, print_ratios
from tests.benchmarks.models import cnn, mlp
from tests.benchmarks.operations import print_operations
from tests.benchmarks.turns import compare, use_one_core
from tests.benchmarks.whole_fits import WHOLE_FITS, print_whole_fit
from tests.benchmarks.workloads import WORKLOADS

#: The workloads whose numbers are also computed in the usual ways, with their networks.
RIVALLED = {"pairs-mlp": mlp, "pairs-cnn": cnn}


def main():
    """Time the workloads that the command line names, and print a line for each."""
    everything = ["noise", *WORKLOADS, *WHOLE_FITS, *FINE_TUNINGS, "optimizer", "operations"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(everything)} (default: all)"
    )
    names = parser.parse_args().names or everything
    if unknown := set(names) - set(everything):
        parser.error(f"unknown: {', '.join(unknown)}")
    from tests.benchmarks import per_pair  # needs Opacus, which the timed processes should not load

    use_one_core()
    for name in names:
        if name in FINE_TUNINGS:
            print_ratios(name)
            continue
        if name in WHOLE_FITS:
            print_whole_fit(name)
            continue
        if name == "operations":
            print_operations()
            continue
        if name == "optimizer":
            drawing, adding = per_pair.optimizer_ratios()
            print(
                f"{name:20} {drawing:.3f} times SGD plus drawing the noise, "
                f"{adding:.3f} with adding it too"
            )
            continue
        # "noise" times two plain runs against each other, so its ratio should be 1.
        found = compare("mlp", watched=False) if name == "noise" else compare(name)
        extra = found.watched - found.plain
        print(
            f"{name:20} ratio {found.watched / found.plain:.3f} ± {found.error:.3f}"
            f"   step {found.plain * 1e3:.1f} ms   extra {extra * 1e3:.1f} ms"
            f"   extra peak memory {found.memory:.0f} MB",
            flush=True,
        )
        if name not in RIVALLED:
            continue
        for rival, (seconds, chunk) in per_pair.rivals(RIVALLED[name]).items():
            print(
                f"  {rival}: {seconds * 1e3:.0f} ms in chunks of {chunk}, "
                f"{seconds / extra:.1f} times ours",
                flush=True,
            )


if __name__ == "__main__":
    main()
