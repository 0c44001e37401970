"""Checks on the data for ``LeaveOneOutBound`` and ``RiskCertificate``, which have no twins.

Both evaluate training examples, either in the training set or in ``eval_dataset``, a copy of the
training set with the evaluation transforms. They run these checks before training, on a sample
whose examples are here called members. Each ``..._problem`` or ``..._warning`` function returns a
text for the user, or None. In the texts, ``{key}`` stands for the number that is in doubt.
"""

from typing import Any

from torch.utils.data import DataLoader

from lightning_cmi._data.augmentation import unseeded_problem
from lightning_cmi._data.contents import leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import has_repeats
from lightning_cmi._data.loaders import is_map_style
from lightning_cmi._data.sample import Sample

#: How many members' labels are compared between the two sets. Another order shows in a few.
_NUM_COMPARED = 64
#: Up to this share of labels may differ, since training may use noisy ones. In another order,
#: about half of the labels differ even with two classes.
_MAX_SHARE_RELABELLED = 0.25

_PASS_EVAL = (
    "Pass `eval_dataset=`, the training set with the evaluation transforms, index for index."
)
AUGMENTED = (
    "The training examples are evaluated with random augmentation, so `{key}` is about the error "
    f"on augmented examples. {_PASS_EVAL} Keep augmentation out of the `collate_fn`, and in hooks "
    "apply it only if `self.trainer.training`."
)
REPEATED = (
    "The training set holds many examples several times. Unless they recur by chance, an example's "
    "copies stay in the run without it, and `{key}` reads too low. Keep each example once, and "
    "repeat it with more epochs. If they do recur by chance, keep them all, and let the dataset "
    "return each one's row number too."
)
DEPENDS_ON_BATCH = (
    "In eval mode, a prediction depends on the rest of its batch, as with batch statistics or "
    "padding without a mask. An example's loss then depends on other training examples, so "
    "`{key}` need not bound the test error. Use LayerNorm or GroupNorm, and mask the padding. "
    "An Embedding's `padding_idx` is no mask, since the noise moves that row too."
)


def check_eval_dataset(dataset: Any) -> Any:
    """Return the ``eval_dataset`` argument, or raise a TypeError if it cannot be indexed."""
    if dataset is None:
        return None
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "`eval_dataset` is a DataLoader. Pass its dataset: `eval_dataset=loader.dataset`."
        )
    if isinstance(dataset, str) or not is_map_style(dataset):
        raise TypeError(f"`eval_dataset` cannot be indexed. {_PASS_EVAL}")
    return dataset


def length_problem(train: Source, eval_dataset: Any) -> str | None:
    """Check that the two sets are equally long, since an index must mean one example in both."""
    if eval_dataset is None or len(eval_dataset) == len(train.dataset):
        return None
    return (
        f"`eval_dataset` has {len(eval_dataset)} examples, but the training loader's dataset has "
        f"{len(train.dataset)}. {_PASS_EVAL} If that is a `Subset`, take the same subset."
    )


def hidden_randomness_problem(train: Source) -> str | None:
    """Check that fetching a member on the side does not use up the training's random numbers."""
    return None if train.obeys_seed else unseeded_problem(train)


def as_evaluated(members: Sample, eval_dataset: Any) -> Sample:
    """Return the same members in ``eval_dataset``, or as they are if there is none."""
    if eval_dataset is None:
        return members
    return Sample(Source(eval_dataset, members.source.indices), members.indices)


def mismatch_warning(members: Sample, evaluated: Sample, key: str) -> str | None:
    """Check by the members' labels that ``eval_dataset`` is in the order of the training set."""
    if evaluated is members:
        return None
    places = range(min(len(members.indices), _NUM_COMPARED))
    in_training = map(_labels, members.draw(places, seed=0))
    in_training_again = map(_labels, members.draw(places, seed=1))
    in_evaluation = map(_labels, evaluated.draw(places, seed=2))
    num_relabelled = 0
    for labels, again, other in zip(in_training, in_training_again, in_evaluation, strict=True):
        is_stable = labels == again  # else the training set draws them at random
        is_comparable = len(labels) == len(other)
        if is_stable and is_comparable and labels != other:
            num_relabelled += 1
    if num_relabelled <= _MAX_SHARE_RELABELLED * len(places):
        return None
    return (
        f"{num_relabelled} of {len(places)} examples have another label in `eval_dataset` than in "
        f"the training set. If it holds other examples, or another order, `{key}` is wrong. "
        f"{_PASS_EVAL}"
    )


def repeats_warning(members: Sample, key: str) -> str | None:
    """Check that the training set does not repeat its examples.

    This only warns. Without held-out examples, copies cannot be told from the chance repeats of a
    distribution with few values.
    """
    return REPEATED.format(key=key) if has_repeats(members.source, len(members.indices)) else None


def _labels(example: Any) -> list[int]:
    """Return the single integers in an example, which are taken to be its labels."""
    return [int(leaf) for leaf in leaves(example) if leaf.ndim == 0 and leaf.dtype.kind in "biu"]
