"""Checks on the training set for a bound that has no twins, and on its copy for evaluation."""

from typing import Any

from torch.utils.data import DataLoader

from lightning_cmi._data.augmentation import hidden_source
from lightning_cmi._data.contents import leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import has_repeats
from lightning_cmi._data.loaders import is_map_style
from lightning_cmi._data.sample import Sample

_PASS_EVAL = (
    "Pass `eval_dataset=`, the training set with the evaluation transforms, index for index."
)
AUGMENTED = (
    "The members are evaluated with random augmentation, so `risk/bound` is about the error on augmented examples. "
    f"{_PASS_EVAL} Keep augmentation out of the `collate_fn`, and in hooks apply it only if `self.trainer.training`."
)
_REPEATED = (
    "The training set holds many examples several times. Unless they recur by chance, a member's copies stay in the "
    "run without it, and `risk/bound` reads too low. Keep each example once, and repeat it with more epochs."
)
_COMPARED = 64


def check_eval_dataset(dataset: Any) -> Any:
    """The ``eval_dataset`` argument, checked."""
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "`eval_dataset` is a DataLoader. Pass its dataset: `eval_dataset=loader.dataset`."
        )
    if dataset is not None and (isinstance(dataset, str) or not is_map_style(dataset)):
        raise TypeError(f"`eval_dataset` cannot be indexed. {_PASS_EVAL}")
    return dataset


def length_problem(train: Source, eval_dataset: Any) -> str | None:
    """An index must mean the same example in both."""
    if eval_dataset is None or len(eval_dataset) == len(train.dataset):
        return None
    return (
        f"`eval_dataset` has {len(eval_dataset)} examples, but the training loader's dataset has "
        f"{len(train.dataset)}. {_PASS_EVAL} If that is a `Subset`, take the same subset."
    )


def hidden_randomness_problem(train: Source) -> str | None:
    """Fetching a member on the side must not use up the training's random numbers."""
    return None if train.obeys_seed else hidden_source(train)


def as_evaluated(members: Sample, eval_dataset: Any) -> Sample:
    """The same members, with the evaluation transforms if there are any."""
    return (
        members
        if eval_dataset is None
        else Sample(Source(eval_dataset, members.source.indices), members.indices)
    )


def mismatch_warning(members: Sample, evaluated: Sample) -> str | None:
    """Labels show whether the two sets are in one order."""
    if evaluated is members:
        return None
    places = range(min(len(members.indices), _COMPARED))
    trained, again, seen = (
        map(_labels, x.draw(places, k)) for k, x in enumerate([members, members, evaluated])
    )
    differ = sum(
        a == b != c and len(a) == len(c) for a, b, c in zip(trained, again, seen, strict=True)
    )
    if differ <= len(places) / 4:
        return None
    return (
        f"{differ} of {len(places)} members have another label in `eval_dataset` than in the training set. If it holds "
        f"other examples, or another order, `risk/bound` is wrong. {_PASS_EVAL}"
    )


def repeats_warning(members: Sample) -> str | None:
    """Without held-out examples, copies cannot be told from a distribution with few values. So this only warns."""
    return _REPEATED if has_repeats(members.source, len(members.indices)) else None


def _labels(example: Any) -> list[int]:
    return [int(leaf) for leaf in leaves(example) if leaf.ndim == 0 and leaf.dtype.kind in "biu"]
