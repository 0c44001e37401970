"""Why does the MNIST-MLP of Haghifam et al. (2020) read otherwise here than in their Table 1?

python -m tests.validation.paper_table pairs [--data.folder FOLDER]
python -m tests.validation.paper_table VARIANT [--data.folder FOLDER]

`pairs` trains once, and then makes the paper's estimates many times over, each from 100 of its
pairs. A variant trains without a callback, with one setting changed, and prints the errors.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torchmetrics import Metric

from examples.paper.train import Classifier, Experiment, Images
from lightning_cmi import CMIBound
from lightning_cmi.functional import decision_function, llr_increment

CONFIG = Path(__file__).parents[2] / "examples" / "paper" / "mnist-mlp.yaml"
PUBLISHED = {"CMI": 44.65, "CMI-OPT": 39.06}  # in percent
NUM_RUNS = 100  # of the paper, with one pair each
#: CMI-OPT chooses among θ(x / a) for these θ and a. The first is the θ of the paper's CMI row.
DECISIONS = [("erf", 1.0)] + [(x, 2 ** (k / 2)) for x in ("erf", "tanh") for k in range(-12, 9)]
#: Each variant's changes to the config. "truncated" changes the starting weights instead.
VARIANTS = {
    "unchanged": [],
    "truncated": [],
    "constant-lr": ["--lr_scheduler.gamma=1"],
    "faint-noise": ["--optimizer.noise_std=1e-6"],
}
_TRUNCATED_STD = 0.87962566  # of a standard normal variable that is cut off at ±2


class Terms(Metric):
    """Keeps the ‖δ‖² and ⟨ε, δ⟩ of every step."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def update(self, squared_shift, noise_product):
        """Keep one step's, each (pairs,)."""
        self.steps.append(torch.stack([squared_shift, noise_product]).cpu())

    def compute(self):
        """The number of steps."""
        return torch.tensor(len(self.steps))


class PrintsErrors(pl.Callback):
    """Prints the errors after each validation, with the sum of the learning rates so far."""

    total_lr = 0.0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        """Add this step's learning rate."""
        self.total_lr += optimizer.param_groups[0]["lr"]

    def on_validation_end(self, trainer, module):
        """Print one line."""
        errors = (float(trainer.callback_metrics[key]) for key in ("error/train", "gap"))
        where = f"step {trainer.global_step}, total lr {self.total_lr:.1f}"
        print(where + ": training error {:.2%}, gap {:.2%}".format(*errors), flush=True)


def truncate(network):
    """Give each weight the same quantile of Keras's `he_normal`, which has the same variance."""
    tail = torch.special.ndtr(torch.tensor(-2.0))
    for layer in network:
        if isinstance(layer, nn.Linear):
            std = math.sqrt(2 / layer.in_features)
            quantiles = tail + (1 - 2 * tail) * torch.special.ndtr(layer.weight.data / std)
            layer.weight.data = torch.special.ndtri(quantiles) * std / _TRUNCATED_STD


def train(variant, arguments, terms=None):
    """Train the example's config. With the metric ``terms``, the config's pairs are followed."""
    arguments = ["--config", str(CONFIG), *VARIANTS[variant], *arguments]
    experiment = Experiment(
        Classifier, Images, save_config_callback=None, run=False, args=arguments
    )
    config, callbacks = experiment.config, [PrintsErrors()]
    if variant == "truncated":
        truncate(experiment.model.network)
    if terms is not None:
        num_pairs = config.cmi.num_pairs
        callbacks.append(CMIBound(num_pairs=num_pairs, decision="erf", metrics={"terms": terms}))
    kept = ("max_epochs", "accumulate_grad_batches", "check_val_every_n_epoch", "devices")
    trainer = pl.Trainer(
        **{name: config.trainer[name] for name in kept},
        callbacks=callbacks,
        num_sanity_val_steps=0,
        logger=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(experiment.model, experiment.datamodule)


def pathwise_values(squared_shifts, noise_products):
    """√(2 kl) in percent, as (pairs, decisions), from terms of shape (steps, pairs)."""
    increments = llr_increment(squared_shifts, noise_products)
    llr = increments.cumsum(0) - increments  # before each step
    errors = (decision_function(-llr / scale, family) for family, scale in DECISIONS)
    return 100 * np.stack([(squared_shifts * x**2).sum(0).sqrt().numpy() for x in errors], 1)


def as_in_the_paper(values, num_draws=20_000):
    """For each row of Table 1, its value and its standard error in many draws, each (draws,)."""
    rng = np.random.default_rng(0)
    samples = {"CMI": [], "CMI-OPT": []}
    for _ in range(num_draws):
        drawn = values[rng.integers(len(values), size=NUM_RUNS)]
        for_choosing, for_reporting = np.split(drawn, 2)
        samples["CMI"].append(drawn[:, 0])
        samples["CMI-OPT"].append(for_reporting[:, for_choosing.mean(0).argmin()])
    return {
        row: (np.mean(drawn, 1), np.std(drawn, 1) / math.sqrt(len(drawn[0])))
        for row, drawn in samples.items()
    }


def print_draws(terms):
    """Print where the published values fall, from ``terms`` of shape (steps, 2, pairs)."""
    squared_shifts, noise_products = torch.as_tensor(terms).double().unbind(1)
    # The authors' public code adds its noise to the gradient, so the weights get the negative. But
    # its test takes that noise for ε itself.
    for test, sign in (("the test as defined", 1), ("the test with -ε", -1)):
        values = pathwise_values(squared_shifts, sign * noise_products)
        rows = as_in_the_paper(values)
        for row, (means, errors) in rows.items():
            low, high = np.quantile(means, [0.025, 0.975])
            published = PUBLISHED[row]
            print(
                f"{row}, {test}: mean {means.mean():.1f}, 95% of draws in [{low:.1f}, {high:.1f}], "
                f"standard error {np.median(errors):.2f}; "
                f"{(means <= published).mean():.1%} are at most {published}"
            )
        is_low, opt_is_low = (rows[row][0] <= published for row, published in PUBLISHED.items())
        print(f"Both are that low in {(is_low & opt_is_low).mean():.1%} of draws")


def main(argv=None):
    """Run what the command line names. Further arguments go to the example's config."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pairs", *VARIANTS])
    parser.add_argument("--terms", type=Path, help="a .npy file to keep the pairs' terms in")
    options, arguments = parser.parse_known_args(argv)
    if options.what != "pairs":
        train(options.what, arguments)
    elif options.terms and options.terms.exists():
        print_draws(np.load(options.terms))
    else:
        terms = Terms()
        train("unchanged", arguments, terms)
        if options.terms:
            np.save(options.terms, torch.stack(terms.steps).numpy())
        print_draws(torch.stack(terms.steps))


if __name__ == "__main__":
    main()
