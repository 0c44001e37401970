"""Choosing twins that are treated as training examples are."""

from dataclasses import dataclass

from lightning_cmi._data.augmentation import AugmentationCheck
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import overlap
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.transforms import WithTrainingTransforms, can_share_transforms

_BORROWED = (
    "The held-out set lacks the training augmentation, so the twins come from a copy of it that has the training "
    "set's `transform`. Your own datasets are unchanged."
)


@dataclass(frozen=True)
class Twins(Sample):
    """The twins, what was found out about them, and the check that goes on while training runs."""

    augmentation: AugmentationCheck
    problems: list[str | None]
    warnings: list[str | None]
    note: str | None


def choose_twins(members: Sample, held_out: Source, count: int, seed: int) -> Twins:
    """Up to ``count`` held-out examples, with the training transforms if they need them and can get them."""
    train, twins, note = members.source, Sample.choose(held_out, count, seed, "twins"), None
    problem = (check := AugmentationCheck(members, twins)).start()
    if (
        problem
        and check.members.changed
        and not check.twins.changed
        and _only_transforms_differ(members, twins)
    ):
        twins, note = _with_transforms_of(train, twins), _BORROWED
        problem = (check := AugmentationCheck(members, twins)).start()
    shared, duplicates = overlap(train, twins.source, twins.indices)
    return Twins(
        twins.source,
        twins.indices,
        check,
        [shared, problem],
        [duplicates, check.unequal_shares()],
        note,
    )


def _only_transforms_differ(members: Sample, twins: Sample) -> bool:
    """With the held-out set's transforms, nothing of the training augmentation must be left."""
    if not can_share_transforms(twins.source.dataset, members.source.dataset):
        return False
    return AugmentationCheck(_with_transforms_of(twins.source, members), twins).start() is None


def _with_transforms_of(lender: Source, sample: Sample) -> Sample:
    own = sample.source
    return Sample(
        Source(WithTrainingTransforms(own.dataset, lender.dataset), own.indices, own.validates),
        sample.indices,
    )
