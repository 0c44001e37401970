"""Collating again, as training did."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import default_collate

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._data.examples import Source
from lightning_cmi._data.kept import KeptBatch
from lightning_cmi._data.padding import Padding, padded, uneven_shapes
from lightning_cmi._state.first_use import OwnStreams


class Collator:
    """A ``collate_fn`` that can be run again with the same random draws, and that leaves its input alone.

    If ``dataset`` returns stacked batches, the ``collate_fn`` gets its examples stacked in the same way.
    If it pads its batches, the examples are padded as it would have done.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], dataset: Any = ()) -> None:
        self.collate_fn = collate_fn
        self.is_default = (
            getattr(collate_fn, "wrapped_collator_fn", collate_fn) is default_collate
        )  # Opacus wraps it
        self._source, self._own = Source(dataset, range(len(dataset))), OwnStreams(collate_fn)
        #: What the real batches have shown of the dataset's padding.
        self.padding: Padding = {}

    def protect(self, examples: Any) -> Any:
        """Custom functions may sort the list, pop keys from its items, or edit them in place."""
        if self.is_default:
            return examples
        return apply_to_collection(examples, (Tensor, np.ndarray), _copied, allow_frozen=True)

    def for_training(self, fetched: Any, keep: bool) -> tuple[Any, list[Any] | None]:
        """A real batch and, if that is to be kept, the random state that it was made from."""
        if not (self.is_default or self._own.is_known):
            return self._own.watch_first_use(lambda: self.collate_fn(fetched))
        state = self._own.streams.save() if keep and not self.is_default else None
        return self.collate_fn(fetched), state

    def __call__(self, examples: Iterable[Any], state: list[Any] | None) -> Any:
        """A batch on the side, with the random state of a real one if there is one."""
        if (
            isinstance(examples, KeptBatch)
            and self.collate_fn is default_collate
            and not self._source.fetches_batches
        ):
            return examples.stacked(default_collate)
        examples = list(examples)
        if state is None:
            return self._collate(examples)
        with self._lent(examples, state), self._own.streams.forked():
            self._own.streams.load(state)
            return self._collate(examples)

    def seeded(self, examples: list[Any], seed: int) -> Any:
        """A batch with random draws from ``seed``, which leaves every stream where it was."""
        if self.is_default:
            return self._collate(examples)
        with self._lent(examples), self._own.streams.forked():
            self._own.streams.seed(seed)
            return self._collate(examples)

    def _lent(self, examples: list[Any], state: Sequence[Any] = ()) -> Any:
        if not self._own.is_known:
            self._own.try_first_use(lambda: self._collate(examples))
        return self._own.in_place(state)

    def _collate(self, examples: list[Any]) -> Any:
        if self._source.fetches_batches:
            examples = self._padded(examples)
        columns = self._source.columns
        return self.collate_fn(columns.together(examples) if columns else self.protect(examples))

    def _padded(self, examples: list[Any]) -> list[Any]:
        uneven, padding = uneven_shapes(examples).keys(), self.padding
        if uneven - padding.keys():
            padding = self._source.padding | padding
        if uneven - padding.keys() and (self.is_default or self._source.columns):
            raise UnsupportedSetupError(
                f"The followed examples differ in shape, but those of `{self._source.name}` seen so far do not, so "
                "how it would pad them is unknown. Pad in the `collate_fn`, or give all examples one shape."
            )
        return padded(examples, padding)


def _copied(values: Tensor | np.ndarray) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy(order="K")
