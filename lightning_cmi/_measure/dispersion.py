"""Measures the terms of ``GradientDispersion``: how far each step's gradient lies from a centre.

The *centre* is what the step's gradient would be if each of its examples had the mean gradient of
the held-out twins. The callback asks for it before each update, and for the terms at the update.
This needs no pairs and no plan, so it stands apart from the other engines.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.tensors import filled, gradient, inner, subtract, upload
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._measure.calibration.experiments import NUM_TRIED, Calibration
from lightning_cmi._measure.calibration.sum_or_mean import is_sum
from lightning_cmi._measure.step import BatchRejected, MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi.functional._dispersion import hessian_probe

#: Random draws that the copies of an example cannot share blur a single trial.
_TRIALS = 5
_COPIES = 8
#: Above what half precision rounds a gradient by, and far below the growth of a sum.
_RTOL = 0.03


class DispersionEngine:
    """Measures the steps of one fit. In every method, ``updates`` is their number so far.

    Args:
        runner: Runs the training step on the side.
        train: The training examples.
        twins: The held-out examples that make up the centre.
        seed: That of the run.
        world_size: The number of processes.
    """

    def __init__(
        self, runner: Runner, train: Source, twins: Sample, seed: int, world_size: int
    ) -> None:
        self._runner = runner
        self._train = train
        self._twins = twins
        self._seed = seed
        self._world_size = world_size
        self._one_example = train.draw(train.indices[:1], 0)
        self._sizes: list[int] = []  # of the present step's micro-batches
        self._batch_size = 1  # the largest so far, which is known to fit into memory
        self._is_mean: bool | None = None
        self._centre: dict[Tensor, Tensor] = {}

    def note_batch(self, size: int, context: Any, *, is_first: bool) -> None:
        """A micro-batch starts, perhaps the first of its step. ``context`` is the runner's."""
        self._sizes = [size] if is_first else [*self._sizes, size]
        self._batch_size = max(self._batch_size, size)
        self._context = context

    def find_centre(self, params: list[Tensor], updates: int) -> None:
        """Run all twins at the present weights, and keep the centre for ``measure``."""
        twins = self._twins.draw(range(len(self._twins.indices)), self._seed_for("twins", updates))
        centre = [torch.zeros_like(param) for param in params]
        with self._runner.isolated(copy_weights=self._is_mean is None):
            if self._is_mean is None:
                self._is_mean = self._loss_is_mean(twins, params, updates)
            # The step adds up so many micro-batches' means, or so many examples.
            num_parts = (len(self._sizes) if self._is_mean else sum(self._sizes)) * self._world_size
            num_chunks = math.ceil(len(twins) / self._batch_size)
            for chunk in torch.arange(len(twins)).tensor_split(num_chunks):
                share = num_parts * (len(chunk) if self._is_mean else 1) / len(twins)
                loss = self._loss([twins[place] for place in chunk])
                torch._foreach_add_(centre, gradient(loss, params, self._runner.scale), alpha=share)
        self._centre = dict(zip(params, centre, strict=True))

    @property
    def awaits_update(self) -> bool:
        """Whether a centre has been found, and its step has not been measured."""
        return bool(self._centre)

    def measure(
        self, gains: dict[Tensor, float], found_inf: Tensor | None = None
    ) -> dict[str, Any]:
        """The terms, all scalars, of the step whose gradient is in the parameters' ``grad``.

        Args:
            gains: Each parameter's η/σ, or its η for plain SGD.
            found_inf: A GradScaler's count of overflows. Above 0, the step was skipped.
        """
        params = list(gains)
        centre = [self._centre[param] for param in params]
        self._centre = {}
        offsets = subtract(filled(params, [param.grad for param in params]), centre)
        squares = inner(offsets, offsets)  # (parameters,)
        overflows = squares.new_zeros(()) if found_inf is None else found_inf.sum()
        return {
            "scaled_dispersion": upload(list(gains.values()), squares.device).square() @ squares,
            "dispersion": squares.sum(),
            "num_parameters": sum(map(torch.numel, params)),
            "is_applied": overflows == 0,
        }

    def hessian_trace(self, params: list[Tensor], num_probes: int, updates: int) -> float:
        """An estimate of the trace of the mean training loss's Hessian.

        Each probe takes a batch of its own, which keeps the estimate unbiased.
        """
        size = min(self._batch_size, len(self._train.indices))
        signs = torch.Generator().manual_seed(self._seed_for("signs", updates))
        probes = []
        # The fused attention kernels have no second derivative.
        with self._runner.isolated(copy_weights=False), sdpa_kernel(SDPBackend.MATH):
            for probe in range(num_probes):
                seed = self._seed_for(f"probe {probe}", updates)
                batch = Sample.choose(self._train, size, seed, "batch")
                if (loss := self._loss(batch.draw(range(size), seed))) is not None:
                    probes.append(float(hessian_probe(loss, params, signs)))
        of_batch = sum(probes) / max(len(probes), 1) / self._runner.weight
        return of_batch if self._is_mean else of_batch / size

    def _loss_is_mean(self, twins: list[Any], params: list[Tensor], updates: int) -> bool:
        """Whether the loss averages over its batch, by the majority of a few trials on twins.

        The loss is not scaled, since a GradScaler starts with a scale that overflows.
        """
        sums = 0
        for trial in range(_TRIALS):
            self._runner.streams.seed(self._seed_for(f"trial {trial}", updates))
            pool = [twins[(NUM_TRIED * trial + k) % len(twins)] for k in range(NUM_TRIED)]
            with self._refusing_odd_batches():
                try:  # if possible, the copies of an example share its dropout masks
                    calibration = Calibration(self._runner, self._micro, pool, params)
                    sums += is_sum(
                        partial(calibration.gradient_of_copies, scale=1.0), _COPIES, _RTOL
                    )
                except NeedsReplay:
                    sums += is_sum(partial(self._gradient_of_copies, pool, params), _COPIES, _RTOL)
        return sums <= _TRIALS / 2

    def _gradient_of_copies(
        self, pool: list[Any], params: list[Tensor], copies: int
    ) -> list[Tensor]:
        return gradient(self._loss(pool * copies), params, scale=1.0)

    @property
    def _micro(self) -> MicroBatch:
        """A batch of the real size and form, for the side passes to take the place of."""
        return MicroBatch((), self._one_example * self._batch_size, self._context)

    def _loss(self, examples: Sequence[Any]) -> Tensor | None:
        with self._refusing_odd_batches():
            return side_loss(self._runner, self._micro, examples)

    @contextmanager
    def _refusing_odd_batches(self) -> Iterator[None]:
        """Run side passes uncompiled, and refuse a training step that cannot take their batches."""
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        except BatchRejected as error:
            raise UnsupportedSetupError(
                "GradientDispersion needs a step that takes batches of any size, of twins too, but "
                f"{error}."
            ) from error

    def _seed_for(self, role: str, updates: int) -> int:
        return derive_seed("dispersion", role, self._seed, updates)
