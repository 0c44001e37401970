"""Draws the recipe of one training: which ordinary habits it has, and at which steps each is on."""

import random
from dataclasses import dataclass, field

STEPS = 14
#: Sums and weighted means of the examples' losses. None of them may stop a run.
AVERAGES = (
    *("mean", "mean", "mean", "sum", "mean of all", "sum over the size", "sum over the count"),
    *("masked", "masked, flat", "masked, time first", "masked, on the host", "indexed"),
    *("selected logits", "time first", "class weights", "smoothing", "example weights"),
    *("normalised weights", "fixed weights", "hinge", "mean times the size"),
)
#: Habits that leave a step separable.
HARMLESS = (
    *("other average", "ignored class", "all ignored", "penalty", "dropout", "input noise"),
    *("noisy collator", "checkpointing", "second head", "loss weight", "frozen body"),
    *("Trainer clips", "skips a batch of one"),
)
#: Habits that make an example's gradient depend on its batch. A run may stop for these, if it cannot
#: measure them exactly. Those "by a tensor" are switched on by a value, so the graph stays the same.
COUPLINGS = (
    *("contrastive", "variance by a number", "variance by a tensor", "centred by a tensor"),
    *("root of the mean", "hardest examples", "second divisor", "mixing collator"),
    *("hook clips", "clips by value", "reentrant checkpointing", "batch statistics"),
)
#: The same, for batches that are padded.
PADDING_LEAKS = ("mean over padding", "maximum over padding", "last position", "leak by a tensor")


@dataclass(frozen=True)
class Recipe:
    """One training.

    Attributes:
        task: Whether an example is one ``row``, a ``sequence`` with one label, or has ``tokens``
            with one label each.
        habits: For each habit that it has, the steps at which that is on.
        ignored: The chance that a label is -100, for each training example and then for twins.
        watchers: Which callbacks watch.
        is_deferred: Whether verdicts wait for the next report, as on an accelerator.
    """

    seed: int
    task: str = "row"
    averages: tuple[str, str] = ("mean", "sum")
    habits: dict[str, frozenset[int]] = field(default_factory=dict)
    size: int = 24
    ignored: tuple[float, ...] = (0.0,) * 25
    has_varied_lengths: tuple[bool, ...] = (True,) * 25
    batch_size: int = 6
    shuffle: bool = True
    accumulation: int = 1
    collator: str = "plain"
    dataset: str = "list"
    hide_batches: bool = False
    precision: str = "64-true"
    watchers: tuple[str, ...] = ("twins",)
    is_deferred: bool = False

    @property
    def may_stop(self) -> bool:
        """Whether some step is not separable, or is one that hidden batches are refused for."""
        coupled = self.habits.keys() & {*COUPLINGS, *PADDING_LEAKS}
        averages = self.averages[: 1 + ("other average" in self.habits)]
        is_replayed = self.collator == "sorts" or {
            "normalised weights",
            "mean times the size",
        } & set(averages)
        return bool(coupled or (self.hide_batches and is_replayed))


def _timing(dice: random.Random, length: int) -> frozenset[int]:
    """Some of ``range(length)``: all, from some point on, up to it, a short run, or a rare few."""
    start = dice.randint(length // 4, length - 1)
    short = range(start, start + dice.randint(1, 3) * max(length // STEPS, 1))
    rare = [place for place in range(length) if dice.random() < 0.12]
    late = range(start, length)
    return frozenset(dice.choice([range(length), late, late, range(start), short, short, rare]))


def draw_recipe(seed: int) -> Recipe:
    """The training with this number."""
    dice = random.Random(seed)
    task = dice.choice(["row", "row", "sequence", "tokens"])
    hide_batches = dice.random() < 0.08
    batch_size, accumulation = dice.choice([2, 3, 4, 5, 6, 8, 12]), dice.choice([1, 1, 1, 2, 3])
    size = batch_size * dice.choice([3, 5, STEPS]) + dice.choice([0, 0, 1, 2])
    size += size == 8  # which is how a set-up tells the twins from the training set
    if hide_batches:
        size, accumulation = 30, 1

    names = dice.sample(HARMLESS, dice.choice([0, 1, 1, 2, 3]))
    if dice.random() < 0.4:
        names.append(dice.choice(COUPLINGS + PADDING_LEAKS * 2 * (task == "sequence")))
    if hide_batches:  # an absent example takes fresh random draws, which no oracle can know
        names = [name for name in names if name not in ("dropout", "input noise", "noisy collator")]

    chance = dice.choice([0, 0, 0.3, 0.7, 1])
    ignored_at, varied_at = _timing(dice, size), _timing(dice, size)
    return Recipe(
        seed=seed,
        task=task,
        averages=(dice.choice(AVERAGES), dice.choice(AVERAGES)),
        habits={name: _timing(dice, STEPS) for name in names},
        size=size,
        ignored=(*(chance * (k in ignored_at) for k in range(size)), dice.choice([0, chance / 2])),
        has_varied_lengths=(*(k in varied_at for k in range(size)), dice.random() < 0.7),
        batch_size=batch_size,
        shuffle=dice.random() < 0.4,
        accumulation=accumulation,
        collator=dice.choice(["plain"] * 4 + ["own", "pads to a multiple", "sorts"]),
        dataset=dice.choice(["list", "list", "dicts", "fetches batches"]),
        hide_batches=hide_batches,
        precision=dice.choice(["64-true", "32-true"]),
        watchers=dice.choice(
            [("twins",), ("twins",), ("left out",), ("left out",), ("twins", "left out")]
        ),
        is_deferred=dice.random() < 0.5,
    )
