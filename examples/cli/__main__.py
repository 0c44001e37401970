"""Train on scikit-learn's digits with LightningCLI. Nothing here knows of lightning-cmi: the YAML files bring it in.

python -m examples.cli fit --config examples/cli/langevin.yaml
"""

import warnings

from pytorch_lightning.cli import LightningCLI

from examples.cli.digits import Classifier, Digits


def main(args: list[str] | None = None) -> LightningCLI:
    # Lightning's advice on workers and logging intervals does not apply to one small batch per epoch.
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")
    return LightningCLI(
        Classifier, Digits, trainer_defaults={"devices": 1, "num_sanity_val_steps": 0}, args=args
    )


if __name__ == "__main__":
    main()
