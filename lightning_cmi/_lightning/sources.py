"""Finds a Trainer's training examples and its held-out ones.

Each set comes back as a ``Source``: a dataset, with the indices that its loader uses in any
process. The callbacks choose their members and twins from these when training starts.
"""

from typing import Any

from torch.utils.data import DataLoader

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._data.examples import Source
from lightning_cmi._data.loaders import indices_in_use, is_map_style, loader_problem
from lightning_cmi._lightning import internals
from lightning_cmi._state.randomness import Streams

_PASS_TWINS = (
    "Pass `twins=`, a map-style dataset of held-out examples with the training transforms."
)
_SEVERAL_LOADERS = (
    "There are several training loaders, or one inside a container. Pass a single DataLoader."
)


def training_source(trainer: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The training examples and None, or None and the reason why they cannot be followed."""
    loader = trainer.train_dataloader
    if _is_container_of_loaders(loader):
        return None, _SEVERAL_LOADERS
    if problem := loader_problem(loader):
        return None, problem
    try:
        indices = indices_in_use(loader)  # sorted
        size = len(loader.dataset)
    except (TypeError, ValueError) as error:
        return None, (
            f"The sampler does not give integer indices ({error}). "
            "Index the dataset from 0 to its length."
        )
    if indices and (indices[0] < 0 or indices[-1] >= size):
        return None, (
            f"The sampler gives indices from {indices[0]} to {indices[-1]}, but the training set "
            f"has {size} examples. Build the sampler for this dataset."
        )
    return Source(loader.dataset, ranks.union(indices, size)), None


def held_out_source(trainer: Any, twins: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The examples to draw twins from and None, or None and the reason why there are none.

    They are those of the user's dataset ``twins``, or else those of the only validation loader.
    """
    if twins is not None:
        return Source(twins, range(len(twins))), None
    sources = validation_sources(trainer, ranks)
    if not sources:
        cause = "There is no validation loader, and so no held-out data to draw twins from."
    elif len(sources) > 1:
        cause = f"There are {len(sources)} validation loaders, and any could hold the twins."
    elif sources[0] is None:
        cause = (
            "The validation loader does not fetch single examples by index, so it cannot give the "
            "twins."
        )
    elif not len(sources[0].indices):
        cause = "The validation loader is empty, so it cannot give the twins."
    else:
        return sources[0], None
    return None, f"{cause} {_PASS_TWINS}"


def validation_sources(trainer: Any, ranks: Ranks) -> list[Source | None]:
    """The examples of each validation loader, with None for a loader that cannot be indexed."""
    with Streams().forked():  # the user's `val_dataloader` and sampler may draw random numbers
        loaders = internals.validation_loaders(trainer)
        return [_validation_source(loader, ranks) for loader in loaders]


def check_twins(twins: Any) -> Any:
    """Check the ``twins`` argument of a callback, and return it."""
    if twins is None:
        return None
    if isinstance(twins, DataLoader):
        raise TypeError("`twins` is a DataLoader. Pass its dataset: `twins=loader.dataset`.")
    if isinstance(twins, str) or not is_map_style(twins) or not len(twins):
        raise UnsupportedSetupError(f"`twins` is empty or cannot be indexed. {_PASS_TWINS}")
    return twins


def _validation_source(loader: Any, ranks: Ranks) -> Source | None:
    if loader_problem(loader):
        return None
    indices = ranks.union(indices_in_use(loader), len(loader.dataset))
    return Source(loader.dataset, indices, validates=True)


def _is_container_of_loaders(loader: Any) -> bool:
    if not isinstance(loader, list | tuple | dict):
        return False
    items = loader.values() if isinstance(loader, dict) else loader
    return all(isinstance(item, DataLoader) for item in items)
