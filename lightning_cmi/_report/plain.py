"""Finds the plain fits among log folders without a callback's state, and sorts them by setting.

A *plain* fit logged errors, and shows no trace of a callback that would have written its state. It
is usually the noise-free training with which a paper compares. `lightning-cmi table` gives each
`PlainExperiment` a column.

No folder can prove that its fit had no noise (see `traces`). So a column is headed "noise-free"
only on the user's word, and only if the folder does not contradict it.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_cmi._report.settings import (
    Settings,
    differing_names,
    distinguishing_names,
    label,
    partition,
    sort_key,
    without,
)
from lightning_cmi._report.traces import LAST_STEP, PLACEHOLDER_KEY, Traces, read_traces

NOISE_FREE = "noise-free"
NOISE_UNKNOWN = "noise unknown"
NOISY = "noisy, no bound"


@dataclass(frozen=True)
class PlainExperiment:
    """The plain fits that share one setting, as far as their folders show.

    Attributes:
        label: What is known of their noise, and what tells them from the other plain fits.
        settings: What they have in common.
        fits: The traces of each fit.
        notes: What their folders cannot show, and what is doubtful about pooling them.
    """

    label: str
    settings: Settings
    fits: list[Traces]
    notes: list[str]


class PlainFits(NamedTuple):
    """The `experiments` of the plain fits, and a note on each other folder that is `left_out`."""

    experiments: list[PlainExperiment]
    left_out: list[str]


def read_plain_fits(
    folders: Sequence[Path],
    wanted_keys: Collection[str],
    ignore: Collection[str] = (),
    *,
    noise_free: bool = False,
) -> PlainFits:
    """Sort log folders without a callback's state into plain experiments, and those left out.

    Args:
        folders: The log folders.
        wanted_keys: The logged keys that the table shows. A fit needs one of them.
        ignore: The names of settings in which the fits of one experiment may differ.
        noise_free: Whether the user states that the plain fits trained without noise.
    """
    fits = []
    left_out: dict[str, list[str]] = {}  # the folders, by the reason
    for folder in folders:
        try:
            fit = read_traces(folder)
        except ValueError:
            # A running fit may be rewriting its file, which must not keep the others from a table.
            reason: str | None = "as its metrics.csv cannot be read"
        else:
            reason = _why_left_out(fit, wanted_keys)
        if reason:
            left_out.setdefault(reason, []).append(str(folder))
        else:
            fits.append(fit)
    notes = [f"Left out, {reason}: {', '.join(names)}" for reason, names in left_out.items()]

    # Fits that are known to be noisy never share a column with the others, whatever is ignored.
    others = [fit for fit in fits if not fit.noise_sign]
    noisy = [fit for fit in fits if fit.noise_sign]
    experiments = _experiments(others, NOISE_FREE if noise_free else NOISE_UNKNOWN, ignore)
    return PlainFits(experiments + _experiments(noisy, NOISY, ignore), notes)


def _why_left_out(fit: Traces, wanted_keys: Collection[str]) -> str | None:
    """The end of a sentence that begins with "Left out,", or None for a plain fit."""
    if fit.callback_sign:
        return (
            "as a fit with a callback that has not finished, or as its second logger's folder "
            f"({fit.callback_sign}, but lacks the file that the callback writes at the end)"
        )
    if not any(key in fit.curves for key in wanted_keys):
        keys = ", ".join(f"`{key}`" for key in wanted_keys)
        return f"having neither a callback's results nor any of {keys}"
    if fit.last_step == 0 and not fit.checkpoint_updates:
        # A new Trainer that only validates or tests a model, which may have trained with noise.
        return "showing an evaluation but no training"
    return None


def _experiments(fits: list[Traces], noise: str, ignore: Collection[str]) -> list[PlainExperiment]:
    """One experiment for each setting. `noise` says what is known of the noise of all the fits."""
    settings = [without(fit.settings, ignore) for fit in fits]
    parts = partition(settings, differing_names(settings))
    names = distinguishing_names([settings[part[0]] for part in parts])
    parts.sort(key=lambda part: sort_key(settings[part[0]], names))
    experiments = []
    for part in parts:
        shared = settings[part[0]]
        members = [fits[index] for index in part]
        heading = f"{noise}, {label(shared, names)}" if names else noise
        notes = _notes(members, noise)
        if LAST_STEP in names:
            notes.append(
                "Runs without a callback that stopped at different steps are not pooled, since one "
                "may have crashed or still be running. After early stopping, pool them with "
                f"`--ignore {LAST_STEP}`."
            )
        experiments.append(PlainExperiment(heading, shared, members, notes))
    return experiments


def _notes(fits: list[Traces], noise: str) -> list[str]:
    """What the user must know of, or check in, the fits of one experiment."""
    notes = []
    if noise == NOISE_UNKNOWN:
        notes.append(
            "These runs logged errors but no bounds, and a folder cannot prove that a run had no "
            "noise. If they had none, add `--noise_free` to head their column so."
        )
    if noise == NOISY:
        notes.append(f"These runs have no bounds, but are not noise-free: {fits[0].noise_sign}.")
    if len(fits) > 1:
        compared = ["the saved hyperparameters", "the last logged step"]
        if all("layers" in fit.settings for fit in fits):
            compared += ["the checkpoint's layers and optimizer settings"]
        folders = ", ".join(str(fit.folder) for fit in fits)
        notes.append(
            f"Without a callback, only these could be compared: {'; '.join(compared)}. Check that "
            f"the runs are of one setting: {folders}"
        )
    values = {fit.folder: _logged_values(fit) for fit in fits}
    for first, second in itertools.combinations(values, 2):
        if values[first] == values[second]:
            notes.append(
                f"{first} and {second} logged the same values. If they had the same seed, or are "
                "two loggers of one run, leave one out, or the interval is too narrow."
            )
    return notes


def _logged_values(fit: Traces) -> dict[str, bytes]:
    """Each key's values in float32, as TensorBoard keeps them, so that two loggers agree."""
    return {
        key: np.array(list(curve.values()), dtype=np.float32).tobytes()
        for key, curve in fit.curves.items()
        if key not in (PLACEHOLDER_KEY, "step")  # Each is written by only one of the loggers.
    }
