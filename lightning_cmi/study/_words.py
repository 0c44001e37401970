"""The name of each key of a study's report, and which values are vacuous."""

from lightning_cmi._report.words import VACUOUS, key_words
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, TotalVariation
from lightning_cmi.study._estimates import Row

#: The keys that are measured. Every other key is an estimate of a bound on the expected gap.
MEASURED = {"train_loss": "Training loss", "held_out_loss": "Held-out loss", "gap": "Measured gap"}
_SUPERSAMPLE_BOUNDS = {
    "f_cmi": "Functional CMI",
    "e_cmi": "Evaluated CMI",
    "binary_kl": "Binary KL",
    "ld_cmi": "Loss-difference CMI",
    "ld_cmi_pooled": "Loss-difference CMI, pooled",
    "ld_cmi_second_moment": "Loss-difference CMI, second moment",
    "interpolating": "Interpolating",
    "single_loss": "Single-loss",
    "weighted": "Weighted",
    "weighted_closed_form": "Weighted, closed form",
    "variance": "Variance",
    "sharpness": "Sharpness",
}
#: What a `CMIBound` on the study's Trainer adds.
_LIVE_BOUNDS = {
    key.name: f"{key_words(key.name, key.label)}, from the updates"
    for metric in (TotalVariation, CMI, Negrea, Li)
    for key in metric.keys
    if key.has_interval
}
NAMES = MEASURED | _SUPERSAMPLE_BOUNDS | _LIVE_BOUNDS


def is_vacuous(row: Row) -> bool:
    """Whether a row is a bound of 1 or more, which no gap can exceed."""
    return row["key"] not in MEASURED and row["value"] >= VACUOUS
