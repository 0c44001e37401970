"""Chooses the twins, and checks that they could have been training examples.

The callbacks call ``choose_twins`` when a fit starts. They report its findings together with their
own, and hand its augmentation check to the pipeline, which continues it during training.
"""

from dataclasses import dataclass

from lightning_cmi._data.augmentation import AugmentationCheck
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import overlap
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.transforms import WithTrainingTransforms, can_share_transforms

_USES_TRAINING_TRANSFORMS = (
    "The held-out set lacks the training augmentation, so the twins come from a copy of it that "
    "has the training set's `transform`. Your own datasets are unchanged."
)


@dataclass(frozen=True)
class Twins(Sample):
    """The sample of twins, with what was found out about them.

    Attributes:
        augmentation: The check that goes on while training runs.
        problems: Reasons to refuse the run. A check that passed leaves a None.
        warnings: Doubts that do not stop the run. A check that passed leaves a None.
        note: Tells the user if the twins were given the training transforms.
    """

    augmentation: AugmentationCheck
    problems: list[str | None]
    warnings: list[str | None]
    note: str | None


def choose_twins(members: Sample, held_out: Source, count: int, seed: int) -> Twins:
    """Choose up to ``count`` held-out examples as the twins of ``members``.

    1. Draw the twins, and check that they are augmented as the members are.
    2. If only the members are augmented, give the twins the training transforms where that mends
       it, and check again.
    3. Check that no twin is a training example.
    """
    train = members.source
    twins = Sample.choose(held_out, count, seed, "twins")
    check = AugmentationCheck(members, twins)
    augmentation_problem = check.start()

    note = None
    only_members_change = check.members.changed > 0 and check.twins.changed == 0
    if augmentation_problem and only_members_change and _only_transforms_differ(members, twins):
        twins = _with_transforms(twins, like=train)
        note = _USES_TRAINING_TRANSFORMS
        check = AugmentationCheck(members, twins)
        augmentation_problem = check.start()

    duplicates = overlap(train, twins.source, twins.indices)
    return Twins(
        twins.source,
        twins.indices,
        augmentation=check,
        problems=[duplicates.problem, augmentation_problem],
        warnings=[duplicates.warning, check.unequal_shares()],
        note=note,
    )


def _only_transforms_differ(members: Sample, twins: Sample) -> bool:
    """Whether all of the members' augmentation goes away under the held-out set's transforms."""
    if not can_share_transforms(twins.source.dataset, members.source.dataset):
        return False
    members_as_held_out = _with_transforms(members, like=twins.source)
    return AugmentationCheck(members_as_held_out, twins).start() is None


def _with_transforms(sample: Sample, *, like: Source) -> Sample:
    """Return the same examples, with the transforms of another source."""
    dataset = WithTrainingTransforms(sample.source.dataset, like.dataset)
    source = Source(dataset, sample.source.indices, validates=sample.source.validates)
    return Sample(source, sample.indices)
