"""Where the training examples and the held-out ones come from."""

from collections.abc import Iterable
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


def training_source(trainer: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The training examples, or the reason why they cannot be followed."""
    loader = trainer.train_dataloader
    if isinstance(loader, list | tuple | dict) and all(
        isinstance(item, DataLoader) for item in _items(loader)
    ):
        return (
            None,
            "There are several training loaders, or one inside a container. Pass a single DataLoader.",
        )
    if problem := loader_problem(loader):
        return None, problem
    try:
        indices, size = indices_in_use(loader), len(loader.dataset)
    except (TypeError, ValueError) as error:
        return (
            None,
            f"The sampler does not give integer indices ({error}). Index the dataset from 0 to its length.",
        )
    if indices and not 0 <= indices[0] <= indices[-1] < size:
        return None, (
            f"The sampler gives indices from {indices[0]} to {indices[-1]}, but the training set has {size} examples. "
            "Build the sampler for this dataset."
        )
    return Source(loader.dataset, ranks.union(indices, size)), None


def held_out_source(trainer: Any, twins: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The examples that twins are drawn from, or the reason why there are none."""
    if twins is not None:
        return Source(twins, range(len(twins))), None
    sources = validation_sources(trainer, ranks)
    if len(sources) == 1 and sources[0] is not None and len(sources[0].indices):
        return sources[0], None
    if len(sources) > 1:
        return (
            None,
            f"There are {len(sources)} validation loaders, and any could hold the twins. {_PASS_TWINS}",
        )
    if sources:
        cause = "is empty" if sources[0] else "does not fetch single examples by index"
        return None, f"The validation loader {cause}, so it cannot give the twins. {_PASS_TWINS}"
    return (
        None,
        f"There is no validation loader, and so no held-out data to draw twins from. {_PASS_TWINS}",
    )


def validation_sources(trainer: Any, ranks: Ranks) -> list[Source | None]:
    """The examples of each validation loader; None for one that cannot be indexed."""
    with Streams().forked():
        return [
            None
            if loader_problem(x)
            else Source(x.dataset, ranks.union(indices_in_use(x), len(x.dataset)), True)
            for x in internals.validation_loaders(trainer)
        ]


def check_twins(twins: Any) -> Any:
    """The ``twins`` argument, checked."""
    if isinstance(twins, DataLoader):
        raise TypeError("`twins` is a DataLoader. Pass its dataset: `twins=loader.dataset`.")
    if twins is not None and (isinstance(twins, str) or not is_map_style(twins) or not len(twins)):
        raise UnsupportedSetupError(f"`twins` is empty or cannot be indexed. {_PASS_TWINS}")
    return twins


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
