"""What a callback's sums belong to."""

import copy
import re
from dataclasses import dataclass, field, fields
from typing import Any

#: The entries of ``Run.training`` that set the noise.
NOISE_LEVELS = ("gradient_noise", "noise_std", "beta", "noise_multiplier")
#: Hyperparameters that differ between runs of one setting: seeds, and the names and places of runs.
INCIDENTAL = re.compile(
    r"seed|random_state|^(num_workers|version|run|trial|fold)$|(run|job|trial|exp|experiment)_(name|id)"
    r"|(log|logs|save|out|output|run|checkpoint|ckpt|default_root)_?(dir|path|folder)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Run:
    """The part of a callback's state that is no sum. Plain values only."""

    seed: int
    #: The callback's arguments that the sums depend on.
    settings: dict[str, Any]
    #: The fingerprint of the training set, and that of the held-out set if there is one.
    data: list[str]
    member: list[int] = field(default_factory=list)
    twin: list[int] = field(default_factory=list)
    updates: int = 0
    #: Why the sums cannot be trusted, if a check failed after they had been added to.
    problem: str | None = None
    #: A hash of the weights at the end of the last fit.
    weights: int | None = None
    #: How many draws of the PoissonSampler have been used.
    draws: int = 0
    #: Under Opacus, some of the random numbers that each fit began with.
    #: The negative entries are hashes of the seeds that a PoissonSampler has had.
    marks: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The settings of the optimizer, the batches, the Trainer and the model. None if an earlier release began the run.
    training: dict[str, Any] | None = None
    #: A hash of the first update's noise. It shows that one stored run continues another.
    origin: int | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Run":
        """The reverse of ``as_stored``."""
        rest = {
            name: copy.deepcopy(x)
            for name, x in stored.items()
            if name not in ("baselines", "diverged")
        }
        own = {x.name: rest.pop(x.name) for x in fields(cls) if x.name in rest}
        return cls(settings=rest, **own)

    def as_stored(self, baselines: bool, diverged: bool) -> dict[str, Any]:
        """Flat, and with two facts that follow from the sums, for those who read the file."""
        own = {name: copy.copy(value) for name, value in vars(self).items() if name != "settings"}
        return {**own, **self.settings, "baselines": baselines, "diverged": diverged}

    @property
    def sizes(self) -> list[int]:
        """How many examples each set of ``data`` has."""
        return [int(fingerprint.split(":")[0]) for fingerprint in self.data]

    def differences(self, other: "Run") -> list[str]:
        """The names of whatever stops one run from continuing the other."""
        names = [
            f"`{name}`" for name, value in self.settings.items() if other.settings[name] != value
        ]
        same = (self.member == other.member, self.twin == other.twin)
        if not all(same):
            names.append(f"{'pairs' if self.twin else 'members'} (their number or `seed`)")
        for k, name in enumerate(("training data", "held-out data")[: len(self.data)]):
            # A fingerprint covers the followed examples, so with other pairs only its size says anything.
            if self.data[k] != other.data[k] and (same[k] or self.sizes[k] != other.sizes[k]):
                names.append(name)
        return names
