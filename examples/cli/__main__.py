"""Train on scikit-learn's digits with LightningCLI.

Nothing here knows of lightning-cmi. The YAML files bring in its optimizer and its callback:

    python -m examples.cli fit --config examples/cli/langevin.yaml
"""

import warnings

from pytorch_lightning.cli import LightningCLI

from examples.cli.digits import Classifier, Digits


def main(args: list[str] | None = None) -> LightningCLI:
    """Run LightningCLI with these arguments, or by default with the command line's."""
    # Lightning's advice on workers and logging intervals does not apply to one batch an epoch.
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")
    return LightningCLI(
        Classifier, Digits, trainer_defaults={"devices": 1, "num_sanity_val_steps": 0}, args=args
    )


if __name__ == "__main__":
    main()
