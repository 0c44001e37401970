"""Collates batches on the side exactly as training collated its own.

``tracking`` makes each real batch through ``Collator.for_training``, which notes the random state.
The engines later call the same collator with that state, on a list of examples in which a twin may
have taken a member's place.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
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
    """A ``collate_fn`` that can repeat its random draws, and that leaves its input unchanged.

    Args:
        collate_fn: The loader's.
        dataset: The loader's. If it returns stacked batches, the ``collate_fn`` gets its examples
            stacked in the same way. If it pads its batches, they are padded as it would have done.

    Attributes:
        is_default: Whether the function is torch's ``default_collate``, which draws no random
            numbers and edits nothing.
        padding: What the real batches have shown of the dataset's padding.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], dataset: Any = ()) -> None:
        self.collate_fn = collate_fn
        unwrapped = getattr(collate_fn, "wrapped_collator_fn", collate_fn)  # Opacus wraps it
        self.is_default = unwrapped is default_collate
        self.padding: Padding = {}
        self._source = Source(dataset, range(len(dataset)))
        self._randomness = OwnStreams(collate_fn)

    def protect(self, examples: Any) -> Any:
        """Copy the examples, if the ``collate_fn`` is a custom one.

        Such a function may sort the list, pop keys from its items, or edit them in place.
        """
        return examples if self.is_default else _copied(examples)

    def for_training(self, fetched: Any, *, keep: bool) -> tuple[Any, list[Any] | None]:
        """Collate a real batch from what the dataset has returned.

        Returns:
            The batch, and the random state that it was made from. The state may be None, unless
            the function is a custom one and ``keep`` says that the batch will be made again.
        """
        if self.is_default:
            return self.collate_fn(fetched), None
        if not self._randomness.is_known:
            return self._randomness.watch_first_use(lambda: self.collate_fn(fetched))
        state = self._randomness.streams.save() if keep else None
        return self.collate_fn(fetched), state

    def __call__(self, examples: Iterable[Any], state: list[Any] | None) -> Any:
        """Collate a batch on the side, with the draws of a real one if its ``state`` is given."""
        only_stacks = self.collate_fn is default_collate and not self._source.fetches_batches
        if only_stacks and isinstance(examples, KeptBatch):
            return examples.stacked(default_collate)
        examples = list(examples)
        if state is None:
            return self._collate(examples)
        with self._generators_in_place(examples, state), self._randomness.streams.forked():
            self._randomness.streams.load(state)
            return self._collate(examples)

    def seeded(self, examples: list[Any], seed: int) -> Any:
        """Collate a batch with draws from ``seed``, leaving every random stream where it was."""
        if self.is_default:
            return self._collate(examples)
        with self._generators_in_place(examples), self._randomness.streams.forked():
            self._randomness.streams.seed(seed)
            return self._collate(examples)

    def _generators_in_place(
        self, examples: list[Any], state: Sequence[Any] = ()
    ) -> AbstractContextManager[None]:
        """Return a context in which the ``collate_fn`` holds the generators that can be set.

        It may make them only when it is first called, so a trial call on ``examples`` finds them.
        """
        if not self._randomness.is_known:
            self._randomness.try_first_use(lambda: self._collate(examples))
        return self._randomness.in_place(state)

    def _collate(self, examples: list[Any]) -> Any:
        """Give the examples the form that the dataset gives a batch, and collate them."""
        if self._source.fetches_batches:
            examples = self._padded(examples)
        if self._source.columns:
            return self.collate_fn(self._source.columns.stack(examples))
        return self.collate_fn(self.protect(examples))

    def _padded(self, examples: list[Any]) -> list[Any]:
        """Pad the examples as the dataset's ``__getitems__`` would have."""
        uneven_paths = uneven_shapes(examples).keys()
        padding = self.padding
        if not uneven_paths <= padding.keys():
            # The real batches have not shown enough yet. A batch fetched on the side may.
            padding = self._source.padding | padding
        is_unknown = not uneven_paths <= padding.keys()
        needs_one_shape = self.is_default or self._source.columns is not None
        if is_unknown and needs_one_shape:
            raise UnsupportedSetupError(
                f"The followed examples differ in shape, but those of `{self._source.name}` seen "
                "so far do not, so how it would pad them is unknown. Pad in the `collate_fn`, or "
                "give all examples one shape."
            )
        return padded(examples, padding)


def _copied(examples: Any) -> Any:
    """A copy of all containers, tensors and arrays in some examples."""
    return apply_to_collection(
        examples, (Tensor, np.ndarray, list), _copied_part, allow_frozen=True
    )


def _copied_part(values: Tensor | np.ndarray | list[Any]) -> Any:
    if isinstance(values, Tensor):
        return values.clone()
    if isinstance(values, np.ndarray):
        return values.copy(order="K")
    # A tokenized text is lists of numbers. Visiting each would take longer than collating them.
    is_flat = set(map(type, values)) <= {int, float, bool, str}
    copied = copy.copy(values)  # a subclass keeps its type and attributes, whatever its constructor
    if not is_flat:
        copied[:] = map(_copied, values)
    return copied
