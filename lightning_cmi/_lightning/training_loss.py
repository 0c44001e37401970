"""Goes over the whole training set for ``RiskCertificate``, to get the mean loss at the weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.tensors import wide_dtype
from lightning_cmi._data.appearance import example_length
from lightning_cmi._data.collator import Collator
from lightning_cmi._data.contents import digest
from lightning_cmi._data.sample import fingerprint_of
from lightning_cmi._lightning.assumptions import weights_hash
from lightning_cmi._lightning.evaluator import Evaluator
from lightning_cmi._lightning.progress import Advance, progress_bar
from lightning_cmi._state.activations import Activations, watching_outputs

#: The examples of so many batches are sorted by length together.
_SORTED_BATCHES = 16


class ModelVersion(NamedTuple):
    """Tells whether a model is still the one that was evaluated.

    A hook may change it between two updates, and may spare most weights, as pruning does, or all
    of them, by setting an attribute.

    Attributes:
        weights_hash: Of the first few values of every parameter.
        totals: The sum of each trained parameter's values.
        activations: What the model computes on a few examples.
    """

    weights_hash: int
    totals: list[float]
    activations: Activations

    def differs_from(self, other: "ModelVersion") -> bool:
        """Whether the two are of different models. Weights that are NaN always differ."""
        has_same_weights = (self.weights_hash, self.totals) == (other.weights_hash, other.totals)
        return not has_same_weights or self.activations.differ_from(other.activations)


class Evaluation(NamedTuple):
    """The result of a pass over the training set.

    Attributes:
        mean_loss: A float64 scalar on the host. It is NaN if any example's loss is.
        fingerprint: That of the examples as they were in this pass.
    """

    mean_loss: Tensor
    fingerprint: str


class TrainingLoss(Evaluator):
    """Evaluates all examples of the source that its sample comes from.

    Only one batch is on the device at a time. Every process evaluates all examples, so reading a
    value needs no exchange between processes.
    """

    def of_sample(self) -> Tensor:
        """The loss of each example of the sample at the current weights, (examples,)."""
        with self._side_pass():
            return self._all_losses(self.batches)

    def activations(self) -> Activations:
        """What the model computes on the sample's first few examples, and then their losses."""
        activations = Activations()
        with self._side_pass(), watching_outputs(self._module, activations.add):
            activations.add(self._batch_losses(*self.batches.first_few()))
        return activations

    def model_version(self) -> ModelVersion:
        """That of the model as it is now. It waits for the device."""
        trained = [param.detach() for param in self._module.parameters() if param.requires_grad]
        totals = [float(param.sum(dtype=wide_dtype(param.device))) for param in trained]
        return ModelVersion(weights_hash(self._module), totals, self.activations())

    def evaluate(self) -> Evaluation:
        """Go over all examples, at the current weights."""
        collator = Collator(self._trainer.train_dataloader.collate_fn, self._source.dataset)
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        hashes: list[bytes] = []
        with (
            self._progress_bar("Evaluating the training set") as advance,
            self._side_pass(),
            self._tallying(),
        ):
            for examples, seed in self._sorted_together():
                hashes += map(digest, examples)
                for batch in self._by_length(examples):
                    total += self._batch_losses(collator.seeded(batch, seed), len(batch)).sum()
                    advance(len(batch))
        return Evaluation(total / len(hashes), fingerprint_of(len(hashes), hashes))

    def examples(self) -> Iterator[Any]:
        """All examples in their order, fetched just as ``evaluate`` fetches them."""
        with self._progress_bar("Reading the training set") as advance:
            for examples, _ in self._chunks():
                yield from examples
                advance(len(examples))

    def _progress_bar(self, description: str) -> AbstractContextManager[Advance]:
        return progress_bar(self._trainer, description, len(self._source.indices))

    def _sorted_together(self) -> Iterator[tuple[list[Any], int]]:
        """The chunks, of which several are joined wherever the examples differ in length."""
        chunks = self._chunks()
        for examples, seed in chunks:
            if len(set(map(example_length, examples))) > 1:
                further = islice(chunks, _SORTED_BATCHES - 1)
                examples = [*examples, *(example for chunk, _ in further for example in chunk)]
            yield examples, seed

    def _by_length(self, examples: list[Any]) -> Iterator[list[Any]]:
        """Batches of examples with similar lengths, which need little padding."""
        ordered = sorted(examples, key=example_length)
        for start in range(0, len(ordered), self.batch_size):
            yield ordered[start : start + self.batch_size]

    def _chunks(self) -> Iterator[tuple[list[Any], int]]:
        """The examples of each batch, freshly fetched, with the seed that was used."""
        indices = self._source.indices
        for start in range(0, len(indices), self.batch_size):
            seed = derive_seed(self._seed, start)
            yield self._source.draw(indices[start : start + self.batch_size], seed), seed
