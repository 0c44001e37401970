"""The callback's cost: `python -m tests.benchmarks [NAME ...]`. It uses a GPU if there is one."""

import argparse

from tests.benchmarks.models import cnn, mlp
from tests.benchmarks.turns import compare, use_one_core
from tests.benchmarks.workloads import WORKLOADS

RIVALLED = {"pairs-mlp": mlp, "pairs-cnn": cnn}


def main():
    everything = ["noise", *WORKLOADS, "optimizer"]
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
        if name == "optimizer":
            drawing, adding = per_pair.optimizer_ratios()
            print(
                f"optimizer       {drawing:.3f} times SGD plus drawing the noise, {adding:.3f} with adding it too"
            )
            continue
        found = compare("mlp", watched=False) if name == "noise" else compare(name)
        extra = found.watched - found.plain
        print(
            f"{name:15} ratio {found.watched / found.plain:.3f} ± {found.error:.3f}   step {found.plain * 1e3:.1f} ms"
            f"   extra {extra * 1e3:.1f} ms   extra peak memory {found.memory:.0f} MB",
            flush=True,
        )
        for rival, (seconds, chunk) in (
            per_pair.rivals(RIVALLED[name]).items() if name in RIVALLED else ()
        ):
            print(
                f"  {rival}: {seconds * 1e3:.0f} ms in chunks of {chunk}, {seconds / extra:.1f} times ours",
                flush=True,
            )


if __name__ == "__main__":
    main()
